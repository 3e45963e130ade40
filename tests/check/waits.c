/* Programs that would hang. */
#include <semaphore.h>
#include <time.h>

#include "harness.h"

static struct ibv_cq *take_cq_event(void)
{
	struct ibv_cq *cq;
	void *unused;

	MUST(!ibv_get_cq_event(a.channel, &cq, &unused));
	return cq;
}

BUG(forget_cq_event, ANY, "error: unacknowledged-events: ibv_destroy_cq .* 1 completion .* 0 ack")
{
	CONNECT();
	MUST(!ibv_req_notify_cq(a.cq, 0) && !WRITE(&a));
	ibv_ack_cq_events(NAMED(take_cq_event()), fixed);
}

BUG(acknowledge_on_one_cq, "ib", "error: unacknowledged-events: .* 1 completion events taken but 2")
{
	CONNECT();
	MUST(!ibv_req_notify_cq(a.cq, 0) && !ibv_req_notify_cq(a.recv_cq, 0));
	MUST(!receive(&a, a.mr) && !SEND(&b) && !WRITE(&a));
	struct ibv_cq *first = take_cq_event(), *last = take_cq_event();

	ibv_ack_cq_events(first, fixed);
	NAMED(ibv_ack_cq_events(last, fixed ? 1 : 2));
}

BUG(forget_async_event, "ib", "error: unacknowledged-events: .* asynchronous")
{
	struct ibv_async_event event;

	CONNECT(.with_srq = true);
	move_to_error(&a);
	do {
		MUST(!ibv_get_async_event(context, &event));
		if (fixed || event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED)
			ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED);
}

static struct rdma_cm_id *resolve(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 2000));
	return id;
}

/* The second event would have the first one's memory, if that had been freed. */
BUG(acknowledge_cm_event_twice, "ib",
    "error: unacknowledged-events: .*_ADDR_RESOLVED, which is already acknowledged")
{
	CONNECT();
	struct rdma_cm_id *id = resolve(events);
	struct rdma_cm_event *first = NAMED(take_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED));

	MUST(!NAMED(rdma_ack_cm_event(first)) && !rdma_resolve_route(id, 2000));
	struct rdma_cm_event *second = take_cm_event(RDMA_CM_EVENT_ROUTE_RESOLVED);

	if (!fixed)
		MUST(NAMED(rdma_ack_cm_event(first)) == -1 && errno == EINVAL);
	MUST(!rdma_ack_cm_event(second) && !rdma_destroy_id(id));
}

BUG(acknowledge_event_of_synchronous_id, "ib", "error: unacknowledged-events: .* already")
{
	CONNECT();
	struct rdma_cm_id *id = resolve(NULL);

	if (!fixed)
		MUST(!NAMED(rdma_ack_cm_event(id->event)));
	MUST(!NAMED(rdma_destroy_id(id)));
}

BUG(acknowledge_copy, "ib", "error: unacknowledged-events: .* a copy")
{
	CONNECT();
	struct rdma_cm_id *id = resolve(events);
	struct rdma_cm_event *event = take_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED), copy = *event;

	if (!fixed)
		MUST(NAMED(rdma_ack_cm_event(&copy)) == -1);
	MUST(!rdma_ack_cm_event(event) && !rdma_destroy_id(id));
}

static void *acknowledge_soon(void *event)
{
	usleep(100000);
	if (fixed)
		rdma_ack_cm_event(event);
	return NULL;
}

/* Another thread may acknowledge while the destroyer waits. */
BUG(destroy_id_in_its_handler, "ib", "error: unacknowledged-events: rdma_destroy_id .* CM")
{
	pthread_t helper;

	CONNECT();
	struct rdma_cm_id *id = resolve(events);
	struct rdma_cm_event *event = NAMED(take_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED));

	MUST(!pthread_create(&helper, NULL, acknowledge_soon, event));
	NAMED(rdma_destroy_id(id));
	pthread_join(helper, NULL);
}

BUG(arm_too_late, "ib", "error: endless-wait: ibv_get_cq_event .* before their CQ was armed")
{
	CONNECT();
	if (fixed)
		ibv_req_notify_cq(a.recv_cq, 0);
	MUST(!receive(&a, a.mr) && !SEND(&b) && !await(b.cq).status);
	ibv_req_notify_cq(a.recv_cq, 0);
	ibv_ack_cq_events(NAMED(take_cq_event()), 1);
}

static void *wait_for_cq_event(void *unused)
{
	ibv_ack_cq_events(NAMED(take_cq_event()), 1);
	return NULL;
}

/* The twin is idle for longer than the checker's patience, but its main thread can still act. */
BUG(join_unarmed_waiter, "ib", "error: endless-wait: .* no CQ on it is armed")
{
	pthread_t waiter;

	CONNECT();
	MUST(!pthread_create(&waiter, NULL, wait_for_cq_event, NULL));
	if (fixed) {
		sleep(3);
		ibv_req_notify_cq(a.cq, 0);
	}
	WRITE(&a);
	pthread_join(waiter, NULL);
}

/* The twin's main thread waits too, but for another process. */
BUG(sleep_beside_waiter, "ib", "error: endless-wait: .* no request is outstanding")
{
	sem_t *go = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_t waiter;

	MUST(go != MAP_FAILED && !sem_init(go, fixed, 0));
	if (fixed && !fork()) {
		sleep(3);
		_exit(sem_post(go));
	}
	CONNECT();
	MUST(!ibv_req_notify_cq(a.cq, 0));
	MUST(!pthread_create(&waiter, NULL, wait_for_cq_event, NULL));
	MUST(!sem_wait(go) && !WRITE(&a));
	pthread_join(waiter, NULL);
}

/* The peer writes to it, so the loop may be waiting for that. */
BUG(poll_beside_memory, "ib", "warning: endless-wait: polling")
{
	struct ibv_wc wc;

	CONNECT();
	MUST(!WRITE(&b) && !await(b.cq).status && !WRITE(&a, .unsignaled = true));
	for (time_t end = time(NULL) + (fixed ? 0 : 8); time(NULL) < end; usleep(1000))
		ibv_poll_cq(a.cq, 1, &wc);
}

/* Under the seed that it is run with. The twin signals all its work, and counts that. */
BUG(drain_by_marker, "iwarp+chaos", "error: endless-wait: .* swallowed")
{
	CONNECT();
	MUST(!receive(&a, a.mr) && !ibv_req_notify_cq(a.cq, 0));
	move_to_error(&a);
	MUST(await(a.recv_cq).status == IBV_WC_WR_FLUSH_ERR);
	if (fixed)
		return;
	MUST(!WRITE(&a));
	ibv_ack_cq_events(NAMED(take_cq_event()), 1);
}

BUG(wait_after_failed_post, "ib+fail", "error: endless-wait: .* no request is outstanding")
{
	CONNECT();
	MUST(!ibv_req_notify_cq(a.cq, 0));
	if (!WRITE(&a) || !fixed)
		ibv_ack_cq_events(NAMED(take_cq_event()), 1);
}

BUG(drain_unsignaled, "ib", "error: endless-wait: polling .* not signaled")
{
	CONNECT();
	WRITE(&a, .unsignaled = !fixed);
	NAMED(await(a.cq));
}

BUG(drain_shared_receives, "iwarp", "error: endless-wait: .* does not flush its SRQ")
{
	CONNECT(.with_srq = !fixed);
	MUST(!receive(&a, a.mr) && !ibv_req_notify_cq(a.recv_cq, 0));
	move_to_error(&a);
	ibv_ack_cq_events(NAMED(take_cq_event()), 1);
}

BUG(wait_for_idle_id, "ib", "error: endless-wait: rdma_get_cm_event")
{
	MUST((events = rdma_create_event_channel()) &&
	     !rdma_create_id(events, &a.id, NULL, RDMA_PS_TCP));
	if (!fixed)
		NAMED(take_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED));
}
