/*
 * The send queue. A driver repeats vb_send_next and vb_send_advance to take requests, and calls
 * vb_send_complete for each, in order, once its protocol says that the request is done.
 */
#pragma once

#include <string.h>

#include "core/hooks.h"
#include "core/qp.h"
#include "core/status.h"
#include "core/window.h"

#define VB_SEND_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)
#define VB_SEND_ADDRESSED 0x40	 /* the builder has been told where it goes */
#define VB_SEND_LOCAL 0x80	 /* the core carries it out, once all before it have completed */
#define VB_SEND_DOOMED 0x20	 /* it fails because an observer said so */
#define VB_SEND_HELD 0xff	 /* in place of a status: an observer keeps it from the driver */
#define VB_WR_NOP IBV_WR_DRIVER1 /* only an adapter posts it */
#define VB_CONTROLLED_QKEY 0x80000000U

struct vb_send {
	uint64_t wr_id;
	uint32_t length;
	union {
		__be32 immediate;
		uint32_t key_to_invalidate;
	};
	uint8_t opcode;	    /* ibv_wr_opcode */
	uint8_t flags;	    /* ibv_send_flags */
	uint8_t status;	    /* ibv_wc_status, once it has failed */
	uint32_t psn, mark; /* the driver's */
	uint32_t key;	    /* the rkey, or a datagram's Q_Key */
	union {
		struct {
			uint64_t remote_address;
			union {
				struct {
					uint64_t compare_add, swap;
				};
				struct {
					uint32_t length; /* the request's own is zero */
					uint8_t placement, level;
				} flush;
			};
		};
		struct vb_bind bind;
		struct {
			struct ibv_ah_attr address;
			union {
				uint32_t remote_qpn;
				uint32_t srq_number; /* with XRC, beside any of the above */
			};
		};
	};
	struct ibv_sge sge[]; /* or the data itself, with IBV_SEND_INLINE */
};

/* The program calls this directly, without the lock. */
int vb_post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int vb_post_send_observed(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad);

VB_INLINE struct vb_send *vb_send_at(const struct vb_qp *qp, uint32_t index)
{
	return vb_work_queue_slot(&qp->sq, index);
}

VB_INLINE bool vb_send_is_atomic(const struct vb_send *send)
{
	return send->opcode == IBV_WR_ATOMIC_CMP_AND_SWP ||
	       send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

VB_INLINE bool vb_send_is_local(const struct vb_send *send)
{
	return VB_BIT(send->opcode) & (VB_LOCAL_OPCODES | VB_BIT(VB_WR_NOP));
}

/* Reads and atomics: they bring data back, and count against max_rd_atomic. */
VB_INLINE bool vb_send_fetches(const struct vb_send *send)
{
	return send->opcode == IBV_WR_RDMA_READ || vb_send_is_atomic(send);
}

/* Whether there is a request at `sent`, and the state lets it begin. */
VB_INLINE bool vb_send_is_due(const struct vb_qp *qp)
{
	return qp->sent != qp->sq.posted &&
	       (vb_likely(qp->state == IBV_QPS_RTS) ||
		(qp->state == IBV_QPS_SQD && qp->sent != qp->drain_to));
}

/* The request at `sent`, if the state, fences and the limit on Reads let it go now. */
VB_INLINE struct vb_send *vb_send_next(const struct vb_qp *qp)
{
	if (!vb_send_is_due(qp))
		return NULL;

	struct vb_send *send = vb_send_at(qp, qp->sent);

	if (vb_unlikely(qp->reads_sent) &&
	    ((send->flags & IBV_SEND_FENCE) ||
	     (vb_send_fetches(send) && qp->reads_sent >= qp->attr.max_rd_atomic)))
		return NULL;
	return vb_likely(!send->status && !(send->flags & VB_SEND_LOCAL)) ? send : NULL;
}

VB_INLINE void vb_send_advance(struct vb_qp *qp, const struct vb_send *send)
{
	qp->reads_sent += vb_send_fetches(send);
	qp->sent++;
}

/* Goes back, so that the request at `index` and those after it are taken again. */
void vb_send_rewind(struct vb_qp *qp, uint32_t index);

/* The oldest request that was sent and has not completed. */
VB_INLINE struct vb_send *vb_send_oldest(const struct vb_qp *qp)
{
	return qp->sq.done == qp->sent ? NULL : vb_send_at(qp, qp->sq.done);
}

void vb_send_report(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status);
VB_COLD void vb_send_settle(struct vb_qp *qp);
VB_COLD void vb_send_complete_slowly(struct vb_qp *qp, const struct vb_send *oldest);

VB_INLINE void vb_send_succeed(struct vb_qp *qp, const struct vb_send *oldest)
{
	qp->reads_sent -= vb_send_fetches(oldest);
	qp->counters.bytes_out += oldest->length;
	qp->sq.done++;
	if (oldest->flags & IBV_SEND_SIGNALED)
		vb_send_report(qp, oldest, IBV_WC_SUCCESS);
}

/* Completes the oldest request. If the next has failed, the queue pair now goes into error. */
VB_INLINE void vb_send_complete(struct vb_qp *qp, const struct vb_send *oldest)
{
	if (vb_unlikely(qp->irregular || qp->locals || qp->state != IBV_QPS_RTS))
		vb_send_complete_slowly(qp, oldest);
	else
		vb_send_succeed(qp, oldest);
}

/* Fails a request. That takes effect, and is reported, once those before it have completed. */
VB_COLD VB_PRINTF(4) void vb_send_fail(struct vb_qp *qp, struct vb_send *send,
				       enum ibv_wc_status status, const char *format, ...);
VB_COLD void vb_send_fail_remotely(struct vb_qp *qp, struct vb_send *send, enum vb_fault fault);
/* For an RNR NAK, after that many earlier ones. Fails the request if its retries are spent. */
VB_COLD bool vb_send_survives_rnr(struct vb_qp *qp, struct vb_send *send, unsigned int retries);
VB_COLD void vb_send_deny(struct vb_qp *qp, struct vb_send *send, const struct ibv_sge *sge);

VB_INLINE struct vb_buffers vb_send_buffers(const struct vb_qp *qp, const struct vb_send *send)
{
	return (struct vb_buffers){ qp->pd, send->sge };
}

/* These three return false after failing the request. */
VB_INLINE bool vb_send_gather(struct vb_qp *qp, struct vb_send *send, uint32_t offset, void *to,
			      uint32_t size)
{
	if (send->flags & IBV_SEND_INLINE) {
		memcpy(to, (const char *)send->sge + offset, size);
		return true;
	}
	const struct ibv_sge *bad = vb_buffers_copy(vb_send_buffers(qp, send), 0, offset, to, size);

	if (vb_unlikely(bad))
		vb_send_deny(qp, send, bad);
	return !bad;
}

/* Places what a Read or an atomic brought back. */
bool vb_send_scatter(struct vb_qp *qp, struct vb_send *send, uint32_t offset, const void *from,
		     uint32_t size);
/* Lists the request's memory for a system call, in at most VB_MAX_SGE pieces. */
bool vb_send_list(struct vb_qp *qp, struct vb_send *send, uint32_t offset, uint32_t size,
		  struct iovec *pieces, size_t *count);

/* For the state machine. */
void vb_send_flush(struct vb_qp *qp);
void vb_send_drain(struct vb_qp *qp);
const char *vb_send_name(const struct vb_send *send);

/* The rest is what ibv_post_send and the builder share. Only the last three need the lock. */
VB_COLD int vb_send_refuse_state(const struct vb_qp *qp);
VB_COLD int vb_send_refuse_full(const struct vb_qp *qp);
int vb_send_inline_begin(struct vb_send *send);
int vb_send_inline_append(const struct vb_qp *qp, struct vb_send *send, const void *data,
			  size_t size);

VB_INLINE void vb_send_init(const struct vb_qp *qp, struct vb_send *send, uint64_t wr_id,
			    unsigned int opcode, unsigned int flags)
{
	send->wr_id = wr_id;
	send->opcode = (uint8_t)opcode;
	send->flags = (uint8_t)((flags & VB_SEND_FLAGS) | qp->always_signal);
	send->status = IBV_WC_SUCCESS;
}

VB_INLINE void vb_send_address(const struct vb_qp *qp, struct vb_send *send,
			       const struct ibv_ah_attr *address, uint32_t qpn, uint32_t qkey)
{
	send->address = *address;
	send->remote_qpn = qpn;
	send->key = qkey & VB_CONTROLLED_QKEY ? qp->attr.qkey : qkey;
}

void vb_send_examine(struct vb_qp *qp, struct vb_send *send, uint64_t length);

VB_INLINE void vb_send_enqueue(struct vb_qp *qp, struct vb_send *send, uint64_t length,
			       bool observed)
{
	qp->sq.posted++;
	if (observed) {
		vb_hook(send_posted, qp, send);
		if (qp->sq.done == qp->sq.posted)
			return;
	}
	if (vb_unlikely(length > qp->max_message || send->opcode > IBV_WR_RDMA_READ))
		vb_send_examine(qp, send, length);
}

VB_INLINE void vb_send_start(struct vb_qp *qp)
{
	if (vb_unlikely(qp->state >= IBV_QPS_SQE))
		vb_send_flush(qp);
	else if (vb_likely(qp->sent != qp->sq.posted))
		qp->transmit(qp);
}
