/*
 * Waits that can never end. That takes three things: nothing has happened for a while, nothing
 * that is outstanding could end any of the waits, and no other thread could change that.
 */
#include <string.h>

#include "check/check.h"
#include "os/census.h"
#include "os/process.h"

#define TICK (VB_SECOND / 2)
#define TICKS_IF_BLOCKED 4
/* A loop that polls may be watching something else too, so it gets longer. */
#define TICKS_IF_POLLING 8
/* A loop that naps between its polls takes long to make so many, and may have a timeout. */
#define POLLS_OF_A_SPIN 50000
#define MOST_WAITERS 64

static struct waiter {
	pid_t thread;
	const void *handle; /* what it is blocked on, if it is */
	const char *verb;
	const struct vb_stack *stack;
	uint64_t polled; /* the tick in which it last did */
} waiters[MOST_WAITERS];

static _Thread_local struct waiter *own;
static _Thread_local pid_t own_thread;

static struct vb_timer timer;
static uint64_t tick = 1, quiet_ticks, polls;

static void on_tick(struct vb_timer *ticker);

void vb_waits_stir(void)
{
	quiet_ticks = 0;
}

static bool is_active(const struct waiter *waiter)
{
	return waiter->thread && (waiter->handle || waiter->polled == tick);
}

/* A thread that gets no entry counts as able to end every wait. */
static struct waiter *enlist(void)
{
	if (!vb_timer_running(&timer))
		vb_timer_start(&timer, TICK, on_tick);
	if (own && own->thread == own_thread)
		return own;
	own_thread = own_thread ?: vb_thread_id();
	for (own = waiters; own < waiters + MOST_WAITERS; own++) {
		if (!is_active(own)) {
			*own = (struct waiter){ .thread = own_thread };
			return own;
		}
	}
	return own = NULL;
}

void vb_wait_begins(struct vb_record *record, const struct vb_call *call)
{
	struct waiter *waiter = enlist();

	vb_waits_stir();
	if (waiter)
		*waiter = (struct waiter){ own_thread, record->handle, call->verb,
					   vb_stack_take_quickly(call->caller), 0 };
}

void vb_wait_ends(void)
{
	if (own && own->thread == own_thread)
		own->handle = NULL;
}

void vb_wait_polls(struct vb_record *cq)
{
	struct waiter *waiter = enlist();

	polls++;
	if (waiter)
		waiter->polled = tick;
	cq->polling.poller = &vb_locker;
	if (cq->polling.tick != tick)
		cq->polling.stack = vb_current_stack();
	cq->polling.tick = tick;
}

static bool has_receives(const struct vb_qp *qp)
{
	const struct vb_work_queue *queue = qp->srq ? &qp->srq->rq : &qp->own_rq;

	return qp->receiving || queue->done != queue->posted;
}

/* Any send may fail, and so complete. `drain` gets a queue pair that seems to be waited for. */
static bool may_complete(const struct vb_cq *cq, const struct vb_qp **drain)
{
	const struct vb_context *context = vb_context_of(cq->ibv.context);

	vb_list_each(srq, &context->objects[VB_SRQ], struct vb_srq, object.node)
		if (srq->cq == cq && srq->rq.freed != srq->rq.posted)
			return true;
	vb_list_each(qp, &context->objects[VB_QP], struct vb_qp, object.node) {
		bool sends = qp->send_cq == cq, receives = qp->recv_cq == cq;

		if (qp->state != IBV_QPS_ERR &&
		    ((sends && qp->sq.done != qp->sq.posted) || (receives && has_receives(qp))))
			return true;
		if (((sends || receives) && qp->state == IBV_QPS_ERR) ||
		    (sends && qp->reported != qp->sq.done))
			*drain = qp;
	}
	return false;
}

/* Only chaos does that. A slot comes back when its completion is polled. */
static bool swallows(const struct vb_qp *qp)
{
	return qp->driver->transport == IBV_TRANSPORT_IWARP &&
	       ((qp->sq.freed != qp->sq.posted && qp->send_cq->head == qp->send_cq->tail) ||
		(qp->own_rq.freed != qp->own_rq.posted && qp->recv_cq->head == qp->recv_cq->tail));
}

static const char *drain_text(const struct vb_qp *qp)
{
	if (!qp)
		return "no request is outstanding";
	if (qp->state != IBV_QPS_ERR)
		return "the last sends are done, and were not signaled";
	if (swallows(qp))
		return "the QP has swallowed what was posted in the error state, as iWARP allows";
	return qp->srq ? "the QP is in error, which does not flush its SRQ"
		       : "the QP is in error, and all its work was flushed and polled";
}

/* These return why a wait is hopeless, or NULL. */
static const char *judge_channel(const struct ibv_comp_channel *channel)
{
	const char *why = "no CQ on it is armed";
	const struct vb_qp *drain = NULL;

	vb_list_each(cq, &vb_context_of(channel->context)->objects[VB_CQ], struct vb_cq,
		     object.node) {
		if (cq->ibv.channel != channel || cq->arming == VB_UNARMED)
			continue;
		if (may_complete(cq, &drain))
			return NULL;
		why = cq->head != cq->tail ? "the completions came before their CQ was armed"
					   : drain_text(drain);
	}
	return why;
}

static const char *judge_event_channel(struct vb_cm_channel *channel)
{
	vb_list_each(id, &channel->ids, struct vb_cm_id, node)
		if (id->state == VB_CM_LISTENING ||
		    (id->state == VB_CM_DISCONNECTED && id->connection) ||
		    (id->state >= VB_CM_CONNECTING && id->state <= VB_CM_DISCONNECTING))
			return NULL;
	return "none of its ids is listening, connecting or connected";
}

/* Without any queue pair, it is a monitor that waits for the port. */
static const char *judge_context(struct vb_context *context)
{
	const char *why = NULL;

	vb_list_each(qp, &context->objects[VB_QP], struct vb_qp, object.node) {
		if (qp->state != IBV_QPS_ERR)
			return NULL;
		why = "every QP is in error, and only one with an SRQ gets a last-WQE event, once";
	}
	return why;
}

static const char *judge(const struct vb_record *record)
{
	if (!record || record->dead)
		return NULL;
	if (record->kind == VB_CHANNEL)
		return judge_channel(record->handle);
	/* A rule of --fail may bring either kind of event at any time. */
	if (vb_process_config()->fail[0])
		return NULL;
	if (record->kind == VB_CM_CHANNEL)
		return judge_event_channel(record->handle);
	return record->kind == VB_CONTEXT ? judge_context(vb_context_of(record->handle)) : NULL;
}

static bool is_waiting(pid_t thread)
{
	for (const struct waiter *waiter = waiters; waiter < waiters + MOST_WAITERS; waiter++)
		if (waiter->thread == thread && is_active(waiter))
			return true;
	/* A program that polls may run this timer itself. */
	return vb_engine_is_thread(thread);
}

/* The wait to blame, of all that are hopeless. */
struct verdict {
	const struct vb_record *record;
	const struct vb_qp *drain;
	const struct vb_stack *stack;
	const char *verb, *why;
	bool polling;
};

/* These two return false if there is hope. */
static bool judge_blocked(struct verdict *verdict)
{
	for (const struct waiter *waiter = waiters; waiter < waiters + MOST_WAITERS; waiter++) {
		const struct vb_record *record = vb_record_of(waiter->handle);
		const char *why = judge(record);

		if (waiter->handle && !why)
			return false;
		if (why && (!verdict->why || record->kind == VB_CHANNEL))
			*verdict = (struct verdict){ record,	   NULL, waiter->stack,
						     waiter->verb, why,	 false };
	}
	return true;
}

static bool judge_polled(struct verdict *verdict)
{
	vb_list_each(record, &vb_living, struct vb_record, node) {
		const struct vb_qp *drain = NULL;

		if (record->kind != VB_CQ || record->polling.tick != tick)
			continue;
		if (may_complete(record->handle, &drain))
			return false;
		if (drain || !verdict->polling)
			*verdict = (struct verdict){
				record, drain, record->polling.stack, "polling", drain_text(drain),
				true
			};
	}
	return true;
}

/* A loop that polls for such a queue pair may be watching its memory too. */
static bool is_written_to(const struct vb_qp *qp)
{
	return qp->state != IBV_QPS_ERR && !qp->srq && qp->counters.requests_in > qp->own_rq.done;
}

static void look_for_hope(void)
{
	struct verdict verdict = { 0 };

	if (!judge_blocked(&verdict) || !judge_polled(&verdict) || !verdict.why ||
	    (verdict.polling ? quiet_ticks % TICKS_IF_POLLING : quiet_ticks != TICKS_IF_BLOCKED))
		return;
	/* A thread that is still at large may yet stop; then the count starts afresh. */
	if (vb_threads_at_large(is_waiting) != 0) {
		vb_waits_stir();
		return;
	}
	bool sure = !verdict.polling || (verdict.drain && !is_written_to(verdict.drain));
	struct vb_finding finding = {
		.rule = VB_RULE_ENDLESS_WAIT,
		.level = sure ? VB_LEVEL_ERROR : VB_LEVEL_WARNING,
		.flags = sure && (!verdict.polling || polls > POLLS_OF_A_SPIN) ? VB_FINDING_FATAL
									       : 0,
	};

	vb_finding_place(&finding, verdict.stack, "it waits");
	vb_finding_history(&finding, verdict.record);
	vb_finding_history(&finding, vb_record_of(verdict.drain));
	vb_finding_report(&finding, "%s waits in vain on %s: %s, and no other thread can act",
			  verdict.verb, verdict.record->name, verdict.why);
}

static void on_tick(struct vb_timer *ticker)
{
	bool anyone = false;

	for (struct waiter *waiter = waiters; waiter < waiters + MOST_WAITERS; waiter++) {
		/* It may have been cancelled. */
		if (waiter->handle && !vb_thread_exists(waiter->thread))
			*waiter = (struct waiter){ 0 };
		anyone |= is_active(waiter);
	}
	quiet_ticks = anyone ? quiet_ticks + 1 : 0;
	if (quiet_ticks && quiet_ticks % TICKS_IF_BLOCKED == 0)
		look_for_hope();
	tick++;
	if (quiet_ticks <= 1)
		polls = 0;
	if (anyone)
		vb_timer_start(&timer, TICK, on_tick);
}

void vb_waits_forget(void)
{
	memset(waiters, 0, sizeof(waiters));
	timer = (struct vb_timer){ 0 };
	own = NULL;
	own_thread = 0;
}
