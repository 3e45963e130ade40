/* The order in which objects are made, used and destroyed. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "check/check.h"
#include "core/window.h"
#include "os/module.h"

#define CHILDREN_NAMED 5

static const struct vb_stack *last_cleared; /* the latest rdma_destroy_qp */

static bool is_one_of(const char *const *verbs)
{
	while (*verbs && !vb_current_verb_is(*verbs))
		verbs++;
	return *verbs;
}

static bool is_destroying(const struct vb_record *record)
{
	const struct vb_call *call = vb_current_call();

	return call->handle == record->handle && !vb_current_verb_is("rdma_destroy_qp") &&
	       (strstr(call->verb, "_destroy_") || strstr(call->verb, "_dealloc_") ||
		strstr(call->verb, "_dereg_") || strstr(call->verb, "_close_") ||
		strstr(call->verb, "_free_"));
}

static void report_dead(const struct vb_record *record)
{
	const char *verb = vb_current_call()->verb;
	bool was_polling = record->kind == VB_CQ && strstr(verb, "poll") &&
			   record->polling.poller == &vb_locker && record->destroyer != &vb_locker;
	bool again = is_destroying(record);
	struct vb_finding finding = vb_finding_here(was_polling ? VB_RULE_DESTROYED_WHILE_POLLED
						    : again	? VB_RULE_DOUBLE_DESTROY
								: VB_RULE_USE_AFTER_DESTROY,
						    VB_LEVEL_ERROR);

	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "%s was given %s, which %s destroyed", verb, record->name,
			  record->destroyer != &vb_locker ? "another thread has"
			  : again			  ? "is already"
							  : "has been");
}

/* librdmacm would follow the id's pointer here. */
static void use_qp_of_id(const struct vb_record *record)
{
	struct rdma_cm_id *id = record->handle;
	const struct vb_record *qp = record->estranged;

	if (!qp || id->qp != qp->handle)
		return;
	id->qp = NULL;
	struct vb_finding finding = vb_finding_here(VB_RULE_QP_BEHIND_ID, VB_LEVEL_ERROR);

	vb_finding_history(&finding, qp);
	vb_finding_report(&finding, "%s uses %s, to which %s still points after ibv_destroy_qp",
			  vb_current_call()->verb, qp->name, record->name);
}

static void report_lack_of_qp(const struct vb_record *record)
{
	struct vb_finding finding = vb_finding_here(VB_RULE_DOUBLE_DESTROY, VB_LEVEL_ERROR);

	vb_finding_place(&finding, record->id.lost_qp, "its QP was destroyed");
	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "rdma_destroy_qp finds no QP in %s, which crashes librdmacm",
			  record->name);
}

static void check_qp_of_id(struct vb_record *record)
{
	static const char *const users[] = {
		"rdma_create_qp",      "rdma_destroy_qp",      "rdma_connect",
		"rdma_accept",	       "rdma_establish",       "rdma_disconnect",
		"rdma_join_multicast", "rdma_leave_multicast", NULL
	};
	const struct rdma_cm_id *id = record->handle;
	bool destroys = vb_current_verb_is("rdma_destroy_qp");

	if (destroys && !id->qp)
		report_lack_of_qp(record);
	if (record->estranged && is_one_of(users))
		use_qp_of_id(record);
	if (destroys && id->qp)
		record->id.destroys_qp = &vb_locker;
}

/* On this event librdmacm moves the QP to error. */
void vb_lifetime_event_taken(struct vb_cm_event *event)
{
	const struct vb_record *record = vb_record_of(event->owner);

	if (record && event->rdma.event == RDMA_CM_EVENT_REJECTED)
		use_qp_of_id(record);
}

int vb_lifetime_check_null(void)
{
	static const char *const users[] = { "ibv_query_qp", "ibv_modify_qp", "ibv_destroy_qp",
					     NULL };

	if (!is_one_of(users))
		return 0;
	struct vb_finding finding =
		vb_finding_here(vb_current_verb_is("ibv_destroy_qp") ? VB_RULE_DOUBLE_DESTROY
								     : VB_RULE_USE_AFTER_DESTROY,
				VB_LEVEL_ERROR);

	vb_finding_place(&finding, last_cleared, "an id's QP was last destroyed");
	vb_finding_report(&finding, "%s was given NULL, which rdma_destroy_qp leaves in id->qp",
			  vb_current_call()->verb);
	return -EINVAL;
}

int vb_lifetime_check(struct vb_record *record)
{
	/* Its destruction waits for this very call, or it lingers for an event thread's sake. */
	if (record->dead && !record->memory &&
	    (strstr(vb_current_call()->verb, "_ack_") ||
	     (vb_current_verb_is("rdma_get_cm_event") && record->destroyer != &vb_locker)))
		return 0;
	if (record->dead) {
		report_dead(record);
		return -EINVAL;
	}
	if (record->inherited) {
		struct vb_finding finding =
			vb_finding_here(VB_RULE_USED_AFTER_FORK, VB_LEVEL_ERROR);

		vb_finding_history(&finding, record);
		vb_finding_report(&finding, "a forked child gave %s its parent's %s",
				  vb_current_call()->verb, record->name);
		return -EIO;
	}
	if (record->kind == VB_CM_ID)
		check_qp_of_id(record);
	return 0;
}

static bool depends_on(const struct vb_record *child, const void *parent)
{
	const union {
		struct vb_qp qp;
		struct ibv_ah ah;
		struct vb_srq srq;
		struct vb_mr mr;
		struct vb_mw mw;
		struct vb_cq cq;
		struct vb_pd pd;
		struct rdma_cm_id id;
	} *is = child->handle;

	/* Every object of a context starts with a pointer to that. */
	if (child->kind < VB_OBJECT_KINDS && *(void *const *)child->handle == parent)
		return true;
	switch (child->kind) {
	case VB_QP:
		return is->qp.ibv.pd == parent || is->qp.ibv.send_cq == parent ||
		       is->qp.ibv.recv_cq == parent || is->qp.ibv.srq == parent ||
		       is->qp.xrc.xrcd == parent;
	case VB_AH:
		return is->ah.pd == parent;
	case VB_SRQ:
		return is->srq.ibv.pd == parent || is->srq.cq == parent || is->srq.xrcd == parent;
	case VB_MW:
		return is->mw.ibv.pd == parent || is->mw.mr == parent;
	case VB_MR:
		return is->mr.ibv.pd == parent ||
		       (is->mr.backing && is->mr.backing->handle == parent);
	case VB_CQ:
		return is->cq.ibv.channel == parent || is->cq.parent == parent;
	case VB_PARENT_DOMAIN:
		return is->pd.protection == parent || is->pd.parent.td == parent;
	case VB_CM_ID:
		return is->id.channel == parent;
	default:
		return false;
	}
}

/* `otherwise` is what to say if no child is known. Without it, that is no finding. */
static void report_children(const struct vb_record *parent, const char *outcome,
			    const char *otherwise)
{
	const struct vb_record *children[CHILDREN_NAMED];
	char names[CHILDREN_NAMED * (sizeof(parent->name) + 2) + 32];
	unsigned int count = 0;
	int length = 0;

	/* Closing a device merely leaks what is idle in it. */
	bool harmless = parent->kind == VB_CONTEXT;

	vb_list_each(child, &vb_living, struct vb_record, node) {
		if (child->internal || !depends_on(child, parent->handle))
			continue;
		harmless &= child->kind != VB_QP && child->kind != VB_MR;
		if (count++ < CHILDREN_NAMED)
			children[count - 1] = child;
	}
	if (!count && !otherwise)
		return;
	struct vb_finding finding = vb_finding_here(VB_RULE_LIVE_CHILDREN,
						    harmless ? VB_LEVEL_WARNING : VB_LEVEL_ERROR);

	for (unsigned int i = 0; i < MIN(count, CHILDREN_NAMED); i++) {
		vb_finding_history(&finding, children[i]);
		length += sprintf(names + length, "%s%s", i ? ", " : "", children[i]->name);
	}
	if (count > CHILDREN_NAMED)
		(void)sprintf(names + length, " and %u more", count - CHILDREN_NAMED);
	vb_finding_history(&finding, parent);
	vb_finding_report(&finding, "%s of %s %s: %s", vb_current_call()->verb, parent->name,
			  outcome, count ? names : otherwise);
}

void vb_lifetime_refused(const struct vb_record *parent, const char *why)
{
	if (is_destroying(parent))
		report_children(parent, "failed with EBUSY, because it is still used by",
				parent->kind == VB_QP ? "a multicast group" : why);
}

/* No peer can reach such a QP, and ibv_destroy_qp can still release all of it. */
static bool may_outlive_id(const struct vb_cm_id *id)
{
	return (id->state == VB_CM_DISCONNECTING || id->state == VB_CM_DISCONNECTED) &&
	       (id->qp->state == IBV_QPS_ERR || id->qp->state == IBV_QPS_RESET) &&
	       !id->rdma.send_cq && !id->rdma.recv_cq;
}

static void id_ends(const struct vb_record *record)
{
	const struct vb_cm_id *id = record->handle;
	struct vb_record *qp = id->qp && id->rdma.qp ? vb_record_of(id->qp) : NULL;

	if (!qp)
		return;
	bool harmless = may_outlive_id(id);
	struct vb_finding finding =
		vb_finding_here(VB_RULE_ID_BEFORE_QP, harmless ? VB_LEVEL_WARNING : VB_LEVEL_ERROR);

	vb_finding_history(&finding, qp);
	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "%s is destroyed while it still has %s", record->name,
			  qp->name);
	if (!harmless)
		return;
	finding.level = VB_LEVEL_ERROR;
	finding.flags = VB_FINDING_PROVISIONAL;
	qp->queues.orphaned = vb_finding_report(
		&finding, "%s was destroyed before %s, which was then never destroyed",
		record->name, qp->name);
}

static void qp_ends(struct vb_record *record)
{
	const struct vb_cm_id *id = ((struct vb_qp *)record->handle)->keeper;
	struct vb_record *owner = id && id->rdma.qp == record->handle ? vb_record_of(id) : NULL;

	if (record->queues.orphaned)
		vb_finding_retract(record->queues.orphaned);
	if (!owner || owner->dead || !vb_current_verb_is("ibv_destroy_qp"))
		return;
	owner->id.lost_qp = vb_current_stack();
	if (owner->id.destroys_qp == &vb_locker) {
		owner->id.destroys_qp = NULL;
		last_cleared = owner->id.lost_qp;
		return;
	}
	struct vb_finding finding = vb_finding_here(VB_RULE_QP_BEHIND_ID, VB_LEVEL_WARNING);

	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "ibv_destroy_qp of %s leaves a dangling pointer in %s",
			  record->name, owner->name);
	if (owner->estranged)
		owner->estranged->estranged = NULL;
	owner->estranged = record;
	record->estranged = owner;
}

/* As with librdmacm, the id keeps its pointer. The quarantine makes that safe. */
void vb_lifetime_qp_destroyed(struct vb_record *qp)
{
	if (qp->estranged)
		((struct rdma_cm_id *)qp->estranged->handle)->qp = qp->handle;
}

static void cq_ends(const struct vb_record *record)
{
	const struct vb_locker *poller = ((struct vb_cq *)record->handle)->turn.owner;

	if (!poller || poller == &vb_locker)
		return;
	struct vb_finding finding = vb_finding_here(VB_RULE_DESTROYED_WHILE_POLLED, VB_LEVEL_ERROR);

	vb_finding_history(&finding, record);
	vb_finding_report(&finding, "%s is destroyed before another thread's ibv_end_poll",
			  record->name);
}

void vb_lifetime_ends(struct vb_record *record)
{
	if (record->kind == VB_CONTEXT || (record->kind == VB_CM_CHANNEL && !record->internal))
		report_children(record, "comes too early, because it still has", NULL);
	else if (record->kind == VB_CM_ID)
		id_ends(record);
	else if (record->kind == VB_QP)
		qp_ends(record);
	else if (record->kind == VB_CQ)
		cq_ends(record);
}

/* rsockets keeps its channels until the process ends. */
static bool is_channel_of_librdmacm(const struct vb_record *record)
{
	return (record->kind == VB_CHANNEL || record->kind == VB_CM_CHANNEL) && record->born &&
	       strstr(vb_module_find(record->born->frames[0]).path, "/librdmacm.so");
}

void vb_leaks_report(void)
{
	vb_list_each(record, &vb_living, struct vb_record, node) {
		struct vb_finding finding = { .rule = VB_RULE_LEAK, .level = VB_LEVEL_WARNING };

		if (record->internal || is_channel_of_librdmacm(record) ||
		    (record->kind == VB_CONTEXT && vb_context_of(record->handle)->lent))
			continue;
		vb_finding_history(&finding, record);
		vb_finding_report(&finding, "%s still exists at exit", record->name);
	}
}
