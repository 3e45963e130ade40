#include "core/send.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "core/ah.h"
#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/responder.h"
#include "core/xrc.h"

static const struct {
	const char *name;
	enum ibv_wc_opcode completes_as;
} operations[] = {
	[IBV_WR_RDMA_WRITE] = { "write", IBV_WC_RDMA_WRITE },
	[IBV_WR_RDMA_WRITE_WITH_IMM] = { "write with immediate", IBV_WC_RDMA_WRITE },
	[IBV_WR_SEND] = { "send", IBV_WC_SEND },
	[IBV_WR_SEND_WITH_IMM] = { "send with immediate", IBV_WC_SEND },
	[IBV_WR_RDMA_READ] = { "read", IBV_WC_RDMA_READ },
	[IBV_WR_ATOMIC_CMP_AND_SWP] = { "compare and swap", IBV_WC_COMP_SWAP },
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = { "fetch and add", IBV_WC_FETCH_ADD },
	[IBV_WR_LOCAL_INV] = { "invalidation", IBV_WC_LOCAL_INV },
	[IBV_WR_BIND_MW] = { "bind", IBV_WC_BIND_MW },
	[VB_WR_NOP] = { "ring entry", IBV_WC_SEND },
	[VB_WR_FLUSH] = { "flush", (enum ibv_wc_opcode)VB_WC_FLUSH },
	[IBV_WR_ATOMIC_WRITE] = { "atomic write", IBV_WC_ATOMIC_WRITE },
	[IBV_WR_SEND_WITH_INV] = { "send with invalidate", IBV_WC_SEND },
};

const char *vb_send_name(const struct vb_send *send)
{
	return operations[send->opcode].name;
}

/* The request must have just been counted as done. */
void vb_send_report(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status)
{
	*vb_cq_next(qp->send_cq) = (struct vb_cqe){
		.wc = { .wr_id = send->wr_id,
			.status = status,
			.opcode = operations[send->opcode].completes_as,
			.byte_len = status ? 0 : send->length,
			.qp_num = qp->ibv.qp_num },
		.freed = &qp->sq.freed,
		.frees = qp->sq.done - qp->reported,
	};
	qp->reported = qp->sq.done;
	vb_cq_publish(qp->send_cq, status != IBV_WC_SUCCESS);
}

static void complete_in_error(struct vb_qp *qp, enum ibv_wc_status status)
{
	const struct vb_send *oldest = vb_send_at(qp, qp->sq.done);

	vb_hook(send_done, qp, oldest, status);
	qp->sq.done++;
	vb_send_report(qp, oldest, status);
}

void vb_send_complete_slowly(struct vb_qp *qp, const struct vb_send *oldest)
{
	vb_hook(send_done, qp, oldest, IBV_WC_SUCCESS);
	vb_send_succeed(qp, oldest);
	vb_send_settle(qp);
}

void vb_send_flush(struct vb_qp *qp)
{
	if (qp->sq.done != qp->sq.posted)
		vb_log_debug("%s: QP %#x flushes %u sends", qp->device->ibv.name, qp->ibv.qp_num,
			     qp->sq.posted - qp->sq.done);
	while (qp->sq.done != qp->sq.posted)
		complete_in_error(qp, IBV_WC_WR_FLUSH_ERR);
	qp->sent = qp->sq.done;
	qp->reads_sent = qp->locals = 0;
}

static void finish_drain(struct vb_qp *qp)
{
	if (qp->sq.done == qp->drain_to && qp->attr.en_sqd_async_notify) {
		qp->attr.en_sqd_async_notify = 0;
		vb_qp_raise(qp, IBV_EVENT_SQ_DRAINED);
	}
}

/* Everything posted so far counts as begun: a driver may be part of the way through any of it. */
void vb_send_drain(struct vb_qp *qp)
{
	qp->drain_to = qp->sq.posted;
	finish_drain(qp);
}

static void resume(struct vb_timer *timer)
{
	vb_send_start(vb_container_of(timer, struct vb_qp, after_locals));
}

static bool carry_out(struct vb_qp *qp, struct vb_send *send)
{
	if (send->opcode == VB_WR_NOP)
		return true;
	bool binds = send->opcode == IBV_WR_BIND_MW;
	const char *refusal = binds ? vb_window_bind(qp, &send->bind)
				    : vb_invalidate(qp, send->key_to_invalidate);

	if (!refusal)
		return true;
	(void)snprintf(qp->cause, sizeof(qp->cause), "rkey %#x: %s",
		       binds ? send->bind.window_key : send->key_to_invalidate, refusal);
	send->status = IBV_WC_MW_BIND_ERR;
	return false;
}

static void run_locals(struct vb_qp *qp)
{
	uint32_t start = qp->sent;

	while (qp->sq.done == qp->sent && vb_send_is_due(qp)) {
		struct vb_send *send = vb_send_at(qp, qp->sent);

		if (!(send->flags & VB_SEND_LOCAL) || send->status || !carry_out(qp, send))
			break;
		qp->locals--;
		vb_send_advance(qp, send);
		vb_hook(send_done, qp, send, IBV_WC_SUCCESS);
		vb_send_succeed(qp, send);
	}
	/* Not at once, because the driver is in the middle of a completion. */
	if (qp->sent != start && qp->sent != qp->sq.posted)
		vb_timer_start(&qp->after_locals, 0, resume);
}

static bool has_failed(const struct vb_send *send)
{
	return send->status && send->status != VB_SEND_HELD;
}

/* Acts on what had to wait for earlier requests: a local one, a failure, or the end of a drain. */
void vb_send_settle(struct vb_qp *qp)
{
	run_locals(qp);

	const struct vb_send *oldest = vb_send_at(qp, qp->sq.done);
	char heading[96];

	if (qp->state == IBV_QPS_SQD)
		finish_drain(qp);
	if (qp->sq.done == qp->sq.posted || !has_failed(oldest))
		return;
	(void)snprintf(heading, sizeof(heading), "%s %#" PRIx64 " failed with %s",
		       operations[oldest->opcode].name, oldest->wr_id,
		       vb_status_name(oldest->status));
	vb_qp_report(qp, heading);
	vb_hook(failed, qp, oldest->status, oldest);
	complete_in_error(qp, oldest->status);
	vb_qp_move(qp, vb_qp_is_reliable(qp) ? IBV_QPS_ERR : IBV_QPS_SQE);
}

static bool earlier_has_failed(const struct vb_qp *qp, const struct vb_send *send)
{
	for (uint32_t index = qp->sq.done; vb_send_at(qp, index) != send; index++)
		if (has_failed(vb_send_at(qp, index)))
			return true;
	return false;
}

void vb_send_fail(struct vb_qp *qp, struct vb_send *send, enum ibv_wc_status status,
		  const char *format, ...)
{
	va_list arguments;

	if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_SQE || earlier_has_failed(qp, send))
		return;
	va_start(arguments, format);
	(void)vsnprintf(qp->cause, sizeof(qp->cause), format, arguments);
	va_end(arguments);
	send->status = (uint8_t)status;
	qp->irregular = true;
	vb_send_settle(qp);
}

void vb_send_fail_remotely(struct vb_qp *qp, struct vb_send *send, enum vb_fault fault)
{
	char target[48] = "";

	if (operations[send->opcode].completes_as != IBV_WC_SEND)
		(void)snprintf(target, sizeof(target), " at %#" PRIx64 " with rkey %#x",
			       send->remote_address, send->key);
	vb_send_fail(qp, send, vb_fault_status(fault), "peer QP %#x refused %u bytes%s: %s",
		     qp->attr.dest_qp_num, send->length, target, vb_fault_text(fault));
}

bool vb_send_survives_rnr(struct vb_qp *qp, struct vb_send *send, unsigned int retries)
{
	if (qp->attr.rnr_retry == VB_RNR_RETRY_FOREVER || retries < qp->attr.rnr_retry)
		return true;
	vb_send_fail(qp, send, IBV_WC_RNR_RETRY_EXC_ERR,
		     "peer QP %#x had no receive posted, and rnr_retry is %u", qp->attr.dest_qp_num,
		     qp->attr.rnr_retry);
	return false;
}

static unsigned int right_needed(const struct vb_qp *qp, const struct vb_send *send)
{
	/* No region has a remote right to write without the local one. */
	if (send->opcode == IBV_WR_RDMA_READ && qp->driver->read_sink_access)
		return qp->driver->read_sink_access;
	return vb_send_fetches(send) ? IBV_ACCESS_LOCAL_WRITE : 0;
}

void vb_send_deny(struct vb_qp *qp, struct vb_send *send, const struct ibv_sge *sge)
{
	char cause[VB_CAUSE_MAX];

	vb_access_explain(qp->pd, vb_access_of(sge, right_needed(qp, send)), cause);
	vb_send_fail(qp, send, IBV_WC_LOC_PROT_ERR, "%s", cause);
}

bool vb_send_scatter(struct vb_qp *qp, struct vb_send *send, uint32_t offset, const void *from,
		     uint32_t size)
{
	const struct ibv_sge *bad =
		vb_buffers_copy(vb_send_buffers(qp, send), right_needed(qp, send), offset,
				(char *)(uintptr_t)from, size);

	if (bad)
		vb_send_deny(qp, send, bad);
	return !bad;
}

bool vb_send_list(struct vb_qp *qp, struct vb_send *send, uint32_t offset, uint32_t size,
		  struct iovec *pieces, size_t *count)
{
	if (send->flags & IBV_SEND_INLINE) {
		pieces[0] = (struct iovec){ (char *)send->sge + offset, size };
		*count = size != 0;
		return true;
	}
	const struct ibv_sge *bad = vb_buffers_list(
		vb_send_buffers(qp, send), right_needed(qp, send), offset, size, pieces, count);

	if (bad)
		vb_send_deny(qp, send, bad);
	return !bad;
}

void vb_send_rewind(struct vb_qp *qp, uint32_t index)
{
	while (qp->sent != index)
		qp->reads_sent -= vb_send_fetches(vb_send_at(qp, --qp->sent));
}

int vb_send_inline_begin(struct vb_send *send)
{
	if (vb_send_fetches(send) || send->opcode == VB_WR_FLUSH)
		return vb_refuse(EINVAL, "a %s cannot be inline", operations[send->opcode].name);
	send->flags |= IBV_SEND_INLINE;
	send->length = 0;
	return 0;
}

int vb_send_inline_append(const struct vb_qp *qp, struct vb_send *send, const void *data,
			  size_t size)
{
	uint32_t room = qp->attr.cap.max_inline_data;

	if (size > room - send->length)
		return vb_refuse(EINVAL, "inline data is above max_inline_data %u", room);
	if (size)
		memcpy((char *)send->sge + send->length, data, size);
	send->length += (uint32_t)size;
	return 0;
}

static int copy_inline(const struct vb_qp *qp, struct vb_send *send, const struct ibv_send_wr *wr)
{
	int error = vb_send_inline_begin(send);

	for (int i = 0; i < wr->num_sge && !error; i++)
		error = vb_send_inline_append(qp, send,
					      (const void *)(uintptr_t)wr->sg_list[i].addr,
					      wr->sg_list[i].length);
	return error;
}

VB_OUT_OF_LINE static int copy_rare_target(struct vb_send *send, const struct ibv_send_wr *wr)
{
	if (send->opcode == VB_WR_FLUSH)
		return vb_refuse(EINVAL, "only ibv_wr_flush can post a flush");
	if (send->opcode == IBV_WR_BIND_MW) {
		send->flags &= (uint8_t)~IBV_SEND_INLINE;
		return vb_bind_describe(&send->bind, wr->bind_mw.mw, wr->bind_mw.rkey,
					&wr->bind_mw.bind_info);
	}
	send->remote_address = wr->wr.atomic.remote_addr;
	send->compare_add = wr->wr.atomic.compare_add;
	send->swap = wr->wr.atomic.swap;
	send->key = vb_send_is_atomic(send) ? wr->wr.atomic.rkey : wr->wr.rdma.rkey;
	return 0;
}

VB_INLINE int copy_target(const struct vb_qp *qp, struct vb_send *send,
			  const struct ibv_send_wr *wr)
{
	if (vb_unlikely(qp->ibv.qp_type == IBV_QPT_XRC_SEND))
		send->srq_number = wr->qp_type.xrc.remote_srqn & VB_SRQN_MASK;
	if (vb_unlikely(qp->ibv.qp_type == IBV_QPT_UD)) {
		if (!wr->wr.ud.ah)
			return vb_refuse(EINVAL, "a datagram needs an address handle");
		vb_send_address(qp, send, &vb_ah_of(wr->wr.ud.ah)->address, wr->wr.ud.remote_qpn,
				wr->wr.ud.remote_qkey);
	} else if (vb_unlikely(wr->opcode > IBV_WR_RDMA_READ)) {
		return copy_rare_target(send, wr);
	} else if (vb_unlikely(wr->opcode == IBV_WR_RDMA_READ &&
			       wr->num_sge > qp->device->attr.max_sge_rd)) {
		return vb_refuse(EINVAL, "num_sge %d is above a read's max_sge_rd %d", wr->num_sge,
				 qp->device->attr.max_sge_rd);
	} else {
		send->remote_address = wr->wr.rdma.remote_addr;
		send->key = wr->wr.rdma.rkey;
	}
	return 0;
}

/* A card finds a wrong length only when it comes to the request. */
void vb_send_examine(struct vb_qp *qp, struct vb_send *send, uint64_t length)
{
	bool is_word = vb_send_is_atomic(send) || send->opcode == IBV_WR_ATOMIC_WRITE;

	if (vb_send_is_local(send)) {
		send->length = 0;
		send->flags |= VB_SEND_LOCAL;
		qp->locals++;
		vb_send_settle(qp);
		return;
	}
	if (send->opcode == VB_WR_FLUSH) {
		send->length = 0;
		length = send->flush.length;
	}
	if (length > qp->max_message)
		vb_send_fail(qp, send, IBV_WC_LOC_LEN_ERR,
			     "its %" PRIu64 " bytes are above the limit of %u", length,
			     qp->max_message);
	else if (is_word && length != sizeof(uint64_t))
		vb_send_fail(qp, send, IBV_WC_LOC_LEN_ERR,
			     "its buffer has %" PRIu64 " bytes, not 8", length);
}

int vb_send_refuse_state(const struct vb_qp *qp)
{
	return vb_refuse(EINVAL, "QP %#x cannot send in %s", qp->ibv.qp_num,
			 vb_qp_state_name(qp->state));
}

int vb_send_refuse_full(const struct vb_qp *qp)
{
	return vb_refuse(ENOMEM,
			 "QP %#x has used all %u send slots; polling a completion frees them",
			 qp->ibv.qp_num, qp->sq.depth);
}

VB_COLD static int explain_refusal(const struct vb_qp *qp, const struct ibv_send_wr *wr)
{
	if (qp->state < IBV_QPS_RTS)
		return vb_send_refuse_state(qp);
	if (qp->sq.posted - qp->sq.freed == qp->sq.depth)
		return vb_send_refuse_full(qp);
	if ((uint32_t)wr->num_sge > qp->sq.max_sge)
		return vb_refuse(EINVAL, "num_sge %d is above max_send_sge %u", wr->num_sge,
				 qp->sq.max_sge);
	return vb_refuse(EINVAL, "QP %#x does not take opcode %d", qp->ibv.qp_num, wr->opcode);
}

VB_INLINE int post_one(struct vb_qp *qp, const struct ibv_send_wr *wr, bool observed)
{
	if (vb_unlikely(qp->state < IBV_QPS_RTS || qp->sq.posted - qp->sq.freed == qp->sq.depth ||
			(uint32_t)wr->num_sge > qp->sq.max_sge || (uint32_t)wr->opcode >= 32 ||
			!(qp->opcodes & VB_BIT(wr->opcode))))
		return explain_refusal(qp, wr);

	struct vb_send *send = vb_send_at(qp, qp->sq.posted);
	uint64_t length;

	vb_send_init(qp, send, wr->wr_id, wr->opcode, wr->send_flags);
	send->immediate = wr->imm_data;
	int error = copy_target(qp, send, wr);

	if (send->flags & IBV_SEND_INLINE) {
		error = error ? error : copy_inline(qp, send, wr);
		length = send->length;
	} else {
		length = vb_sges_copy(send->sge, wr->sg_list, wr->num_sge);
		send->length = (uint32_t)length;
	}
	if (vb_unlikely(error))
		return error;
	vb_send_enqueue(qp, send, length, observed);
	return 0;
}

int vb_post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct vb_qp *qp = vb_qp_of(ibv);
	int error = 0;

	vb_lock();
	vb_turn_await(&qp->builder.turn);
	for (; wr; wr = wr->next) {
		error = post_one(qp, wr, false);
		if (vb_unlikely(error)) {
			*bad = wr;
			break;
		}
	}
	vb_send_start(qp);
	vb_unlock();
	return -error;
}

/* Leaves `wr` at the request that it refuses. */
static int post_and_tell(struct vb_qp *qp, struct ibv_send_wr **wr)
{
	int error = 0;

	vb_turn_await(&qp->builder.turn);
	while (*wr && !(error = vb_hook_ask(posting, qp, *wr) ?: post_one(qp, *wr, true)))
		*wr = (*wr)->next;
	vb_send_start(qp);
	return error;
}

int vb_post_send_observed(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	int error = VB_DATA_CALL("ibv_post_send", ibv, post_and_tell(vb_qp_of(ibv), &wr));

	if (error)
		*bad = wr;
	return -error;
}
