/* Draining a QP's queues, and closing its connection. */
#include <rdma/rdma_cma.h>

#include "cq/internal.h"
#include "os/clock.h"

static uint64_t deadline_in(int timeout_ms)
{
	return timeout_ms < 0 ? VB_NEVER : vb_now() + (uint64_t)timeout_ms * VB_MILLISECOND;
}

/* Through the lock, so that no post is under way afterwards. */
static void shut(struct vb_queue *queue)
{
	vb_biased_lock(&queue->posting);
	queue->shut = true;
	vb_biased_unlock(&queue->posting);
}

static bool is_at_rest(struct ibv_qp *verbs)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	return !ibv_query_qp(verbs, &attr, IBV_QP_STATE, &init) &&
	       (attr.qp_state == IBV_QPS_RESET || attr.qp_state == IBV_QPS_ERR);
}

static int move_to_error(struct vbcq_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	int error = 0;

	pthread_mutex_lock(&qp->verbs_mutex);
	if (qp->dying && !qp->in_error) {
		error = -EIO; /* it has just refused the closer */
	} else if (qp->verbs && !qp->in_error) {
		error = vb_verb_error(ibv_modify_qp(qp->verbs, &attr, IBV_QP_STATE));
		/* There is no such step from RESET, nor on some devices from ERR. */
		if (error && is_at_rest(qp->verbs))
			error = 0;
		qp->in_error = !error;
	}
	pthread_mutex_unlock(&qp->verbs_mutex);
	return error;
}

static bool has_outstanding(const struct vb_queue *queue)
{
	return queue->head != queue->tail;
}

static void mark(struct vb_queue *queue)
{
	struct vbcq_qp *qp = queue->qp;

	if (queue->receives || queue->marked)
		return;
	pthread_mutex_lock(&qp->verbs_mutex);
	if (qp->verbs && !qp->dying)
		vb_post_marker(queue);
	pthread_mutex_unlock(&qp->verbs_mutex);
}

static bool device_has_finished(struct vb_queue *queue)
{
	uint64_t now = vb_now(), arrivals = queue->head + queue->parked_count;

	if (queue->quiet_arrivals != arrivals) {
		queue->quiet_since = now;
		queue->quiet_arrivals = arrivals;
	}
	return (queue->srq && queue->qp->last_wqe_reached) ||
	       now - queue->quiet_since >= queue->cq->attr.grace_ms * VB_MILLISECOND;
}

static bool is_drained(const struct vb_queue *queue)
{
	return queue->srq ? queue->srq_drained : !has_outstanding(queue);
}

/* Returns whether the CQ had anything. The dispatcher's lock shows that no callback is running. */
static bool step(struct vb_queue *queue)
{
	struct vbcq *cq = queue->cq;

	vb_assert_held(&cq->dispatcher);
	if (is_drained(queue))
		return false;
	mark(queue);
	if (!device_has_finished(queue))
		return vb_dispatch(cq, VB_FAIR_BUDGET) > 0;

	/* Whatever the device had to say is within one turn of the CQ, however busy that is. */
	vb_dispatch(cq, (int)cq->attr.entries);
	if (!device_has_finished(queue))
		return true;
	if (queue->srq) {
		queue->srq_drained = true;
	} else {
		vb_cq_log(cq, VBCQ_LOG_DEBUG,
			  "QP %#x: supplying the flushes that the device withholds", queue->qp_num);
		vb_supply_flushes(queue);
	}
	return true;
}

/* The queues take turns, so that their grace periods run together. */
static int await_callbacks(struct vb_queue *const *queues, size_t count, uint64_t deadline)
{
	for (unsigned int tries = 0;; tries++) {
		bool drained = true;

		for (size_t i = 0; i < count; i++) {
			struct vb_biased_lock *dispatcher = &queues[i]->cq->dispatcher;

			if (!vb_biased_lock_by(dispatcher, deadline))
				return -ETIMEDOUT;
			if (step(queues[i]))
				tries = 0;
			drained &= is_drained(queues[i]);
			vb_biased_unlock(dispatcher);
		}
		if (drained)
			return 0;
		if (!vb_back_off(tries, deadline))
			return -ETIMEDOUT;
	}
}

static int drain(struct vb_queue *const *queues, size_t count, int timeout_ms)
{
	uint64_t deadline = deadline_in(timeout_ms);

	if (vb_in_callback)
		return -EDEADLK;
	for (size_t i = 0; i < count; i++)
		shut(queues[i]);
	int error = move_to_error(queues[0]->qp);

	return error ? error : await_callbacks(queues, count, deadline);
}

int vbcq_drain_sq(struct vbcq_qp *qp, int timeout_ms)
{
	return drain((struct vb_queue *[]){ &qp->sq }, 1, timeout_ms);
}

int vbcq_drain_rq(struct vbcq_qp *qp, int timeout_ms)
{
	return drain((struct vb_queue *[]){ &qp->rq }, 1, timeout_ms);
}

int vbcq_drain_qp(struct vbcq_qp *qp, int timeout_ms)
{
	return drain((struct vb_queue *[]){ &qp->sq, &qp->rq }, 2, timeout_ms);
}

/*
 * librdmacm and the program's event handlers both use id->qp, and the id cannot go before the QP.
 * Moving it to a channel that nobody reads waits for those handlers and keeps further ones away.
 */
static int stop_events(struct vbcq_qp *qp)
{
	struct rdma_event_channel *quarantine = qp->sq.cq->quarantine;

	if (qp->id->channel == quarantine || !rdma_migrate_id(qp->id, quarantine))
		return 0;
	return vb_last_error();
}

/* Outside the mutex: it waits for asynchronous events, and a thread that holds one may drain. */
static int destroy_verbs_qp(struct vbcq_qp *qp)
{
	int error = 0;

	if (!qp->verbs)
		return 0;
	pthread_mutex_lock(&qp->verbs_mutex);
	qp->dying = true;
	pthread_mutex_unlock(&qp->verbs_mutex);
	if (qp->id)
		rdma_destroy_qp(qp->id);
	else
		error = vb_verb_error(ibv_destroy_qp(qp->verbs));
	pthread_mutex_lock(&qp->verbs_mutex);
	qp->dying = false;
	if (!error)
		qp->verbs = NULL;
	pthread_mutex_unlock(&qp->verbs_mutex);
	return error;
}

static int close_connection(struct vbcq_qp *qp, uint64_t deadline)
{
	struct vb_queue *queues[] = { &qp->sq, &qp->rq };
	int error = qp->id ? stop_events(qp) : 0;

	if (error)
		return error;
	shut(&qp->sq);
	shut(&qp->rq);
	/* It fails if there is no connection, or on iWARP if the peer ended it first. */
	if (qp->id)
		rdma_disconnect(qp->id);
	/* A device that takes no more orders lets go of the buffers only with the QP. */
	if (move_to_error(qp))
		error = destroy_verbs_qp(qp);
	if (!error)
		error = await_callbacks(queues, vb_count_of(queues), deadline);
	if (!error)
		error = destroy_verbs_qp(qp);
	if (!error && qp->id && rdma_destroy_id(qp->id))
		error = vb_last_error();
	qp->closed = !error;
	return error;
}

int vbcq_close(struct vbcq_qp *qp, struct rdma_cm_event *event, int timeout_ms)
{
	uint64_t deadline = deadline_in(timeout_ms);
	int error = vb_in_callback ? -EDEADLK : 0;

	/* Another closer is waiting for the event, and may free the QP once it is acknowledged. */
	for (unsigned int tries = 0; !error && pthread_mutex_trylock(&qp->closing); tries++)
		error = event ? -EALREADY : vb_back_off(tries, deadline) ? 0 : -ETIMEDOUT;
	if (event)
		rdma_ack_cm_event(event);
	if (error)
		return error;
	if (!qp->closed)
		error = close_connection(qp, deadline);
	pthread_mutex_unlock(&qp->closing);
	return error;
}
