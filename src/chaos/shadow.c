#include "chaos/shadow.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/log.h"

#define LONGEST_DELAY (1024 * VB_MICROSECOND)

static int compare(const struct vb_shadow *a, const struct vb_shadow *b)
{
	if (a->device != b->device)
		return a->device < b->device ? -1 : 1;
	return (a->number > b->number) - (a->number < b->number);
}

static RB_HEAD(shadow_tree, vb_shadow) shadows;
RB_GENERATE_INTERNAL(shadow_tree, vb_shadow, node, compare, __attribute__((unused)) static)

static uint64_t created;

struct vb_shadow *vb_shadow_find(const struct ibv_context *context, uint32_t number)
{
	struct vb_shadow key;

	vb_assert_locked();
	key.device = vb_device_of(context->device);
	key.number = number;
	return RB_FIND(shadow_tree, &shadows, &key);
}

struct vb_shadow *vb_shadow_of(const struct vb_qp *qp)
{
	struct vb_shadow *shadow = vb_shadow_find(qp->ibv.context, qp->ibv.qp_num);

	return shadow && shadow->qp == (qp->xrc.target ?: qp) ? shadow : NULL;
}

struct vb_shadow *vb_shadow_ending(enum vb_object_kind kind, void *handle)
{
	const struct vb_qp *qp = handle;

	if (kind != VB_QP || (qp->xrc.target && qp->xrc.node.next != qp->xrc.node.prev))
		return NULL;
	return vb_shadow_of(qp);
}

uint64_t vb_shadow_delay(const struct vb_shadow *shadow, enum vb_chaos_topic topic, uint64_t turn,
			 const char *what)
{
	uint64_t delay = vb_chaos_delay((struct vb_chaos_question){ topic, shadow->ordinal, turn },
					LONGEST_DELAY);

	if (delay)
		vb_log_debug("chaos: qp%" PRIu64 ": %s %" PRIu64 " is %" PRIu64 " us late",
			     shadow->ordinal, what, turn + 1, delay / VB_MICROSECOND);
	return delay;
}

static void born(enum vb_object_kind kind, void *handle)
{
	struct vb_qp *qp = handle;

	if (kind != VB_QP)
		return;
	created++;
	struct vb_shadow *shadow = vb_shadow_of(qp) ? NULL : malloc(sizeof(*shadow));

	if (!shadow)
		return;
	*shadow = (struct vb_shadow){
		.qp = qp->xrc.target ?: qp,
		.device = qp->device,
		.number = qp->ibv.qp_num,
		.ordinal = created,
		.gate.held = VB_LIST_INIT(shadow->gate.held),
		.send_lane.line.held = VB_LIST_INIT(shadow->send_lane.line.held),
		.receive_lane.line.held = VB_LIST_INIT(shadow->receive_lane.line.held),
	};
	RB_INSERT(shadow_tree, &shadows, shadow);
}

static void dying(enum vb_object_kind kind, void *handle)
{
	struct vb_shadow *shadow = vb_shadow_ending(kind, handle);

	if (shadow)
		free(RB_REMOVE(shadow_tree, &shadows, shadow));
}

void vb_shadows_forget(void)
{
	vb_process_abandon(RB_ROOT(&shadows));
	RB_INIT(&shadows);
	created = 0;
}

struct vb_observer vb_shadow_maker = { .born = born };
struct vb_observer vb_shadow_reaper = { .dying = dying };
