/* Once a target has withdrawn its consent, nothing lands, however well the writes went before. */
#include <sys/mman.h>
#include <time.h>

#include "harness/harness.h"

static void deregister(struct end *end)
{
	assert_ok(ibv_dereg_mr(end->mr));
	end->mr = NULL;
}

static void reregister_without_the_right(struct end *end)
{
	assert_ok(ibv_rereg_mr(end->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			       IBV_ACCESS_LOCAL_WRITE));
}

static void reregister_less(struct end *end)
{
	assert_ok(ibv_rereg_mr(end->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, end->buf, 8, 0));
}

static void remove_right(struct end *end)
{
	assert_ok(ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ 0 }, IBV_QP_ACCESS_FLAGS));
}

static void move_to_error(struct end *end)
{
	move_to(end, IBV_QPS_ERR);
}

static void reset(struct end *end)
{
	move_to(end, IBV_QPS_RESET);
}

static void fail_by_its_own_fault(struct end *end)
{
	post(end, .op = IBV_WR_SEND, .offset = end->setup.size, .length = 1);
	expect(end->send_cq, 0, IBV_WC_LOC_PROT_ERR);
}

static void protect(struct end *end)
{
	assert_ok(mprotect(end->buf, end->setup.size, PROT_READ));
}

static const struct withdrawal {
	const char *name;
	void (*withdraw)(struct end *);
	enum ibv_wc_status status;
} withdrawals[] = {
	{ "deregisters", deregister, IBV_WC_REM_ACCESS_ERR },
	{ "registers again without the right", reregister_without_the_right,
	  IBV_WC_REM_ACCESS_ERR },
	{ "registers a shorter range", reregister_less, IBV_WC_REM_ACCESS_ERR },
	{ "protects its memory", protect, IBV_WC_REM_ACCESS_ERR },
	{ "removes the right", remove_right, IBV_WC_REM_INV_REQ_ERR },
	{ "moves to ERR", move_to_error, IBV_WC_RETRY_EXC_ERR },
	{ "fails", fail_by_its_own_fault, IBV_WC_RETRY_EXC_ERR },
	{ "resets", reset, IBV_WC_RETRY_EXC_ERR },
	{ "destroys its queue pair", destroy_qp, IBV_WC_RETRY_EXC_ERR },
};

static void withdraw_when_told(struct peer *parent, const void *arg)
{
	const struct withdrawal *row = arg;
	struct end *end = end_connect(parent, DEFAULTS);

	meet(parent);
	row->withdraw(end);
	meet(parent);
	meet(parent);
	assert_zero(end->buf + 8, 8);
}

/* Lone writes to a sleeping target, which a device may learn to deliver by a shorter way. */
static void write_at_leisure(struct end *end)
{
	fill(end->buf, 8, 1);
	for (int i = 0; i < 4; i++) {
		post(end, .op = IBV_WR_RDMA_WRITE, .length = 8);
		expect_ok(end->send_cq, 0);
		sleep_ms(1);
	}
}

static void write_fails_after_the_target(void **state)
{
	const struct withdrawal *row = *state;

	require(MANUAL_CONNECT);

	struct end *end = end_connect(peer_fork(withdraw_when_told, row),
				      SETUP(.timeout = 14, .retry_cnt = 1));

	write_at_leisure(end);
	meet(end->peer);
	meet(end->peer);
	sleep_ms(1);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = 8, .remote_offset = 8);
	expect(end->send_cq, 0, row->status);
	peer_finish(end->peer);
}

static void range_is_checked_every_time(void **state)
{
	require(ACKS);

	struct end *end = peer_start(DEFAULTS, stay_passive);

	write_at_leisure(end);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = 8, .remote_offset = end->setup.size - 7);
	expect(end->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
}

#define ROUNDS 20

static const struct stream {
	const char *name;
	size_t length;
	long pause_us;
	bool stop;
} streams[] = {
	{ "small writes", 8 },
	{ "large writes", MIB },
	{ "lone writes", 256 * KIB, 3 },
	{ "small writes, writer stopped", 8, 0, true },
	{ "large writes, writer stopped", MIB, 0, true },
	{ "lone writes, writer stopped", 8, 3, true },
};

/* Without sleeping, so that a stop finds the writer anywhere. */
static void spin(long microseconds)
{
	struct timespec start, now;

	clock_gettime(CLOCK_MONOTONIC, &start);
	do
		clock_gettime(CLOCK_MONOTONIC, &now);
	while (now.tv_sec == start.tv_sec && now.tv_nsec - start.tv_nsec < microseconds * 1000);
}

static void write_until_refused(struct peer *parent, const void *arg)
{
	const struct stream *row = arg;

	for (int round = 0; round < ROUNDS; round++) {
		struct end *end = end_connect(parent, SETUP(.size = MIB));
		struct ibv_wc wc;

		memset(end->buf, 1, row->length);
		do {
			spin(row->pause_us);
			post(end, .op = IBV_WR_RDMA_WRITE, .length = row->length);
			wc = next_completion(end->send_cq);
		} while (wc.status == IBV_WC_SUCCESS);
		if (has(ACKS))
			assert_int_equal(wc.status, IBV_WC_REM_ACCESS_ERR);
		meet(parent);
	}
}

static void nothing_lands_after_deregistration(void **state)
{
	const struct stream *row = *state;
	struct peer *writer = peer_fork(write_until_refused, row);

	for (int round = 0; round < ROUNDS; round++) {
		struct end *end = end_connect(writer, SETUP(.size = MIB));

		await(zero_prefix(end->buf + row->length - 1, 1) == 0);
		usleep(round * 20);
		if (row->stop)
			peer_stop(writer);
		deregister(end);
		memset(end->buf, 0, row->length);
		peer_continue(writer);
		meet(writer);
		assert_zero(end->buf, row->length);
	}
	peer_join(writer);
}

RUN_TESTS(TABLE(write_fails_after_the_target, withdrawals), TEST(range_is_checked_every_time),
	  TABLE(nothing_lands_after_deregistration, streams))
