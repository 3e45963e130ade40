/* The queue pair's state machine, with the attribute masks of Linux's table. */
#include "harness/harness.h"

#define ALTERNATE_PATH (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define ALL_ATTRIBUTES ((IBV_QP_DEST_QPN << 1) - 1)

static const struct step {
	const char *name;
	enum ibv_qp_type type;
	enum ibv_qp_state to;
	int optional;
} steps[] = {
	{ "RC to INIT", IBV_QPT_RC, IBV_QPS_INIT },
	{ "RC to RTR", IBV_QPT_RC, IBV_QPS_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX },
	{ "RC to RTS", IBV_QPT_RC, IBV_QPS_RTS,
	  IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER },
	{ "UC to INIT", IBV_QPT_UC, IBV_QPS_INIT },
	{ "UC to RTR", IBV_QPT_UC, IBV_QPS_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX },
	{ "UC to RTS", IBV_QPT_UC, IBV_QPS_RTS, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS },
	{ "UD to INIT", IBV_QPT_UD, IBV_QPS_INIT },
	{ "UD to RTR", IBV_QPT_UD, IBV_QPS_RTR, IBV_QP_PKEY_INDEX | IBV_QP_QKEY },
	{ "UD to RTS", IBV_QPT_UD, IBV_QPS_RTS, IBV_QP_CUR_STATE | IBV_QP_QKEY },
};

static void assert_refused(struct end *end, struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state before = qp_state(end);
	int error = ibv_modify_qp(end->qp, attr, mask);

	if (error != EINVAL)
		fail_msg("state %d to %d with mask %#x gave %d", before, attr->qp_state, mask,
			 error);
	assert_int_equal(qp_state(end), before);
}

static void masks(void **state)
{
	const struct step *row = *state;
	struct end *end = pair_unconnected(SETUP(.type = row->type)).a;
	struct ibv_qp_attr attr;
	int required = step_attr(end, row->to, &attr);

	attr.cur_qp_state = row->to - 1;
	bring_up(end, attr.cur_qp_state);
	/* Each wrong mask lacks one required attribute, or has one that is forbidden. */
	for (int bit = IBV_QP_STATE << 1; bit & ALL_ATTRIBUTES; bit <<= 1)
		if (!(bit & (row->optional | ALTERNATE_PATH)))
			assert_refused(end, &attr, required ^ bit);
	assert_ok(ibv_modify_qp(end->qp, &attr, required | row->optional));
	assert_int_equal(qp_state(end), row->to);
	assert_int_equal(end->qp->state, row->to);
}

static void steps_cannot_be_skipped_or_undone(void **state)
{
	struct end *end = pair_unconnected(DEFAULTS).a;
	struct ibv_qp_attr attr;

	for (enum ibv_qp_state from = IBV_QPS_RESET; from <= IBV_QPS_RTS; from++) {
		bring_up(end, from);
		for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++)
			if (to != from + 1 && !(to == from && to == IBV_QPS_INIT))
				assert_refused(end, &attr, step_attr(end, to, &attr));
		assert_refused(end, &(struct ibv_qp_attr){ IBV_QPS_SQE }, IBV_QP_STATE);
		assert_refused(end, &(struct ibv_qp_attr){ IBV_QPS_UNKNOWN }, IBV_QP_STATE);
		if (from != IBV_QPS_RTS)
			assert_refused(end, &(struct ibv_qp_attr){ IBV_QPS_SQD }, IBV_QP_STATE);
	}
	move_to(end, IBV_QPS_ERR);
	for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++)
		assert_refused(end, &attr, step_attr(end, to, &attr));
}

static void error_and_reset_are_always_in_reach(void **state)
{
	struct end *end = pair_unconnected(DEFAULTS).a;

	for (enum ibv_qp_state from = IBV_QPS_INIT; from <= IBV_QPS_RTS; from++) {
		bring_up(end, from);
		move_to(end, IBV_QPS_RESET);
		move_to(end, IBV_QPS_RESET);
		bring_up(end, from);
		move_to(end, IBV_QPS_ERR);
		move_to(end, IBV_QPS_ERR);
		assert_int_equal(qp_state(end), IBV_QPS_ERR);
		move_to(end, IBV_QPS_RESET);
		assert_int_equal(qp_state(end), IBV_QPS_RESET);
	}
}

#define REFUSE(end, to, member, value)                                                             \
	do {                                                                                       \
		struct ibv_qp_attr attr;                                                           \
		int mask = step_attr(end, to, &attr);                                              \
		attr.member = value;                                                               \
		assert_int_equal(ibv_modify_qp(end->qp, &attr, mask), EINVAL);                     \
	} while (0)

static void bad_values_leave_the_queue_pair_usable(void **state)
{
	struct pair p = pair_unconnected(DEFAULTS);
	struct ibv_device_attr limits = device_limits(p.a->context);

	REFUSE(p.a, IBV_QPS_INIT, port_num, 0);
	REFUSE(p.a, IBV_QPS_INIT, port_num, 2);
	REFUSE(p.a, IBV_QPS_INIT, pkey_index, limits.max_pkeys);
	bring_up(p.a, IBV_QPS_INIT);
	REFUSE(p.a, IBV_QPS_RTR, path_mtu, 0);
	REFUSE(p.a, IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
	REFUSE(p.a, IBV_QPS_RTR, ah_attr.port_num, 2);
	REFUSE(p.a, IBV_QPS_RTR, max_dest_rd_atomic, limits.max_qp_rd_atom + 1);
	if (!has(LIDS))
		REFUSE(p.a, IBV_QPS_RTR, ah_attr.is_global, 0);
	bring_up(p.a, IBV_QPS_RTR);
	REFUSE(p.a, IBV_QPS_RTS, max_rd_atomic, limits.max_qp_init_rd_atom + 1);
	REFUSE(p.a, IBV_QPS_RTS, timeout, 32);
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	exchange(p.a, p.b);
}

static void query_returns_what_was_set(void **state)
{
	require(MANUAL_CONNECT);

	struct end *end = pair_open(SETUP(.rnr_retry = 3, .signal_all = true)).a;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr set, got;

	step_attr(end, IBV_QPS_RTS, &set);
	assert_ok(ibv_query_qp(end->qp, &got, ALL_ATTRIBUTES, &init));
#define SAME(member) assert_int_equal(got.member, set.member)
	SAME(qp_state);
	SAME(port_num);
	SAME(qp_access_flags);
	SAME(path_mtu);
	SAME(dest_qp_num);
	SAME(ah_attr.dlid);
	SAME(rq_psn);
	SAME(sq_psn);
	SAME(max_rd_atomic);
	SAME(max_dest_rd_atomic);
	SAME(min_rnr_timer);
	SAME(timeout);
	SAME(retry_cnt);
	SAME(rnr_retry);
	assert_ptr_equal(init.send_cq, end->send_cq);
	assert_ptr_equal(init.recv_cq, end->recv_cq);
	assert_ptr_equal(init.qp_context, end);
	assert_int_equal(init.qp_type, IBV_QPT_RC);
	assert_true(init.sq_sig_all);
	assert_true(init.cap.max_send_wr >= end->setup.depth);
	assert_int_equal(got.cap.max_send_wr, init.cap.max_send_wr);
}

static void posting_too_early_is_refused(void **state)
{
	struct pair p = pair_unconnected(DEFAULTS);

	assert_int_equal(try_post_recv(p.b, .id = 1), EINVAL);
	for (enum ibv_qp_state at = IBV_QPS_RESET; at < IBV_QPS_RTS; at++) {
		bring_up(p.a, at);
		assert_int_equal(try_post(p.a, .op = IBV_WR_SEND, .id = 1), EINVAL);
	}
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_INIT);
	post_recv(p.b, .id = 2);
	bring_up(p.b, IBV_QPS_RTR);
	post(p.a, .op = IBV_WR_SEND, .id = 2);
	expect_ok(p.a->send_cq, 2);
	expect_ok(p.b->recv_cq, 2);
}

static void first_message_in_rtr_raises_an_event(void **state)
{
	struct pair p = pair_unconnected(DEFAULTS);

	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTR);
	write_and_read_back(p.a);
	expect_event(p.b, IBV_EVENT_COMM_EST, p.b->qp);
	assert_false(take_event(p.b->context, IBV_EVENT_COMM_EST, p.b->qp));
}

static void global_route_works_too(void **state)
{
	struct pair p = pair_unconnected(DEFAULTS);
	struct ibv_qp_attr attr;
	int mask = step_attr(p.a, IBV_QPS_RTR, &attr);

	bring_up(p.a, IBV_QPS_INIT);
	attr.ah_attr.is_global = 1;
	attr.ah_attr.grh.sgid_index = 255;
	assert_int_not_equal(ibv_modify_qp(p.a->qp, &attr, mask), 0);
	attr.ah_attr.grh.sgid_index = profile.gid_index;
	assert_ok(ibv_modify_qp(p.a->qp, &attr, mask));
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	exchange(p.a, p.b);
}

static void rights_change_on_a_live_queue_pair(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(DEFAULTS);
	struct ibv_qp_attr attr = { .qp_access_flags = IBV_ACCESS_REMOTE_READ, .min_rnr_timer = 1 };

	write_and_read_back(p.a);
	assert_ok(ibv_modify_qp(p.b->qp, &attr, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER));
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8);
	expect(p.a->send_cq, 0, IBV_WC_REM_INV_REQ_ERR);
}

static void reset_discards_work_and_allows_reuse(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(DEFAULTS);

	for (int round = 0; round < 3; round++) {
		exchange(p.a, p.b);
		post_recv(p.a, .id = 1);
		post(p.a, .op = IBV_WR_SEND, .id = 2);
		if (round == 1)
			move_to(p.a, IBV_QPS_ERR);
		move_to(p.a, IBV_QPS_RESET);
		move_to(p.b, IBV_QPS_RESET);
		expect_none(p.a->send_cq);
		expect_none(p.a->recv_cq);

		p.b->remote.psn = p.a->self.psn = 1000 * (round + 1);
		bring_up(p.a, IBV_QPS_RTS);
		bring_up(p.b, IBV_QPS_RTS);
		exchange(p.b, p.a);
	}
}

static void reset_queue_pair_connects_to_another(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(DEFAULTS);
	struct end *other = end_open(DEFAULTS);

	exchange(p.a, p.b);
	move_to(p.a, IBV_QPS_RESET);
	p.a->remote = other->self;
	other->remote = p.a->self;
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(other, IBV_QPS_RTS);
	exchange(p.a, other);
	exchange(other, p.a);
}

static void drained_send_queue_holds_new_work(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(DEFAULTS);
	struct ibv_qp_attr drain = { IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	exchange(p.a, p.b);
	assert_ok(ibv_modify_qp(p.a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	expect_event(p.a, IBV_EVENT_SQ_DRAINED, p.a->qp);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	exchange(p.b, p.a);
	expect_none(p.a->send_cq);
	move_to(p.a, IBV_QPS_RTS);
	expect_ok(p.a->send_cq, 1);
}

RUN_TESTS(TABLE(masks, steps), TEST(steps_cannot_be_skipped_or_undone),
	  TEST(error_and_reset_are_always_in_reach), TEST(bad_values_leave_the_queue_pair_usable),
	  TEST(query_returns_what_was_set), TEST(posting_too_early_is_refused),
	  TEST(first_message_in_rtr_raises_an_event), TEST(global_route_works_too),
	  TEST(rights_change_on_a_live_queue_pair), TEST(reset_discards_work_and_allows_reuse),
	  TEST(reset_queue_pair_connects_to_another), TEST(drained_send_queue_holds_new_work))
