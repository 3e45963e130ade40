/* Shared receive queues. */
#include "harness/harness.h"

#define SHARING SETUP(.srq = true)

static void destroy_sibling(void *object)
{
	struct end *sibling = object;

	destroy_qp(sibling);
	free(sibling);
}

/* A second connection from a fresh end, to a new queue pair on the first one's SRQ and CQs. */
static struct pair second_connection(const struct end *shared)
{
	require(MANUAL_CONNECT);

	struct pair p = { end_open(DEFAULTS), malloc(sizeof(*p.b)) };
	struct ibv_qp_init_attr init = qp_init_attr(shared);

	*p.b = *shared;
	p.b->qp = ibv_create_qp(shared->pd, &init);
	assert_non_null(p.b->qp);
	defer(destroy_sibling, p.b);
	p.b->self.qpn = p.b->qp->qp_num;
	p.a->remote = p.b->self;
	p.b->remote = p.a->self;
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	return p;
}

static void send_into(struct pair p, uint64_t id)
{
	post(p.a, .op = IBV_WR_SEND);
	expect_ok(p.a->send_cq, 0);
	assert_int_equal(expect_ok(p.b->recv_cq, id).qp_num, p.b->qp->qp_num);
}

static void queue_pairs_take_receives_in_turn(void **state)
{
	struct pair first = pair_open_each(DEFAULTS, SHARING), second = second_connection(first.b);

	for (int id = 0; id < 6; id++)
		post_recv(first.b, .id = id);
	for (int id = 0; id < 6; id++)
		send_into(id % 3 ? first : second, id);
	exchange(second.a, second.b);
}

static void send_waits_for_a_shared_receive(void **state)
{
	require(RNR_RETRY);

	struct pair p = pair_open_each(DEFAULTS, SHARING);

	post(p.a, .op = IBV_WR_SEND);
	expect_none(p.a->send_cq);
	post_recv(p.b, .id = 1);
	expect_ok(p.a->send_cq, 0);
	expect_ok(p.b->recv_cq, 1);
}

static void limit_event_fires_once(void **state)
{
	struct pair p = pair_open_each(DEFAULTS, SHARING);
	struct ibv_srq_attr attr = { .srq_limit = 3 };

	for (int id = 0; id < 4; id++)
		post_recv(p.b, .id = id);
	assert_ok(ibv_modify_srq(p.b->srq, &attr, IBV_SRQ_LIMIT));
	send_into(p, 0);
	assert_false(take_event(p.b->context, IBV_EVENT_SRQ_LIMIT_REACHED, p.b->srq));
	send_into(p, 1);
	expect_event(p.b, IBV_EVENT_SRQ_LIMIT_REACHED, p.b->srq);
	send_into(p, 2);
	assert_false(take_event(p.b->context, IBV_EVENT_SRQ_LIMIT_REACHED, p.b->srq));
	assert_ok(ibv_query_srq(p.b->srq, &attr));
	assert_int_equal(attr.srq_limit, 0);
}

static void error_raises_last_wqe_and_leaves_the_receives(void **state)
{
	struct pair first = pair_open_each(DEFAULTS, SHARING), second = second_connection(first.b);

	post_recv(first.b, .id = 1);
	move_to(first.b, IBV_QPS_ERR);
	expect_event(first.b, IBV_EVENT_QP_LAST_WQE_REACHED, first.b->qp);
	expect_none(first.b->recv_cq);
	send_into(second, 1);
}

static void limits_and_misuse(void **state)
{
	struct end *end = pair_open_each(DEFAULTS, SHARING).b;
	struct ibv_device_attr limits = device_limits(end->context);
	struct ibv_srq_init_attr deep = { .attr = { limits.max_srq_wr + 1, 1 } };
	struct ibv_srq_init_attr wide = { .attr = { 1, limits.max_srq_sge + 1 } };
	struct ibv_recv_wr own = { 0 }, *bad;
	struct ibv_srq_attr attr;

	assert_null_errno(ibv_create_srq(end->pd, &deep), EINVAL);
	assert_null_errno(ibv_create_srq(end->pd, &wide), EINVAL);
	assert_int_equal(ibv_destroy_srq(end->srq), EBUSY);
	assert_int_equal(ibv_post_recv(end->qp, &own, &bad), EINVAL);

	assert_ok(ibv_query_srq(end->srq, &attr));
	for (uint32_t id = 0; id < attr.max_wr; id++)
		post_recv(end, .id = id);
	assert_int_equal(try_post_recv(end, .id = 0), ENOMEM);
	attr.srq_limit = attr.max_wr + 1;
	assert_int_equal(ibv_modify_srq(end->srq, &attr, IBV_SRQ_LIMIT), EINVAL);
}

static void resizing_keeps_the_receives_in_order(void **state)
{
	struct pair p = pair_open_each(DEFAULTS, SETUP(.srq = true, .depth = 4, .cq_size = 16));
	struct ibv_srq_attr attr = { .max_wr = 3 };

	for (int id = 0; id < 7; id++) {
		post_recv(p.b, .id = id);
		if (id < 3)
			send_into(p, id);
	}
	assert_int_equal(ibv_modify_srq(p.b->srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
	attr.max_wr = device_limits(p.b->context).max_srq_wr + 1;
	assert_int_equal(ibv_modify_srq(p.b->srq, &attr, IBV_SRQ_MAX_WR), EINVAL);
	attr.max_wr = 9;
	assert_ok(ibv_modify_srq(p.b->srq, &attr, IBV_SRQ_MAX_WR));
	for (int id = 7; id < 12; id++)
		post_recv(p.b, .id = id);
	assert_int_equal(try_post_recv(p.b, .id = 0), ENOMEM);
	for (int id = 3; id < 11; id++)
		send_into(p, id);
	attr.max_wr = 1;
	assert_ok(ibv_modify_srq(p.b->srq, &attr, IBV_SRQ_MAX_WR));
	assert_int_equal(try_post_recv(p.b, .id = 0), ENOMEM);
	send_into(p, 11);
}

RUN_TESTS(TEST(resizing_keeps_the_receives_in_order), TEST(queue_pairs_take_receives_in_turn),
	  TEST(send_waits_for_a_shared_receive), TEST(limit_event_fires_once),
	  TEST(error_raises_last_wqe_and_leaves_the_receives), TEST(limits_and_misuse))
