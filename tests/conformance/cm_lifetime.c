/* rdma_cm: events, and the ends of ids, channels and threads. */
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdatomic.h>

#include "harness/cm.h"

#define RACES 100

struct job {
	pthread_t thread;
	void *object;
	int (*run)(void *object);
	atomic_int tid;
	atomic_bool done;
	int error;
};

static void *work(void *argument)
{
	struct job *job = argument;

	job->tid = gettid();
	job->error = job->run(job->object) ? errno : 0;
	job->done = true;
	return NULL;
}

static void start(struct job *job)
{
	assert_ok(pthread_create(&job->thread, NULL, work, job));
}

static void start_and_see_it_block(struct job *job)
{
	start(job);
	await(job->tid && is_asleep(job->tid));
	sleep_ms(WATCH_MS);
	assert_false(job->done);
}

static int finish(struct job *job)
{
	assert_ok(pthread_join(job->thread, NULL));
	return job->error;
}

static int destroy_id(void *id)
{
	return rdma_destroy_id(id);
}

static int destroy_bare_qp(void *qp)
{
	return errno = ibv_destroy_qp(qp);
}

static int get_event(void *channel)
{
	static _Thread_local struct rdma_cm_event *event;

	return rdma_get_cm_event(channel, &event) ?: rdma_ack_cm_event(event);
}

/* An id that the test destroys itself, with one event to be read. */
static struct rdma_cm_id *resolving(struct rdma_event_channel *channel, in_port_t port)
{
	struct rdma_cm_id *id;

	assert_ok(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	assert_ok(try_resolve(id, NULL, port));
	return id;
}

static void destroy_waits_for_the_acknowledgement(void **state)
{
	struct rdma_event_channel *channel = new_channel();
	struct job job = { .run = destroy_id, .object = resolving(channel, htons(1)) };
	struct rdma_cm_event *event;

	assert_ok(rdma_get_cm_event(channel, &event));
	start_and_see_it_block(&job);
	assert_ok(rdma_ack_cm_event(event));
	assert_ok(finish(&job));
}

static void unread_events_go_with_their_id(void **state)
{
	struct rdma_event_channel *channel = new_channel();
	struct rdma_cm_id *id = resolving(channel, htons(1));

	assert_true(readable(channel->fd, DEADLINE_MS));
	assert_ok(rdma_destroy_id(id));
	assert_false(readable(channel->fd, 0));
	set_nonblocking(channel->fd);
	assert_fails_errno(get_event(channel), EAGAIN);
}

static void unclaimed_requests_go_with_their_listener(void **state)
{
	struct ids ids = ids_requested(USUAL);
	struct rdma_event_channel *channel = ids.listener->channel;
	struct rdma_cm_id *unclaimed = call(NULL, rdma_get_src_port(ids.listener), USUAL);

	assert_true(readable(channel->fd, DEADLINE_MS));
	release_now(ids.listener);
	assert_false(readable(channel->fd, 0));
	expect_cm(unclaimed, REJECTED);
	ids_accept(ids, USUAL);
}

static void a_destroyed_id_rejects_or_disconnects(void **state)
{
	/* A destroyed id is not there to repeat its REJ or DREQ. */
	require(LOSSLESS);

	struct ids asked = ids_requested(USUAL), connected = ids_connected();

	release_now(asked.b);
	expect_cm(asked.a, REJECTED);
	release_now(connected.a);
	expect_cm(connected.b, DISCONNECTED);
}

static void migration_takes_unread_requests_along(void **state)
{
	struct rdma_event_channel *to = new_channel();
	struct rdma_cm_id *listener = new_listener();
	struct rdma_event_channel *from = listener->channel;

	call(NULL, rdma_get_src_port(listener), USUAL);
	assert_true(readable(from->fd, DEADLINE_MS));
	listener->context = &to;
	assert_ok(rdma_migrate_id(listener, to));
	assert_false(readable(from->fd, 0));

	struct rdma_cm_id *id = own_id(expect_cm(listener, CONNECT_REQUEST).event.id);

	assert_ptr_equal(id->channel, to);
	assert_ptr_equal(id->context, &to);
}

static int make_synchronous(void *id)
{
	return rdma_migrate_id(id, NULL);
}

static void migration_waits_for_the_acknowledgement(void **state)
{
	struct rdma_cm_id *id = own_id(resolving(new_channel(), htons(1)));
	struct job job = { .run = make_synchronous, .object = id };
	struct rdma_cm_event *event;

	assert_ok(rdma_get_cm_event(id->channel, &event));
	start_and_see_it_block(&job);
	assert_ok(rdma_ack_cm_event(event));
	assert_ok(finish(&job));
	assert_ok(rdma_resolve_route(id, DEADLINE_MS));
	assert_int_equal(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static struct rdma_cm_id *endpoint(int flags, in_port_t port)
{
	union address address = address_of(NULL, port);
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1, 0 } };
	struct rdma_addrinfo info = { .ai_flags = flags,
				      .ai_qp_type = IBV_QPT_RC,
				      .ai_port_space = RDMA_PS_TCP };
	struct rdma_cm_id *id;

	*(flags ? &info.ai_src_addr : &info.ai_dst_addr) = &address.any;
	*(flags ? &info.ai_src_len : &info.ai_dst_len) = sizeof(address.v4);
	assert_ok(rdma_create_ep(&id, &info, NULL, &init));
	return id;
}

static int reject_then_accept(void *listener)
{
	struct rdma_cm_id *id;

	if (rdma_get_request(listener, &id) || rdma_reject(id, NULL, 0))
		return -1;
	rdma_destroy_ep(id);
	if (rdma_get_request(listener, &id) || rdma_accept(id, NULL))
		return -1;
	((struct rdma_cm_id *)listener)->context = id;
	return 0;
}

static void endpoints_are_synchronous(void **state)
{
	/* If the REJ is lost, the repeated request finds its id destroyed, and is taken for new. */
	require(LOSSLESS);

	struct rdma_cm_id *listener = endpoint(RAI_PASSIVE, 0);
	struct job server = { .run = reject_then_accept, .object = listener };

	assert_ok(rdma_listen(listener, 0));
	start(&server);

	struct rdma_cm_id *id = endpoint(0, rdma_get_src_port(listener));

	assert_fails_errno(rdma_connect(id, NULL), ECONNREFUSED);
	rdma_destroy_ep(id);
	id = endpoint(0, rdma_get_src_port(listener));
	assert_ok(rdma_connect(id, NULL));
	assert_ok(finish(&server));

	struct rdma_cm_id *accepted = listener->context;

	send_between(id->qp, accepted->qp);
	rdma_destroy_ep(accepted);
	assert_ok(rdma_disconnect(id));
	assert_int_equal(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_ep(id);
	rdma_destroy_ep(listener);
}

static void an_id_gives_its_srq_to_its_qp(void **state)
{
	struct rdma_cm_id *id = route_to(RDMA_PS_TCP, NULL, htons(1));
	struct ibv_srq_init_attr shared = { .attr = { 4, 1, 0 } };

	assert_ok(rdma_create_srq(id, NULL, &shared));
	assert_ptr_equal(id->srq->pd, id->pd);
	assert_ptr_equal(with_qp(id)->qp->srq, id->srq);
	rdma_destroy_qp(id);
	assert_null(id->qp);
	assert_null(id->recv_cq);
	rdma_destroy_srq(id);
	assert_null(id->srq);
}

static void ignore(int number)
{
}

static void a_signal_interrupts_the_wait(void **state)
{
	struct job job = { .run = get_event, .object = new_channel() };
	struct sigaction action = { .sa_handler = ignore }, before;

	assert_ok(sigaction(SIGUSR1, &action, &before));
	start_and_see_it_block(&job);
	assert_ok(pthread_kill(job.thread, SIGUSR1));
	assert_int_equal(finish(&job), EINTR);
	assert_ok(sigaction(SIGUSR1, &before, NULL));
}

static void the_wait_can_be_cancelled(void **state)
{
	struct rdma_event_channel *channel = new_channel();
	struct job job = { .run = get_event, .object = channel };
	unsigned int descriptors = count_descriptors();

	start_and_see_it_block(&job);
	assert_ok(pthread_cancel(job.thread));
	finish(&job);
	assert_false(job.done);

	struct rdma_cm_id *id = resolving(channel, htons(1));

	expect_cm(id, ADDR_RESOLVED);
	assert_ok(rdma_destroy_id(id));
	release_now(channel);
	assert_true(count_descriptors() < descriptors);
}

static void a_channel_can_go_while_a_thread_waits(void **state)
{
	struct job job = { .run = get_event, .object = new_channel() };

	start_and_see_it_block(&job);
	release_now(job.object);
	sleep_ms(WATCH_MS);
	assert_false(job.done);
	assert_ok(pthread_cancel(job.thread));
	finish(&job);
}

/* The response is on its way, or waiting, or taken, when the QP and the id go in two threads. */
static void a_qp_and_its_id_go_in_any_order(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	struct rdma_event_channel *channel = new_channel();

	for (int round = 0; round < RACES; round++) {
		struct rdma_cm_id *id = resolving(channel, rdma_get_src_port(listener));

		expect_cm(id, ADDR_RESOLVED);
		assert_ok(rdma_resolve_route(id, DEADLINE_MS));
		expect_cm(id, ROUTE_RESOLVED);

		struct ibv_cq *cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);

		struct ibv_qp_init_attr init = {
			NULL, cq, cq, NULL, { 1, 1, 1, 1, 0 }, IBV_QPT_RC
		};

		assert_ok(rdma_create_qp(id, NULL, &init));
		post_empty_receive(id->qp);
		assert_ok(rdma_connect(id, USUAL));

		struct rdma_cm_id *other =
			with_qp(own_id(expect_cm(listener, CONNECT_REQUEST).event.id));
		struct job job = { .run = destroy_bare_qp, .object = id->qp };

		assert_ok(rdma_accept(other, USUAL));
		if (round & 1)
			expect_cm(id, ESTABLISHED);
		assert_int_equal(ibv_destroy_cq(cq), EBUSY);
		start(&job);
		if (round & 2)
			await(job.done);
		if (round & 4)
			next_event(round & 1 ? listener->channel : channel);
		if (round & 8)
			rdma_disconnect(id);
		assert_ok(rdma_destroy_id(id));
		assert_ok(finish(&job));
		assert_ok(ibv_destroy_cq(cq));
		release_now(other);
	}
}

/* As in librdmacm, they are then the program's to destroy. */
static void cqs_stay_when_their_qp_went_without_the_id(void **state)
{
	struct rdma_cm_id *id = resolving(new_channel(), rdma_get_src_port(new_listener()));

	expect_cm(id, ADDR_RESOLVED);
	with_qp(id);

	struct ibv_cq *cqs[] = { id->send_cq, id->recv_cq };

	assert_ok(ibv_destroy_qp(id->qp));
	id->qp = NULL;
	rdma_destroy_ep(id);
	for (size_t i = 0; i < COUNT(cqs); i++) {
		struct ibv_comp_channel *channel = cqs[i]->channel;

		assert_ok(ibv_destroy_cq(cqs[i]));
		assert_ok(ibv_destroy_comp_channel(channel));
	}
}

RUN_TESTS(TEST(destroy_waits_for_the_acknowledgement), TEST(unread_events_go_with_their_id),
	  TEST(unclaimed_requests_go_with_their_listener),
	  TEST(a_destroyed_id_rejects_or_disconnects), TEST(migration_takes_unread_requests_along),
	  TEST(migration_waits_for_the_acknowledgement), TEST(endpoints_are_synchronous),
	  TEST(an_id_gives_its_srq_to_its_qp), TEST(a_signal_interrupts_the_wait),
	  TEST(the_wait_can_be_cancelled), TEST(a_channel_can_go_while_a_thread_waits),
	  TEST(a_qp_and_its_id_go_in_any_order), TEST(cqs_stay_when_their_qp_went_without_the_id))
