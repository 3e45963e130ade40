/* Completion queues: batches, sharing, resizing and overrun. */
#include "harness/harness.h"

static void post_writes(struct end *end, int first, int count)
{
	for (int id = first; id < first + count; id++)
		post(end, .op = IBV_WR_RDMA_WRITE, .id = id);
}

/* Returns once all the work posted on `a` has completed, without polling its send CQ. */
static void settle(struct pair p)
{
	post_recv(p.b, .id = 0);
	post(p.a, .op = IBV_WR_SEND, .unsignaled = true);
	expect_ok(p.b->recv_cq, 0);
	exchange(p.b, p.a);
}

static void poll_returns_no_more_than_asked(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_wc wc[4];

	post_writes(p.a, 0, 10);
	settle(p);
	assert_int_equal(ibv_poll_cq(p.a->send_cq, 0, wc), 0);
	for (int id = 0, count; id < 10; id += count) {
		await((count = ibv_poll_cq(p.a->send_cq, COUNT(wc), wc)) != 0);
		assert_in_range(count, 1, COUNT(wc));
		for (int i = 0; i < count; i++)
			assert_int_equal(wc[i].wr_id, id + i);
	}
	expect_none(p.a->send_cq);
}

static void holds_as_many_as_it_says(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 256, .cq_size = 5));
	int size = p.a->send_cq->cqe;

	post_writes(p.a, 0, size);
	settle(p);
	for (int id = 0; id < size; id++)
		expect_ok(p.a->send_cq, id);
	assert_false(readable(p.a->context->async_fd, 0));
}

static void expect_overrun(struct end *end, struct ibv_cq *cq)
{
	expect_event(end, IBV_EVENT_CQ_ERR, cq);
	expect_event(end, IBV_EVENT_QP_FATAL, end->qp);
	assert_int_equal(qp_state(end), IBV_QPS_ERR);
	assert_false(take_event(end->context, IBV_EVENT_CQ_ERR, cq));
	assert_true(count_messages("overrun") >= 1);
}

static void overrun_by_sends(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 256, .cq_size = 4));

	capture_messages();
	post_writes(p.a, 0, p.a->send_cq->cqe + 1);
	expect_overrun(p.a, p.a->send_cq);
}

static void overrun_by_receives(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 256, .cq_size = 4));

	capture_messages();
	for (int id = 0; id <= p.b->recv_cq->cqe; id++) {
		post_recv(p.b, .id = id);
		post(p.a, .op = IBV_WR_SEND, .unsignaled = true);
	}
	expect_overrun(p.b, p.b->recv_cq);
}

static void resize_keeps_the_entries(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 256, .cq_size = 8));
	struct ibv_cq *cq = p.a->send_cq;

	/* Leaves eight entries that wrap around the end of the ring. */
	post_writes(p.a, 0, 5);
	for (int id = 0; id < 5; id++)
		expect_ok(cq, id);
	post_writes(p.a, 0, 8);
	settle(p);

	assert_int_equal(ibv_resize_cq(cq, 1), EINVAL);
	assert_int_equal(ibv_resize_cq(cq, 0), EINVAL);
	assert_int_equal(ibv_resize_cq(cq, device_limits(cq->context).max_cqe + 1), EINVAL);
	assert_ok(ibv_resize_cq(cq, 100));
	assert_true(cq->cqe >= 100);
	post_writes(p.a, 8, 92);
	settle(p);
	for (int id = 0; id < 100; id++)
		expect_ok(cq, id);
	assert_ok(ibv_resize_cq(cq, 2));
	exchange(p.a, p.b);
}

static void destroy_sibling(void *qp)
{
	assert_ok(ibv_destroy_qp(qp));
}

static const struct removal {
	const char *name;
	bool destroy;
} removals[] = { { "destroyed", true }, { "reset", false } };

static void only_its_own_completions_leave_with_a_queue_pair(void **state)
{
	const struct removal *row = *state;
	struct end *end = pair_unconnected(DEFAULTS).a, sibling = *end;
	struct ibv_qp_init_attr init = qp_init_attr(end);

	sibling.qp = ibv_create_qp(end->pd, &init);
	defer(destroy_sibling, sibling.qp);
	for (int id = 0; id < 8; id++) {
		struct end *turn = id % 2 ? &sibling : end;

		bring_up(turn, IBV_QPS_INIT);
		move_to(turn, IBV_QPS_ERR);
		post_recv(turn, .id = id);
	}
	if (row->destroy)
		destroy_qp(end);
	else
		move_to(end, IBV_QPS_RESET);
	for (int id = 1; id < 8; id += 2)
		assert_int_equal(expect(end->recv_cq, id, IBV_WC_WR_FLUSH_ERR).qp_num,
				 sibling.qp->qp_num);
	expect_none(end->recv_cq);
}

RUN_TESTS(TEST(poll_returns_no_more_than_asked), TEST(holds_as_many_as_it_says),
	  TEST(overrun_by_sends), TEST(overrun_by_receives), TEST(resize_keeps_the_entries),
	  TABLE(only_its_own_completions_leave_with_a_queue_pair, removals))
