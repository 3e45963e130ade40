/* A dead peer is an error, never a hang; a stopped one holds up only its own work. */
#include "harness/harness.h"

/* Half a second in all: short enough to wait for, long enough for a live peer to answer. */
#define MORTAL(...) SETUP(.timeout = 14, __VA_ARGS__)
#define LARGE (4 * MIB)

static void expect_peer_lost(struct end *end, uint64_t id)
{
	if (has(ACKS))
		expect(end->send_cq, id, IBV_WC_RETRY_EXC_ERR);
	else
		assert_int_not_equal(next_completion(end->send_cq).status, IBV_WC_SUCCESS);
	expect_in_error(end);
}

static const struct pending {
	const char *name;
	enum ibv_wr_opcode op;
	size_t length;
} pendings[] = {
	{ "send", IBV_WR_SEND, 8 },
	{ "large send", IBV_WR_SEND, LARGE },
	{ "read", IBV_WR_RDMA_READ, LARGE },
};

static void killed_with_work_outstanding(void **state)
{
	const struct pending *row = *state;

	if (row->op != IBV_WR_RDMA_READ)
		require(ACKS);

	struct end *end = peer_start(SETUP(.timeout = SHORT_TIMEOUT, .size = LARGE), stay_passive);

	peer_stop(end->peer);
	post_recv(end, .id = 3);
	post(end, .op = row->op, .id = 1, .length = row->length);
	peer_kill(end->peer);
	expect_peer_lost(end, 1);
	expect(end->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
}

static void killed_while_idle(void **state)
{
	struct end *end = peer_start(MORTAL(), stay_passive);

	capture_messages();
	write_and_read_back(end);
	peer_kill(end->peer);
	post(end, .op = has(ACKS) ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, .length = 8);
	expect_peer_lost(end, 0);
	/* The end of a stream is an ordinary disconnect. */
	assert_int_equal(count_messages(""), !has(STREAMS));
}

static void killed_in_mid_stream(void **state)
{
	struct end *end = peer_start(MORTAL(.size = LARGE), stay_passive);
	struct ibv_wc wc;
	uint64_t id;

	for (id = 0; id < 16; id++)
		post(end, .op = id % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, .id = id,
		     .length = LARGE);
	expect_ok(end->send_cq, 0);
	peer_kill(end->peer);
	post(end, .op = IBV_WR_RDMA_READ, .id = 16, .length = 8);

	for (id = 1; (wc = next_completion(end->send_cq)).status == IBV_WC_SUCCESS; id++)
		assert_int_equal(wc.wr_id, id);
	assert_int_equal(wc.wr_id, id);
	while (++id <= 16)
		expect(end->send_cq, id, IBV_WC_WR_FLUSH_ERR);
}

static void held_work_outlasts_a_killed_peer(void **state)
{
	require(MANUAL_CONNECT);

	struct end *end = peer_start(MORTAL(), stay_passive);

	write_and_read_back(end);
	move_to(end, IBV_QPS_SQD);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = 8);
	peer_kill(end->peer);
	for (int i = 0; i < 10; i++)
		expect_none(end->send_cq);
	assert_int_equal(qp_state(end), IBV_QPS_SQD);
	move_to(end, IBV_QPS_RTS);
	expect_peer_lost(end, 0);
}

static void exec_when_told(struct end *end)
{
	meet(end->peer);
	dup2(end->peer->socket, STDIN_FILENO);
	dup2(end->peer->socket, STDOUT_FILENO);
	execlp("cat", "cat", NULL);
}

static void peer_that_execs_is_dead(void **state)
{
	struct end *end = peer_start(MORTAL(), exec_when_told);

	write_and_read_back(end);
	meet(end->peer);
	meet(end->peer); /* which cat answers */
	post(end, .op = has(ACKS) ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, .length = 8);
	expect_peer_lost(end, 0);
	meet(end->peer);
}

static void fork_and_stay(struct end *end)
{
	char token;

	meet(end->peer);
	/* The grandchild lives until the test closes its end of the socket. */
	if (fork() == 0)
		_exit(read(end->peer->socket, &token, 1));
	tell(end->peer, "", 1);
	pause();
}

static void child_does_not_keep_a_killed_peer_alive(void **state)
{
	struct end *end = peer_start(MORTAL(), fork_and_stay);
	char token;

	write_and_read_back(end);
	meet(end->peer);
	hear(end->peer, &token, 1);
	peer_kill(end->peer);
	post(end, .op = IBV_WR_RDMA_READ, .length = 8);
	expect_peer_lost(end, 0);
}

static void work_to_a_stopped_peer_waits(void **state)
{
	require(WAITS_FOR_STOPPED);

	struct end *end = peer_start(SETUP(.timeout = 1, .retry_cnt = 0), stay_passive);

	write_and_read_back(end);
	peer_stop(end->peer);
	post(end, .op = IBV_WR_RDMA_READ, .length = 8);
	for (int i = 0; i < 10; i++)
		expect_none(end->send_cq);
	peer_continue(end->peer);
	expect_ok(end->send_cq, 0);
	peer_finish(end->peer);
}

static void stopped_peer_holds_up_nothing_else(void **state)
{
	struct end *stuck = peer_start(SETUP(.size = LARGE), stay_passive);
	struct end *other = peer_start(DEFAULTS, stay_passive);
	struct peer *stopped = stuck->peer;
	struct ibv_mr *mr = region(stuck->pd, stuck->buf, LARGE, FULL_ACCESS);

	write_and_read_back(stuck);
	peer_stop(stopped);
	post(stuck, .op = IBV_WR_RDMA_READ, .id = 0, .length = LARGE, .local = mr);
	for (int id = 1; id < 8; id++)
		post(stuck, .op = IBV_WR_RDMA_WRITE, .id = id, .length = LARGE);

	write_and_read_back(other);
	release_now(mr);
	move_to(stuck, IBV_QPS_ERR);
	for (int id = 0; id < 8; id++)
		expect(stuck->send_cq, id, IBV_WC_WR_FLUSH_ERR);
	release_now(stuck);
	write_and_read_back(other);

	peer_continue(stopped);
	peer_finish(stopped);
}

static void destroying_does_not_wait_for_a_stopped_peer(void **state)
{
	struct end *end = peer_start(SETUP(.size = LARGE), stay_passive);
	struct peer *stopped = end->peer;

	peer_stop(stopped);
	post(end, .op = IBV_WR_SEND, .length = LARGE);
	release_now(end);
	peer_continue(stopped);
	peer_finish(stopped);
}

RUN_TESTS(TABLE(killed_with_work_outstanding, pendings), TEST(killed_while_idle),
	  TEST(killed_in_mid_stream), TEST(held_work_outlasts_a_killed_peer),
	  TEST(peer_that_execs_is_dead), TEST(child_does_not_keep_a_killed_peer_alive),
	  TEST(work_to_a_stopped_peer_waits), TEST(stopped_peer_holds_up_nothing_else),
	  TEST(destroying_does_not_wait_for_a_stopped_peer))
