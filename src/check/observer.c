/* The checker's table of hooks, and the call that each thread is in. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "check/check.h"
#include "core/process.h"

static _Thread_local struct {
	struct vb_call call;
	const struct vb_stack *stack;
	bool reported;
	int refusal;
	char why[VB_REASON_MAX];
} current;

const struct vb_call *vb_current_call(void)
{
	return &current.call;
}

bool vb_current_verb_is(const char *verb)
{
	return current.call.verb && !strcmp(current.call.verb, verb);
}

const struct vb_stack *vb_current_stack(void)
{
	if (current.call.verb && !current.stack)
		current.stack = current.call.data_path ? vb_stack_take_quickly(current.call.caller)
						       : vb_stack_take(current.call.caller);
	return current.call.verb ? current.stack : NULL;
}

struct vb_finding vb_finding_here(enum vb_rule rule, enum vb_level level)
{
	struct vb_finding finding = { .rule = rule, .level = level };

	if (current.call.verb)
		vb_finding_place(&finding, vb_stack_take(current.call.caller), "%s called",
				 current.call.verb);
	return finding;
}

static int uses(void *handle)
{
	struct vb_record *record = vb_record_of(handle);
	int error = record ? vb_lifetime_check(record) : 0;

	current.reported |= error != 0;
	return error;
}

static int calling(const struct vb_call *call)
{
	struct vb_record *record = vb_record_of(call->handle);

	current.call = *call;
	current.stack = NULL;
	current.reported = false;
	if (!call->handle && vb_lifetime_check_null()) {
		current.reported = true;
		return -EINVAL;
	}
	/* A region that goes too early must find its request still waiting. */
	if (!record || record->kind != VB_MR)
		vb_contents_start_delayed(false);
	if (record && (record->dead || record->inherited || record->kind == VB_CM_ID)) {
		int error = uses(call->handle);

		if (error)
			return error;
	}
	if (record && record->kind == VB_MR && vb_current_verb_is("ibv_dereg_mr"))
		vb_region_deregistering(record);
	if (record && record->kind == VB_CQ && strstr(call->verb, "poll"))
		vb_wait_polls(record);
	else if (record && !call->data_path && strstr(call->verb, "_get_") &&
		 strstr(call->verb, "_event"))
		vb_wait_begins(record, call);
	else
		vb_waits_stir();
	return 0;
}

static void refused(int error, const char *why)
{
	current.refusal = error;
	(void)snprintf(current.why, sizeof(current.why), "%s", why);
}

static void explain(const struct vb_call *call, int error)
{
	struct vb_record *record = vb_record_of(call->handle);
	bool sends = vb_current_verb_is("ibv_post_send") || vb_current_verb_is("ibv_wr_complete");

	/* Without a reason, it was an observer that failed the call. */
	if (current.reported || error != current.refusal)
		return;
	if (error == EBUSY && record)
		vb_lifetime_refused(record, current.why);
	if (error != EINVAL && error != ENOMEM)
		return;
	if (error == ENOMEM && sends && record && vb_fault_send_queue_full(record))
		return;
	struct vb_finding finding = { .rule = VB_RULE_REFUSED_CALL, .level = VB_LEVEL_NOTE };

	vb_finding_place(&finding, vb_current_stack(), "%s called", call->verb);
	vb_finding_report(&finding, "%s failed with %s: %s", call->verb,
			  error == EINVAL ? "EINVAL" : "ENOMEM", current.why);
}

static void finish(const struct vb_call *call)
{
	struct vb_record *record = vb_record_of(call->handle);

	if (!record)
		return;
	if (vb_current_verb_is("ibv_destroy_qp"))
		vb_lifetime_qp_destroyed(record);
	if (vb_current_verb_is("ibv_rereg_mr")) {
		vb_region_dies(record);
		vb_region_born(record);
	}
	if (record->dead || vb_current_verb_is("rdma_migrate_id"))
		vb_events_awaited(record);
}

static void returned(const struct vb_call *call, int result)
{
	/* A signal handler may have made calls while this one blocked. */
	current.call = *call;
	if (!call->data_path)
		vb_wait_ends();
	if (result < 0)
		explain(call, -result);
	else if (!call->data_path)
		finish(call);
	current.call.verb = NULL;
	/* The reason for a bad ibv_wr_* call comes before ibv_wr_complete, which returns it. */
	if (result < 0 || !call->data_path)
		current.refusal = 0;
}

static void born(enum vb_object_kind kind, void *handle)
{
	struct vb_record *record = vb_record_add(kind, handle);

	if (record && kind == VB_MR)
		vb_region_born(record);
}

static void dying(enum vb_object_kind kind, void *handle)
{
	struct vb_record *record = vb_record_of(handle);

	if (!record || record->dead)
		return;
	vb_lifetime_ends(record);
	if (kind == VB_MR)
		vb_region_dies(record);
	if (kind == VB_QP || kind == VB_SRQ)
		vb_requests_drop(record);
	vb_record_bury(record);
}

static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	struct vb_record *record = vb_record_of(qp);

	vb_waits_stir();
	if (!record || qp->state == from)
		return;
	if (qp->state == IBV_QPS_RESET) {
		vb_requests_drop(record);
		record->queues.flush_noted = false;
	} else if (qp->state == IBV_QPS_RTR) {
		record->queues.connected = vb_current_stack();
	} else if (qp->state == IBV_QPS_ERR) {
		/* Any call makes progress, and so may happen to notice what a peer did. */
		bool asked = vb_current_verb_is("ibv_modify_qp") ||
			     vb_current_verb_is("rdma_disconnect");

		record->queues.failed_in = asked ? current.call.verb : NULL;
		record->queues.failed_at = asked ? vb_current_stack() : NULL;
	}
}

static int posting(struct vb_qp *qp, const struct ibv_send_wr *wr)
{
	return qp->ibv.qp_type == IBV_QPT_UD ? uses(wr->wr.ud.ah) : 0;
}

static void accessing(const struct vb_access *access, char *memory)
{
	vb_waits_stir();
	vb_region_accessed(access, memory);
	if (access->right & ~(unsigned int)IBV_ACCESS_REMOTE_READ)
		vb_contents_device_writes((uintptr_t)memory, (uintptr_t)memory + access->length);
}

static void cm_taken(struct vb_cm_event *event)
{
	vb_lifetime_event_taken(event);
	vb_events_cm_taken(event);
}

static void forget(void)
{
	vb_findings_forget();
	vb_records_forget();
	vb_contents_forget();
	vb_regions_forget();
	vb_waits_forget();
}

static void before_exit(void)
{
	vb_contents_start_delayed(true);
	vb_leaks_report();
	vb_findings_exit();
}

int vb_check_start(const struct vb_config *config)
{
	static struct vb_process_observer process = { .forget = forget, .exit = before_exit };
	static struct vb_observer observer = {
		.calling = calling,
		.uses = uses,
		.returned = returned,
		.refused = refused,
		.born = born,
		.dying = dying,
		.keeps = vb_record_keep,
		.moved = moved,
		.posting = posting,
		.send_posted = vb_request_send_posted,
		.receive_posted = vb_request_receive_posted,
		.accessing = accessing,
		.denied = vb_fault_denied,
		.send_done = vb_request_send_done,
		.completed = vb_request_completed,
		.polled = vb_fault_polled,
		.failed = vb_fault_failed,
		.mismatched = vb_fault_mismatched,
		.ring_misused = vb_fault_ring_misused,
		.overrun = vb_fault_overrun,
		.cm_taken = cm_taken,
		.cm_acknowledging = vb_events_check_cm,
		.event_taken = vb_events_taken,
		.acknowledged = vb_events_count_acknowledged,
	};

	if (!config->check)
		return 0;
	vb_stacks_prepare();
	vb_findings_prepare();
	vb_contents_prepare(config);
	vb_observe(&observer);
	vb_process_observe(&process);
	return 0;
}
