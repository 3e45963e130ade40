/* Atomic write and flush. Flush is called as a program built with rdma-core 45 or later does. */
#include "harness/harness.h"

enum {
	WITH_FLUSH = 1 << 11,
	WC_FLUSH = 8,
	GLOBAL = 1,
	PERSISTENT = 2,
	RANGE = 0,
	WHOLE_REGION = 1,
	MAY_FLUSH_GLOBAL = 1 << 8,
	MAY_FLUSH = 3 << 8,
	ATOMIC_WRITE_CAPABILITY_BIT = 40,
};

#define OPS (IBV_QP_EX_WITH_ATOMIC_WRITE | WITH_FLUSH)

typedef void flush_call(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address, size_t length,
			uint8_t type, uint8_t level);

static struct pair open_pair(void)
{
	require(PLACEMENT);
	return pair_open(SETUP(.send_ops = OPS, .qp_access = REMOTE_ACCESS | MAY_FLUSH));
}

static struct ibv_qp_ex *start(const struct end *end)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static int flush(const struct end *end, const struct ibv_mr *mr, size_t length, uint8_t type,
		 uint8_t level)
{
	struct ibv_qp_ex *qp = start(end);
	flush_call *call;

	memcpy(&call, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(call),
	       sizeof(call));
	call(qp, mr->rkey, (uintptr_t)mr->addr, length, type, level);
	return ibv_wr_complete(qp);
}

static void write_word(struct pair p, size_t offset, uint64_t word)
{
	struct ibv_qp_ex *qp = start(p.a);

	ibv_wr_atomic_write(qp, p.b->mr->rkey, (uintptr_t)p.b->buf + offset, &word);
	assert_ok(ibv_wr_complete(qp));
}

static void they_are_reported_where_they_work(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_device_attr_ex limits;

	assert_ok(ibv_query_device_ex(end->context, NULL, &limits));
	assert_int_equal(limits.device_cap_flags_ex >> ATOMIC_WRITE_CAPABILITY_BIT & 1,
			 has(PLACEMENT));
	if (!has(PLACEMENT))
		assert_null_errno(ibv_reg_mr(end->pd, end->buf, PAGE, MAY_FLUSH), EOPNOTSUPP);
}

static void data_then_flush_then_commit(void **state)
{
	struct pair p = open_pair();
	struct ibv_mr *log = region(p.b->pd, p.b->buf + PAGE, 2 * PAGE, FULL_ACCESS | MAY_FLUSH);
	const uint64_t commit = 0x0102030405060708;

	fill(p.a->buf, PAGE, 1);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = PAGE, .remote = log, .unsignaled = true);
	assert_ok(flush(p.a, log, PAGE, GLOBAL | PERSISTENT, RANGE));
	write_word(p, 8, commit);
	assert_ok(flush(p.a, log, 0, PERSISTENT, WHOLE_REGION));
	assert_int_equal(expect_ok(p.a->send_cq, 0).opcode, WC_FLUSH);
	assert_int_equal(expect_ok(p.a->send_cq, 0).opcode, IBV_WC_ATOMIC_WRITE);
	assert_int_equal(expect_ok(p.a->send_cq, 0).opcode, WC_FLUSH);
	assert_filled(log->addr, PAGE, 1);
	assert_memory_equal(p.b->buf + 8, &commit, sizeof(commit));
	assert_int_equal(flush(p.a, log, PAGE, 0, RANGE), EINVAL);
	exchange(p.a, p.b);
}

static void an_atomic_write_must_be_aligned(void **state)
{
	struct pair p = open_pair();

	capture_messages();
	write_word(p, 4, UINT64_MAX);
	expect_refused(p, IBV_WC_REM_INV_REQ_ERR);
	assert_zero(p.b->buf, 16);
}

static const struct bad_flush {
	const char *why;
	unsigned int access;
	uint8_t type;
	size_t length;
} bad_flushes[] = {
	{ "lacks IBV_ACCESS_FLUSH_GLOBAL", FULL_ACCESS, GLOBAL, KIB },
	{ "lacks IBV_ACCESS_FLUSH_PERSISTENT", MAY_FLUSH_GLOBAL, GLOBAL | PERSISTENT, KIB },
	{ "covers only", MAY_FLUSH, GLOBAL, KIB + 1 },
};

static void a_flush_is_checked(void **state)
{
	const struct bad_flush *row = *state;
	struct pair p = open_pair();

	capture_messages();
	assert_ok(flush(p.a, region(p.b->pd, p.b->buf, KIB, row->access), row->length, row->type,
			RANGE));
	expect_refused(p, IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(count_messages(row->why), 1);
}

RUN_TESTS(TEST(they_are_reported_where_they_work), TEST(data_then_flush_then_commit),
	  TEST(an_atomic_write_must_be_aligned), TABLE(a_flush_is_checked, bad_flushes))
