/* The rules of --fail that last: a port that is down, a link that is cut or slow, no device. */
#include <errno.h>

#include "chaos/chaos.h"
#include "cm/cm.h"
#include "core/log.h"

#define PHYSICAL_POLLING 2
#define PHYSICAL_LINK_UP 5

/* With a NULL shadow, only what holds for the whole device counts. */
static bool holds(const struct vb_fault_plan *plan, enum vb_fail_kind kind,
		  const struct vb_device *device, const struct vb_shadow *shadow)
{
	return plan->active && plan->rule->kind == kind &&
	       (plan->rule->qp || plan->device == device) && vb_plan_covers(plan, device, shadow);
}

static bool any_holds(enum vb_fail_kind kind, const struct vb_device *device,
		      const struct vb_shadow *shadow)
{
	for (const struct vb_fault_plan *plan = vb_plans; plan->rule; plan++)
		if (holds(plan, kind, device, shadow))
			return true;
	return false;
}

static bool lacks_link(const struct vb_device *device, const struct vb_shadow *shadow)
{
	return any_holds(VB_FAIL_PORT_DOWN, device, shadow) ||
	       any_holds(VB_FAIL_LINK_CUT, device, shadow);
}

uint64_t vb_outage_delay(const struct vb_shadow *shadow)
{
	uint64_t delay = 0;

	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++) {
		if (holds(plan, VB_FAIL_LINK_DELAY, shadow->device, shadow)) {
			vb_plan_fire(plan);
			delay += plan->rule->value;
		}
	}
	return delay;
}

int vb_outage_refuses(const struct vb_verb *verb, const struct vb_device *device)
{
	if (device->removed && !verb->outlives_device)
		return vb_refuse(EIO, "--fail has removed %s", device->ibv.name);
	if (verb->needs_link && lacks_link(device, NULL))
		return vb_refuse(ENETUNREACH, "--fail has taken %s's link away", device->ibv.name);
	return 0;
}

static void update_qp(const struct vb_qp *handle)
{
	struct vb_shadow *shadow = vb_shadow_of(handle);

	if (!shadow)
		return;
	struct vb_qp *qp = shadow->qp;

	if (qp->device->removed && qp->state != IBV_QPS_RESET && qp->state != IBV_QPS_ERR)
		vb_qp_move(qp, IBV_QPS_ERR);
	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++)
		if (holds(plan, VB_FAIL_LINK_CUT, qp->device, shadow))
			vb_plan_fire(plan);
	vb_gate_cut(shadow, lacks_link(qp->device, shadow));
}

static void announce(struct vb_device *device, enum ibv_event_type event)
{
	vb_list_each(context, &device->contexts, struct vb_context, node)
		vb_async_raise(context, NULL,
			       (struct ibv_async_event){ .element.port_num = VB_PORT,
							 .event_type = event });
}

static void update_device(struct vb_device *device)
{
	bool down = any_holds(VB_FAIL_PORT_DOWN, device, NULL);

	if (!device->removed && any_holds(VB_FAIL_REMOVE, device, NULL)) {
		device->removed = true;
		announce(device, IBV_EVENT_DEVICE_FATAL);
		vb_cm_device_removed(device);
	}
	if (!device->removed && down != (device->port.state == IBV_PORT_DOWN)) {
		device->port.state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
		device->port.phys_state = down ? PHYSICAL_POLLING : PHYSICAL_LINK_UP;
		announce(device, down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
	}
	vb_list_each(context, &device->contexts, struct vb_context, node)
		vb_list_each(qp, &context->objects[VB_QP], struct vb_qp, object.node)
			update_qp(qp);
}

static void update_all(void)
{
	struct vb_device *devices;

	for (int i = 0, count = vb_devices(&devices); i < count; i++)
		update_device(&devices[i]);
}

static void end(struct vb_timer *timer)
{
	vb_container_of(timer, struct vb_fault_plan, timer)->active = false;
	update_all();
}

/* A rule about a link fires only once there is a queue pair for it to disturb. */
static void begin(struct vb_timer *timer)
{
	struct vb_fault_plan *plan = vb_container_of(timer, struct vb_fault_plan, timer);
	const struct vb_fail_rule *rule = plan->rule;

	plan->active = true;
	if (rule->kind == VB_FAIL_PORT_DOWN || rule->kind == VB_FAIL_REMOVE)
		vb_plan_fire(plan);
	if (rule->value && rule->kind != VB_FAIL_LINK_DELAY)
		vb_timer_start(timer, rule->value, end);
	update_all();
}

static void send_posted(struct vb_qp *qp, struct vb_send *send)
{
	const struct vb_shadow *shadow = vb_shadow_of(qp);

	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++) {
		if (plan->rule->kind >= VB_FAIL_PORT_DOWN &&
		    vb_plan_counts(plan, qp->device, shadow)) {
			plan->device = qp->device;
			begin(&plan->timer);
		}
	}
}

static void start_clocks(struct vb_device *device)
{
	for (struct vb_fault_plan *plan = vb_plans; plan->rule; plan++) {
		const struct vb_fail_rule *rule = plan->rule;

		if (rule->nth || plan->device || (rule->device && rule->device != device->config))
			continue;
		plan->device = device;
		if (rule->time)
			vb_timer_start(&plan->timer, rule->time, begin);
		else
			begin(&plan->timer);
	}
}

static void born(enum vb_object_kind kind, void *handle)
{
	if (kind == VB_CONTEXT)
		start_clocks(vb_context_of(handle)->device);
	else if (kind == VB_QP)
		update_qp(handle);
}

void vb_outages_forget(void)
{
	struct vb_device *devices;

	for (int i = 0, count = vb_devices(&devices); i < count; i++) {
		devices[i].removed = false;
		devices[i].port.state = IBV_PORT_ACTIVE;
		devices[i].port.phys_state = PHYSICAL_LINK_UP;
	}
}

struct vb_observer vb_outage_observer = { .born = born, .send_posted = send_posted };
