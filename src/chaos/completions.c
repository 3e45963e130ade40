/* Completions that come late, hold rubbish or never come. Each work queue keeps its order. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "chaos/chaos.h"
#include "cm/cm.h"
#include "core/log.h"
#include "core/xrc.h"

struct held_completion {
	struct vb_list node;
	uint64_t due;
	struct vb_cq *cq;
	struct vb_cqe entry;
	bool solicited;
};

enum marker_fate {
	MARKER_FLUSHED,
	MARKER_REFUSED,
	MARKER_SWALLOWED,
	MARKER_FATES,
};

static void release_when_due(struct vb_timer *timer);

static void release_until(struct vb_lane *lane, uint64_t time)
{
	vb_timer_stop(&lane->line.timer);
	vb_list_each(held, &lane->line.held, struct held_completion, node) {
		if (held->due > time) {
			vb_timer_start(&lane->line.timer, held->due - time, release_when_due);
			return;
		}
		vb_list_remove(&held->node);
		vb_cq_deliver(held->cq, &held->entry, held->solicited);
		free(held);
	}
}

static void release_when_due(struct vb_timer *timer)
{
	release_until(vb_container_of(timer, struct vb_lane, line.timer), vb_now());
}

static bool delays_completion(struct vb_cq *cq, const struct vb_cqe *entry, bool solicited)
{
	struct vb_shadow *shadow = vb_shadow_find(cq->ibv.context, entry->wc.qp_num);

	if (!shadow)
		return false;
	bool sent = entry->freed == &shadow->qp->sq.freed;
	struct vb_lane *lane = sent ? &shadow->send_lane : &shadow->receive_lane;

	if (lane->swallows)
		return true;
	uint64_t delay = vb_shadow_delay(
		shadow, sent ? VB_CHAOS_SEND_COMPLETION : VB_CHAOS_RECEIVE_COMPLETION,
		lane->completed++, sent ? "send completion" : "receive completion");
	bool first = vb_list_empty(&lane->line.held);
	struct held_completion *held = delay || !first ? malloc(sizeof(*held)) : NULL;

	if (!held) {
		release_until(lane, VB_NEVER);
		return false;
	}
	*held = (struct held_completion){
		.due = vb_now() + delay, .cq = cq, .entry = *entry, .solicited = solicited
	};
	vb_list_append(&lane->line.held, &held->node);
	if (first)
		vb_timer_start(&lane->line.timer, delay, release_when_due);
	return true;
}

/* These two events say that the completions are in their queue. */
static void async_raised(struct vb_context *context, const struct ibv_async_event *event)
{
	bool drained = event->event_type == IBV_EVENT_SQ_DRAINED;

	if (!drained && event->event_type != IBV_EVENT_QP_LAST_WQE_REACHED)
		return;
	struct vb_shadow *shadow = vb_shadow_of(vb_qp_of(event->element.qp));

	if (shadow)
		release_until(drained ? &shadow->send_lane : &shadow->receive_lane, VB_NEVER);
}

/* As vb_cq_purge does to those that have arrived. */
static void purge(struct vb_lane *lane)
{
	lane->swallows = false;
	vb_timer_stop(&lane->line.timer);
	vb_list_each(held, &lane->line.held, struct held_completion, node) {
		*held->entry.freed += held->entry.frees;
		vb_list_remove(&held->node);
		free(held);
	}
}

static void reset(struct vb_shadow *shadow)
{
	if (!shadow)
		return;
	/* An XRC target's completions belong to the SRQs. */
	if (shadow->qp->xrc.domain)
		release_until(&shadow->receive_lane, VB_NEVER);
	purge(&shadow->send_lane);
	purge(&shadow->receive_lane);
	shadow->draining = false;
}

static void release_domain(const struct vb_xrc_domain *domain)
{
	vb_list_each(target, &domain->targets, struct vb_qp, xrc.node)
		reset(vb_shadow_of(target));
}

static void dying(enum vb_object_kind kind, void *handle)
{
	const struct vb_srq *srq = handle;

	if (kind == VB_SRQ && srq->xrcd)
		release_domain(srq->xrcd->domain);
	reset(vb_shadow_ending(kind, handle));
}

static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	if (qp->state == IBV_QPS_RESET)
		reset(vb_shadow_of(qp));
}

/* A failed completion defines only wr_id, status, qp_num and vendor_err. */
static void spoil(struct ibv_wc *wc, uint64_t bits)
{
	*wc = (struct ibv_wc){
		.wr_id = wc->wr_id,
		.status = wc->status,
		.qp_num = wc->qp_num,
		.vendor_err = wc->vendor_err,
		.opcode = (enum ibv_wc_opcode)(uint8_t)bits,
		.byte_len = (uint32_t)(bits >> 8),
		.imm_data = (uint32_t)(bits >> 16),
		.src_qp = (uint32_t)(bits >> 24),
		.wc_flags = (unsigned int)(bits >> 32),
		.pkey_index = (uint16_t)(bits >> 40),
		.slid = (uint16_t)(bits >> 48),
		.sl = (uint8_t)(bits >> 52),
		.dlid_path_bits = (uint8_t)(bits >> 56),
	};
}

static void polled(struct vb_cq *cq, struct ibv_wc *wc, int count)
{
	for (int i = 0; i < count; i++) {
		struct vb_shadow *shadow =
			wc[i].status ? vb_shadow_find(cq->ibv.context, wc[i].qp_num) : NULL;

		if (shadow)
			spoil(&wc[i], vb_chaos_draw((struct vb_chaos_question){
					      VB_CHAOS_RUBBISH, shadow->ordinal,
					      shadow->failures_polled++ }));
	}
}

/* A drain begins when the program itself ends the connection. */
static void returned(const struct vb_call *call, int result)
{
	const struct vb_qp *qp = NULL;

	if (call->data_path || result)
		return;
	if (strcmp(call->verb, "rdma_disconnect") == 0)
		qp = vb_cm_id_of(call->handle)->qp;
	else if (strcmp(call->verb, "ibv_modify_qp") == 0 &&
		 vb_qp_of(call->handle)->state == IBV_QPS_ERR)
		qp = call->handle;
	struct vb_shadow *shadow = qp ? vb_shadow_of(qp) : NULL;

	if (shadow)
		shadow->draining = qp->driver->transport == IBV_TRANSPORT_IWARP;
}

/* An iWARP card need not flush what is posted to a queue pair that is in error already. */
static int calling(const struct vb_call *call)
{
	const struct vb_verb *verb = call->data_path ? vb_verb_find(call->verb) : NULL;

	if (!verb || verb->subject != VB_ON_QP)
		return 0;
	struct vb_qp *qp = call->handle;
	struct vb_shadow *shadow = vb_shadow_of(qp);

	if (!shadow || !shadow->draining || qp->state != IBV_QPS_ERR)
		return 0;
	enum marker_fate fate = vb_chaos_draw((struct vb_chaos_question){ VB_CHAOS_DRAIN_MARKER,
									  shadow->ordinal, 0 }) %
				MARKER_FATES;

	if (fate == MARKER_FLUSHED)
		return 0;
	vb_log_debug("chaos: qp%" PRIu64 ": a post in the error state is %s", shadow->ordinal,
		     fate == MARKER_REFUSED ? "refused" : "swallowed");
	if (fate == MARKER_REFUSED)
		return vb_refuse(EINVAL, "an iWARP QP in the error state may refuse requests");
	/* All that came before was flushed on the way into this state. */
	shadow->send_lane.swallows = shadow->receive_lane.swallows = true;
	return 0;
}

struct vb_observer vb_completion_observer = {
	.calling = calling,
	.returned = returned,
	.dying = dying,
	.moved = moved,
	.delays_completion = delays_completion,
	.polled = polled,
	.async_raised = async_raised,
};
