/* The ibv_wr_* calls and extended completion queues. */
#include <endian.h>
#include <pthread.h>
#include <time.h>

#include "harness/harness.h"

#define BASIC_OPS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ)
#define BUILDING SETUP(.send_ops = BASIC_OPS)
#define TIMES (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
#define THREAD_ROUNDS 500

static struct ibv_qp_ex *start(const struct end *end)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);

	assert_non_null(qp);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static void set_buffer(const struct end *end, size_t offset, uint32_t length)
{
	ibv_wr_set_sge(ibv_qp_to_qp_ex(end->qp), end->mr->lkey, (uintptr_t)end->buf + offset,
		       length);
}

static void build_write(const struct end *end, uint64_t id)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);

	qp->wr_id = id;
	ibv_wr_rdma_write(qp, end->remote.mr.rkey, (uintptr_t)end->remote.mr.addr);
	set_buffer(end, 0, 100);
}

static void a_batch_goes_in_order(void **state)
{
	struct pair p = pair_open(BUILDING);
	struct ibv_sge halves[] = { sge_of(p.a->mr, 1000, 30), sge_of(p.a->mr, 1030, 70) };
	char text[] = "inline";
	struct ibv_data_buf pieces[] = { { text, 2 }, { text + 2, 5 } };

	fill(p.a->buf, 100, 1);
	post_recv(p.b, .id = 9, .offset = 200, .length = 64);
	struct ibv_qp_ex *qp = start(p.a);

	build_write(p.a, 1);
	qp->wr_id = 2;
	ibv_wr_rdma_read(qp, p.b->mr->rkey, (uintptr_t)p.b->buf);
	if (device_limits(p.a->context).max_sge_rd > 1)
		ibv_wr_set_sge_list(qp, COUNT(halves), halves);
	else
		set_buffer(p.a, 1000, 100);
	qp->wr_id = 3;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data_list(qp, COUNT(pieces), pieces);
	text[0] = 'X';
	/* Other verbs may be called meanwhile, and nothing has gone yet. */
	expect_none(p.a->send_cq);
	assert_ok(ibv_wr_complete(qp));

	assert_int_equal(expect_ok(p.a->send_cq, 1).opcode, IBV_WC_RDMA_WRITE);
	assert_int_equal(expect_ok(p.a->send_cq, 2).opcode, IBV_WC_RDMA_READ);
	assert_int_equal(expect_ok(p.a->send_cq, 3).opcode, IBV_WC_SEND);
	assert_int_equal(expect_ok(p.b->recv_cq, 9).byte_len, sizeof(text));
	assert_string_equal(p.b->buf + 200, "inline");
	assert_filled(p.a->buf + 1000, 100, 1);
	exchange(p.a, p.b);
}

static void atomics_and_immediates(void **state)
{
	require(ATOMICS | IMMEDIATES);

	struct pair p = pair_open(SETUP(.send_ops = IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
						    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
						    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM));
	const uint64_t *fetched = (void *)p.a->buf;

	post_recv(p.b, .id = 9);
	struct ibv_qp_ex *qp = start(p.a);

	ibv_wr_atomic_fetch_add(qp, p.b->mr->rkey, (uintptr_t)p.b->buf, 5);
	set_buffer(p.a, 0, 8);
	ibv_wr_atomic_cmp_swp(qp, p.b->mr->rkey, (uintptr_t)p.b->buf, 5, 7);
	set_buffer(p.a, 8, 8);
	ibv_wr_rdma_write_imm(qp, 0, 0, htobe32(42));
	assert_ok(ibv_wr_complete(qp));
	for (int i = 0; i < 3; i++)
		expect_ok(p.a->send_cq, 0);
	assert_int_equal(be32toh(expect_ok(p.b->recv_cq, 9).imm_data), 42);
	assert_int_equal(fetched[1], 5);
	assert_int_equal(*(uint64_t *)(void *)p.b->buf, 7);
}

static void a_datagram_needs_its_address(void **state)
{
	struct pair p = pair_open(SETUP(.type = IBV_QPT_UD, .send_ops = IBV_QP_EX_WITH_SEND));
	struct ibv_ah_attr path = path_to(&p.a->remote);
	struct ibv_ah *ah = ibv_create_ah(p.a->pd, &path);

	post_recv(p.b, .id = 9, .length = 100);
	struct ibv_qp_ex *qp = start(p.a);

	ibv_wr_send(qp);
	assert_int_equal(ibv_wr_complete(qp), EINVAL);
	ibv_wr_send(start(p.a));
	ibv_wr_set_ud_addr(qp, ah, p.b->qp->qp_num, QKEY);
	set_buffer(p.a, 0, 10);
	assert_ok(ibv_wr_complete(qp));
	expect_ok(p.a->send_cq, 0);
	assert_int_equal(expect_ok(p.b->recv_cq, 9).byte_len, sizeof(struct ibv_grh) + 10);
	assert_ok(ibv_destroy_ah(ah));
}

static void a_spoilt_batch_posts_nothing(void **state)
{
	struct pair p = pair_open(BUILDING);
	struct ibv_sge many[5] = { 0 };

	fill(p.a->buf, 100, 1);
	struct ibv_qp_ex *qp = start(p.a);

	build_write(p.a, 1);
	ibv_wr_abort(qp);

	start(p.a);
	for (uint32_t i = 0; i <= p.a->setup.depth; i++)
		build_write(p.a, 2);
	assert_int_equal(ibv_wr_complete(qp), ENOMEM);

	start(p.a);
	build_write(p.a, 3);
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, p.a->buf, 2 * KIB);
	assert_int_equal(ibv_wr_complete(qp), EINVAL);

	ibv_wr_send(start(p.a));
	ibv_wr_set_sge_list(qp, COUNT(many), many);
	assert_int_equal(ibv_wr_complete(qp), EINVAL);

	ibv_wr_send_imm(start(p.a), 0);
	assert_int_equal(ibv_wr_complete(qp), EINVAL);

	expect_none(p.a->send_cq);
	assert_zero(p.b->buf, 100);
	exchange(p.a, p.b);
}

static void only_what_is_offered_can_be_asked_for(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_cq_init_attr_ex cq = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_TM_INFO };
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = end->send_cq,
		.recv_cq = end->recv_cq,
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = end->pd,
		.send_ops_flags = IBV_QP_EX_WITH_TSO,
	};

	assert_null(ibv_qp_to_qp_ex(end->qp));
	assert_null_errno(ibv_create_qp_ex(end->context, &qp), EOPNOTSUPP);
	assert_null_errno(ibv_create_cq_ex(end->context, &cq), EOPNOTSUPP);
}

static struct ibv_cq_ex *start_polling(struct ibv_cq *plain)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain;

	await(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == 0);
	return cq;
}

static uint64_t device_clock(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	assert_ok(ibv_query_rt_values_ex(context, &values));
	return values.raw_clock.tv_nsec;
}

static void completions_carry_the_time_at_which_they_were_made(void **state)
{
	struct pair p = pair_open(SETUP(.wc_flags = IBV_WC_STANDARD_FLAGS | TIMES));
	uint64_t before = device_clock(p.b->context);
	time_t wall_before = time(NULL);

	post_recv(p.b, .id = 1, .length = 10);
	post_recv(p.b, .id = 2, .length = 10);
	assert_ok(ibv_req_notify_cq(p.b->recv_cq, 0));
	post(p.a, .op = IBV_WR_SEND, .length = 7);
	assert_true(readable(p.b->channel->fd, DEADLINE_MS));
	assert_ok(ibv_resize_cq(p.b->recv_cq, 100));
	uint64_t between = device_clock(p.b->context);
	struct ibv_cq_ex *cq = start_polling(p.b->recv_cq);

	assert_int_equal(cq->wr_id, 1);
	assert_int_equal(cq->status, IBV_WC_SUCCESS);
	assert_int_equal(ibv_wc_read_opcode(cq), IBV_WC_RECV);
	assert_int_equal(ibv_wc_read_byte_len(cq), 7);
	assert_int_equal(ibv_wc_read_qp_num(cq), p.b->qp->qp_num);
	assert_in_range(ibv_wc_read_completion_ts(cq), before, between);
	assert_in_range(ibv_wc_read_completion_wallclock_ns(cq) / 1000000000, wall_before - 1,
			time(NULL) + 1);
	assert_int_equal(ibv_next_poll(cq), ENOENT);
	post(p.a, .op = IBV_WR_SEND);
	await(ibv_next_poll(cq) == 0);
	assert_int_equal(cq->wr_id, 2);
	assert_in_range(ibv_wc_read_completion_ts(cq), between, device_clock(p.b->context));
	ibv_end_poll(cq);
	assert_int_equal(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }), ENOENT);
}

static void an_ignored_overrun_loses_the_oldest(void **state)
{
	require(PROMPT_ERRORS);

	struct end *end = end_open(DEFAULTS);
	struct ibv_cq_init_attr_ex attr = { .cqe = 3,
					    .comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
					    .flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN };

	destroy_qp(end);
	assert_ok(ibv_destroy_cq(end->recv_cq));
	end->recv_cq = ibv_cq_ex_to_cq(ibv_create_cq_ex(end->context, &attr));
	struct ibv_qp_init_attr init = qp_init_attr(end);

	end->qp = ibv_create_qp(end->pd, &init);
	move_to(end, IBV_QPS_ERR);
	for (int id = 0; id < end->recv_cq->cqe + 2; id++)
		post_recv(end, .id = id);
	expect(end->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
	assert_false(take_event(end->context, IBV_EVENT_CQ_ERR, end->recv_cq));
}

static void *post_pairs_and_poll(void *argument)
{
	const struct end *end = argument;

	for (uint64_t round = 0; round < THREAD_ROUNDS; round++) {
		struct ibv_qp_ex *qp = start(end);

		build_write(end, 1);
		sched_yield();
		build_write(end, 2);
		assert_ok(ibv_wr_complete(qp));

		struct ibv_cq_ex *cq = start_polling(end->send_cq);

		assert_int_equal(cq->wr_id, 1);
		await(ibv_next_poll(cq) == 0);
		assert_int_equal(cq->wr_id, 2);
		ibv_end_poll(cq);
	}
	return NULL;
}

static void batches_of_threads_do_not_mix(void **state)
{
	struct pair p = pair_open(SETUP(.send_ops = BASIC_OPS, .wc_flags = IBV_WC_STANDARD_FLAGS));
	pthread_t other;

	assert_ok(pthread_create(&other, NULL, post_pairs_and_poll, p.a));
	post_pairs_and_poll(p.a);
	assert_ok(pthread_join(other, NULL));
}

static void use_inherited(struct peer *parent, const void *arg)
{
	const struct end *end = arg;
	struct ibv_qp_ex *qp = start(end);

	build_write(end, 1);
	assert_int_equal(ibv_wr_complete(qp), EIO);
	assert_int_equal(ibv_start_poll((struct ibv_cq_ex *)end->send_cq, NULL), EIO);
}

static void a_forked_child_is_refused(void **state)
{
	struct pair p = pair_open(SETUP(.send_ops = BASIC_OPS, .wc_flags = IBV_WC_STANDARD_FLAGS));

	capture_messages();
	peer_join(peer_fork(use_inherited, p.a));
	exchange(p.a, p.b);
}

RUN_TESTS(TEST(a_batch_goes_in_order), TEST(atomics_and_immediates),
	  TEST(a_datagram_needs_its_address), TEST(a_spoilt_batch_posts_nothing),
	  TEST(only_what_is_offered_can_be_asked_for),
	  TEST(completions_carry_the_time_at_which_they_were_made),
	  TEST(an_ignored_overrun_loses_the_oldest), TEST(batches_of_threads_do_not_mix),
	  TEST(a_forked_child_is_refused))
