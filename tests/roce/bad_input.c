/* A bad packet is dropped or gets its NAK. It never reaches memory, nor ends another queue pair. */
#include <sys/param.h>

#include "harness/cm.h"
#include "mock.h"
#include "wire/mad.h"

#define ACK VB_IB_ACK_WITHOUT_CREDITS

static void expect_unharmed(struct mock *mock)
{
	assert_zero(mock->end->buf, mock->end->setup.size);
	mock_send(mock, write_of(mock, 0, 8));
	mock_expect_ack(mock, 0, ACK);
	assert_int_equal(qp_state(mock->end), IBV_QPS_RTS);
	assert_filled(mock->end->buf, 8, 0);
	assert_zero(mock->end->buf + 8, 64);
}

/* Changes to a good Write of 64 bytes. */
static const struct damage {
	const char *name;
	size_t at;
	uint8_t flipped;
	size_t size;
	bool sealed;
} damages[] = {
	{ "cut to one byte", .size = 1 },
	{ "cut short of a BTH and an ICRC", .size = 15 },
	{ "cut within its RETH", .size = 24, .sealed = true },
	{ "of no whole number of words", .size = 95, .sealed = true },
	{ "with a corrupt payload", 40, 0x10 },
	{ "with a corrupt ICRC", 95, 0x01 },
	{ "of another version", 1, 0x01, .sealed = true },
	{ "of another partition", 3, 0x01, .sealed = true },
	{ "to a QP of no process", 5, 0x01, .sealed = true },
	{ "to a QP that this process lacks", 6, 0x10, .sealed = true },
	{ "for UC", 0, VB_IB_UC, .sealed = true },
	{ "of no known service", 0, 0x80, .sealed = true },
};

static void a_packet_is_dropped_if(void **state)
{
	const struct damage *row = *state;
	struct mock *mock = mock_connect(DEFAULTS);

	mock_build(mock, write_of(mock, 0, 64));
	mock->bytes[row->at] ^= row->flipped;
	mock->size = row->size ? row->size : mock->size;
	if (row->sealed)
		mock_seal(mock);
	mock_emit(mock);
	mock_expect_nothing(mock);
	expect_unharmed(mock);
}

static void a_stranger_is_not_heard(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS), *stranger = mock_open("127.0.0.10");

	stranger->end = mock->end;
	mock_send(stranger, write_of(mock, 0, 64));
	stranger->size = 0;
	mock_emit(stranger);
	mock_expect_nothing(stranger);
	expect_unharmed(mock);
}

static void wrong_keys_are_counted(void **state)
{
	struct mock *mock = mock_connect(SETUP(.type = IBV_QPT_UD));
	const uint8_t opcode = VB_IB_UD | VB_IB_SEND_ONLY;
	struct ibv_port_attr before, after;

	assert_ok(ibv_query_port(mock->end->context, PORT, &before));
	post_recv(mock->end, .length = 100);
	mock_send(mock, PACKET(opcode, .qkey = QKEY + 1, .size = 1));
	mock_send(mock, PACKET(opcode, .qkey = QKEY, .pkey = 0x8001, .size = 2));
	mock_send(mock, PACKET(opcode, .qkey = QKEY, .size = 3));
	assert_int_equal(expect_ok(mock->end->recv_cq, 0).byte_len, VB_GRH_SIZE + 3);
	assert_ok(ibv_query_port(mock->end->context, PORT, &after));
	assert_int_equal(after.qkey_viol_cntr - before.qkey_viol_cntr, 1);
	assert_int_equal(after.bad_pkey_cntr - before.bad_pkey_cntr, 1);
}

static void a_gap_gets_one_nak(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	for (uint32_t psn = 1; psn < 1 << 23; psn *= 2)
		mock_send(mock, write_of(mock, psn, 64));
	mock_expect_ack(mock, 0, VB_IB_NAK_SEQUENCE);
	mock_expect_nothing(mock);
	expect_unharmed(mock);
}

static void an_old_psn_reaches_no_memory(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);
	struct vb_ib_packet packet = write_of(mock, (uint32_t)-5, 64);

	mock_send(mock, packet);
	mock_expect_ack(mock, VB_PSN_MASK, ACK);
	packet.size = 0;
	packet.swap_add = 1;
	packet.opcode = VB_IB_READ_REQUEST;
	mock_send(mock, packet);
	packet.opcode = VB_IB_FETCH_ADD;
	mock_send(mock, packet);
	mock_expect_nothing(mock);
	expect_unharmed(mock);
}

static const struct offence {
	const char *name;
	uint8_t opcode;
	uint32_t size, length, offset, key_change;
	uint8_t nak;
} offences[] = {
	{ "a middle with no first", VB_IB_WRITE_MIDDLE, MTU, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "a short first", VB_IB_WRITE_FIRST, 512, 2 * MTU, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "more than the MTU", VB_IB_WRITE_ONLY, 2 * MTU, 2 * MTU,
	  .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "more than its length", VB_IB_WRITE_ONLY, 64, 8, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "less than its length", VB_IB_WRITE_ONLY, 8, 64, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "a first past its length", VB_IB_WRITE_FIRST, MTU, 8, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "a read of 4 GiB", VB_IB_READ_REQUEST, 0, UINT32_MAX, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "a misaligned atomic", VB_IB_FETCH_ADD, .offset = 4, .nak = VB_IB_NAK_INVALID_REQUEST },
	{ "a wrong key", VB_IB_WRITE_ONLY, 8, 8, 0, 1, VB_IB_NAK_ACCESS },
	{ "a write past the end", VB_IB_WRITE_FIRST, MTU, 64 * KIB + 1, .nak = VB_IB_NAK_ACCESS },
	{ "a read past the end", VB_IB_READ_REQUEST, 0, 8, 64 * KIB - 4, .nak = VB_IB_NAK_ACCESS },
};

static void a_nak_ends_only_its_queue_pair_after(void **state)
{
	const struct offence *row = *state;
	struct mock *mock = mock_connect(DEFAULTS);
	struct pair bystanders = pair_open(DEFAULTS);
	struct vb_ib_packet packet = write_of(mock, 0, row->size);

	capture_messages();
	packet.opcode = row->opcode;
	packet.length = row->length;
	packet.address += row->offset;
	packet.key ^= row->key_change;
	packet.swap_add = 1;
	/* The second time, as if the NAK had been lost. */
	for (int round = 0; round < 2; round++) {
		mock_send(mock, packet);
		mock_expect_ack(mock, 0, row->nak);
	}
	assert_int_equal(qp_state(mock->end), IBV_QPS_ERR);
	assert_zero(mock->end->buf, 64 * KIB);
	assert_int_equal(count_messages("refused"), 1);
	exchange(bystanders.a, bystanders.b);
}

static void a_reserved_opcode_is_an_invalid_request(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	capture_messages();
	mock_build(mock, write_of(mock, 0, 8));
	mock->bytes[0] = 0x1f;
	mock_seal(mock);
	mock_emit(mock);
	mock_expect_ack(mock, 0, VB_IB_NAK_INVALID_REQUEST);
}

static void answers_to_nothing_are_dropped(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	post(mock->end, .op = IBV_WR_RDMA_READ, .length = 8, .offset = 128);
	mock_expect(mock, VB_IB_READ_REQUEST, 0);
	for (int psn = -1; psn <= 1; psn += 2) {
		mock_ack(mock, (uint32_t)psn, ACK);
		mock_ack(mock, (uint32_t)psn, VB_IB_NAK_ACCESS);
		mock_send(mock, PACKET(VB_IB_READ_RESPONSE_ONLY, .psn = (uint32_t)psn, .size = 8));
	}
	mock_ack(mock, 0, VB_IB_NAK | 0x1f);
	expect_none(mock->end->send_cq);
	assert_zero(mock->end->buf, 256);
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_ONLY, .size = 8));
	expect_ok(mock->end->send_cq, 0);
}

static void an_answer_that_is_too_long_fails_its_read(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	capture_messages();
	post(mock->end, .op = IBV_WR_RDMA_READ, .length = 8);
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_ONLY, .size = 64));
	expect(mock->end->send_cq, 0, IBV_WC_BAD_RESP_ERR);
	assert_zero(mock->end->buf, 64);
}

static void scramble(struct mock *mock, size_t from, size_t to)
{
	for (long changes = lrand48() % 4; changes; changes--)
		mock->bytes[from + (size_t)lrand48() % (to - from)] = (uint8_t)lrand48();
	mock_seal(mock);
	mock_emit(mock);
}

static void random_packets_stay_within_their_rights(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);
	struct pair bystanders = pair_open(DEFAULTS);
	struct end *end = mock->end;
	uint8_t *memory = pages(3 * PAGE);
	const struct ibv_mr *middle = region(end->pd, memory + PAGE, PAGE, FULL_ACCESS);

	capture_messages();
	srand48(1);
	for (int round = 0; round < 400; round++) {
		post_recv(end, .length = PAGE, .local = middle);
		post(end, .op = IBV_WR_RDMA_READ, .length = 2 * MTU, .local = middle);
		for (uint32_t psn = 0; psn < 4; psn++) {
			uint8_t opcode = (uint8_t)(lrand48() % (VB_IB_FETCH_ADD + 1));
			bool carries = vb_ib_traits(opcode) & VB_IB_PAYLOAD;

			mock_build(mock, PACKET(opcode, .psn = psn, .size = carries ? MTU : 0,
						.key = middle->rkey, .length = MTU << lrand48() % 3,
						.address = (uintptr_t)middle->addr +
							   (size_t)(lrand48() % 5) * MTU));
			scramble(mock, 8, MIN(mock->size, 32));
		}
		move_to(end, IBV_QPS_RESET);
		bring_up(end, IBV_QPS_RTS);
	}
	assert_zero(memory, PAGE);
	assert_zero(memory + 2 * PAGE, PAGE);
	assert_zero(end->buf, end->setup.size);
	exchange(bystanders.a, bystanders.b);
}

static void random_messages_end_no_connection(void **state)
{
	struct ids ids = ids_connected();
	struct mock *mock = mock_open("127.0.0.9");
	const size_t mad_at = VB_BTH_SIZE + VB_DETH_SIZE;

	srand48(2);
	for (int round = 0; round < 200; round++) {
		mock_build(mock, PACKET(VB_IB_UD | VB_IB_SEND_ONLY, .qpn = VB_MAD_QPN,
					.qkey = VB_MAD_QKEY, .size = VB_MAD_SIZE));
		vb_mad_start(mock->bytes + mad_at, (uint16_t)(0xf + round % 12), 1);
		scramble(mock, mad_at, mad_at + 48);
	}
	expect_no_cm(ids.a);
	expect_no_cm(ids.b);
	send_between(ids.a->qp, ids.b->qp);
	/* Requests among them were turned away. */
	assert_int_equal(mock_next(mock).qpn, VB_MAD_QPN);
}

RUN_TESTS(TABLE(a_packet_is_dropped_if, damages), TEST(a_stranger_is_not_heard),
	  TEST(wrong_keys_are_counted), TEST(a_gap_gets_one_nak),
	  TEST(an_old_psn_reaches_no_memory), TABLE(a_nak_ends_only_its_queue_pair_after, offences),
	  TEST(a_reserved_opcode_is_an_invalid_request), TEST(answers_to_nothing_are_dropped),
	  TEST(an_answer_that_is_too_long_fails_its_read),
	  TEST(random_packets_stay_within_their_rights), TEST(random_messages_end_no_connection))
