/* Work queues: their slots, what a post refuses, and which requests complete. */
#include "harness/harness.h"

#define DEPTH 8

static void send_slots_come_back_only_on_poll(void **state)
{
	struct pair p = pair_open(SETUP(.depth = DEPTH));

	for (int id = 0; id < DEPTH; id++) {
		post_recv(p.b, .id = id);
		post(p.a, .op = IBV_WR_SEND, .id = id, .unsignaled = id % 4 != 3);
	}
	for (int id = 0; id < DEPTH; id++)
		expect_ok(p.b->recv_cq, id);
	expect_none(p.a->recv_cq);
	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_WRITE), ENOMEM);

	/* One completion frees its own slot and those of the unsignaled requests before it. */
	expect_ok(p.a->send_cq, 3);
	for (int i = 0; i < 4; i++)
		post(p.a, .op = IBV_WR_RDMA_WRITE);
	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_WRITE), ENOMEM);
}

static void unsignaled_work_alone_fills_the_queue(void **state)
{
	struct pair p = pair_open(SETUP(.depth = DEPTH));

	for (int i = 0; i < DEPTH; i++)
		post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8, .unsignaled = true);
	expect_none(p.a->send_cq);
	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_WRITE), ENOMEM);
}

static void receive_slots_come_back_only_on_poll(void **state)
{
	struct pair p = pair_open(SETUP(.depth = DEPTH));

	for (int id = 0; id < DEPTH; id++)
		post_recv(p.b, .id = id);
	post(p.a, .op = IBV_WR_SEND);
	expect_ok(p.a->send_cq, 0);
	assert_int_equal(try_post_recv(p.b, .id = DEPTH), ENOMEM);
	expect_ok(p.b->recv_cq, 0);
	post_recv(p.b, .id = DEPTH);
}

static void list_is_posted_up_to_the_request_that_fails(void **state)
{
	struct pair p = pair_open(SETUP(.depth = DEPTH));
	struct ibv_send_wr sends[DEPTH + 2], *bad_send;
	struct ibv_recv_wr recvs[DEPTH + 2], *bad_recv;

	for (size_t i = 0; i < COUNT(sends); i++) {
		bool last = i + 1 == COUNT(sends);

		sends[i] =
			(struct ibv_send_wr){ i, last ? NULL : &sends[i + 1], .opcode = IBV_WR_SEND,
					      .send_flags = IBV_SEND_SIGNALED };
		recvs[i] = (struct ibv_recv_wr){ i, last ? NULL : &recvs[i + 1] };
	}
	assert_int_equal(ibv_post_recv(p.b->qp, recvs, &bad_recv), ENOMEM);
	assert_ptr_equal(bad_recv, &recvs[DEPTH]);
	assert_int_equal(ibv_post_send(p.a->qp, sends, &bad_send), ENOMEM);
	assert_ptr_equal(bad_send, &sends[DEPTH]);
	for (int id = 0; id < DEPTH; id++) {
		expect_ok(p.b->recv_cq, id);
		expect_ok(p.a->send_cq, id);
	}
	exchange(p.a, p.b);
}

static void bad_requests_leave_the_queue_pair_usable(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_sge sges[64] = { 0 };
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr granted;
	struct ibv_recv_wr *bad;
	struct request request;

	assert_ok(ibv_query_qp(p.a->qp, &granted, IBV_QP_CAP, &init));
	prepare(&request, p.a, WORK(.op = IBV_WR_SEND));
	request.wr.sg_list = sges;
	request.wr.num_sge = granted.cap.max_send_sge + 1;
	assert_int_equal(post_request(p.a, &request), EINVAL);
	request.wr.num_sge = -1;
	assert_int_equal(post_request(p.a, &request), EINVAL);

	struct ibv_recv_wr recv = { .sg_list = sges, .num_sge = granted.cap.max_recv_sge + 1 };

	assert_int_equal(ibv_post_recv(p.b->qp, &recv, &bad), EINVAL);
	assert_ptr_equal(bad, &recv);

	assert_int_equal(try_post(p.a, .op = IBV_WR_SEND, .flags = IBV_SEND_INLINE,
				  .length = granted.cap.max_inline_data + 1),
			 EINVAL);
	assert_int_equal(try_post(p.a, .op = 99), EINVAL);
	if (!has(IMMEDIATES))
		assert_int_equal(try_post(p.a, .op = IBV_WR_SEND_WITH_IMM), EINVAL);
	if (!has(ATOMICS))
		assert_int_equal(try_post(p.a, .op = IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8),
				 EINVAL);
	exchange(p.a, p.b);
}

static void signal_all_overrides_the_flag(void **state)
{
	struct pair p = pair_open(SETUP(.signal_all = true));

	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = 8, .unsignaled = true);
	expect_ok(p.a->send_cq, 1);
}

static void order_holds_over_many_laps_of_an_odd_queue(void **state)
{
	struct pair p = pair_open(SETUP(.depth = 5));

	for (uint64_t id = UINT64_MAX - 300; id < UINT64_MAX; id += 3) {
		for (int i = 0; i < 3; i++) {
			post_recv(p.b, .id = id + i, .length = 8);
			post(p.a, .op = IBV_WR_SEND, .id = id + i, .length = i);
		}
		for (int i = 0; i < 3; i++) {
			assert_int_equal(expect_ok(p.b->recv_cq, id + i).byte_len, i);
			expect_ok(p.a->send_cq, id + i);
		}
	}
}

static const struct waiter {
	const char *name;
	enum ibv_wr_opcode op;
	size_t length;
} waiters[] = {
	{ "small send", IBV_WR_SEND, 8 },
	{ "large send", IBV_WR_SEND, 3 * MIB },
	{ "write with imm", IBV_WR_RDMA_WRITE_WITH_IMM, 100 * KIB },
};

static void work_waits_for_a_receive(void **state)
{
	const struct waiter *row = *state;

	require(RNR_RETRY);

	struct pair p = pair_open(SETUP(.size = row->length + 8));

	fill(p.a->buf, row->length + 8, 1);
	post(p.a, .op = row->op, .id = 1, .length = row->length);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 2, .length = 8, .offset = row->length,
	     .remote_offset = row->length);
	expect_none(p.a->send_cq);
	assert_zero(p.b->buf + row->length, 8);

	post_recv(p.b, .length = row->length);
	assert_int_equal(expect_ok(p.b->recv_cq, 0).byte_len, row->length);
	expect_ok(p.a->send_cq, 1);
	expect_ok(p.a->send_cq, 2);
	assert_filled(p.b->buf, row->length + 8, 1);
}

static const struct patience {
	const char *name;
	uint8_t rnr_retry;
} patiences[] = { { "no retry", 0 }, { "one retry", 1 }, { "six retries", 6 } };

static void rnr_retries_run_out(void **state)
{
	const struct patience *row = *state;

	require(RNR_RETRY | MANUAL_CONNECT);
	capture_messages();

	struct pair p = pair_open(SETUP(.rnr_retry = row->rnr_retry));

	post_list(p.a, (struct work[]){ { IBV_WR_SEND, 1 }, { IBV_WR_RDMA_WRITE, 2 } }, 2);
	expect(p.a->send_cq, 1, IBV_WC_RNR_RETRY_EXC_ERR);
	expect(p.a->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	expect_in_error(p.a);
	assert_int_equal(qp_state(p.b), IBV_QPS_RTS);
	assert_int_equal(count_messages("receive"), 1);

	post_recv(p.b, .id = 3);
	expect_none(p.b->recv_cq);
}

static void receive_posted_within_finite_retries(void **state)
{
	require(RNR_RETRY);

	/* Timer code 31 is half a second, so the retries last three. */
	struct pair p = pair_open(SETUP(.rnr_retry = 6, .min_rnr_timer = 31));

	post(p.a, .op = IBV_WR_SEND);
	expect_none(p.a->send_cq);
	post_recv(p.b, .id = 0);
	expect_ok(p.a->send_cq, 0);
}

static void serve_two_connections(struct end *blocked)
{
	end_connect(blocked->peer, DEFAULTS);
	meet(blocked->peer);
	for (int id = 0; id < 4; id++) {
		post_recv(blocked, .id = id, .length = 2 * MIB);
		expect_ok(blocked->recv_cq, id);
	}
	assert_filled(blocked->buf, 2 * MIB, 1);
}

static void waiting_for_a_receive_blocks_no_other_queue_pair(void **state)
{
	require(RNR_RETRY);

	struct end *blocked = peer_start(SETUP(.size = 2 * MIB), serve_two_connections);
	struct end *other = end_connect(blocked->peer, DEFAULTS);

	fill(blocked->buf, 2 * MIB, 1);
	for (int id = 0; id < 4; id++)
		post(blocked, .op = IBV_WR_SEND, .id = id, .length = 2 * MIB);
	for (int i = 0; i < 20; i++)
		write_and_read_back(other);
	expect_none(blocked->send_cq);
	meet(blocked->peer);
	for (int id = 0; id < 4; id++)
		expect_ok(blocked->send_cq, id);
	peer_join(blocked->peer);
}

RUN_TESTS(TEST(send_slots_come_back_only_on_poll), TEST(unsignaled_work_alone_fills_the_queue),
	  TEST(receive_slots_come_back_only_on_poll),
	  TEST(list_is_posted_up_to_the_request_that_fails),
	  TEST(bad_requests_leave_the_queue_pair_usable), TEST(signal_all_overrides_the_flag),
	  TEST(order_holds_over_many_laps_of_an_odd_queue),
	  TABLE(work_waits_for_a_receive, waiters), TABLE(rnr_retries_run_out, patiences),
	  TEST(receive_posted_within_finite_retries),
	  TEST(waiting_for_a_receive_blocks_no_other_queue_pair))
