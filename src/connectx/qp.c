/* A queue pair's two rings, through its states. */
#include <errno.h>

#include "connectx/ring.h"
#include "core/log.h"

struct cx_qp {
	struct cx_object object;
	struct cx_send_ring sq;
	struct cx_receive_ring rq;
};

static struct cx_qp *raw_of(struct vb_adapter *adapter)
{
	return vb_container_of(adapter, struct cx_qp, object.adapter);
}

static bool take_receives(struct cx_qp *raw)
{
	return raw->rq.slots && raw->sq.qp->state != IBV_QPS_RESET &&
	       cx_receive_poll(&raw->rq, raw->sq.qp, &raw->object.records->counter);
}

static void refill(struct vb_adapter *adapter)
{
	take_receives(raw_of(adapter));
}

static bool poll_rings(struct cx_object *object)
{
	struct cx_qp *raw = raw_of(&object->adapter);
	bool received = take_receives(raw);

	if (received && raw->sq.qp->state == IBV_QPS_ERR)
		vb_receive_flush(raw->sq.qp);
	return cx_send_poll(&raw->sq) || received;
}

static void audit(struct cx_object *object)
{
	struct cx_qp *raw = raw_of(&object->adapter);

	if (raw->sq.model && raw->sq.qp->state >= IBV_QPS_RTS)
		cx_model_audit(&raw->sq);
}

static void transmit(struct vb_qp *qp)
{
	cx_send_follow_verbs(&raw_of(qp->object.adapter)->sq);
	qp->driver->transmit(qp);
}

static void moved(struct vb_adapter *adapter, enum ibv_qp_state from)
{
	struct cx_qp *raw = raw_of(adapter);

	if (raw->sq.qp->state == IBV_QPS_RESET) {
		raw->rq.next = raw->rq.counter = 0;
		raw->object.records->counter = 0;
	} else if (from == IBV_QPS_RESET) {
		cx_send_clear(&raw->sq);
	}
}

static void release(struct vb_adapter *adapter)
{
	struct cx_qp *raw = raw_of(adapter);
	struct vb_qp *qp = raw->sq.qp;

	qp->transmit = qp->driver->transmit;
	qp->own_rq.adapter = NULL;
	cx_send_close(&raw->sq);
	cx_object_free(adapter);
}

static int adapt(struct vb_qp *qp)
{
	struct cx_send_ring sq;
	struct cx_receive_ring rq;

	if (qp->ibv.qp_type == IBV_QPT_XRC_RECV)
		return vb_refuse(EOPNOTSUPP, "an XRC receive QP has no rings");
	vb_turn_await(&qp->builder.turn);
	vb_progress(VB_PASS_THOROUGH);
	/* The core's queues are about to move, and drivers point into them. */
	if (qp->sq.done != qp->sq.posted || (qp->receiving && !qp->srq) || qp->builder.turn.owner)
		return vb_refuse(EBUSY, "QP %#x is in the middle of a request", qp->ibv.qp_num);
	int error = cx_send_plan(&sq, qp);

	if (error)
		return error;
	cx_receive_plan(&rq, qp);

	size_t send_size = (size_t)sq.layout.slots * sq.layout.stride;
	size_t receive_size = (size_t)rq.slots * rq.stride;
	struct cx_qp *raw = cx_object_new(sizeof(*raw), send_size + receive_size);

	if (!raw)
		return -ENOMEM;
	/* The ring with the wider entries comes first, so that both are aligned. */
	bool sends_first = sq.layout.stride >= rq.stride;

	sq.entries = raw->object.rings + (sends_first ? 0 : receive_size);
	rq.entries = raw->object.rings + (sends_first ? send_size : 0);
	raw->sq = sq;
	raw->rq = rq;
	error = cx_receive_prepare(&raw->rq, qp) ?: cx_send_open(&raw->sq);
	if (error) {
		cx_object_free(&raw->object.adapter);
		return error;
	}
	raw->object.adapter =
		(struct vb_adapter){ .release = release, .moved = moved, .refill = refill };
	raw->object.poll = poll_rings;
	raw->object.tidy = audit;
	qp->transmit = transmit;
	qp->own_rq.adapter = &raw->object.adapter;
	cx_object_attach(&raw->object, &qp->object);
	return 0;
}

int vb_connectx_open_qp(struct ibv_qp *ibv, struct mlx4dv_qp *out)
{
	struct vb_qp *qp = vb_qp_of(ibv);
	int error = qp->object.adapter ? 0 : adapt(qp);

	if (error)
		return error;
	struct cx_qp *raw = raw_of(qp->object.adapter);
	uint8_t *rings = raw->object.rings;

	/* The program may read the record, to go on from where the verbs stopped. */
	poll_rings(&raw->object);
	/* Member by member, because an older program's structure ends at comp_mask. */
	out->rdb = raw->rq.slots ? (__be32 *)&raw->object.records->counter : NULL;
	out->sdb = (uint32_t *)(void *)(cx_doorbells() + MLX4_SEND_DOORBELL);
	out->doorbell_qpn = htobe32(ibv->qp_num << 8);
	out->sq.wqe_cnt = raw->sq.layout.slots;
	out->sq.wqe_shift = __builtin_ctz(raw->sq.layout.stride);
	out->sq.offset = (int)(raw->sq.entries - rings);
	out->rq.wqe_cnt = raw->rq.slots;
	out->rq.wqe_shift = __builtin_ctz(raw->rq.stride);
	out->rq.offset = (int)(raw->rq.entries - rings);
	out->buf.buf = rings;
	out->buf.length = raw->object.size;
	out->comp_mask = 0;
	return 0;
}
