/* News that completions overtake: the error state, its event, and connection manager events. */
#include <inttypes.h>

#include "chaos/chaos.h"
#include "cm/cm.h"
#include "core/log.h"

/* Longer than any completion is late, so that the completion wins. */
#define LAG (4 * VB_MILLISECOND)
#define LONGEST_CM_DELAY (4096 * VB_MICROSECOND)
#define CM_EVENT_TYPES (RDMA_CM_EVENT_TIMEWAIT_EXIT + 1)
#define FAULT_EVENTS                                                                               \
	(VB_BIT(IBV_EVENT_QP_FATAL) | VB_BIT(IBV_EVENT_QP_REQ_ERR) |                               \
	 VB_BIT(IBV_EVENT_QP_ACCESS_ERR) | VB_BIT(IBV_EVENT_QP_LAST_WQE_REACHED))

/* One line for all ids, so that no event overtakes another. */
static struct cm_delays {
	struct vb_delay_line line;
	uint64_t raised[CM_EVENT_TYPES];
} cm = { .line.held = VB_LIST_INIT(cm.line.held) };

/* The fault's own event has a lower number than the last one's, and so comes first. */
static void show_error(struct vb_timer *timer)
{
	struct vb_shadow *shadow = vb_container_of(timer, struct vb_shadow, lag);

	vb_timer_stop(timer);
	for (; shadow->hidden_events; shadow->hidden_events &= shadow->hidden_events - 1)
		vb_qp_raise(shadow->qp, (enum ibv_event_type)__builtin_ctz(shadow->hidden_events));
}

static void failed(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send)
{
	struct vb_shadow *shadow = vb_qp_is_reliable(qp) ? vb_shadow_of(qp) : NULL;

	if (!shadow || !vb_chaos_pick((struct vb_chaos_question){
			       VB_CHAOS_ERROR_STATE, shadow->ordinal, shadow->faults++ }))
		return;
	vb_log_debug("chaos: qp%" PRIu64 ": the error state shows late", shadow->ordinal);
	shadow->shown_state = qp->state;
	vb_timer_start(&shadow->lag, LAG, show_error);
}

static struct vb_shadow *lagging(const struct vb_qp *qp)
{
	struct vb_shadow *shadow = vb_shadow_of(qp);

	return shadow && vb_timer_running(&shadow->lag) ? shadow : NULL;
}

static void queried(const struct vb_qp *qp, enum ibv_qp_state *state)
{
	const struct vb_shadow *shadow = lagging(qp);

	if (shadow)
		*state = shadow->shown_state;
}

static bool delays_qp_event(struct vb_qp *qp, enum ibv_event_type event)
{
	struct vb_shadow *shadow = VB_BIT(event) & FAULT_EVENTS ? lagging(qp) : NULL;

	if (shadow)
		shadow->hidden_events |= VB_BIT(event);
	return shadow;
}

/* A state that the program has set is never hidden from it. */
static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	struct vb_shadow *shadow = from == IBV_QPS_ERR ? lagging(qp) : NULL;

	if (shadow)
		show_error(&shadow->lag);
}

static void dying(enum vb_object_kind kind, void *handle)
{
	struct vb_shadow *shadow = vb_shadow_ending(kind, handle);

	if (shadow)
		vb_timer_stop(&shadow->lag);
}

static void release_cm_events(struct vb_timer *timer)
{
	vb_list_each(event, &cm.line.held, struct vb_cm_event, queued)
		vb_cm_event_deliver(event);
}

static bool delays_cm_event(struct vb_cm_event *event)
{
	unsigned int type = event->rdma.event % CM_EVENT_TYPES;
	uint64_t turn = cm.raised[type]++;
	uint64_t delay = vb_chaos_delay((struct vb_chaos_question){ VB_CHAOS_CM_EVENT, type, turn },
					LONGEST_CM_DELAY);

	if (delay)
		vb_log_debug("chaos: CM event %" PRIu64 " of type %u is %" PRIu64 " us late",
			     turn + 1, type, delay / VB_MICROSECOND);
	if (vb_list_empty(&cm.line.held)) {
		if (!delay)
			return false;
		vb_timer_start(&cm.line.timer, delay, release_cm_events);
	}
	vb_list_append(&cm.line.held, &event->queued);
	return true;
}

void vb_cm_delays_forget(void)
{
	cm = (struct cm_delays){ .line.held = VB_LIST_INIT(cm.line.held) };
}

struct vb_observer vb_event_observer = {
	.dying = dying,
	.moved = moved,
	.queried = queried,
	.failed = failed,
	.delays_qp_event = delays_qp_event,
	.delays_cm_event = delays_cm_event,
};
