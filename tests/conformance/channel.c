/* Completion channels, and the calls that block on events. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>

#include "harness/harness.h"

static void deliver(struct pair p, unsigned int flags)
{
	post_recv(p.b, .id = 0);
	post(p.a, .op = IBV_WR_SEND, .flags = flags);
	expect_ok(p.a->send_cq, 0);
}

static struct ibv_cq *get_cq_event(struct end *end)
{
	struct ibv_cq *cq;
	void *context;

	assert_true(readable(end->channel->fd, DEADLINE_MS));
	assert_ok(ibv_get_cq_event(end->channel, &cq, &context));
	assert_ptr_equal(context, end);
	return cq;
}

static void expect_cq_event(struct end *end, struct ibv_cq *expected)
{
	struct ibv_cq *cq = get_cq_event(end);

	ibv_ack_cq_events(cq, 1);
	assert_ptr_equal(cq, expected);
}

#define expect_no_cq_event(end) assert_false(readable((end)->channel->fd, WATCH_MS))

static void one_event_for_each_arming(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	exchange(p.a, p.b);
	expect_no_cq_event(p.b);
	for (int round = 0; round < 2; round++) {
		assert_ok(ibv_req_notify_cq(p.b->recv_cq, 0));
		assert_ok(ibv_req_notify_cq(p.b->recv_cq, 0));
		deliver(p, 0);
		expect_cq_event(p.b, p.b->recv_cq);
		deliver(p, 0);
		expect_ok(p.b->recv_cq, 0);
		expect_ok(p.b->recv_cq, 0);
		expect_no_cq_event(p.b);
	}
}

static void solicited_only(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	assert_ok(ibv_req_notify_cq(p.b->recv_cq, 1));
	deliver(p, 0);
	expect_no_cq_event(p.b);
	deliver(p, IBV_SEND_SOLICITED);
	expect_cq_event(p.b, p.b->recv_cq);

	/* The wider request stands, in either order. */
	for (int first = 0; first <= 1; first++) {
		assert_ok(ibv_req_notify_cq(p.b->recv_cq, first));
		assert_ok(ibv_req_notify_cq(p.b->recv_cq, !first));
		deliver(p, 0);
		expect_cq_event(p.b, p.b->recv_cq);
	}

	/* An error counts as solicited. */
	assert_ok(ibv_req_notify_cq(p.b->recv_cq, 1));
	post_recv(p.b, .id = 0);
	move_to(p.b, IBV_QPS_ERR);
	expect_cq_event(p.b, p.b->recv_cq);
}

static void two_cqs_share_a_channel(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	assert_ok(ibv_req_notify_cq(p.a->send_cq, 0));
	assert_ok(ibv_req_notify_cq(p.a->recv_cq, 0));
	exchange(p.a, p.b);
	exchange(p.b, p.a);
	expect_cq_event(p.a, p.a->send_cq);
	expect_cq_event(p.a, p.a->recv_cq);
	expect_no_cq_event(p.a);
}

static void edge_triggered_epoll_and_nonblock(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	int poller = epoll_create1(0);
	struct ibv_cq *cq;
	void *context;

	set_nonblocking(p.b->channel->fd);
	assert_ok(epoll_ctl(poller, EPOLL_CTL_ADD, p.b->channel->fd, &event));
	for (int round = 0; round < 3; round++) {
		assert_fails_errno(ibv_get_cq_event(p.b->channel, &cq, &context), EAGAIN);
		assert_ok(ibv_req_notify_cq(p.b->recv_cq, 0));
		deliver(p, 0);
		assert_int_equal(epoll_wait(poller, &event, 1, DEADLINE_MS), 1);
		expect_cq_event(p.b, p.b->recv_cq);
	}
	close(poller);
}

/* Arm, poll once more, sleep: the loop of every event-driven program. */
static void sleep_for_receive(struct end *end, uint64_t id)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(end->recv_cq, 1, &wc) == 0) {
		assert_ok(ibv_req_notify_cq(end->recv_cq, 0));
		if (ibv_poll_cq(end->recv_cq, 1, &wc))
			break;
		expect_cq_event(end, end->recv_cq);
	}
	assert_int_equal(wc.status, IBV_WC_SUCCESS);
	assert_int_equal(wc.wr_id, id);
}

static void play_ping_pong(struct end *end)
{
	bool serves = end->peer->pid;

	post_recv(end, .id = 0);
	meet(end->peer);
	for (int id = 0; id < 300; id++) {
		post_recv(end, .id = id + 1);
		if (!serves)
			sleep_for_receive(end, id);
		post(end, .op = IBV_WR_SEND, .id = id);
		if (serves)
			sleep_for_receive(end, id);
		expect_ok(end->send_cq, id);
	}
	meet(end->peer);
}

static void no_wake_up_is_lost_between_processes(void **state)
{
	struct end *end = peer_start(DEFAULTS, play_ping_pong);

	play_ping_pong(end);
	peer_join(end->peer);
}

/* A thread that makes one blocking call. */
struct sleeper {
	pthread_t thread;
	int (*call)(struct end *);
	struct end *end;
	atomic_int id;
	atomic_bool returned;
	int error;
};

static void *run_sleeper(void *arg)
{
	struct sleeper *sleeper = arg;

	sleeper->id = gettid();
	sleeper->error = sleeper->call(sleeper->end);
	sleeper->returned = true;
	return NULL;
}

static struct sleeper *block_in(int (*call)(struct end *), struct end *end)
{
	struct sleeper *sleeper = (void *)pages(sizeof(*sleeper));

	sleeper->call = call;
	sleeper->end = end;
	assert_ok(pthread_create(&sleeper->thread, NULL, run_sleeper, sleeper));
	await(sleeper->id);
	sleep_ms(WATCH_MS);
	await(sleeper->returned || is_asleep(sleeper->id));
	assert_false(sleeper->returned);
	return sleeper;
}

static int result_of(struct sleeper *sleeper)
{
	await(sleeper->returned);
	assert_ok(pthread_join(sleeper->thread, NULL));
	return sleeper->error;
}

static int wait_for_cq_event(struct end *end)
{
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(end->channel, &cq, &context))
		return errno;
	ibv_ack_cq_events(cq, 1);
	return 0;
}

static int wait_for_async_event(struct end *end)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(end->context, &event))
		return errno;
	ibv_ack_async_event(&event);
	return 0;
}

static void cause_cq_event(struct pair p)
{
	assert_ok(ibv_req_notify_cq(p.b->recv_cq, 0));
	deliver(p, 0);
}

static void cause_async_event(struct pair p)
{
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8, .remote_offset = p.b->setup.size);
}

static const struct blocker {
	const char *name;
	int (*wait)(struct end *);
	void (*wake)(struct pair);
} blockers[] = {
	{ "ibv_get_cq_event", wait_for_cq_event, cause_cq_event },
	{ "ibv_get_async_event", wait_for_async_event, cause_async_event },
};

static void on_signal(int signal)
{
}

static void interrupt(struct sleeper *sleeper, int flags)
{
	struct sigaction action = { .sa_handler = on_signal, .sa_flags = flags };

	assert_ok(sigaction(SIGUSR1, &action, NULL));
	pthread_kill(sleeper->thread, SIGUSR1);
	sleep_ms(WATCH_MS);
}

static void signal_interrupts(void **state)
{
	const struct blocker *row = *state;
	struct sleeper *sleeper = block_in(row->wait, pair_open(DEFAULTS).b);

	await((interrupt(sleeper, 0), sleeper->returned));
	assert_int_equal(result_of(sleeper), EINTR);
}

static void signal_with_restart_does_not_interrupt(void **state)
{
	const struct blocker *row = *state;
	struct pair p = pair_open(DEFAULTS);
	struct sleeper *sleeper = block_in(row->wait, p.b);

	interrupt(sleeper, SA_RESTART);
	row->wake(p);
	assert_ok(result_of(sleeper));
}

static void cancellation_leaves_the_object_usable(void **state)
{
	const struct blocker *row = *state;
	struct pair p = pair_open(DEFAULTS);
	struct sleeper *sleeper = block_in(row->wait, p.b);
	void *result;

	assert_ok(pthread_cancel(sleeper->thread));
	assert_ok(pthread_join(sleeper->thread, &result));
	assert_ptr_equal(result, PTHREAD_CANCELED);

	sleeper = block_in(row->wait, p.b);
	row->wake(p);
	assert_ok(result_of(sleeper));
}

/* Programs close a device under the thread that waits for its events, and stop that one later. */
static void closing_leaves_the_waiter_waiting(void **state)
{
#ifdef __SANITIZE_THREAD__
	/* It rightly reports closing a descriptor that is being read, with any library. */
	skip();
#endif
	const struct blocker *row = *state;
	struct pair p = pair_open(DEFAULTS);
	struct sleeper *sleeper = block_in(row->wait, p.b);

	release_now(p.b);
	assert_false(sleeper->returned);
	await((interrupt(sleeper, 0), sleeper->returned));
	assert_int_equal(result_of(sleeper), EINTR);
}

static int destroy_recv_cq(struct end *end)
{
	int error = ibv_destroy_cq(end->recv_cq);

	end->recv_cq = NULL;
	return error;
}

static void destroying_a_cq_waits_for_acknowledgements(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_cq *cq = p.b->recv_cq;

	for (int i = 0; i < 3; i++) {
		cause_cq_event(p);
		get_cq_event(p.b);
	}
	ibv_ack_cq_events(cq, 1);
	destroy_qp(p.b);

	struct sleeper *sleeper = block_in(destroy_recv_cq, p.b);

	ibv_ack_cq_events(cq, 2);
	assert_ok(result_of(sleeper));
}

static int destroy_its_qp(struct end *end)
{
	destroy_qp(end);
	return 0;
}

static void destroying_a_queue_pair_waits_for_acknowledgements(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_async_event event;

	cause_async_event(p);
	/* Ends that rdma_cm made share a context, and the requester may get an event too. */
	for (;; ibv_ack_async_event(&event)) {
		assert_true(readable(p.b->context->async_fd, DEADLINE_MS));
		assert_ok(ibv_get_async_event(p.b->context, &event));
		if (event.element.qp == p.b->qp)
			break;
	}

	struct sleeper *sleeper = block_in(destroy_its_qp, p.b);

	ibv_ack_async_event(&event);
	assert_ok(result_of(sleeper));
}

static void unread_events_vanish_with_their_object(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	cause_cq_event(p);
	cause_async_event(p);
	assert_true(readable(p.b->channel->fd, DEADLINE_MS));
	assert_true(readable(p.b->context->async_fd, DEADLINE_MS));
	destroy_qp(p.a); /* which may share the context */
	destroy_qp(p.b);
	assert_ok(destroy_recv_cq(p.b));
	assert_false(readable(p.b->channel->fd, 0));
	assert_false(readable(p.b->context->async_fd, 0));
}

RUN_TESTS(TEST(one_event_for_each_arming), TEST(solicited_only), TEST(two_cqs_share_a_channel),
	  TEST(edge_triggered_epoll_and_nonblock), TEST(no_wake_up_is_lost_between_processes),
	  TABLE(signal_interrupts, blockers),
	  TABLE(signal_with_restart_does_not_interrupt, blockers),
	  TABLE(cancellation_leaves_the_object_usable, blockers),
	  TABLE(closing_leaves_the_waiter_waiting, blockers),
	  TEST(destroying_a_cq_waits_for_acknowledgements),
	  TEST(destroying_a_queue_pair_waits_for_acknowledgements),
	  TEST(unread_events_vanish_with_their_object))
