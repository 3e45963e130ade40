/* Creating a QP with its two queues, and freeing it. */
#include <stdlib.h>

#include <rdma/rdma_cma.h>

#include "cq/internal.h"
#include "util/number.h"

uint64_t vb_first_id(bool receives)
{
	static _Atomic uint64_t queues;

	/* Multiples of the golden ratio stay evenly spread, and 2^61 ids remain above them all. */
	return VB_ID_MARK | (receives ? VB_ID_RECEIVE : 0) |
	       (++queues * UINT64_C(0x9e3779b97f4a7c15)) >> 3;
}

static void init_queue(struct vb_queue *queue, struct vbcq_qp *qp, uint32_t depth)
{
	queue->qp = qp;
	queue->receives = queue == &qp->rq;
	queue->depth = depth;
	queue->head = queue->tail = vb_first_id(queue->receives);
	vb_biased_init(&queue->posting);
}

static int allocate_ring(struct vb_queue *queue)
{
	if (queue->srq)
		return 0;
	queue->ring.mask = vb_round_to_power_of_two(queue->depth) - 1;
	queue->ring.records = calloc(queue->ring.mask + 1, sizeof(*queue->ring.records));
	queue->parked = reallocarray(NULL, queue->ring.mask + 1, sizeof(*queue->parked));
	return queue->ring.records && queue->parked ? 0 : -ENOMEM;
}

static void discard_queue(struct vb_queue *queue)
{
	if (queue->cq)
		vb_cq_unreserve(queue);
	vb_biased_destroy(&queue->posting);
	free(queue->ring.records);
	free(queue->parked);
}

static void discard(struct vbcq_qp *qp)
{
	discard_queue(&qp->sq);
	discard_queue(&qp->rq);
	if (qp->rq.srq)
		qp->rq.srq->users--;
	pthread_mutex_destroy(&qp->verbs_mutex);
	pthread_mutex_destroy(&qp->closing);
	free(qp);
}

static int join(struct vb_queue *queue, struct vbcq *cq, const struct ibv_context *context)
{
	if (cq->verbs->context != context)
		return -EINVAL;
	queue->cq = cq;
	int error = vb_cq_reserve(queue);

	if (error)
		queue->cq = NULL;
	return error ? error : allocate_ring(queue);
}

static int join_cqs(struct vbcq_qp *qp, const struct ibv_context *context,
		    const struct vbcq_qp_attr *attr)
{
	struct vbcq *cq = attr->send_cq;

	if (attr->pool)
		cq = vb_pool_choose(attr->pool, (uint64_t)qp->sq.depth + qp->rq.depth);
	int error = cq ? join(&qp->sq, cq, context) : vb_last_error();

	if (!error)
		error = join(&qp->rq, attr->recv_cq ? attr->recv_cq : cq, context);
	if (attr->pool)
		vb_pool_release(attr->pool);
	return error;
}

static int create_verbs_qp(struct vbcq_qp *qp, struct ibv_pd *pd, struct vbcq_qp_attr *attr)
{
	struct ibv_qp_init_attr init = {
		.qp_context = attr->qp_context,
		.send_cq = qp->sq.cq->verbs,
		.recv_cq = qp->rq.cq->verbs,
		.srq = attr->srq ? attr->srq->verbs : NULL,
		.cap = attr->cap,
		.qp_type = attr->qp_type,
	};

	if (!init.qp_type)
		init.qp_type = attr->id ? attr->id->qp_type : IBV_QPT_RC;
	if (init.qp_type != IBV_QPT_RC && init.qp_type != IBV_QPT_UC && init.qp_type != IBV_QPT_UD)
		return -EOPNOTSUPP;
	/*
	 * A drain's marker would need an address on UD, and may be refused on iWARP. Besides, siw
	 * completes a send ahead of earlier reads, so there one completion vouches for no other.
	 */
	init.sq_sig_all = qp->signals_all =
		attr->sq_sig_all || init.qp_type == IBV_QPT_UD ||
		init.send_cq->context->device->transport_type == IBV_TRANSPORT_IWARP;

	if (attr->id) {
		int error = vb_cq_open_quarantine(qp->sq.cq);

		if (error)
			return error;
		qp->verbs = rdma_create_qp(attr->id, pd, &init) ? NULL : attr->id->qp;
	} else {
		qp->verbs = ibv_create_qp(pd, &init);
	}
	if (!qp->verbs)
		return vb_last_error();
	attr->cap.max_send_sge = init.cap.max_send_sge;
	attr->cap.max_recv_sge = init.cap.max_recv_sge;
	attr->cap.max_inline_data = init.cap.max_inline_data;
	return 0;
}

struct vbcq_qp *vbcq_qp_create(struct ibv_pd *pd, struct vbcq_qp_attr *attr)
{
	if (!attr || (!pd && !attr->id) || !attr->pool == !attr->send_cq ||
	    (attr->pool && attr->recv_cq) || (attr->id && attr->id->srq))
		return vb_null_with(-EINVAL);
	struct vbcq_qp *qp = aligned_alloc(_Alignof(struct vbcq_qp), sizeof(*qp));

	if (!qp)
		return NULL;
	*qp = (struct vbcq_qp){
		.rq.srq = attr->srq,
		.verbs_mutex = PTHREAD_MUTEX_INITIALIZER,
		.closing = PTHREAD_MUTEX_INITIALIZER,
		.id = attr->id,
	};
	if (attr->srq)
		attr->srq->users++;
	init_queue(&qp->sq, qp, attr->cap.max_send_wr);
	init_queue(&qp->rq, qp, attr->srq ? attr->srq->depth : attr->cap.max_recv_wr);
	int error = join_cqs(qp, pd ? pd->context : attr->id->verbs, attr);

	if (!error)
		error = create_verbs_qp(qp, pd, attr);
	if (error) {
		discard(qp);
		return vb_null_with(error);
	}
	qp->sq.qp_num = qp->rq.qp_num = vbcq_qp_verbs(qp)->qp_num;
	vb_cq_attach(&qp->sq);
	vb_cq_attach(&qp->rq);
	return qp;
}

int vbcq_qp_destroy(struct vbcq_qp *qp, int timeout_ms)
{
	if (!qp)
		return 0;
	int error = vbcq_close(qp, NULL, timeout_ms);

	if (error)
		return error;
	vb_cq_detach(&qp->sq);
	vb_cq_detach(&qp->rq);
	discard(qp);
	return 0;
}

struct ibv_qp *vbcq_qp_verbs(const struct vbcq_qp *qp)
{
	return qp->verbs;
}

enum ibv_wc_status vbcq_qp_cause(const struct vbcq_qp *qp)
{
	return qp->cause;
}

void vbcq_last_wqe_reached(struct vbcq_qp *qp)
{
	qp->last_wqe_reached = true;
}
