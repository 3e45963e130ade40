/* Work that nobody answers fails once the retries are spent. */
#include "harness/harness.h"

static void expect_retries_exceeded(struct end *end)
{
	const struct work list[] = { { IBV_WR_RDMA_WRITE, 1, 8, .unsignaled = true },
				     { IBV_WR_SEND, 2 } };

	capture_messages();
	fill(end->buf, 8, 1);
	post_list(end, list, COUNT(list));
	expect(end->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	expect(end->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	expect_in_error(end);
	assert_int_equal(count_messages(""), 1);
}

static void wrong_queue_pair_number(struct pair p)
{
	p.a->remote.qpn ^= 0x800000;
}

static void wrong_address(struct pair p)
{
	require(LIDS);
	p.a->remote.lid = p.a->remote.lid % 0xbfff + 1;
}

static void wrong_sequence_number(struct pair p)
{
	p.b->remote.psn = (p.b->remote.psn - 1000) & 0xffffff;
}

static const struct mistake {
	const char *name;
	void (*make)(struct pair);
} mistakes[] = {
	{ "QPN", wrong_queue_pair_number },
	{ "LID", wrong_address },
	{ "PSN", wrong_sequence_number },
};

static void connected_with_the_wrong(void **state)
{
	const struct mistake *row = *state;
	struct pair p = pair_unconnected(SETUP(.timeout = SHORT_TIMEOUT));

	row->make(p);
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	expect_retries_exceeded(p.a);
	assert_zero(p.b->buf, 8);
	assert_int_equal(qp_state(p.b), IBV_QPS_RTS);
}

static const struct absence {
	const char *name;
	enum ibv_qp_state reached, now;
} absences[] = {
	{ "never left RESET", IBV_QPS_RESET, IBV_QPS_RESET },
	{ "in INIT", IBV_QPS_INIT, IBV_QPS_INIT },
	{ "in ERR", IBV_QPS_RTS, IBV_QPS_ERR },
	{ "reset", IBV_QPS_RTS, IBV_QPS_RESET },
	{ "destroyed", IBV_QPS_RTS, IBV_QPS_UNKNOWN },
};

static void peer_is(void **state)
{
	const struct absence *row = *state;
	struct pair p = pair_unconnected(SETUP(.timeout = SHORT_TIMEOUT));

	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, row->reached);
	if (row->now == IBV_QPS_UNKNOWN)
		destroy_qp(p.b);
	else if (row->now != row->reached)
		move_to(p.b, row->now);
	expect_retries_exceeded(p.a);
	assert_zero(p.b->buf, 8);
}

static void peer_fails_while_a_send_waits_for_its_receive(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(SETUP(.timeout = SHORT_TIMEOUT));

	post(p.a, .op = IBV_WR_SEND);
	sleep_ms(WATCH_MS);
	move_to(p.b, IBV_QPS_ERR);
	expect(p.a->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
}

static void peer_becomes_ready_within_the_retries(void **state)
{
	/* Seven tries of a quarter of a second. */
	struct pair p = pair_unconnected(SETUP(.timeout = 16));

	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_INIT);
	fill(p.a->buf, 5000, 1);
	post_recv(p.b, .length = 5000);
	post(p.a, .op = IBV_WR_SEND, .length = 5000);
	expect_none(p.a->send_cq);
	bring_up(p.b, IBV_QPS_RTR);
	expect_ok(p.a->send_cq, 0);
	expect_ok(p.b->recv_cq, 0);
	assert_filled(p.b->buf, 5000, 1);
}

static void timeout_zero_waits_for_ever(void **state)
{
	struct pair p = pair_unconnected(SETUP(.timeout = 0, .retry_cnt = 0));

	bring_up(p.a, IBV_QPS_RTS);
	post(p.a, .op = IBV_WR_SEND);
	expect_none(p.a->send_cq);
	move_to(p.a, IBV_QPS_ERR);
	expect(p.a->send_cq, 0, IBV_WC_WR_FLUSH_ERR);
}

/* Whatever the first had sent before it failed is refused, and that is nothing to the second. */
static void a_failed_queue_pair_does_not_disturb_its_neighbour(void **state)
{
	struct pair failing = pair_unconnected(DEFAULTS);
	struct pair sound = pair_open(DEFAULTS);
	struct ibv_mr wrong = *failing.a->mr;

	capture_messages();
	exchange(sound.a, sound.b);
	bring_up(failing.a, IBV_QPS_RTS);
	wrong.lkey ^= 1;
	post_recv(sound.b, .id = 1);
	post(failing.a, .op = IBV_WR_SEND, .length = 8, .local = &wrong);
	post(sound.a, .op = IBV_WR_SEND, .id = 2);
	expect(failing.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
	expect_ok(sound.b->recv_cq, 1);
	expect_ok(sound.a->send_cq, 2);
}

RUN_TESTS(TABLE(connected_with_the_wrong, mistakes), TABLE(peer_is, absences),
	  TEST(peer_fails_while_a_send_waits_for_its_receive),
	  TEST(peer_becomes_ready_within_the_retries), TEST(timeout_zero_waits_for_ever),
	  TEST(a_failed_queue_pair_does_not_disturb_its_neighbour))
