/* The library on a real device. */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/param.h>

#include <verbena/cq.h>

#include "harness/harness.h"

#define DEPTH 32

struct side {
	struct vbcq *cq;
	struct vbcq_srq *srq;
	struct vbcq_qp *qp;
	struct rdma_cm_id *id;
	struct vbcq_cqe cqe;
	atomic_uint calls, successes;
	atomic_bool inside, overlapped;
};

static struct rdma_event_channel *channel;
static struct side active, passive;

static void count(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	struct side *side = vbcq_container_of(cqe, struct side, cqe);

	side->overlapped |= atomic_exchange(&side->inside, true);
	side->successes += wc->status == IBV_WC_SUCCESS;
	side->inside = false;
	side->calls++;
}

static void close_side(void *object)
{
	struct side *side = object;

	assert_ok(vbcq_qp_destroy(side->qp, DEADLINE_MS));
	assert_ok(vbcq_srq_destroy(side->srq));
	assert_ok(vbcq_free(side->cq));
	assert_false(side->overlapped);
}

static void open_side(struct side *side, struct ibv_pd *pd, struct vbcq_attr cq_attr,
		      struct vbcq_qp_attr attr, bool srq)
{
	/* These devices withhold nothing, so a drain that waits for the grace period fails. */
	cq_attr.grace_ms = 10 * DEADLINE_MS;
	cq_attr.entries = 2 * DEPTH;
	*side = (struct side){ vbcq_alloc(pd->context, &cq_attr), .id = attr.id, .cqe = { count } };
	defer(close_side, side);
	if (srq)
		side->srq =
			vbcq_srq_create(pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1 } });
	attr.send_cq = side->cq;
	attr.srq = side->srq;
	attr.cap = (struct ibv_qp_cap){ DEPTH, DEPTH, 1, 1, 0 };
	assert_non_null(side->qp = vbcq_qp_create(pd, &attr));
}

static struct rdma_cm_event *next_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	assert_true(readable(channel->fd, DEADLINE_MS));
	assert_ok(rdma_get_cm_event(channel, &event));
	assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));
	return event;
}

static struct rdma_cm_id *pass_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = next_event(type);
	struct rdma_cm_id *id = event->id;

	assert_ok(rdma_ack_cm_event(event));
	return id;
}

static void close_channel(void *object)
{
	rdma_destroy_event_channel(object);
}

static void connect_sides(struct vbcq_attr attr, bool srq)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_cm_id *listener, *id;

	defer(close_channel, channel = rdma_create_event_channel());
	assert_ok(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	assert_ok(rdma_bind_addr(listener, (struct sockaddr *)&address));
	assert_ok(rdma_listen(listener, 1));
	assert_ok(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	assert_ok(rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), DEADLINE_MS));
	assert_ok(rdma_resolve_route(pass_event(RDMA_CM_EVENT_ADDR_RESOLVED), DEADLINE_MS));
	pass_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
	open_side(&active, id->pd, attr, (struct vbcq_qp_attr){ .id = id }, false);
	assert_ok(rdma_connect(id, NULL));
	id = pass_event(RDMA_CM_EVENT_CONNECT_REQUEST);
	open_side(&passive, id->pd, attr, (struct vbcq_qp_attr){ .id = id }, srq);
	assert_ok(rdma_accept(id, NULL));
	pass_event(RDMA_CM_EVENT_ESTABLISHED);
	pass_event(RDMA_CM_EVENT_ESTABLISHED);
	assert_ok(rdma_destroy_id(listener));
}

#define CONNECT(...) connect_sides((struct vbcq_attr){ __VA_ARGS__ }, false)

static int send_empty(enum ibv_wr_opcode opcode, unsigned int flags)
{
	return vbcq_post_send(active.qp,
			      &(struct ibv_send_wr){ .opcode = opcode, .send_flags = flags },
			      &active.cqe);
}

static void receive_empty(struct side *side, int times)
{
	struct ibv_recv_wr wr = { 0 };

	while (times--)
		assert_ok(side->srq ? vbcq_post_srq_recv(side->srq, &wr, &side->cqe)
				    : vbcq_post_recv(side->qp, &wr, &side->cqe));
}

static const struct amount {
	const char *name;
	unsigned int sends;
} amounts[] = { { "none", 0 }, { "some", 5 }, { "full", DEPTH } };

static void drains_unsignaled_work(void **state)
{
	unsigned int sends = ((const struct amount *)*state)->sends;

	CONNECT(.poll = VBCQ_POLL_THREAD);
	receive_empty(&active, DEPTH);
	receive_empty(&passive, DEPTH);
	for (unsigned int i = 0; i < sends; i++)
		assert_ok(send_empty(IBV_WR_SEND, 0));
	await(passive.calls == sends);
	assert_ok(vbcq_drain_qp(active.qp, DEADLINE_MS));
	assert_int_equal(active.calls, DEPTH + sends);
	assert_int_equal(vbcq_qp_cause(active.qp), IBV_WC_SUCCESS);
}

static void drains_a_qp_on_an_srq(void **state)
{
	connect_sides((struct vbcq_attr){ 0 }, true);
	receive_empty(&passive, DEPTH);
	assert_ok(send_empty(IBV_WR_SEND, 0));
	assert_ok(send_empty(IBV_WR_RDMA_READ, IBV_SEND_SIGNALED));
	await(vbcq_process(active.cq, 1) == 1);
	assert_int_equal(vbcq_drain_qp(passive.qp, 0), -ETIMEDOUT);
	await(take_event(passive.id->verbs, IBV_EVENT_QP_LAST_WQE_REACHED, passive.id->qp));
	vbcq_last_wqe_reached(passive.qp);
	assert_ok(vbcq_drain_qp(passive.qp, DEADLINE_MS));
	assert_int_equal(passive.calls, 1);
	release_now(&passive);
	assert_int_equal(passive.calls, DEPTH);
	assert_int_equal(passive.successes, 1);
}

static void drains_datagrams(void **state)
{
	struct end *target = end_open(SETUP(.type = IBV_QPT_UD));
	struct ibv_ah_attr path = path_to(&target->self);
	struct ibv_send_wr wr = {
		.opcode = IBV_WR_SEND,
		.wr.ud = { ibv_create_ah(target->pd, &path), target->qp->qp_num, QKEY },
	};

	open_side(&active, target->pd, (struct vbcq_attr){ 0 },
		  (struct vbcq_qp_attr){ .qp_type = IBV_QPT_UD }, false);
	bring_up(&(struct end){ .setup = target->setup, .qp = vbcq_qp_verbs(active.qp) },
		 IBV_QPS_RTS);
	receive_empty(&active, DEPTH);
	for (int i = 0; i < 5; i++)
		assert_ok(vbcq_post_send(active.qp, &wr, &active.cqe));
	assert_ok(vbcq_drain_qp(active.qp, DEADLINE_MS));
	assert_int_equal(active.calls, DEPTH + 5);
	assert_ok(ibv_destroy_ah(wr.wr.ud.ah));
}

static void reports_the_real_cause_once(void **state)
{
	struct ibv_sge unregistered = { (uintptr_t)&active, 8, 0 };
	struct ibv_send_wr wr = { .sg_list = &unregistered, .num_sge = 1 };

	capture_messages();
	CONNECT(.poll = VBCQ_POLL_DIRECT);
	receive_empty(&active, DEPTH);
	assert_ok(vbcq_post_send(active.qp, &wr, &active.cqe));
	await(vbcq_process(active.cq, 8) >= 0 && active.calls == DEPTH + 1);
	assert_int_equal(vbcq_qp_cause(active.qp), IBV_WC_LOC_PROT_ERR);
	assert_int_equal(count_messages("local protection error"), 1);
	assert_int_equal(count_messages("flush"), 0);
}

#define WRITES 3000U

static void *post_and_process(void *unused)
{
	for (unsigned int posted = 0; posted < WRITES;) {
		posted += !send_empty(IBV_WR_RDMA_WRITE, posted % 3 ? 0 : IBV_SEND_SIGNALED);
		if (vbcq_process(active.cq, 4) == 0 && posted % 8 == 0)
			sched_yield();
	}
	return NULL;
}

static const struct mode {
	const char *name;
	struct vbcq_attr attr;
} modes[] = {
	{ "direct", { .poll = VBCQ_POLL_DIRECT } },
	{ "thread", { .poll = VBCQ_POLL_THREAD, .moderate = true } },
	{ "fd", { .poll = VBCQ_POLL_FD } },
};

static void many_threads_make_one_dispatcher(void **state)
{
	pthread_t threads[2];

	connect_sides(((const struct mode *)*state)->attr, false);
	for (size_t i = 0; i < COUNT(threads); i++)
		assert_ok(pthread_create(&threads[i], NULL, post_and_process, NULL));
	post_and_process(NULL);
	for (size_t i = 0; i < COUNT(threads); i++)
		pthread_join(threads[i], NULL);
	assert_ok(vbcq_drain_sq(active.qp, DEADLINE_MS));
	assert_int_equal(active.calls, 3 * WRITES);
	assert_in_range(active.successes, 3 * WRITES - DEPTH, 3 * WRITES);
}

static void a_moderated_cq_loses_no_wake_up_and_comes_to_rest(void **state)
{
	CONNECT(.poll = VBCQ_POLL_FD, .moderate = true);
	for (unsigned int i = 1; i <= 600; i++) {
		assert_ok(send_empty(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED));
		while (active.calls < i) {
			assert_true(readable(vbcq_fd(active.cq), DEADLINE_MS));
			vbcq_process(active.cq, 8);
		}
	}
	await(vbcq_process(active.cq, 8) == 0 && !readable(vbcq_fd(active.cq), WATCH_MS));
}

static atomic_bool closed;

static void *close_passive(void *unused)
{
	closed = !vbcq_close(passive.qp, NULL, DEADLINE_MS);
	return NULL;
}

static void a_close_waits_for_the_event_that_another_thread_holds(void **state)
{
	pthread_t closer;

	CONNECT(.poll = VBCQ_POLL_THREAD);
	receive_empty(&passive, DEPTH);
	assert_ok(vbcq_close(active.qp, NULL, DEADLINE_MS));
	assert_null(vbcq_qp_verbs(active.qp));
	assert_int_equal(send_empty(IBV_WR_SEND, 0), -ESHUTDOWN);
	struct rdma_cm_event *event = next_event(RDMA_CM_EVENT_DISCONNECTED);

	assert_ptr_equal(event->id, passive.id);
	assert_ok(pthread_create(&closer, NULL, close_passive, NULL));
	sleep_ms(WATCH_MS);
	assert_false(closed);
	assert_non_null(event->id->qp);
	int result = vbcq_close(passive.qp, event, DEADLINE_MS);

	assert_true(result == -EALREADY || result == 0); /* 0 if the closer was slow to start */
	pthread_join(closer, NULL);
	assert_true(closed);
	assert_int_equal(passive.calls, DEPTH);
	assert_false(readable(channel->fd, WATCH_MS));

	/* A reader that was woken for an event which the close withdrew finds nothing. */
	struct rdma_cm_event untouched;

	event = &untouched;
	set_nonblocking(channel->fd);
	assert_fails_errno(rdma_get_cm_event(channel, &event), EAGAIN);
	assert_ptr_equal(event, &untouched);
}

static void a_pool_spreads_grows_and_reuses(void **state)
{
	struct end *end = end_open(DEFAULTS);
	unsigned int descriptors = count_descriptors(), threads = count_threads();
	struct vbcq_attr cq_attr = { .entries = 4 * DEPTH, .poll = VBCQ_POLL_THREAD };
	struct vbcq_pool *pool = vbcq_pool_create(end->context, &cq_attr);
	struct vbcq_qp_attr attr = { .pool = pool, .cap = { DEPTH, DEPTH, 1, 1, 0 } };
	unsigned int width = MIN(end->context->num_comp_vectors, sysconf(_SC_NPROCESSORS_ONLN));
	unsigned int count = (2 + 4 + 8) * width;
	struct vbcq_qp **qps = calloc(count, sizeof(struct vbcq_qp *));

	for (int lap = 0; lap < 2; lap++) {
		for (unsigned int i = 0; i < count; i++)
			assert_non_null(qps[i] = vbcq_qp_create(end->pd, &attr));
		assert_int_equal(count_threads(), threads + 3 * width);
		if (width > 1)
			assert_ptr_not_equal(vbcq_qp_verbs(qps[0])->send_cq,
					     vbcq_qp_verbs(qps[1])->send_cq);
		assert_int_equal(vbcq_pool_destroy(pool), -EBUSY);
		for (unsigned int i = 0; i < count; i++)
			assert_ok(vbcq_qp_destroy(qps[i], DEADLINE_MS));
	}
	free(qps);
	assert_ok(vbcq_pool_destroy(pool));
	assert_int_equal(count_descriptors(), descriptors);
	await(count_threads() == threads);
}

RUN_TESTS(TABLE(drains_unsignaled_work, amounts), TEST(drains_a_qp_on_an_srq),
	  TEST(drains_datagrams), TEST(reports_the_real_cause_once),
	  TABLE(many_threads_make_one_dispatcher, modes),
	  TEST(a_moderated_cq_loses_no_wake_up_and_comes_to_rest),
	  TEST(a_close_waits_for_the_event_that_another_thread_holds),
	  TEST(a_pool_spreads_grows_and_reuses))
