#include "core/responder.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "core/log.h"
#include "os/pages.h"

static const struct {
	enum ibv_wc_status status;
	const char *text;
} faults[VB_FAULTS] = {
	[VB_FAULT_NO_RECEIVE] = { IBV_WC_RNR_RETRY_EXC_ERR, "no receive is posted" },
	[VB_FAULT_KEY] = { IBV_WC_REM_ACCESS_ERR, "the rkey is not registered" },
	[VB_FAULT_PD] = { IBV_WC_REM_ACCESS_ERR, "the rkey belongs to another protection domain" },
	[VB_FAULT_RIGHT] = { IBV_WC_REM_ACCESS_ERR, "the rkey lacks the access right" },
	[VB_FAULT_RANGE] = { IBV_WC_REM_ACCESS_ERR, "the rkey does not cover the range" },
	[VB_FAULT_UNMAPPED] = { IBV_WC_REM_ACCESS_ERR, "the memory was unmapped while registered" },
	[VB_FAULT_NOT_ENABLED] = { IBV_WC_REM_INV_REQ_ERR,
				   "qp_access_flags forbids the operation" },
	[VB_FAULT_MISALIGNED] = { IBV_WC_REM_INV_REQ_ERR, "the address is not aligned to 8 bytes" },
	[VB_FAULT_TOO_MANY_READS] = { IBV_WC_REM_INV_REQ_ERR, "max_dest_rd_atomic is exceeded" },
	[VB_FAULT_TOO_LONG] = { IBV_WC_REM_INV_REQ_ERR, "the receive buffer is too short" },
	[VB_FAULT_MALFORMED] = { IBV_WC_REM_INV_REQ_ERR,
				 "the request is malformed, as when the path MTUs differ" },
	[VB_FAULT_NO_SRQ] = { IBV_WC_REM_INV_REQ_ERR, "remote_srqn is no SRQ of its XRC domain" },
	[VB_FAULT_RECEIVE_BUFFER] = { IBV_WC_REM_OP_ERR, "the receive buffer cannot be written" },
	[VB_FAULT_SOME_ACCESS] = { IBV_WC_REM_ACCESS_ERR,
				   "the rkey, its range or its rights do not allow that" },
	[VB_FAULT_SOME_REQUEST] = { IBV_WC_REM_INV_REQ_ERR,
				    "check its receive's length, qp_access_flags, "
				    "max_dest_rd_atomic and path MTU" },
};

enum ibv_wc_status vb_fault_status(enum vb_fault fault)
{
	return faults[fault].status;
}

enum ibv_event_type vb_fault_event(enum vb_fault fault)
{
	return faults[fault].status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
							     : IBV_EVENT_QP_REQ_ERR;
}

const char *vb_fault_text(enum vb_fault fault)
{
	return faults[fault].text;
}

void vb_responder_first_heard(struct vb_qp *qp)
{
	if (!qp->heard_in_rtr && qp->ibv.qp_type != IBV_QPT_UD)
		vb_qp_raise(qp, IBV_EVENT_COMM_EST);
	qp->heard_in_rtr = true;
}

enum vb_fault vb_responder_refuse(struct vb_qp *qp, enum vb_fault fault, const char *format, ...)
{
	char cause[VB_CAUSE_MAX];
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	if (!vb_qp_is_reliable(qp)) {
		vb_log_debug("%s: QP %#x drops a request: %s", qp->device->ibv.name, qp->ibv.qp_num,
			     cause);
		return fault;
	}
	qp->fault = fault;
	vb_qp_fail(qp, vb_fault_event(fault), "%s", cause);
	return fault;
}

enum vb_fault vb_responder_deny(struct vb_qp *qp, struct vb_access access)
{
	char cause[VB_CAUSE_MAX];

	if (!(qp->attr.qp_access_flags & access.right))
		return vb_responder_refuse(qp, VB_FAULT_NOT_ENABLED, "qp_access_flags lacks %s",
					   vb_right_name(access.right));
	enum vb_denial denial = vb_remote_access_explain(qp, access, cause);

	return vb_responder_refuse(qp, (enum vb_fault)(VB_FAULT_KEY + (int)denial), "%s", cause);
}

static enum vb_fault check_room_for_reply(struct vb_qp *qp)
{
	if (qp->replies_accepted - qp->replies_done < qp->attr.max_dest_rd_atomic)
		return VB_NO_FAULT;
	return vb_responder_refuse(
		qp, VB_FAULT_TOO_MANY_READS,
		"more reads and atomics are outstanding than max_dest_rd_atomic %u",
		qp->attr.max_dest_rd_atomic);
}

static struct vb_reply *queue_reply(struct vb_qp *qp, struct vb_reply reply)
{
	struct vb_reply *slot = &qp->replies[qp->replies_accepted++ & qp->reply_mask];

	*slot = reply;
	vb_qp_count_arrival(qp, reply.source.length, true);
	return slot;
}

enum vb_fault vb_responder_accept_read(struct vb_qp *qp, struct vb_access source,
				       struct vb_reply **reply)
{
	if (!(qp->attr.qp_access_flags & source.right))
		return vb_responder_deny(qp, source);
	enum vb_fault fault = check_room_for_reply(qp);

	if (!fault)
		*reply = queue_reply(qp, (struct vb_reply){ .source = source });
	return fault;
}

enum vb_fault vb_responder_read(struct vb_qp *qp, struct vb_access source, uint32_t offset,
				void *to, uint32_t size)
{
	const char *memory = vb_responder_resolve(qp, source);

	if (!source.length || (memory && vb_guarded_copy(to, memory + offset, size)))
		return VB_NO_FAULT;
	return vb_responder_deny(qp, source);
}

enum vb_fault vb_responder_invalidate(struct vb_qp *qp, uint32_t key)
{
	const char *refusal = vb_invalidate(qp, key);

	if (!refusal)
		return VB_NO_FAULT;
	return vb_responder_refuse(qp, VB_FAULT_KEY, "a send cannot invalidate rkey %#x: %s", key,
				   refusal);
}

/* Finds the word for an atomic or an atomic write. */
static enum vb_fault resolve_word(struct vb_qp *qp, struct vb_access target, void **word)
{
	*word = vb_responder_resolve(qp, target);
	if ((target.address | (uintptr_t)*word) % sizeof(uint64_t))
		return vb_responder_refuse(qp, VB_FAULT_MISALIGNED,
					   "an atomic at %#" PRIx64 " is not aligned to 8 bytes",
					   target.address);
	return *word ? VB_NO_FAULT : vb_responder_deny(qp, target);
}

enum vb_fault vb_responder_atomic_write(struct vb_qp *qp, uint32_t key, uint64_t address,
					const void *from)
{
	struct vb_access target = { address, sizeof(uint64_t), key, IBV_ACCESS_REMOTE_WRITE };
	void *word;
	enum vb_fault fault = resolve_word(qp, target, &word);

	if (fault || vb_guarded_move_word(word, from))
		return fault;
	return vb_responder_deny(qp, target);
}

enum vb_fault vb_responder_flush(struct vb_qp *qp, uint32_t key, uint64_t address, uint32_t length,
				 unsigned int placement, unsigned int level)
{
	const struct vb_region *region = vb_region_find(key);
	struct vb_access target = { address, length, key, VB_ACCESS_FLUSH_GLOBAL };

	if (!vb_flush_is_valid(placement, level))
		return vb_responder_refuse(qp, VB_FAULT_MALFORMED, "a flush is malformed");
	if (level == VB_FLUSH_REGION && region) {
		target.address = region->iova;
		target.length = region->length;
	}
	/* Earlier writes are visible to the whole host already. */
	if ((placement & VB_FLUSH_GLOBAL) && !vb_responder_resolve(qp, target))
		return vb_responder_deny(qp, target);
	if (!(placement & VB_FLUSH_PERSISTENT))
		return VB_NO_FAULT;
	target.right = VB_ACCESS_FLUSH_PERSISTENT;
	char *memory = vb_responder_resolve(qp, target);

	return memory && vb_pages_persist(memory, target.length) ? VB_NO_FAULT
								 : vb_responder_deny(qp, target);
}

static uint64_t masked_result(const struct vb_atomic *atomic, uint64_t original)
{
	uint64_t operand = atomic->compare_add, ends = atomic->field_ends;

	if (atomic->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		return ((original & ~ends) + (operand & ~ends)) ^ ((original ^ operand) & ends);
	if ((original ^ operand) & ~atomic->not_compared)
		return original;
	return (original & atomic->not_swapped) | (atomic->swap & ~atomic->not_swapped);
}

static bool apply_masked(const struct vb_atomic *atomic, uint64_t *word, uint64_t *original)
{
	for (uint64_t guess = 0;; guess = *original) {
		if (!vb_guarded_compare_swap(word, guess, masked_result(atomic, guess), original))
			return false;
		if (*original == guess)
			return true;
	}
}

static bool apply(const struct vb_atomic *atomic, uint64_t *word, uint64_t *original)
{
	if (atomic->field_ends | atomic->not_compared | atomic->not_swapped)
		return apply_masked(atomic, word, original);
	if (atomic->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		return vb_guarded_fetch_add(word, atomic->compare_add, original);
	return vb_guarded_compare_swap(word, atomic->compare_add, atomic->swap, original);
}

enum vb_fault vb_responder_atomic(struct vb_qp *qp, const struct vb_atomic *atomic,
				  struct vb_reply **reply)
{
	struct vb_access target = { atomic->address, sizeof(uint64_t), atomic->key,
				    IBV_ACCESS_REMOTE_ATOMIC };
	uint64_t original;
	void *word;
	enum vb_fault fault = resolve_word(qp, target, &word);

	if (!fault)
		fault = check_room_for_reply(qp);
	if (fault)
		return fault;
	if (!apply(atomic, word, &original))
		return vb_responder_deny(qp, target);
	*reply = queue_reply(qp, (struct vb_reply){ target, original, .atomic = true });
	return VB_NO_FAULT;
}
