/* SIZE connected queue pairs between two processes, or a fifth as many where each is a socket. */
#include <malloc.h>
#include <sys/resource.h>

#include "scale.h"

#define MOST_BYTES_A_QP (32 * KIB)
#define DEPTH 16
#define LONG (64 * KIB)
#define BULK (4 * MIB)
#define QUEUES(...) SETUP(.depth = DEPTH, .size = BULK, __VA_ARGS__)

static const struct way {
	const char *name;
	bool by_hand;
} ways[] = { { "through rdma_cm", false }, { "by hand", true } };

static size_t population(void)
{
	return has(STREAMS) ? soak_size / 5 : soak_size;
}

/* 1,024 for 10,000, besides the sockets of streams. */
static void limit_descriptors(void)
{
	struct rlimit limit;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = 24 + soak_size / 10 + (has(STREAMS) ? population() : 0);
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
}

static void post_receives(struct crowd *crowd, size_t first, size_t end, unsigned int each)
{
	for (size_t i = first; i < end; i++)
		for (unsigned int n = 0; n < each; n++)
			post_recv(as_end(crowd, i), .id = i, .length = LONG);
}

/* Each of those members has that many completions, under its own number. */
static void expect_from_each(struct crowd *crowd, struct ibv_cq *cq, size_t first, size_t end,
			     unsigned int each, enum ibv_wc_status status)
{
	uint8_t *counts = calloc(end, 1);

	defer(free, counts);
	for (size_t left = (end - first) * each; left; left--) {
		struct ibv_wc wc = next_completion(cq);

		assert_int_equal(wc.status, status);
		assert_in_range(wc.wr_id, first, end - 1);
		assert_non_null(crowd->members[wc.wr_id].qp);
		assert_int_equal(wc.qp_num, crowd->members[wc.wr_id].qp->qp_num);
		assert_in_range(++counts[wc.wr_id], 1, each);
	}
}

/* All the members send at once, first from the parent's side and then from the child's. */
static void converse(struct crowd *crowd, struct peer *peer, size_t first, size_t end,
		     unsigned int each)
{
	post_receives(crowd, first, end, each);
	meet(peer);
	if (!peer->pid)
		expect_from_each(crowd, crowd->end->recv_cq, first, end, each, IBV_WC_SUCCESS);
	for (size_t i = first; i < end; i++)
		for (unsigned int n = 0; n < each; n++)
			post(as_end(crowd, i), .op = IBV_WR_SEND, .id = i, .offset = LONG,
			     .length = LONG);
	expect_from_each(crowd, crowd->end->send_cq, first, end, each, IBV_WC_SUCCESS);
	if (peer->pid)
		expect_from_each(crowd, crowd->end->recv_cq, first, end, each, IBV_WC_SUCCESS);
	assert_filled(crowd->end->buf, LONG, !peer->pid);
	meet(peer);
}

static void live_within_bounds(struct peer *peer, const void *arg)
{
	const struct way *way = arg;
	size_t count = population();
	struct crowd *crowd = crowd_open(QUEUES(), count);

	fill(crowd->end->buf + LONG, LONG, !!peer->pid);
	/* The first pays for what the two processes share, such as their rings. */
	crowd_grow(crowd, peer, 1, way->by_hand);
	converse(crowd, peer, 0, 1, DEPTH);
	malloc_trim(0);
	size_t before = resident_bytes();

	crowd_grow(crowd, peer, count, way->by_hand);
	converse(crowd, peer, 1, count, 1);
	post_receives(crowd, 0, count, DEPTH);
	assert_grew_less(before, count - 1, MOST_BYTES_A_QP);
	meet(peer);
}

static void all_carry_traffic_and_are_small_afterwards(void **state)
{
	const struct way *way = *state;

	require(way->by_hand ? MANUAL_CONNECT : 0);
	limit_descriptors();
	struct peer *peer = peer_fork(live_within_bounds, way);

	live_within_bounds(peer, way);
	peer_join(peer);
}

static void connect_and_wait(struct peer *parent, const void *arg)
{
	struct crowd *crowd = crowd_open(QUEUES(), population());

	crowd_grow(crowd, parent, crowd->size, false);
	meet(parent);
	post_receives(crowd, 0, crowd->size, 1);
	expect_from_each(crowd, crowd->end->recv_cq, 1, crowd->size, 1, IBV_WC_SUCCESS);
	meet(parent);
}

static struct crowd *crowd_with_peer(const struct setup *setup)
{
	limit_descriptors();
	struct peer *peer = peer_fork(connect_and_wait, NULL);
	struct crowd *crowd = crowd_open(setup, population());

	crowd->end->peer = peer;
	crowd_grow(crowd, peer, crowd->size, false);
	return crowd;
}

static void disconnect_all_from_dead_peer(struct crowd *crowd)
{
	peer_kill(crowd->end->peer);
	for (size_t left = crowd->size; left;) {
		struct rdma_cm_event event = next_event(crowd->end->cm_channel).event;

		if (event.event == RDMA_CM_EVENT_TIMEWAIT_EXIT)
			continue;
		assert_int_equal(event.event, RDMA_CM_EVENT_DISCONNECTED);
		rdma_disconnect(event.id);
		left--;
	}
}

/* Destroying some takes their completions away, and leaves those of the others. */
static void all_hear_of_the_peers_death(void **state)
{
	struct crowd *crowd = crowd_with_peer(QUEUES());
	size_t kept = crowd->size / 2;
	const uint32_t *order = shuffled(crowd->size - kept, 0);

	post_receives(crowd, 0, crowd->size, DEPTH);
	disconnect_all_from_dead_peer(crowd);
	for (size_t i = 0; i < crowd->size - kept; i++)
		crowd_destroy_member(crowd, kept + order[i]);
	expect_from_each(crowd, crowd->end->recv_cq, 0, kept, DEPTH, IBV_WC_WR_FLUSH_ERR);
	expect_none(crowd->end->recv_cq);
}

/* Destroying some takes their events away, and leaves those of the others. */
static void each_keeps_its_own_event(void **state)
{
	require(PROMPT_ERRORS);
	struct crowd *crowd = crowd_with_peer(QUEUES(.srq = true));
	const uint32_t *order = shuffled(crowd->size, 0);
	struct ibv_context *context = crowd->end->context;
	struct ibv_async_event event;
	size_t kept = crowd->size / 2;

	for (size_t i = 0; i < crowd->size; i++)
		move_to(as_end(crowd, i), IBV_QPS_ERR);
	for (size_t i = kept; i < crowd->size; i++)
		crowd_destroy_member(crowd, order[i]);
	for (size_t i = 0; i < crowd->size; i++) {
		if (!crowd->members[i].qp)
			continue;
		assert_true(readable(context->async_fd, DEADLINE_MS));
		assert_ok(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
		assert_int_equal(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
		assert_ptr_equal(event.element.qp, crowd->members[i].qp);
	}
	assert_false(readable(context->async_fd, 0));
}

static void those_without_receives_hold_up_no_other(void **state)
{
	require(RNR_RETRY);
	struct crowd *crowd = crowd_with_peer(QUEUES());

	for (size_t i = 1; i < crowd->size; i++)
		post(as_end(crowd, i), .op = IBV_WR_SEND, .id = i, .length = LONG);
	for (int round = 0; round < 10; round++)
		write_and_read_back(as_end(crowd, 0));
	meet(crowd->end->peer);
	expect_from_each(crowd, crowd->end->send_cq, 1, crowd->size, 1, IBV_WC_SUCCESS);
	peer_finish(crowd->end->peer);
}

/* The peer is stopped until both are posted, so that the order does not depend on speed. */
static void a_short_read_overtakes_a_bulk_transfer(void **state)
{
	require(PROMPT_ERRORS);
	struct crowd *crowd = crowd_with_peer(QUEUES());
	unsigned int overtaken = DEPTH;

	peer_stop(crowd->end->peer);
	for (int n = 0; n < DEPTH; n++)
		post(as_end(crowd, 0), .op = IBV_WR_RDMA_WRITE, .length = BULK);
	post(as_end(crowd, 1), .op = IBV_WR_RDMA_READ, .id = 1, .length = 8);
	peer_continue(crowd->end->peer);
	for (struct ibv_wc wc = { 0 }; !wc.wr_id; overtaken -= !wc.wr_id) {
		wc = next_completion(crowd->end->send_cq);
		assert_int_equal(wc.status, IBV_WC_SUCCESS);
	}
	assert_in_range(overtaken, DEPTH / 2, DEPTH);
}

RUN_SOAK(TABLE(all_carry_traffic_and_are_small_afterwards, ways), TEST(all_hear_of_the_peers_death),
	 TEST(each_keeps_its_own_event), TEST(those_without_receives_hold_up_no_other),
	 TEST(a_short_read_overtakes_a_bulk_transfer))
