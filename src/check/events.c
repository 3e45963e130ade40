/*
 * Events that were taken and not acknowledged. Destruction waits for those, so after reporting
 * the checker acknowledges them itself and the program goes on. Acknowledging a CM event also
 * frees it, so each of those has a record.
 */
#include <errno.h>
#include <stdlib.h>

#include "check/check.h"
#include "os/census.h"

/* How long others get to acknowledge an event that the blocked thread took, or that they did. */
#define PATIENCE_IF_OWN VB_SECOND
#define PATIENCE (3 * VB_SECOND)
#define THREADS_OF_A_LONER 2 /* with the engine */

struct vb_blockage {
	struct vb_timer timer;
	struct vb_record *record;
	const char *verb;
	const struct vb_stack *stack;
	unsigned int awaited[VB_EVENT_KINDS];
};

static const char *const kind_names[VB_EVENT_KINDS] = { "completion", "asynchronous", "CM" };

static bool some_have_no_record;

void vb_events_taken(enum vb_event_kind kind, void *handle)
{
	struct vb_record *record = vb_record_of(handle);

	vb_waits_stir();
	if (!record)
		return;
	record->events[kind].taken++;
	record->events[kind].taker = &vb_locker;
	record->events[kind].taken_at = vb_stack_take_quickly(vb_current_call()->caller);
}

void vb_events_cm_taken(struct vb_cm_event *event)
{
	struct vb_record *record = vb_record_add(VB_TAKEN_CM_EVENT, event);

	if (record)
		record->internal = true; /* so no leak: its id is reported instead */
	else
		some_have_no_record = true;
}

int vb_events_check_cm(const void *event)
{
	const struct vb_record *record = vb_record_of(event);
	bool is_known = record && record->kind == VB_TAKEN_CM_EVENT;

	if (is_known ? !record->dead : some_have_no_record)
		return 0;
	struct vb_finding finding = vb_finding_here(VB_RULE_UNACKNOWLEDGED_EVENTS, VB_LEVEL_ERROR);

	if (!is_known) {
		vb_finding_report(
			&finding,
			"rdma_ack_cm_event was given a copy of an event, or a stray pointer");
		return -EINVAL;
	}
	vb_finding_place(&finding, record->died, "it was first acknowledged");
	vb_finding_place(&finding, record->born, "it was taken");
	vb_finding_report(&finding, "rdma_ack_cm_event was given %s, which is already acknowledged",
			  vb_cm_event_name(((const struct rdma_cm_event *)event)->event));
	return -EINVAL;
}

/* Adds to the count that destruction waits on. */
static void acknowledge(struct vb_record *record, enum vb_event_kind kind, unsigned int count)
{
	union {
		struct ibv_cq cq;
		struct ibv_qp qp;
		struct ibv_srq srq;
		struct vb_cm_id id;
	} *is = record->handle;

	record->events[kind].acknowledged += count;
	if (record->kind == VB_CQ && kind == VB_CQ_EVENT)
		VB_COUNT_ACKNOWLEDGED(&is->cq, comp_events_completed, count);
	else if (record->kind == VB_CQ)
		VB_COUNT_ACKNOWLEDGED(&is->cq, async_events_completed, count);
	else if (record->kind == VB_QP)
		VB_COUNT_ACKNOWLEDGED(&is->qp, events_completed, count);
	else if (record->kind == VB_SRQ)
		VB_COUNT_ACKNOWLEDGED(&is->srq, events_completed, count);
	else if (record->kind == VB_CM_ID)
		VB_COUNT_ACKNOWLEDGED(&is->id, events_acknowledged, count);
}

/* Returns VB_EVENT_KINDS if there is none. */
static enum vb_event_kind first_owed(const struct vb_blockage *blockage)
{
	enum vb_event_kind kind = 0;

	while (kind < VB_EVENT_KINDS &&
	       !vb_before(blockage->record->events[kind].acknowledged, blockage->awaited[kind]))
		kind++;
	return kind;
}

static void end_blockage(struct vb_record *record)
{
	vb_timer_stop(&record->blockage->timer);
	free(record->blockage);
	record->blockage = NULL;
}

void vb_events_count_acknowledged(enum vb_event_kind kind, void *handle, unsigned int count)
{
	struct vb_record *record = vb_record_of(handle);

	if (!record)
		return;
	struct vb_event_count *events = &record->events[kind];

	events->acknowledged += count;
	if (vb_before(events->taken, events->acknowledged)) {
		struct vb_finding finding =
			vb_finding_here(VB_RULE_UNACKNOWLEDGED_EVENTS, VB_LEVEL_ERROR);

		vb_finding_history(&finding, record);
		vb_finding_report(
			&finding,
			"%s has had %u %s events taken but %u acknowledged, so destroying it would block for ever",
			record->name, events->taken, kind_names[kind], events->acknowledged);
		acknowledge(record, kind, events->taken - events->acknowledged);
	}
	if (record->blockage && first_owed(record->blockage) == VB_EVENT_KINDS)
		end_blockage(record);
}

static void give_up(struct vb_timer *timer)
{
	struct vb_blockage *blockage = vb_container_of(timer, struct vb_blockage, timer);
	struct vb_record *record = blockage->record;

	for (enum vb_event_kind kind; (kind = first_owed(blockage)) != VB_EVENT_KINDS;) {
		const struct vb_event_count *events = &record->events[kind];
		struct vb_finding finding = { .rule = VB_RULE_UNACKNOWLEDGED_EVENTS };

		vb_finding_place(&finding, blockage->stack, "%s called", blockage->verb);
		vb_finding_place(&finding, events->taken_at, "the last event was taken");
		vb_finding_place(&finding, record->born, "%s was created", record->name);
		vb_finding_report(
			&finding,
			"%s blocks, because %s has had %u %s events taken and only %u acknowledged",
			blockage->verb, record->name, events->taken, kind_names[kind],
			events->acknowledged);
		acknowledge(record, kind, blockage->awaited[kind] - events->acknowledged);
	}
	end_blockage(record);
}

void vb_events_awaited(struct vb_record *record)
{
	struct vb_blockage blockage = { .record = record, .verb = vb_current_call()->verb };

	for (int kind = 0; kind < VB_EVENT_KINDS; kind++)
		blockage.awaited[kind] = record->events[kind].taken;
	/* librdmacm acknowledges the event that a synchronous id holds. */
	if (record->kind == VB_CM_ID) {
		struct rdma_cm_event *held = ((struct rdma_cm_id *)record->handle)->event;

		blockage.awaited[VB_CM_EVENT] -= held && !held->listen_id;
	}
	enum vb_event_kind owed = first_owed(&blockage);

	if (owed == VB_EVENT_KINDS || record->blockage ||
	    !(record->blockage = malloc(sizeof(blockage))))
		return;
	blockage.stack = vb_current_stack();
	*record->blockage = blockage;
	if (vb_threads_count() == THREADS_OF_A_LONER)
		give_up(&record->blockage->timer);
	else
		vb_timer_start(&record->blockage->timer,
			       record->events[owed].taker == &vb_locker ? PATIENCE_IF_OWN
									: PATIENCE,
			       give_up);
}
