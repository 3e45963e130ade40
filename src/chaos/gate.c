/* Send requests that the device comes to late: by chance, on a slow link, or on none. */
#include <stdlib.h>

#include "chaos/chaos.h"
#include "core/send.h"

struct held_send {
	struct vb_list node;
	uint32_t index;
	uint64_t due;
};

static void let_go(struct vb_qp *qp, struct held_send *held)
{
	struct vb_send *send = vb_send_at(qp, held->index);

	/* It may have failed meanwhile, and its slot may be another's by now. */
	if (held->index - qp->sq.done < qp->sq.posted - qp->sq.done && send->status == VB_SEND_HELD)
		send->status = IBV_WC_SUCCESS;
	vb_list_remove(&held->node);
	free(held);
}

static void give_up(struct vb_timer *timer)
{
	struct vb_qp *qp = vb_container_of(timer, struct vb_shadow, patience)->qp;

	if (qp->sq.done != qp->sq.posted)
		vb_send_fail(qp, vb_send_at(qp, qp->sq.done), IBV_WC_RETRY_EXC_ERR,
			     "--fail has taken its link away");
}

static void wait_for_link(struct vb_shadow *shadow)
{
	const struct vb_qp *qp = shadow->qp;
	uint64_t timeout = vb_qp_ack_timeout(qp);

	if (timeout != VB_NEVER && !vb_timer_running(&shadow->patience))
		vb_timer_start(&shadow->patience, timeout * (qp->attr.retry_cnt + 1U), give_up);
}

/* Unreliable requests on a dead link are lost, and succeed. Returns whether that is all of them. */
static bool lose(struct vb_shadow *shadow)
{
	struct vb_qp *qp = shadow->qp;
	struct held_send *held;

	while ((held = vb_list_first(&shadow->gate.held, struct held_send, node))) {
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): let_go takes it off the list first */
		const struct vb_send *send = vb_send_at(qp, held->index);

		if (held->index != qp->sq.done)
			return false;
		let_go(qp, held);
		vb_send_advance(qp, send);
		vb_send_complete(qp, send);
	}
	return true;
}

static void open_gate(struct vb_timer *timer)
{
	struct vb_shadow *shadow = vb_container_of(timer, struct vb_shadow, gate.timer);
	struct vb_qp *qp = shadow->qp;
	uint64_t now = vb_now();

	if (qp->cut_off) {
		if (vb_qp_is_reliable(qp))
			wait_for_link(shadow);
		else if (!lose(shadow))
			vb_timer_start(timer, VB_MILLISECOND, open_gate);
		return;
	}
	vb_list_each(held, &shadow->gate.held, struct held_send, node) {
		if (held->due > now) {
			vb_timer_start(timer, held->due - now, open_gate);
			break;
		}
		let_go(qp, held);
	}
	vb_send_start(qp);
}

static void send_posted(struct vb_qp *qp, struct vb_send *send)
{
	struct vb_shadow *shadow = vb_shadow_of(qp);

	if (!shadow)
		return;
	uint64_t delay = vb_shadow_delay(shadow, VB_CHAOS_SEND_START, shadow->sends++, "send") +
			 vb_outage_delay(shadow);

	if ((!delay && !qp->cut_off) || send->status || qp->state >= IBV_QPS_SQE ||
	    vb_send_is_local(send))
		return;
	struct held_send *held = malloc(sizeof(*held));

	if (!held)
		return;
	*held = (struct held_send){ .index = qp->sq.posted - 1, .due = vb_now() + delay };
	send->status = VB_SEND_HELD;
	vb_list_append(&shadow->gate.held, &held->node);
	if (!vb_timer_running(&shadow->gate.timer))
		vb_timer_start(&shadow->gate.timer, delay, open_gate);
}

void vb_gate_cut(struct vb_shadow *shadow, bool cut)
{
	struct vb_qp *qp = shadow->qp;

	if (qp->cut_off == cut)
		return;
	qp->cut_off = cut;
	vb_timer_stop(&shadow->patience);
	if (!vb_list_empty(&shadow->gate.held))
		vb_timer_start(&shadow->gate.timer, 0, open_gate);
	if (cut && qp->driver->cut_off)
		qp->driver->cut_off(qp);
}

static void empty(struct vb_shadow *shadow)
{
	if (!shadow)
		return;
	vb_timer_stop(&shadow->gate.timer);
	vb_timer_stop(&shadow->patience);
	vb_list_each(held, &shadow->gate.held, struct held_send, node) {
		vb_list_remove(&held->node);
		free(held);
	}
}

static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	if (qp->state == IBV_QPS_RESET || qp->state >= IBV_QPS_SQE)
		empty(vb_shadow_of(qp));
}

static void dying(enum vb_object_kind kind, void *handle)
{
	struct vb_shadow *shadow = vb_shadow_ending(kind, handle);

	empty(shadow);
	/* It may go on serving other processes, and nothing would end the cut. */
	if (shadow && shadow->qp->xrc.domain)
		shadow->qp->cut_off = false;
}

struct vb_observer vb_gate_observer = { .send_posted = send_posted,
					.moved = moved,
					.dying = dying };
