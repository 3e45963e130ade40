/* The ConnectX codec against entries written out byte by byte, so on any byte order. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "wire/connectx.h"

static const struct vb_cx_queue rc = { IBV_QPT_RC, 128, false };

static void layouts(void **state)
{
	static const struct {
		enum ibv_qp_type type;
		uint32_t depth, sges, max_inline;
		struct vb_cx_send_layout wanted;
	} rows[] = {
		{ IBV_QPT_RC, 31, 1, 28, { 64, 64, 33, 2, 28 } },
		{ IBV_QPT_RC, 32, 1, 0, { 128, 64, 33, 2, 28 } },
		{ IBV_QPT_RC, 1, 1, 29, { 32, 128, 17, 6, 88 } },
		{ IBV_QPT_UC, 7, 1, 208, { 16, 256, 9, 14, 208 } },
		{ IBV_QPT_RC, 3, 15, 0, { 8, 512, 5, 30, 448 } },
		{ IBV_QPT_UD, 1, 1, 60, { 32, 128, 17, 4, 60 } },
		{ IBV_QPT_UD, 1, 1, 61, { 16, 256, 9, 12, 180 } },
	};

	for (size_t i = 0; i < sizeof(rows) / sizeof(rows[0]); i++) {
		struct ibv_qp_cap cap = { rows[i].depth, 0, rows[i].sges, 0, rows[i].max_inline };
		struct vb_cx_send_layout layout = vb_cx_send_layout(rows[i].type, &cap);

		assert_memory_equal(&layout, &rows[i].wanted, sizeof(layout));
	}
}

static void a_write_with_a_pointer_and_inline_data(void **state)
{
	uint8_t entry[] = "\x80\0\0\x09\0\0\0\x45\0\0\0\x0e\xde\xad\xbe\xef"
			  "\x01\x02\x03\x04\x05\x06\x07\x08\x0a\x0b\x0c\x0d\0\0\0\0"
			  "\0\0\x01\0\x11\x22\x33\x44\0\0\x7f\0\0\0\x10\0"
			  "\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0"
			  "\x80\0\0\x03xyz\0\0\0\0\0\0\0\0\0";
	struct vb_cx_send send;

	assert_null(vb_cx_parse_send(entry, &rc, &send));
	assert_int_equal(send.opcode, IBV_WR_RDMA_WRITE_WITH_IMM);
	assert_int_equal(send.flags, IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
	assert_memory_equal(&send.immediate, "\xde\xad\xbe\xef", 4);
	assert_int_equal(send.remote_address, 0x0102030405060708);
	assert_int_equal(send.key, 0x0a0b0c0d);
	assert_int_equal(send.length, 259);
	assert_int_equal(send.count, 2);
	assert_int_equal(send.inlined, 2);
	assert_int_equal(send.sge[0].addr, 0x7f0000001000);
	assert_int_equal(send.sge[0].lkey, 0x11223344);
	assert_memory_equal(entry + send.sge[1].addr, "xyz", send.sge[1].length);

	memset(entry + VB_CX_PIECE, 0xff, 4);
	assert_int_equal(vb_cx_stamped_piece(entry, vb_cx_send_size(entry)), 1);
	assert_non_null(vb_cx_parse_send(entry, &rc, &send));
}

static void scatter_lists(void **state)
{
	const uint8_t wanted[] = "\0\0\0\x08\x11\x22\x33\x44\0\0\0\x01\0\0\0\x02"
				 "\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\0";
	struct ibv_sge one = { 0x100000002, 8, 0x11223344 }, parsed[2];
	uint8_t list[2 * VB_CX_SEGMENT];

	vb_cx_build_scatter(list, 2, &one, 8);
	assert_memory_equal(list, wanted, sizeof(list));
	assert_int_equal(vb_cx_parse_scatter(list, 2, parsed), 8);
	assert_memory_equal(parsed, &one, sizeof(one));
}

static void completions(void **state)
{
	struct ibv_wc wc = { .opcode = IBV_WC_RECV,
			     .byte_len = 0x1234,
			     .imm_data = htobe32(0xdeadbeef),
			     .qp_num = 0xabcdef,
			     .src_qp = 0x010203,
			     .wc_flags = IBV_WC_GRH | IBV_WC_WITH_IMM,
			     .slid = 0x0506,
			     .sl = 3 };
	struct vb_cx_completion completion = { .wc = &wc, .index = 0x0708, .owner = true };
	uint8_t entry[VB_CX_COMPLETION_SIZE];

	vb_cx_build_completion(entry, &completion);
	assert_memory_equal(entry,
			    "\0\xab\xcd\xef\xde\xad\xbe\xef\x80\x01\x02\x03\x30\0\x05\x06"
			    "\0\0\0\0\0\0\x12\x34\x07\x08\0\0\0\0\0\x82",
			    sizeof(entry));
	wc.opcode = IBV_WC_SEND;
	wc.status = IBV_WC_RNR_RETRY_EXC_ERR;
	completion.owner = false;
	vb_cx_build_completion(entry, &completion);
	assert_memory_equal(entry,
			    "\0\xab\xcd\xef\0\0\0\0\0\0\0\0\0\0\0\0"
			    "\0\0\0\0\0\0\0\0\x07\x08\0\x16\0\0\0\x5e",
			    sizeof(entry));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(layouts),
		cmocka_unit_test(a_write_with_a_pointer_and_inline_data),
		cmocka_unit_test(scatter_lists),
		cmocka_unit_test(completions),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
