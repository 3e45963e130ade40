/*
 * Receive queues, shared or not. For each message that needs a receive, a driver claims one,
 * places the bytes, and completes it.
 */
#pragma once

#include "core/fault.h"
#include "core/qp.h"
#include "wire/roce.h"

struct vb_receive {
	uint64_t wr_id;
	int64_t length; /* negative if an observer lets no message fit */
	struct ibv_sge sge[];
};

struct vb_srq {
	struct ibv_srq ibv;
	struct vb_work_queue rq;
	struct vb_pd *pd;
	uint32_t limit;
	uint32_t number; /* this and the next two only with XRC */
	struct vb_xrcd *xrcd;
	struct vb_cq *cq;
	struct vb_object object;
};

static inline struct vb_srq *vb_srq_of(struct ibv_srq *srq)
{
	return vb_container_of(srq, struct vb_srq, ibv);
}

/* Writes back what it granted. */
VB_API int vb_srq_create(struct vb_pd *pd, struct ibv_srq_init_attr *init, struct vb_srq **created);
VB_API int vb_srq_modify(struct vb_srq *srq, const struct ibv_srq_attr *attr, int mask);
VB_API int vb_srq_query(const struct vb_srq *srq, struct ibv_srq_attr *attr);
/* The caller frees the structure, once its events are acknowledged. */
VB_API int vb_srq_destroy(struct vb_srq *srq);
/* Moves the oldest request into the queue pair, which may finish it out of the queue's order. */
const struct vb_receive *vb_srq_take(struct vb_srq *srq, struct vb_receive *copy);

/* The program calls these directly, without the lock. */
int vb_post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int vb_post_srq_recv(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int vb_post_recv_observed(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int vb_post_srq_recv_observed(struct ibv_srq *ibv, struct ibv_recv_wr *wr,
			      struct ibv_recv_wr **bad);

int vb_receive_queue_init(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
			  uint32_t max_sge);
void vb_receive_flush(struct vb_qp *qp);
/* Asks the queue's adapter, if it has one. Returns whether any receive is there to claim. */
VB_COLD bool vb_receives_refill(struct vb_work_queue *queue);

/* Whether every receive is used, and the program has yet to poll for some of them. */
VB_INLINE bool vb_receives_are_unpolled(const struct vb_qp *qp)
{
	const struct vb_work_queue *queue = qp->srq ? &qp->srq->rq : &qp->own_rq;

	return !qp->receiving && queue->done == queue->posted && queue->freed != queue->done;
}

/* Returns false if none is posted. One that an abandoned message claimed is used again. */
VB_INLINE bool vb_receive_claim(struct vb_qp *qp)
{
	if (vb_unlikely(qp->receiving))
		return true;
	if (qp->srq)
		qp->receiving = vb_srq_take(qp->srq, qp->shared_copy);
	else if (vb_likely(qp->own_rq.done != qp->own_rq.posted) || vb_receives_refill(&qp->own_rq))
		qp->receiving = vb_work_queue_slot(&qp->own_rq, qp->own_rq.done++);
	return qp->receiving;
}

VB_INLINE struct vb_buffers vb_receive_buffers(const struct vb_qp *qp)
{
	return (struct vb_buffers){ qp->srq ? qp->srq->pd : qp->pd, qp->receiving->sge };
}

VB_COLD enum vb_fault vb_receive_too_short(struct vb_qp *qp, uint64_t needed);
VB_COLD enum vb_fault vb_receive_deny(struct vb_qp *qp, const struct ibv_sge *sge);

/* A driver that knows the whole length early may ask this first, for a better message. */
VB_INLINE enum vb_fault vb_receive_fits(struct vb_qp *qp, uint64_t length)
{
	return vb_likely((int64_t)length <= qp->receiving->length)
		       ? VB_NO_FAULT
		       : vb_receive_too_short(qp, length);
}

/* A Write with immediate data takes a receive, though it puts no byte there. */
VB_INLINE enum vb_fault vb_receive_claim_for_write(struct vb_qp *qp)
{
	return vb_receive_claim(qp) ? vb_receive_fits(qp, 0) : VB_FAULT_NO_RECEIVE;
}

VB_INLINE enum vb_fault vb_receive_place(struct vb_qp *qp, uint32_t offset, const void *from,
					 uint32_t size)
{
	enum vb_fault fault = vb_receive_fits(qp, (uint64_t)offset + size);

	if (vb_unlikely(fault))
		return fault;
	const struct ibv_sge *bad = vb_buffers_copy(vb_receive_buffers(qp), IBV_ACCESS_LOCAL_WRITE,
						    offset, (char *)(uintptr_t)from, size);

	return vb_likely(!bad) ? VB_NO_FAULT : vb_receive_deny(qp, bad);
}

/* `arrival` says what came: the opcode, length, flags, immediate data and source. */
VB_INLINE void vb_receive_complete(struct vb_qp *qp, struct ibv_wc arrival, bool solicited)
{
	struct vb_cqe *entry = vb_cq_next(qp->recv_cq);

	/* Field by field: copying the whole would stall behind the stores that built it. */
	entry->wc = (struct ibv_wc){
		.wr_id = qp->receiving->wr_id,
		.status = arrival.status,
		.opcode = arrival.opcode,
		.byte_len = arrival.byte_len,
		.imm_data = arrival.imm_data,
		.qp_num = qp->ibv.qp_num,
		.src_qp = arrival.src_qp,
		.wc_flags = arrival.wc_flags,
		.slid = arrival.slid,
		.sl = arrival.sl,
	};
	entry->freed = qp->srq ? &qp->srq->rq.freed : &qp->own_rq.freed;
	entry->frees = 1;
	if (!arrival.status && arrival.opcode == IBV_WC_RECV)
		vb_qp_count_arrival(qp, arrival.byte_len, true);
	qp->receiving = NULL;
	vb_cq_publish(qp->recv_cq, solicited);
}

/*
 * Fills and completes the claimed receive. The bytes go after the room for a GRH, even if `grh` is
 * NULL. `arrival` gives their count, the source and any immediate data.
 */
VB_INLINE void vb_receive_datagram(struct vb_qp *qp, const uint8_t *grh, const void *bytes,
				   struct ibv_wc arrival, bool solicited)
{
	if (vb_receive_place(qp, VB_GRH_SIZE, bytes, arrival.byte_len) ||
	    (grh && vb_receive_place(qp, 0, grh, VB_GRH_SIZE)))
		return;
	arrival.opcode = IBV_WC_RECV;
	arrival.byte_len += VB_GRH_SIZE;
	arrival.wc_flags |= grh ? IBV_WC_GRH : 0;
	vb_receive_complete(qp, arrival, solicited);
}
