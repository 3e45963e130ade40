/* Faults that a card would report too, though with no word of where they come from. */
#include <inttypes.h>
#include <string.h>

#include "check/check.h"
#include "core/responder.h"

/* No opcode, length or flag that a program could take for granted. */
#define RUBBISH 0x5a5a5a5a

/* The access that was refused last, and so the cause of a fault that has the same words. */
static struct {
	struct vb_access access;
	enum vb_denial denial;
	char cause[VB_CAUSE_MAX];
} denied;

/* A program that has once posted again after ENOMEM uses that as flow control. */
static bool retries_when_full;

void vb_fault_denied(const struct vb_access *access, int denial, const char *cause)
{
	denied.access = *access;
	denied.denial = (enum vb_denial)denial;
	memcpy(denied.cause, cause, strlen(cause) + 1);
}

static bool speaks_of_path(const char *cause)
{
	return strcasestr(cause, "mtu") || strstr(cause, "rq_psn") || strstr(cause, "LID");
}

/* VB_RULES for what is not the program's fault, such as a peer that has died. */
static enum vb_rule rule_for(const struct vb_qp *qp, enum ibv_wc_status status)
{
	/* The peer's fault may have been injected. If it was real, the peer reports it. */
	if (vb_process_config()->fail[0] &&
	    (status == IBV_WC_REM_OP_ERR || strstr(qp->cause, "Terminate")))
		return VB_RULES;
	if (strstr(qp->cause, "for a local failure"))
		return VB_RULES;
	if (speaks_of_path(qp->cause))
		return VB_RULE_PATH_MISMATCH;
	switch (status) {
	case IBV_WC_LOC_LEN_ERR:
	case IBV_WC_LOC_PROT_ERR:
	case IBV_WC_LOC_ACCESS_ERR:
	case IBV_WC_MW_BIND_ERR:
		return VB_RULE_LOCAL_ACCESS;
	case IBV_WC_REM_ACCESS_ERR:
	case IBV_WC_REM_INV_REQ_ERR:
	case IBV_WC_REM_OP_ERR:
		return VB_RULE_REMOTE_ACCESS;
	case IBV_WC_RNR_RETRY_EXC_ERR:
		return VB_RULE_RNR_EXHAUSTED;
	case IBV_WC_SUCCESS:
		if (qp->fault == VB_FAULT_NO_RECEIVE)
			return VB_RULE_RNR_EXHAUSTED;
		/* On iWARP a send has completed by the time its target objects. */
		return (qp->fault && qp->fault != VB_FAULT_MALFORMED) ||
				       strstr(qp->cause, "Terminate")
			       ? VB_RULE_REMOTE_ACCESS
			       : VB_RULES;
	default:
		return VB_RULES;
	}
}

void vb_fault_failed(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send)
{
	struct vb_record *record = vb_record_of(qp), *region = NULL;
	struct vb_finding finding = { .rule = rule_for(qp, status) };
	struct vb_request *request = NULL;

	if (!record || finding.rule == VB_RULES || strstr(qp->cause, "--fail"))
		return;
	if (send)
		request = vb_list_first(&record->queues.sends, struct vb_request, node);
	else if (status)
		request = vb_request_find_receive(qp, qp->receiving->wr_id);
	if (request && request->is_receive)
		vb_region_receive_used(request);
	if (request && request->reported)
		return;
	if (!strcmp(denied.cause, qp->cause)) {
		region = vb_region_record(denied.access.key)
				 ?: vb_record_of_dead_key(denied.access.key);
		if (denied.denial == VB_DENIED_UNMAPPED)
			finding.rule = VB_RULE_STALE_REGISTRATION;
		/* A peer's access to a hole was reported as it began. */
		if (denied.denial == VB_DENIED_UNMAPPED && !request && region && !region->dead &&
		    !vb_list_empty(&region->region.holes))
			return;
	}
	vb_finding_request(&finding, request);
	vb_finding_history(&finding, region);
	vb_finding_history(&finding, record);
	if (request)
		vb_finding_report(&finding, "%s %#" PRIx64 " on %s failed with %s: %s",
				  request->operation, request->wr_id, record->name,
				  vb_status_name(status), qp->cause);
	else
		vb_finding_report(&finding, "%s %s: %s", record->name,
				  qp->fault ? "refused its peer's request" : "failed", qp->cause);
}

void vb_fault_mismatched(struct vb_qp *qp, const char *why)
{
	const struct vb_record *record = vb_record_of(qp);
	struct vb_finding finding = { .rule = VB_RULE_PATH_MISMATCH };

	if (!record)
		return;
	vb_finding_place(&finding, record->queues.connected, "%s was given its path", record->name);
	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "%s: %s", record->name, why);
}

void vb_fault_ring_misused(struct vb_qp *qp, enum vb_ring_fault fault, const char *why)
{
	static const enum vb_rule rules[] = {
		[VB_RING_MISSING_STAMP] = VB_RULE_MISSING_STAMP,
		[VB_RING_EARLY_OWNER] = VB_RULE_EARLY_OWNER,
		[VB_RING_HEADROOM] = VB_RULE_HEADROOM_USED,
		[VB_RING_MALFORMED] = VB_RULE_MALFORMED_ENTRY,
	};
	const struct vb_record *record = vb_record_of(qp);
	struct vb_finding finding = { .rule = rules[fault] };

	if (!record)
		return;
	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "%s: %s", record->name, why);
}

static struct vb_record *find_qp(const struct vb_cq *cq, uint32_t qp_num)
{
	vb_list_each(qp, &vb_context_of(cq->ibv.context)->objects[VB_QP], struct vb_qp, object.node)
		if (qp->ibv.qp_num == qp_num)
			return vb_record_of(qp);
	return NULL;
}

void vb_fault_overrun(struct vb_cq *cq, const struct vb_cqe *lost)
{
	const struct vb_record *record = vb_record_of(cq), *qp = find_qp(cq, lost->wc.qp_num);
	struct vb_finding finding = { .rule = VB_RULE_CQ_OVERRUN };

	if (!record)
		return;
	vb_finding_history(&finding, record);
	if (qp)
		vb_finding_place(&finding, qp->queues.last_done, "the request was posted");
	vb_finding_history(&finding, qp);
	vb_finding_report(
		&finding,
		"%s has all its %d entries unpolled, so the completion of request %#" PRIx64
		" on QP %#x is lost",
		record->name, cq->ibv.cqe, lost->wc.wr_id, lost->wc.qp_num);
}

void vb_fault_flushed(struct vb_record *record)
{
	const struct vb_qp *qp = record->handle;
	struct vb_queue_record *queues = &record->queues;
	struct vb_finding finding = { .rule = VB_RULE_FLUSHED_WORK,
				      .level = VB_LEVEL_NOTE,
				      .flags = VB_FINDING_IF_FAILED };

	if (record->kind != VB_QP || queues->flush_noted)
		return;
	queues->flush_noted = true;
	vb_finding_place(&finding, queues->failed_at, "%s called", queues->failed_in);
	vb_finding_history(&finding, record);
	if (qp->cause[0])
		vb_finding_report(&finding, "%s flushed its work after a fault: %s", record->name,
				  qp->cause);
	else
		vb_finding_report(
			&finding,
			"%s flushed its work with IBV_WC_WR_FLUSH_ERR because of %s, which is no fault",
			record->name, queues->failed_in ?: "the end of its connection");
}

void vb_fault_polled(struct vb_cq *cq, struct ibv_wc *wc, int count)
{
	vb_waits_stir();
	for (; count--; wc++) {
		if (wc->status == IBV_WC_SUCCESS)
			continue;
		wc->opcode = RUBBISH;
		wc->byte_len = wc->imm_data = wc->src_qp = wc->wc_flags = RUBBISH;
	}
}

static bool will_be_told(const struct vb_record *record)
{
	const struct vb_qp *qp = record->handle;

	vb_list_each(request, &record->queues.sends, struct vb_request, node)
		if (request->signaled)
			return true;
	return qp->reported != qp->sq.freed;
}

bool vb_fault_send_queue_full(struct vb_record *record)
{
	const struct vb_qp *qp = record->handle;
	struct vb_queue_record *queues = &record->queues;

	if (!qp->sq.depth || qp->sq.posted - qp->sq.freed != qp->sq.depth)
		return false;
	bool for_good = !will_be_told(record);

	if (!for_good && (!queues->answered || queues->overflow || retries_when_full))
		return false;
	struct vb_finding finding = vb_finding_here(VB_RULE_SEND_QUEUE_FULL, VB_LEVEL_ERROR);

	vb_finding_history(&finding, record);
	if (for_good) {
		vb_finding_report(
			&finding,
			"all %u send slots of %s hold unsignaled work, so no completion will ever free them",
			qp->sq.depth, record->name);
		return true;
	}
	finding.flags = VB_FINDING_PROVISIONAL;
	queues->overflow = vb_finding_report(
		&finding,
		"the peer has replied, but all %u send slots of %s are still used because no send completion was polled, and the program never posted again",
		qp->sq.depth, record->name);
	return false;
}

void vb_fault_send_accepted(struct vb_record *record)
{
	struct vb_queue_record *queues = &record->queues;

	queues->answered = false;
	if (vb_likely(!queues->overflow))
		return;
	vb_finding_retract(queues->overflow);
	queues->overflow = 0;
	retries_when_full = true;
}
