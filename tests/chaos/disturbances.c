/* Each disturbance of --chaos really happens, and none goes beyond what hardware may do. */
#include "harness/harness.h"

#define ROUNDS 32 /* each is disturbed one time in three */
#define SEND IBV_WR_SEND
#define WRITE IBV_WR_RDMA_WRITE

static bool arrived(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	return ibv_poll_cq(cq, 1, &wc) == 1;
}

/* Repeats with fresh connections until `happens` has seen it, which may take some luck. */
static void expect_sometimes(bool (*happens)(struct pair p))
{
	bool seen = false;

	for (int round = 0; round < 8 * ROUNDS && !seen; round++) {
		seen = happens(pair_open(SETUP(.depth = ROUNDS)));
		release_all();
	}
	assert_true(seen);
}

/* The device flushes before ibv_modify_qp returns, so what is missing then is being held back. */
static bool flush_is_late(struct pair p)
{
	post_recv(p.a, .id = 1);
	move_to(p.a, IBV_QPS_ERR);
	if (arrived(p.a->recv_cq))
		return false;
	expect(p.a->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	return true;
}

static void a_completion_comes_late(void **state)
{
	expect_sometimes(flush_is_late);
}

/* The answer cannot be sent before the question has arrived. */
static bool answer_overtakes_question(struct pair p)
{
	post_recv(p.a, .id = 2);
	post_recv(p.b, .id = 1);
	post(p.a, .op = SEND, .id = 1);
	expect_ok(p.b->recv_cq, 1);
	post(p.b, .op = SEND, .id = 2);
	expect_ok(p.a->recv_cq, 2);
	return !arrived(p.a->send_cq);
}

static void completions_of_two_queues_change_places(void **state)
{
	expect_sometimes(answer_overtakes_question);
}

static void each_queue_keeps_its_order_and_its_data(void **state)
{
	struct pair p = pair_open(SETUP(.depth = ROUNDS, .size = ROUNDS * 4 * KIB));

	for (unsigned int lap = 0; lap < 8; lap++) {
		fill(p.a->buf, p.a->setup.size, lap);
		for (size_t id = 0; id < ROUNDS; id++)
			post_recv(p.b, .id = id, .offset = id * 4 * KIB, .length = 4 * KIB);
		for (size_t id = 0; id < ROUNDS; id++)
			post(p.a, .op = SEND, .id = id, .offset = id * 4 * KIB, .length = 4 * KIB);
		for (size_t id = 0; id < ROUNDS; id++) {
			expect_ok(p.a->send_cq, id);
			expect_ok(p.b->recv_cq, id);
		}
		assert_filled(p.b->buf, p.b->setup.size, lap);
	}
}

static bool change_after_post_is_sent(struct pair p)
{
	post_recv(p.b, .length = 8);
	fill(p.a->buf, 8, 1);
	post(p.a, .op = SEND, .length = 8);
	fill(p.a->buf, 8, 2);
	expect_ok(p.b->recv_cq, 0);
	return filled_prefix(p.b->buf, 8, 2) == 8;
}

static void a_send_buffer_is_read_late(void **state)
{
	expect_sometimes(change_after_post_is_sent);
}

static void inline_data_is_never_read_late(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	for (unsigned int round = 0; round < ROUNDS; round++) {
		post_recv(p.b, .length = 8);
		fill(p.a->buf, 8, round);
		post(p.a, .op = SEND, .length = 8, .flags = IBV_SEND_INLINE);
		fill(p.a->buf, 8, round + 1);
		expect_ok(p.b->recv_cq, 0);
		expect_ok(p.a->send_cq, 0);
		assert_filled(p.b->buf, 8, round);
	}
}

static bool flush_precedes_state(struct pair p)
{
	post_recv(p.a, .id = 1);
	post(p.a, .op = SEND, .offset = p.a->setup.size, .length = 1);
	expect(p.a->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	bool hidden = qp_state(p.a) == IBV_QPS_RTS;

	await(qp_state(p.a) == IBV_QPS_ERR);
	return hidden;
}

static void a_flush_comes_before_the_error_state(void **state)
{
	expect_sometimes(flush_precedes_state);
}

static bool flush_precedes_event(struct pair p)
{
	post_recv(p.b, .id = 1);
	post(p.a, .op = WRITE, .remote_offset = p.b->setup.size, .length = 1);
	expect(p.b->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	bool hidden = !readable(p.b->context->async_fd, 0);

	expect_event(p.b, IBV_EVENT_QP_ACCESS_ERR, p.b->qp);
	return hidden;
}

static void a_flush_comes_before_the_error_event(void **state)
{
	expect_sometimes(flush_precedes_event);
}

static void expect_disconnected(struct end *end)
{
	struct rdma_cm_event *event;

	assert_true(readable(end->cm_channel->fd, DEADLINE_MS));
	assert_ok(rdma_get_cm_event(end->cm_channel, &event));
	assert_int_equal(event->event, RDMA_CM_EVENT_DISCONNECTED);
	assert_ok(rdma_ack_cm_event(event));
}

static bool disconnect_overtakes_message(struct pair p)
{
	post_recv(p.b, .id = 1);
	post(p.a, .op = SEND);
	expect_ok(p.a->send_cq, 0);
	assert_ok(rdma_disconnect(p.a->id));
	expect_disconnected(p.b);
	if (arrived(p.b->recv_cq))
		return false;
	expect_ok(p.b->recv_cq, 1);
	return true;
}

/* Without chaos, the event is there when the call returns. */
static bool event_is_late(struct pair p)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htobe32(INADDR_LOOPBACK) };
	struct rdma_cm_id *id;

	assert_ok(rdma_create_id(p.a->cm_channel, &id, NULL, RDMA_PS_TCP));
	assert_ok(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, DEADLINE_MS));
	bool late = !readable(p.a->cm_channel->fd, 0);

	assert_true(readable(p.a->cm_channel->fd, DEADLINE_MS));
	assert_ok(rdma_destroy_id(id));
	return late;
}

static void cm_events_and_completions_race_both_ways(void **state)
{
	unsigned int features = profile.features;

	profile.features &= ~MANUAL_CONNECT;
	expect_sometimes(disconnect_overtakes_message);
	expect_sometimes(event_is_late);
	profile.features = features;
}

static void a_failed_completion_holds_rubbish(void **state)
{
	struct pair p = pair_open(SETUP(.depth = ROUNDS));
	int seem_sends = 0, have_bytes = 0;

	for (int id = 0; id < ROUNDS; id++)
		post_recv(p.a, .id = id);
	move_to(p.a, IBV_QPS_ERR);
	for (int id = 0; id < ROUNDS; id++) {
		struct ibv_wc wc = expect(p.a->recv_cq, id, IBV_WC_WR_FLUSH_ERR);

		assert_int_equal(wc.qp_num, p.a->qp->qp_num);
		assert_int_equal(wc.vendor_err, 0);
		seem_sends += !(wc.opcode & IBV_WC_RECV);
		have_bytes += wc.byte_len != 0;
	}
	assert_in_range(seem_sends, 1, ROUNDS - 1);
	assert_int_equal(have_bytes, ROUNDS);
}

static void only_iwarp_refuses_or_swallows_a_drain_marker(void **state)
{
	int flushed = 0, refused = 0, swallowed = 0;

	for (int round = 0; round < ROUNDS; round++) {
		struct pair p = pair_open(DEFAULTS);

		post_recv(p.a, .id = 1);
		move_to(p.a, IBV_QPS_ERR);
		int error = try_post_recv(p.a, .id = 2);

		assert_int_equal(try_post(p.a, .op = WRITE, .id = 3), error);
		expect(p.a->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
		if (error) {
			assert_int_equal(error, EINVAL);
			refused++;
		} else if (!has(MARKERS_FLUSH) && stays_empty(p.a->recv_cq)) {
			swallowed += stays_empty(p.a->send_cq);
		} else {
			expect(p.a->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
			flushed++;
		}
		release_all();
	}
	if (has(MARKERS_FLUSH))
		assert_int_equal(flushed, ROUNDS);
	else
		assert_true(flushed && refused && swallowed);
}

static void the_last_wqe_event_follows_the_completions(void **state)
{
	for (int round = 0; round < ROUNDS / 2; round++) {
		struct pair p = pair_open(SETUP(.srq = true));

		post_recv(p.b, .id = 1);
		post(p.a, .op = SEND, .unsignaled = true);
		post(p.a, .op = IBV_WR_RDMA_READ, .length = 8);
		expect_ok(p.a->send_cq, 0);
		move_to(p.b, IBV_QPS_ERR);
		expect_event(p.b, IBV_EVENT_QP_LAST_WQE_REACHED, p.b->qp);
		assert_true(arrived(p.b->recv_cq));
		release_all();
	}
}

/* The target only watches the last byte, and the writer makes no call after posting. */
static void watch_memory(struct end *end)
{
	for (unsigned int round = 0; round < ROUNDS; round++) {
		await(zero_prefix(end->buf + end->setup.size - 1, 1) == 0);
		assert_filled(end->buf, end->setup.size, round);
		meet(end->peer);
		meet(end->peer);
		memset(end->buf, 0, end->setup.size);
		meet(end->peer);
	}
}

static void a_write_lands_in_order_with_no_further_call(void **state)
{
	struct end *end = peer_start(SETUP(.size = 16 * KIB), watch_memory);

	for (unsigned int round = 0; round < ROUNDS; round++) {
		fill(end->buf, end->setup.size, round);
		post(end, .op = WRITE, .length = end->setup.size);
		meet(end->peer);
		expect_ok(end->send_cq, 0);
		meet(end->peer);
		meet(end->peer);
	}
	peer_join(end->peer);
}

static void a_completed_write_is_in_the_targets_memory(void **state)
{
	require(ACKS);

	struct pair p = pair_open(DEFAULTS);

	for (unsigned int round = 0; round < ROUNDS; round++) {
		fill(p.a->buf, 8 * KIB, round);
		post(p.a, .op = WRITE, .length = 8 * KIB);
		expect_ok(p.a->send_cq, 0);
		assert_filled(p.b->buf, 8 * KIB, round);
	}
}

static void receive_and_leave(struct end *end)
{
	for (int id = 0; id < 4; id++)
		post_recv(end, .id = id);
	meet(end->peer);
	for (int id = 0; id < 4; id++)
		expect_ok(end->recv_cq, id);
}

static void acks_go_out_before_the_target_leaves(void **state)
{
	for (int round = 0; round < ROUNDS / 4; round++) {
		struct end *end = peer_start(DEFAULTS, receive_and_leave);

		meet(end->peer);
		for (int id = 0; id < 4; id++)
			post(end, .op = SEND, .id = id);
		for (int id = 0; id < 4; id++)
			expect_ok(end->send_cq, id);
		peer_join(end->peer);
	}
}

RUN_TESTS(TEST(a_completion_comes_late), TEST(completions_of_two_queues_change_places),
	  TEST(each_queue_keeps_its_order_and_its_data), TEST(a_send_buffer_is_read_late),
	  TEST(inline_data_is_never_read_late), TEST(a_flush_comes_before_the_error_state),
	  TEST(a_flush_comes_before_the_error_event),
	  TEST(cm_events_and_completions_race_both_ways), TEST(a_failed_completion_holds_rubbish),
	  TEST(only_iwarp_refuses_or_swallows_a_drain_marker),
	  TEST(the_last_wqe_event_follows_the_completions),
	  TEST(a_write_lands_in_order_with_no_further_call),
	  TEST(a_completed_write_is_in_the_targets_memory),
	  TEST(acks_go_out_before_the_target_leaves))
