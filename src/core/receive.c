#include "core/receive.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/send.h"

int vb_receive_queue_init(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
			  uint32_t max_sge)
{
	return vb_work_queue_init(queue, pd, depth, max_sge,
				  sizeof(struct vb_receive) + max_sge * sizeof(struct ibv_sge));
}

/* `observed` is the queue's handle, or NULL for no hooks. */
VB_INLINE int post_list(struct vb_work_queue *queue, struct ibv_recv_wr *wr,
			struct ibv_recv_wr **bad, void *observed)
{
	for (; wr; wr = wr->next) {
		if (vb_unlikely((uint32_t)wr->num_sge > queue->max_sge)) {
			*bad = wr;
			return vb_refuse(EINVAL, "num_sge %d is above the receive queue's %u",
					 wr->num_sge, queue->max_sge);
		}
		if (vb_unlikely(queue->posted - queue->freed == queue->depth)) {
			*bad = wr;
			return vb_refuse(
				ENOMEM,
				"all %u receive slots are used; polling a completion frees one",
				queue->depth);
		}
		struct vb_receive *receive = vb_work_queue_slot(queue, queue->posted++);

		receive->wr_id = wr->wr_id;
		receive->length = (int64_t)vb_sges_copy(receive->sge, wr->sg_list, wr->num_sge);
		if (observed)
			vb_hook(receive_posted, observed, queue, receive);
	}
	return 0;
}

VB_INLINE int post_to_qp(struct vb_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad,
			 void *observed)
{
	if (vb_unlikely(qp->srq || qp->state == IBV_QPS_RESET)) {
		*bad = wr;
		return vb_refuse(EINVAL, "QP %#x takes no receive: it %s", qp->ibv.qp_num,
				 qp->srq ? "uses an SRQ" : "is in RESET");
	}
	int error = post_list(&qp->own_rq, wr, bad, observed);

	if (vb_unlikely(qp->state == IBV_QPS_ERR))
		vb_receive_flush(qp);
	return error;
}

int vb_post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	vb_lock();
	int error = post_to_qp(vb_qp_of(ibv), wr, bad, NULL);

	vb_unlock();
	return -error;
}

int vb_post_srq_recv(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	vb_lock();
	int error = post_list(&vb_srq_of(ibv)->rq, wr, bad, NULL);

	vb_unlock();
	return -error;
}

int vb_post_recv_observed(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	int error = VB_DATA_CALL("ibv_post_recv", ibv, post_to_qp(vb_qp_of(ibv), wr, &wr, ibv));

	if (error)
		*bad = wr;
	return -error;
}

int vb_post_srq_recv_observed(struct ibv_srq *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	int error = VB_DATA_CALL("ibv_post_srq_recv", ibv,
				 post_list(&vb_srq_of(ibv)->rq, wr, &wr, ibv));

	if (error)
		*bad = wr;
	return -error;
}

bool vb_receives_refill(struct vb_work_queue *queue)
{
	if (queue->adapter)
		queue->adapter->refill(queue->adapter);
	return queue->done != queue->posted;
}

static void complete_in_error(struct vb_qp *qp, enum ibv_wc_status status)
{
	vb_receive_complete(qp, (struct ibv_wc){ .status = status, .opcode = IBV_WC_RECV }, true);
}

/* A shared queue keeps what this queue pair has not claimed. */
void vb_receive_flush(struct vb_qp *qp)
{
	if (qp->own_rq.done != qp->own_rq.posted)
		vb_log_debug("%s: QP %#x flushes %u receives", qp->device->ibv.name, qp->ibv.qp_num,
			     qp->own_rq.posted - qp->own_rq.done);
	while (qp->receiving || (!qp->srq && vb_receive_claim(qp)))
		complete_in_error(qp, IBV_WC_WR_FLUSH_ERR);
}

static void fail(struct vb_qp *qp, enum ibv_wc_status status)
{
	char heading[96];

	(void)snprintf(heading, sizeof(heading), "receive %#" PRIx64 " failed with %s",
		       qp->receiving->wr_id, vb_status_name(status));
	vb_qp_report(qp, heading);
	vb_hook(failed, qp, status, NULL);
	complete_in_error(qp, status);
	vb_qp_move(qp, IBV_QPS_ERR);
}

enum vb_fault vb_receive_too_short(struct vb_qp *qp, uint64_t needed)
{
	int doom = vb_hook_ask(dooms_receive, qp);

	if (doom) {
		qp->fault = VB_FAULT_RECEIVE_BUFFER;
		fail(qp, (enum ibv_wc_status)doom);
		return qp->fault;
	}
	(void)snprintf(qp->cause, sizeof(qp->cause),
		       "the message needs a length of %" PRIu64
		       " bytes, and its buffer has %" PRId64,
		       needed, qp->receiving->length);
	qp->fault = VB_FAULT_TOO_LONG;
	fail(qp, IBV_WC_LOC_LEN_ERR);
	return qp->fault;
}

enum vb_fault vb_receive_deny(struct vb_qp *qp, const struct ibv_sge *sge)
{
	vb_access_explain(vb_receive_buffers(qp).pd, vb_access_of(sge, IBV_ACCESS_LOCAL_WRITE),
			  qp->cause);
	qp->fault = VB_FAULT_RECEIVE_BUFFER;
	fail(qp, IBV_WC_LOC_PROT_ERR);
	return qp->fault;
}
