/* The rules of --fail that strike one call or one request. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "chaos/chaos.h"
#include "cm/cm.h"
#include "config/supervisor.h"
#include "core/log.h"
#include "core/receive.h"
#include "core/send.h"
#include "os/mailbox.h"

#define INJECTED "--fail %s asked for it"

struct vb_fault_plan vb_plans[VB_FAIL_MAX_RULES + 1];
static struct vb_fail_rules rules;
static uint64_t locked_bytes;
static struct vb_mail_address supervisor;

int vb_plans_load(const struct vb_config *config)
{
	char why[VB_REASON_MAX];

	if (!vb_fail_rules_parse(&rules, config, why, sizeof(why))) {
		vb_log_error("VERBENA_FAIL: %s", why);
		return -EINVAL;
	}
	supervisor = vb_mail_address_in(VB_FAIL_SUPERVISOR_VARIABLE);
	vb_plans_reset();
	return 0;
}

void vb_plans_reset(void)
{
	for (unsigned int i = 0; i < rules.count; i++)
		vb_plans[i] = (struct vb_fault_plan){ .rule = &rules.list[i] };
	locked_bytes = 0;
}

bool vb_plan_covers(const struct vb_fault_plan *plan, const struct vb_device *device,
		    const struct vb_shadow *shadow)
{
	const struct vb_fail_rule *rule = plan->rule;

	return (!rule->device || (device && device->config == rule->device)) &&
	       (!rule->qp || (shadow && shadow->ordinal == rule->qp));
}

bool vb_plan_counts(struct vb_fault_plan *plan, const struct vb_device *device,
		    const struct vb_shadow *shadow)
{
	if (!vb_plan_covers(plan, device, shadow))
		return false;
	return ++plan->seen == plan->rule->nth ||
	       (plan->rule->onwards && plan->seen > plan->rule->nth);
}

void vb_plan_fire(struct vb_fault_plan *plan)
{
	if (plan->fired)
		return;
	char message[sizeof(supervisor.token) + VB_FAIL_TEXT_MAX + 2];
	int length = snprintf(message, sizeof(message), "%c%s%c%c%s", VB_FIELD_TOKEN,
			      supervisor.token, '\0', VB_FIELD_FIRED, plan->rule->text);

	plan->fired = true;
	vb_mailbox_send(&supervisor, message, (size_t)length);
	vb_log_error("--fail %s fires in process %d", plan->rule->text, getpid());
}

static struct vb_device *device_of(const struct vb_verb *verb, void *handle)
{
	if (!handle || verb->subject == VB_ON_NOTHING)
		return NULL;
	if (verb->subject == VB_ON_CM_ID)
		return vb_cm_id_of(handle)->device;
	/* Every public object begins with its context. */
	return vb_context_of(verb->subject == VB_ON_CONTEXT ? handle
							    : *(struct ibv_context **)handle)
		->device;
}

static int calling(const struct vb_call *call)
{
	const struct vb_verb *verb = vb_verb_find(call->verb);

	if (!verb)
		return 0;
	const struct vb_device *device = device_of(verb, call->handle);
	const struct vb_shadow *shadow =
		verb->subject == VB_ON_QP ? vb_shadow_of(call->handle) : NULL;
	int error = 0;

	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++) {
		if (plan->rule->verb == verb && vb_plan_counts(plan, device, shadow) && !error) {
			vb_plan_fire(plan);
			error = -(int)plan->rule->value;
		}
	}
	return error || !device ? error : vb_outage_refuses(verb, device);
}

/* Every rule counts the request; the first whose turn has come is given. */
static struct vb_fault_plan *count_request(enum vb_fail_kind kind, const struct vb_device *device,
					   const struct vb_shadow *shadow)
{
	struct vb_fault_plan *first = NULL;

	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++)
		if (plan->rule->kind == kind && vb_plan_counts(plan, device, shadow) && !first)
			first = plan;
	return first;
}

static void send_posted(struct vb_qp *qp, struct vb_send *send)
{
	struct vb_fault_plan *plan = count_request(VB_FAIL_SEND, qp->device, vb_shadow_of(qp));

	if (!plan)
		return;
	send->mark = (uint32_t)(plan - vb_plans);
	send->flags |= VB_SEND_DOOMED;
	vb_send_fail(qp, send, (enum ibv_wc_status)plan->rule->value, INJECTED, plan->rule->text);
}

/* Only now is it certain that no earlier fault will flush the request instead. */
static void failed(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send)
{
	if (send && (send->flags & VB_SEND_DOOMED))
		vb_plan_fire(&vb_plans[send->mark]);
}

static void receive_posted(void *handle, struct vb_work_queue *queue, struct vb_receive *receive)
{
	struct vb_qp *qp = handle;
	const struct vb_device *device = vb_context_of(*(struct ibv_context **)handle)->device;
	bool shared = queue == &((struct vb_srq *)handle)->rq;
	const struct vb_fault_plan *plan =
		count_request(VB_FAIL_RECEIVE, device, shared ? NULL : vb_shadow_of(qp));

	if (plan)
		receive->length = ~(plan - vb_plans);
}

static int dooms_receive(struct vb_qp *qp)
{
	if (qp->receiving->length >= 0)
		return IBV_WC_SUCCESS;
	struct vb_fault_plan *plan = &vb_plans[~qp->receiving->length];

	vb_plan_fire(plan);
	(void)snprintf(qp->cause, sizeof(qp->cause), INJECTED, plan->rule->text);
	return (int)plan->rule->value;
}

/* As Linux counts: whole pages, and again for each region that has them. */
static uint64_t pinned_by(const struct vb_region *region)
{
	uint64_t page = (uint64_t)getpagesize();

	if (!region || (region->access & IBV_ACCESS_ON_DEMAND))
		return 0;
	return roundup((uintptr_t)region->memory % page + region->length, page);
}

static int registering(const struct vb_region *region, const struct vb_region *replaced)
{
	uint64_t total = locked_bytes - pinned_by(replaced) + pinned_by(region);

	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++) {
		if (plan->rule->kind != VB_FAIL_MEMLOCK || total <= plan->rule->value)
			continue;
		vb_plan_fire(plan);
		return vb_refuse(ENOMEM, "%" PRIu64 " registered bytes would be above --fail %s",
				 total, plan->rule->text);
	}
	/* A new region may still fail, so counts from its birth. */
	if (replaced)
		locked_bytes = total;
	return 0;
}

static void born(enum vb_object_kind kind, void *handle)
{
	if (kind == VB_MR)
		locked_bytes += pinned_by(&((struct vb_mr *)handle)->region);
}

static void dying(enum vb_object_kind kind, void *handle)
{
	if (kind == VB_MR)
		locked_bytes -= pinned_by(&((struct vb_mr *)handle)->region);
}

struct vb_observer vb_fail_observer = {
	.calling = calling,
	.born = born,
	.dying = dying,
	.registering = registering,
	.send_posted = send_posted,
	.receive_posted = receive_posted,
	.dooms_receive = dooms_receive,
	.failed = failed,
};
