/* rdma_cm between processes: death, fork and great numbers. */
#include <sys/resource.h>

#include "harness/cm.h"

#define MANY 10000
#define FEW_DESCRIPTORS 1024

enum stage {
	LISTENING,
	REQUESTED,
	ACCEPTED,
};

static const struct death {
	const char *name;
	enum stage stage;
} deaths[] = {
	{ "before it reads the request", LISTENING },
	{ "before it answers", REQUESTED },
	{ "while connected", ACCEPTED },
};

static struct rdma_cm_id *announce_listener(struct peer *parent)
{
	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);

	tell(parent, &port, sizeof(port));
	return listener;
}

static in_port_t hear_port(struct peer *peer)
{
	in_port_t port;

	hear(peer, &port, sizeof(port));
	return port;
}

static void serve_up_to(struct peer *parent, const void *arg)
{
	const struct death *death = arg;
	struct rdma_cm_id *listener = announce_listener(parent);

	assert_true(readable(listener->channel->fd, DEADLINE_MS));
	if (death->stage >= REQUESTED) {
		struct rdma_cm_id *id = next_request(listener).event.id;

		if (death->stage == ACCEPTED)
			assert_ok(rdma_accept(with_qp(id), USUAL));
	}
	meet(parent);
	meet(parent);
}

static void expect_failure(struct rdma_cm_id *id)
{
	struct rdma_cm_event event = next_event(id->channel).event;

	assert_in_set(
		event.event,
		((LargestIntegralType[]){ RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_UNREACHABLE }), 2);
	assert_int_not_equal(event.status, 0);
}

static void a_killed_server_is_noticed(void **state)
{
	const struct death *death = *state;

	require(WAITS_FOR_STOPPED);

	struct peer *server = peer_fork(serve_up_to, death);
	in_port_t port = hear_port(server);
	struct rdma_cm_id *id = call(NULL, port, USUAL);

	meet(server);
	if (death->stage == ACCEPTED)
		expect_cm(id, ESTABLISHED);
	peer_kill(server);
	if (death->stage == ACCEPTED)
		expect_cm(id, DISCONNECTED);
	else
		expect_failure(id);
	listen_at(RDMA_PS_TCP, NULL, port);
}

static struct rdma_cm_id *call_stopped(struct peer *server)
{
	require(WAITS_FOR_STOPPED);

	in_port_t port = hear_port(server);

	peer_stop(server);
	return call(NULL, port, USUAL);
}

static void a_stopped_server_is_waited_for(void **state)
{
	struct peer *server = peer_fork(serve_up_to, &deaths[ACCEPTED]);
	struct rdma_cm_id *id = call_stopped(server);

	expect_no_cm(id);
	peer_continue(server);
	expect_cm(id, ESTABLISHED);
	meet(server);
	peer_finish(server);
}

static void a_server_killed_while_stopped_is_noticed(void **state)
{
	struct peer *server = peer_fork(serve_up_to, &deaths[ACCEPTED]);
	struct rdma_cm_id *id = call_stopped(server);

	peer_kill(server);
	expect_failure(id);
}

static void call_and_wait(struct peer *parent, const void *arg)
{
	call(NULL, hear_port(parent), USUAL);
	meet(parent);
}

static void a_client_killed_before_it_confirms_is_noticed(void **state)
{
	require(WAITS_FOR_STOPPED | IB_CM);

	struct peer *client = peer_fork(call_and_wait, NULL);
	struct rdma_cm_id *id = with_qp(next_request(announce_listener(client)).event.id);

	assert_ok(rdma_accept(id, USUAL));
	peer_kill(client);
	expect_failure(id);
}

static void take_over(struct peer *parent, const void *arg)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, NULL, hear_port(parent));

	meet(parent);
	assert_ok(rdma_reject(next_request(listener).event.id, NULL, 0));
	release_now(listener);
	meet(parent);
	meet(parent);
}

static void a_port_passes_between_live_processes(void **state)
{
	struct peer *servers[] = { peer_fork(take_over, NULL), peer_fork(take_over, NULL) };
	struct rdma_cm_id *first = new_listener();
	in_port_t port = rdma_get_src_port(first);

	release_now(first);
	for (size_t i = 0; i < COUNT(servers); i++) {
		tell(servers[i], &port, sizeof(port));
		meet(servers[i]);
		expect_cm(call(NULL, port, USUAL), REJECTED);
		meet(servers[i]);
	}
	peer_finish(servers[0]);
	peer_finish(servers[1]);
}

static void use_inherited(struct peer *parent, const void *arg)
{
	const struct ids *ids = arg;
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	assert_fails_errno(rdma_disconnect(ids->a), EIO);
	assert_fails_errno(rdma_get_cm_event(ids->a->channel, &event), EIO);
	assert_fails_errno(rdma_create_id(ids->a->channel, &id, NULL, RDMA_PS_TCP), EIO);
	id = call(NULL, rdma_get_src_port(ids->listener), USUAL);
	rdma_destroy_qp(ids->b);
	assert_fails_errno(rdma_destroy_id(ids->b), EIO);
	rdma_destroy_event_channel(ids->b->channel);
	expect_cm(id, ESTABLISHED);
	meet(parent);
}

static void a_forked_child_starts_afresh(void **state)
{
	struct ids ids = ids_connected();
	struct peer *child = peer_fork(use_inherited, &ids);
	struct rdma_cm_id *id = with_qp(next_request(ids.listener).event.id);

	assert_ok(rdma_accept(id, USUAL));
	expect_cm(id, ESTABLISHED);
	peer_finish(child);
	expect_cm(id, DISCONNECTED);
	expect_no_cm(ids.a);
	send_between(ids.a->qp, ids.b->qp);
}

struct crowd {
	struct rdma_cm_id *ids[MANY];
	unsigned int count;
	struct ibv_cq *cq;
	struct rlimit descriptors;
};

static void disperse(void *object)
{
	struct crowd *crowd = object;

	for (unsigned int i = 0; i < crowd->count; i++)
		rdma_destroy_ep(crowd->ids[i]);
	if (crowd->cq)
		assert_ok(ibv_destroy_cq(crowd->cq));
	assert_ok(setrlimit(RLIMIT_NOFILE, &crowd->descriptors));
	free(crowd);
}

static struct crowd *new_crowd(void)
{
	struct crowd *crowd = calloc(1, sizeof(*crowd));

	assert_ok(getrlimit(RLIMIT_NOFILE, &crowd->descriptors));
	defer(disperse, crowd);
	assert_ok(setrlimit(RLIMIT_NOFILE,
			    &(struct rlimit){ FEW_DESCRIPTORS, crowd->descriptors.rlim_max }));
	return crowd;
}

static void enlist(struct crowd *crowd, struct rdma_cm_id *id)
{
	if (!crowd->cq)
		crowd->cq = ibv_create_cq(id->verbs, 1, NULL, NULL, 0);

	struct ibv_qp_init_attr init = {
		NULL, crowd->cq, crowd->cq, NULL, { 1, 1, 1, 1, 0 }, IBV_QPT_RC,
	};

	crowd->ids[crowd->count++] = id;
	assert_ok(rdma_create_qp(id, NULL, &init));
}

static void expect_many(struct rdma_event_channel *channel, unsigned int count,
			enum rdma_cm_event_type type)
{
	while (count--)
		assert_int_equal(next_event(channel).event.event, type);
}

/* A socket a connection, or a datagram a request, would not stretch as far. */
static unsigned int crowd_size(void)
{
	return has(LIDS) ? MANY : 200;
}

static void serve_a_crowd(struct peer *parent, const void *arg)
{
	struct rdma_cm_id *listener = announce_listener(parent);
	struct crowd *crowd = new_crowd();

	meet(parent);
	while (crowd->count < crowd_size())
		enlist(crowd, expect_cm(listener, CONNECT_REQUEST).event.id);
	for (unsigned int i = 0; i < crowd->count; i++)
		assert_ok(rdma_accept(crowd->ids[i], USUAL));
	expect_many(listener->channel, crowd->count, RDMA_CM_EVENT_ESTABLISHED);
	meet(parent);
}

static void thousands_wait_and_then_connect(void **state)
{
	struct peer *server = peer_fork(serve_a_crowd, NULL);
	in_port_t port = hear_port(server);
	struct rdma_event_channel *channel = new_channel();
	struct crowd *crowd = new_crowd();

	while (crowd->count < crowd_size()) {
		struct rdma_cm_id *id;

		assert_ok(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
		assert_ok(try_resolve(id, NULL, port));
		expect_cm(id, ADDR_RESOLVED);
		assert_ok(rdma_resolve_route(id, DEADLINE_MS));
		expect_cm(id, ROUTE_RESOLVED);
		enlist(crowd, id);
		assert_ok(rdma_connect(id, USUAL));
	}
	meet(server);
	expect_many(channel, crowd->count, RDMA_CM_EVENT_ESTABLISHED);
	peer_finish(server);
	for (unsigned int left = crowd->count; left;)
		left -= next_event(channel).event.event == RDMA_CM_EVENT_DISCONNECTED;
}

static void connections_leave_no_descriptor(void **state)
{
	unsigned int descriptors = 0;

	for (int round = 0; round < 100; round++) {
		ids_connected();
		release_all();
		if (!round)
			descriptors = count_descriptors();
	}
	await(count_descriptors() <= descriptors);
}

RUN_TESTS(TABLE(a_killed_server_is_noticed, deaths), TEST(a_stopped_server_is_waited_for),
	  TEST(a_server_killed_while_stopped_is_noticed),
	  TEST(a_client_killed_before_it_confirms_is_noticed),
	  TEST(a_port_passes_between_live_processes), TEST(a_forked_child_starts_afresh),
	  TEST(thousands_wait_and_then_connect), TEST(connections_leave_no_descriptor))
