/* Every operation moves exactly the bytes that it names, and reports what it did. */
#include <endian.h>

#include "harness/harness.h"

#define GUARD 64
#define LARGEST (3 * MIB + 5)
#define IMM 0x01020304

static const struct operation {
	const char *name;
	enum ibv_wr_opcode op;
	enum ibv_wc_opcode sent, received;
	bool imm;
} operations[] = {
	{ "send", IBV_WR_SEND, IBV_WC_SEND, IBV_WC_RECV },
	{ "send with imm", IBV_WR_SEND_WITH_IMM, IBV_WC_SEND, IBV_WC_RECV, true },
	{ "write", IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE },
	{ "write with imm", IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE,
	  IBV_WC_RECV_RDMA_WITH_IMM, true },
	{ "read", IBV_WR_RDMA_READ, IBV_WC_RDMA_READ },
};

static void expect_both_sides(struct pair p, const struct operation *row, size_t length)
{
	struct ibv_wc wc = expect_ok(p.a->send_cq, length);

	assert_int_equal(wc.opcode, row->sent);
	assert_int_equal(wc.qp_num, p.a->qp->qp_num);
	if (row->op == IBV_WR_RDMA_READ)
		assert_int_equal(wc.byte_len, length);

	if (takes_receive(row->op)) {
		wc = expect_ok(p.b->recv_cq, length);
		assert_int_equal(wc.opcode, row->received);
		assert_int_equal(wc.qp_num, p.b->qp->qp_num);
		assert_int_equal(wc.byte_len, length);
		assert_int_equal(wc.wc_flags & IBV_WC_WITH_IMM, row->imm ? IBV_WC_WITH_IMM : 0);
		if (row->imm)
			assert_int_equal(be32toh(wc.imm_data), IMM);
	} else if (!has(ACKS)) {
		/* A read is answered only once the writes before it are placed. */
		post(p.a, .op = IBV_WR_RDMA_READ);
		expect_ok(p.a->send_cq, 0);
	}
}

static void transfer(struct pair p, const struct operation *row, size_t length, unsigned int flags)
{
	size_t offset = GUARD + length % 7, remote_offset = GUARD + length % 5;
	uint8_t *local = p.a->buf + offset, *remote = p.b->buf + remote_offset;
	uint8_t *source = row->op == IBV_WR_RDMA_READ ? remote : local;
	uint8_t *sink = row->op == IBV_WR_RDMA_READ ? local : remote;

	fill(source, length + GUARD, length);
	memset(sink - GUARD, 0, length + 2 * GUARD);
	if (takes_receive(row->op))
		post_recv(p.b, .id = length, .offset = remote_offset, .length = length + GUARD);
	post(p.a, .op = row->op, .id = length, .length = length, .offset = offset,
	     .remote_offset = remote_offset, .imm = IMM, .flags = flags);
	expect_both_sides(p, row, length);
	assert_zero(sink - GUARD, GUARD);
	assert_filled(sink, length, length);
	assert_zero(sink + length, GUARD);
}

static void sizes(void **state)
{
	const struct operation *row = *state;

	require_opcode(row->op);

	struct pair p =
		pair_open(SETUP(.size = LARGEST + 3 * GUARD, .max_inline = profile.max_inline));

	for (size_t length = 0; length <= 130; length++)
		transfer(p, row, length, 0);
	for (size_t power = 256; power <= 256 * KIB; power *= 2)
		for (size_t length = power - 1; length <= power + 1; length++)
			transfer(p, row, length, 0);
	transfer(p, row, MIB, 0);
	transfer(p, row, LARGEST, 0);

	if (row->op == IBV_WR_RDMA_READ)
		return;
	for (size_t length = 0; length < profile.max_inline; length += 1 + length / 8)
		transfer(p, row, length, IBV_SEND_INLINE);
	transfer(p, row, profile.max_inline, IBV_SEND_INLINE);
}

static void inline_data_is_copied_at_the_post_and_needs_no_key(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	uint8_t data[48];
	struct ibv_sge pieces[] = { { (uintptr_t)data, 5 }, { (uintptr_t)data + 5, 43 } };
	struct request request;

	fill(data, sizeof(data), 1);
	prepare(&request, p.a, WORK(.op = IBV_WR_SEND, .flags = IBV_SEND_INLINE));
	request.wr.sg_list = pieces;
	request.wr.num_sge = COUNT(pieces);
	if (!has(RNR_RETRY))
		post_recv(p.b, .length = sizeof(data));
	assert_ok(post_request(p.a, &request));
	memset(data, 0, sizeof(data));
	if (has(RNR_RETRY))
		post_recv(p.b, .length = sizeof(data));
	expect_ok(p.b->recv_cq, 0);
	assert_filled(p.b->buf, sizeof(data), 1);
}

/* Lays the pieces out backwards, with a gap between them. */
static void lay_out(struct ibv_sge *list, const struct end *end, const size_t *lengths, int count)
{
	size_t offset = end->setup.size;

	for (int i = 0; i < count; i++) {
		offset -= lengths[i] + GUARD;
		list[i] = sge_of(end->mr, offset, lengths[i]);
	}
}

static void scatter(const struct ibv_sge *list, int count, const uint8_t *data)
{
	for (int i = 0; i < count; data += list[i++].length)
		memcpy((void *)(uintptr_t)list[i].addr, data, list[i].length);
}

static void assert_scattered(const struct ibv_sge *list, int count, const uint8_t *data)
{
	for (int i = 0; i < count; data += list[i++].length) {
		const uint8_t *piece = (void *)(uintptr_t)list[i].addr;

		assert_memory_equal(piece, data, list[i].length);
		assert_zero(piece + list[i].length, GUARD);
	}
}

static void scatter_gather(void **state)
{
	static const size_t here[] = { 1, 70001, 13, 4096 }, there[] = { 33000, 7, 41103, 1 };
	const size_t total = 74111;
	const struct operation *row = *state;

	require_opcode(row->op);

	struct pair p = pair_open(SETUP(.size = 128 * KIB));
	bool is_send = row->sent == IBV_WC_SEND, is_read = row->op == IBV_WR_RDMA_READ;
	struct ibv_sge local[4], remote[4] = { sge_of(p.b->mr, 0, total) };
	int remote_count = is_send ? 4 : 1;
	struct ibv_recv_wr recv = { total, NULL, remote, remote_count }, *bad;
	uint8_t *data = pages(total);
	struct request request;

	if (is_read && device_limits(p.a->context).max_sge_rd < 4)
		skip();
	lay_out(local, p.a, here, 4);
	if (is_send)
		lay_out(remote, p.b, there, 4);
	fill(data, total, 1);
	scatter(is_read ? remote : local, is_read ? 1 : 4, data);

	assert_ok(ibv_post_recv(p.b->qp, &recv, &bad));
	prepare(&request, p.a, WORK(.op = row->op, .id = total, .imm = IMM));
	request.wr.sg_list = local;
	request.wr.num_sge = 4;
	assert_ok(post_request(p.a, &request));
	expect_both_sides(p, row, total);
	assert_scattered(is_read ? local : remote, is_read ? 4 : remote_count, data);
}

static void zero_length_checks_no_key(void **state)
{
	const struct operation *row = *state;

	require_opcode(row->op);

	struct pair p = pair_open(DEFAULTS);

	post_recv(p.b, .id = 0);
	post(p.a, .op = row->op, .remote = &(struct ibv_mr){ .rkey = 0xbad }, .imm = IMM);
	expect_both_sides(p, row, 0);
}

static void write_with_imm_leaves_the_receive_buffer_alone(void **state)
{
	require(IMMEDIATES);

	struct pair p = pair_open(DEFAULTS);

	fill(p.a->buf, 100, 1);
	post_recv(p.b, .length = 8);
	post(p.a, .op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = 100, .remote_offset = 8);
	assert_int_equal(expect_ok(p.b->recv_cq, 0).byte_len, 100);
	assert_zero(p.b->buf, 8);
	assert_filled(p.b->buf + 8, 100, 1);
}

static const struct atomic {
	const char *name;
	enum ibv_wr_opcode op;
	uint64_t before, compare_add, swap, after;
} atomic_rows[] = {
	{ "add", IBV_WR_ATOMIC_FETCH_AND_ADD, 0xffffffff, 0x100000001, 0, 0x200000000 },
	{ "add wraps", IBV_WR_ATOMIC_FETCH_AND_ADD, 5, -7, 0, -2 },
	{ "swap", IBV_WR_ATOMIC_CMP_AND_SWP, 0x0102030405060708, 0x0102030405060708, 9, 9 },
	{ "no swap", IBV_WR_ATOMIC_CMP_AND_SWP, 0x100000001, 1, 9, 0x100000001 },
};

static void atomics(void **state)
{
	const struct atomic *row = *state;

	require(ATOMICS);

	struct pair p = pair_open(DEFAULTS);
	uint64_t *target = (uint64_t *)p.b->buf + 1;

	*target = row->before;
	post(p.a, .op = row->op, .length = 8, .remote_offset = 8, .compare_add = row->compare_add,
	     .swap = row->swap);

	struct ibv_wc wc = expect_ok(p.a->send_cq, 0);

	assert_int_equal(wc.opcode, row->swap ? IBV_WC_COMP_SWAP : IBV_WC_FETCH_ADD);
	assert_int_equal(wc.byte_len, 8);
	assert_int_equal(*(uint64_t *)p.a->buf, row->before);
	assert_int_equal(*target, row->after);
	assert_int_equal(target[-1] | target[1], 0);
}

static void fence_waits_for_an_earlier_read(void **state)
{
	struct pair p = pair_open(SETUP(.size = 2 * MIB));

	for (size_t length = 16; length <= MIB; length *= 16) {
		const struct work list[] = {
			{ IBV_WR_RDMA_READ, 1, length },
			{ IBV_WR_SEND, 2, 16, length - 16, .flags = IBV_SEND_FENCE },
		};

		fill(p.b->buf, length, length);
		post_recv(p.b, .offset = MIB, .length = 16);
		post_list(p.a, list, COUNT(list));
		expect_ok(p.a->send_cq, 1);
		expect_ok(p.a->send_cq, 2);
		expect_ok(p.b->recv_cq, 0);
		assert_memory_equal(p.b->buf + MIB, p.b->buf + length - 16, 16);
	}
}

static void later_work_sees_an_earlier_write(void **state)
{
	struct pair p = pair_open(SETUP(.size = 2 * MIB));
	const struct work list[] = {
		{ IBV_WR_RDMA_WRITE, 1, MIB },
		{ IBV_WR_SEND, 2 },
		{ IBV_WR_RDMA_READ, 3, MIB, MIB },
	};

	fill(p.a->buf, MIB, 1);
	post_recv(p.b, .id = 0);
	post_list(p.a, list, COUNT(list));
	expect_ok(p.b->recv_cq, 0);
	assert_filled(p.b->buf, MIB, 1);
	for (int id = 1; id <= 3; id++)
		expect_ok(p.a->send_cq, id);
	assert_filled(p.a->buf + MIB, MIB, 1);
}

static void reads_beyond_the_negotiated_depth_wait_their_turn(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 64));

	fill(p.b->buf, 64 * KIB, 1);
	for (size_t i = 0; i < 64; i++)
		post(p.a, .op = IBV_WR_RDMA_READ, .id = i, .length = KIB, .offset = i * KIB,
		     .remote_offset = i * KIB);
	for (size_t i = 0; i < 64; i++)
		expect_ok(p.a->send_cq, i);
	assert_filled(p.a->buf, 64 * KIB, 1);
}

static void large_reads_cross_without_deadlock(void **state)
{
	const size_t length = 4 * MIB;
	struct pair p = pair_open(SETUP(.size = 2 * length));

	exchange(p.a, p.b);
	fill(p.a->buf, length, 1);
	fill(p.b->buf, length, 2);
	post(p.a, .op = IBV_WR_RDMA_READ, .offset = length, .length = length);
	post(p.b, .op = IBV_WR_RDMA_READ, .offset = length, .length = length);
	expect_ok(p.a->send_cq, 0);
	expect_ok(p.b->send_cq, 0);
	assert_filled(p.a->buf + length, length, 2);
	assert_filled(p.b->buf + length, length, 1);
}

static void queue_pair_connects_to_itself(void **state)
{
	require(MANUAL_CONNECT);

	struct end *end = end_open(DEFAULTS);

	end->remote = end->self;
	bring_up(end, IBV_QPS_RTS);
	fill(end->buf, 5000, 1);
	post_recv(end, .offset = 5000, .length = 5000);
	post(end, .op = IBV_WR_SEND, .length = 5000);
	expect_ok(end->recv_cq, 0);
	assert_filled(end->buf + 5000, 5000, 1);
}

RUN_TESTS(TABLE(sizes, operations), TEST(inline_data_is_copied_at_the_post_and_needs_no_key),
	  TABLE(scatter_gather, operations), TABLE(zero_length_checks_no_key, operations),
	  TEST(write_with_imm_leaves_the_receive_buffer_alone), TABLE(atomics, atomic_rows),
	  TEST(fence_waits_for_an_earlier_read), TEST(later_work_sees_an_earlier_write),
	  TEST(reads_beyond_the_negotiated_depth_wait_their_turn),
	  TEST(large_reads_cross_without_deadlock), TEST(queue_pair_connects_to_itself))
