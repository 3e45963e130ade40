#include "drivers/shm/xrc.h"

#include <errno.h>
#include <stdlib.h>

#include "core/responder.h"
#include "core/xrc.h"
#include "os/clock.h"
#include "os/thread.h"

#define ANSWER_NAP (50 * VB_MICROSECOND)
#define LONGEST_ANSWER (2 * VB_SECOND)

_Static_assert(VB_XRC_SRQ_BITS == SHM_INDEX_BITS, "an SRQ's number starts with its node's");

enum interest {
	NONE,
	FOLLOWS,
	HOLDS,
};

struct question {
	struct vb_list node;
	uint32_t number;
	bool answered;
};

static bool is_at_home(const struct shm_qp *qp)
{
	return shm_node_of(qp->core.ibv.qp_num) == shm_node->number;
}

static void tell(uint32_t node, enum shm_news news, uint32_t number,
		 const struct shm_target_state *state)
{
	struct shm_frame frame = { .kind = SHM_TARGET,
				   .key = news,
				   .to_qpn = number,
				   .length = state ? sizeof(*state) : 0 };

	if (shm_node->link_to[node])
		shm_link_send_control(shm_node->link_to[node], frame, state);
}

static void tell_state(uint32_t node, const struct shm_qp *qp)
{
	const struct vb_qp *core = &qp->core;
	const struct shm_target_state state = {
		.file_system = core->xrc.domain->identity.file_system,
		.file = core->xrc.domain->identity.file,
		.lid = core->device->port.lid,
		.state = (uint8_t)core->state,
		.fault = (uint8_t)core->fault,
		.attr = core->attr,
	};

	tell(node, SHM_TARGET_STATE, core->ibv.qp_num, &state);
}

void shm_target_moved(struct shm_qp *qp)
{
	uint32_t home = shm_node_of(qp->core.ibv.qp_num);

	if (!qp->core.xrc.holds)
		return;
	if (qp->target.home_lives && qp->target.told_by != home)
		tell_state(home, qp);
	for (uint32_t node = 1; qp->target.interest && node <= SHM_LAST_NODE; node++)
		if (qp->target.interest[node] && node != qp->target.told_by)
			tell_state(node, qp);
}

void shm_target_handles_changed(struct vb_qp *core)
{
	if (shm_qp_of(core)->target.home_lives)
		tell(shm_node_of(core->ibv.qp_num),
		     vb_list_empty(&core->xrc.handles) ? SHM_TARGET_FOLLOW : SHM_TARGET_HOLD,
		     core->ibv.qp_num, NULL);
}

int shm_replica_add(struct shm_qp *qp)
{
	uint32_t number = qp->core.ibv.qp_num;
	struct shm_qp ***table = &shm_node->replicas[shm_node_of(number)];

	if (!*table)
		*table = calloc(SHM_QPS, sizeof(void *));
	if (!*table)
		return -ENOMEM;
	(*table)[number % SHM_QPS] = qp;
	return 0;
}

struct shm_qp *shm_replica_find(uint32_t number)
{
	uint32_t home = shm_node_of(number);

	return home <= SHM_LAST_NODE && shm_node->replicas[home]
		       ? shm_node->replicas[home][number % SHM_QPS]
		       : NULL;
}

void shm_target_remove(struct shm_qp *qp)
{
	uint32_t number = qp->core.ibv.qp_num;

	if (!is_at_home(qp))
		shm_node->replicas[shm_node_of(number)][number % SHM_QPS] = NULL;
	for (uint32_t node = 1; qp->target.interest && node <= SHM_LAST_NODE; node++)
		if (qp->target.interest[node])
			tell(node, SHM_TARGET_GONE, number, NULL);
	free(qp->target.interest);
}

static int ask(uint32_t number)
{
	struct shm_link *link;

	if (shm_node_of(number) == shm_node->number || shm_link_get(shm_node_of(number), &link))
		return -ECONNREFUSED;
	tell(link->peer_node, SHM_TARGET_ASK, number, NULL);
	return 0;
}

struct shm_verdict shm_target_unknown(const struct shm_frame *sync)
{
	if (shm_node_of(sync->to_qpn) != shm_node->number && !vb_xrc_srq_find(sync->key))
		return (struct shm_verdict){ SHM_FAULT, VB_FAULT_NO_SRQ };
	return (struct shm_verdict){ ask(sync->to_qpn) ? SHM_NO_SUCH_QP : SHM_ASKING, 0 };
}

void shm_target_seek(uint32_t number)
{
	struct question question = { .number = number };
	uint64_t deadline = vb_now() + LONGEST_ANSWER;

	if (ask(number))
		return;
	vb_list_append(&shm_node->questions, &question.node);
	while (!question.answered && vb_now() < deadline) {
		vb_unlock();
		vb_thread_nap(ANSWER_NAP);
		vb_lock();
		vb_progress(VB_PASS_THOROUGH);
	}
	vb_list_remove(&question.node);
}

/* May destroy the target. */
static void set_interest(struct shm_qp *qp, uint32_t node, enum interest interest)
{
	enum interest before = qp->target.interest[node];

	qp->target.interest[node] = interest;
	qp->core.xrc.holds += interest == HOLDS;
	if (before == HOLDS)
		vb_xrc_target_release(&qp->core);
}

static void answer(struct shm_qp *qp, uint32_t node, uint32_t number)
{
	if (qp && !qp->target.interest)
		qp->target.interest = calloc(SHM_LAST_NODE + 1, sizeof(*qp->target.interest));
	if (!qp || !qp->target.interest) {
		tell(node, SHM_TARGET_GONE, number, NULL);
		return;
	}
	qp->target.interest[node] = MAX(qp->target.interest[node], FOLLOWS);
	tell_state(node, qp);
}

static bool is_sound(const struct shm_target_state *state, const struct vb_device *device)
{
	return state->state <= IBV_QPS_ERR && state->fault < VB_FAULTS &&
	       state->attr.max_dest_rd_atomic <= device->attr.max_qp_rd_atom &&
	       (unsigned int)state->attr.path_mtu <= IBV_MTU_4096;
}

static void adopt_state(struct shm_qp *qp, uint32_t node, const struct shm_target_state *state)
{
	struct vb_qp *core = &qp->core;
	enum ibv_qp_state to = state->state;

	/* News that crossed ours of an error is stale, and only RESET leads back to INIT or RTR. */
	if (!is_sound(state, core->device) || (core->state == IBV_QPS_ERR && to != IBV_QPS_RESET) ||
	    ((to == IBV_QPS_INIT || to == IBV_QPS_RTR) && core->state >= IBV_QPS_RTR))
		return;
	qp->target.told_by = node;
	core->attr = state->attr;
	core->fault = state->fault;
	if (core->fault && to == IBV_QPS_ERR)
		vb_qp_raise(core, vb_fault_event(core->fault));
	if (core->state < IBV_QPS_RTR && to > IBV_QPS_RTR && to < IBV_QPS_ERR)
		vb_qp_move(core, IBV_QPS_RTR);
	vb_qp_move(core, to);
	qp->target.told_by = 0;
}

/* The home holds the replica, for as long as it has the target. */
static struct shm_qp *replicate(uint32_t number, const struct shm_target_state *state)
{
	struct vb_xrc_identity identity = { state->file_system, state->file };
	struct vb_device *devices;
	struct vb_qp *core;

	for (int i = 0, count = vb_devices(&devices); i < count; i++) {
		struct vb_xrc_domain *domain = vb_xrc_domain_find(&devices[i], identity);

		if (domain && devices[i].driver == &vb_shm_driver &&
		    devices[i].port.lid == state->lid &&
		    !vb_xrc_target_create(domain, number, &core)) {
			shm_qp_of(core)->target.home_lives = true;
			return shm_qp_of(core);
		}
	}
	return NULL;
}

/* A replica that the program has opened carries on alone. */
static void lose_home(struct shm_qp *qp)
{
	if (!qp || !qp->target.home_lives)
		return;
	qp->target.home_lives = false;
	vb_xrc_target_release(&qp->core);
}

static void hear_from_home(const struct shm_frame *frame, const struct shm_target_state *state)
{
	struct shm_qp *qp = shm_replica_find(frame->to_qpn);

	if (frame->key == SHM_TARGET_GONE)
		lose_home(qp);
	else if (state && (qp || (qp = replicate(frame->to_qpn, state))) && qp->target.home_lives)
		adopt_state(qp, shm_node_of(frame->to_qpn), state);
	vb_list_each(question, &shm_node->questions, struct question, node)
		question->answered |= question->number == frame->to_qpn;
}

static void hear_from_replica(uint32_t node, const struct shm_frame *frame,
			      const struct shm_target_state *state)
{
	struct shm_qp *qp = shm_qp_find(frame->to_qpn);

	if (qp && qp->core.ibv.qp_type != IBV_QPT_XRC_RECV)
		qp = NULL;
	if (frame->key == SHM_TARGET_ASK)
		answer(qp, node, frame->to_qpn);
	else if (!qp || !qp->target.interest || !qp->target.interest[node])
		return;
	else if (state)
		adopt_state(qp, node, state);
	else
		set_interest(qp, node, frame->key == SHM_TARGET_HOLD ? HOLDS : FOLLOWS);
}

void shm_news_of_target_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	struct shm_target_state state;
	bool has_state = frame->key == SHM_TARGET_STATE && arrival->size == sizeof(state);

	if (has_state)
		memcpy(&state, arrival->bytes, sizeof(state));
	if (shm_node_of(frame->to_qpn) == shm_node->number)
		hear_from_replica(link->peer_node, frame, has_state ? &state : NULL);
	else if (shm_node_of(frame->to_qpn) == link->peer_node)
		hear_from_home(frame, has_state ? &state : NULL);
}

void shm_targets_lose(uint32_t node)
{
	for (uint32_t index = 0; shm_node->replicas[node] && index < SHM_QPS; index++)
		lose_home(shm_node->replicas[node][index]);
	for (uint32_t index = 0; shm_node->target_count && index < SHM_QPS; index++)
		if (shm_node->qps[index] && shm_node->qps[index]->target.interest)
			set_interest(shm_node->qps[index], node, NONE);
}
