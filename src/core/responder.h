/* What a queue pair does for its peer: Writes, Reads and atomics, checked as a card checks them. */
#pragma once

#include "core/fault.h"
#include "core/qp.h"
#include "core/window.h"

VB_COLD void vb_responder_first_heard(struct vb_qp *qp);

/* Whether the state lets a request in. Call it for a request that is otherwise acceptable. */
VB_INLINE bool vb_responder_admits(struct vb_qp *qp)
{
	if (vb_unlikely(!qp->heard_in_rtr && qp->state == IBV_QPS_RTR))
		vb_responder_first_heard(qp);
	return qp->state >= IBV_QPS_RTR && qp->state < IBV_QPS_ERR && !qp->cut_off;
}

/* Refuses a request. Only a reliable queue pair goes into error for that. Returns `fault`. */
VB_COLD VB_PRINTF(3) enum vb_fault
	vb_responder_refuse(struct vb_qp *qp, enum vb_fault fault, const char *format, ...);
/* For an access that has just failed, in vb_responder_resolve or in the copy. */
VB_COLD enum vb_fault vb_responder_deny(struct vb_qp *qp, struct vb_access access);

/* Returns the memory, or NULL if the access is refused. */
VB_INLINE char *vb_responder_resolve(const struct vb_qp *qp, struct vb_access access)
{
	if (vb_unlikely(!(qp->attr.qp_access_flags & access.right)))
		return NULL;
	char *memory = vb_access_resolve(qp->pd, access);

	return vb_likely(memory) ? memory
				 : vb_window_resolve(qp, access.address, access.length, access.key,
						     access.right);
}

/* Places part of a Write. The whole of `target` is checked, unless it is empty. */
VB_INLINE enum vb_fault vb_responder_write(struct vb_qp *qp, struct vb_access target,
					   uint32_t offset, const void *from, uint32_t size)
{
	char *memory = vb_responder_resolve(qp, target);

	if (vb_likely(memory && vb_guarded_copy_in_order(memory + offset, from, size)))
		return VB_NO_FAULT;
	if (!target.length && (qp->attr.qp_access_flags & target.right))
		return VB_NO_FAULT;
	return vb_responder_deny(qp, target);
}

/* One store of the eight bytes at `from`. */
enum vb_fault vb_responder_atomic_write(struct vb_qp *qp, uint32_t key, uint64_t address,
					const void *from);
/* `placement` and `level` are as for ibv_wr_flush, and need not have been checked. */
enum vb_fault vb_responder_flush(struct vb_qp *qp, uint32_t key, uint64_t address, uint32_t length,
				 unsigned int placement, unsigned int level);

/* Queues the answer to a Read. Its key is checked in turn, by vb_responder_read. */
enum vb_fault vb_responder_accept_read(struct vb_qp *qp, struct vb_access source,
				       struct vb_reply **reply);
enum vb_fault vb_responder_read(struct vb_qp *qp, struct vb_access source, uint32_t offset,
				void *to, uint32_t size);

/* For a Send with Invalidate. */
enum vb_fault vb_responder_invalidate(struct vb_qp *qp, uint32_t key);

struct vb_atomic {
	enum ibv_wr_opcode opcode;
	uint32_t key;
	uint64_t address;
	uint64_t compare_add, swap;
	/* Masks, all zero for an ordinary atomic. A carry out of a bit of `field_ends` is lost. */
	uint64_t field_ends, not_compared, not_swapped;
};

/* Carries out an atomic, and queues its answer. */
enum vb_fault vb_responder_atomic(struct vb_qp *qp, const struct vb_atomic *atomic,
				  struct vb_reply **reply);

/* The oldest answer that is owed. The driver counts `replies_done` up when it has sent it. */
VB_INLINE struct vb_reply *vb_responder_next_reply(const struct vb_qp *qp)
{
	return qp->replies_done == qp->replies_accepted
		       ? NULL
		       : &qp->replies[qp->replies_done & qp->reply_mask];
}

enum ibv_event_type vb_fault_event(enum vb_fault fault);
/* For the requester: the status of a request that met this fault, and the reason in words. */
enum ibv_wc_status vb_fault_status(enum vb_fault fault);
const char *vb_fault_text(enum vb_fault fault);
