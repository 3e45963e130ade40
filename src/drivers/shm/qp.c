#include "drivers/shm/qp.h"

#include <assert.h>
#include <errno.h>

#include "drivers/shm/direct.h"
#include "drivers/shm/xrc.h"
#include "os/clock.h"

/* About a round trip between cores that are far apart, with a little work at the other end. */
#define ANSWER_TIME (2 * VB_MICROSECOND)

void shm_qp_join(struct shm_qp *qp, struct shm_link *link)
{
	assert(!qp->link);
	qp->link = link;
	vb_list_append(&link->members, &qp->member);
}

static int find_peer(struct shm_qp *qp)
{
	const struct vb_send *send = shm_qp_is_xrc_sender(qp) ? vb_send_next(&qp->core) : NULL;
	uint32_t home = shm_node_of(qp->core.attr.dest_qp_num);
	struct shm_link *link;

	qp->tx.srq_node = send ? shm_node_of(send->srq_number) : home;
	int error = shm_link_get(qp->tx.srq_node, &link);

	/* It is for the target to refuse an SRQ that is nowhere. */
	if (error && qp->tx.srq_node != home)
		error = shm_link_get(home, &link);
	if (!error)
		shm_qp_join(qp, link);
	return error;
}

static void leave(struct shm_qp *qp)
{
	if (qp->link)
		shm_link_untrack(qp->link, qp);
	qp->link = NULL;
	qp->tx.synced = qp->rx.synced = qp->tx.roaming = false;
	vb_list_remove(&qp->member);
	vb_list_remove(&qp->waiter);
	memset(qp->grants, 0, sizeof(qp->grants));
}

static void change_link(struct vb_timer *timer)
{
	struct shm_qp *qp = vb_container_of(timer, struct shm_qp, timer);

	leave(qp);
	shm_qp_transmit(&qp->core);
}

void shm_qp_roam(struct shm_qp *qp)
{
	qp->tx.roaming = true;
	/* Not at once, because the caller is using the link. */
	if (qp->core.sq.done == qp->core.sent && !vb_timer_running(&qp->timer))
		vb_timer_start(&qp->timer, 0, change_link);
}

void shm_qp_orphan(struct shm_qp *qp)
{
	qp->core.replies_done = qp->core.replies_accepted;
	leave(qp);
	shm_requests_unreachable(qp, -ECONNREFUSED);
}

void shm_qp_moved(struct vb_qp *core, enum ibv_qp_state from)
{
	struct shm_qp *qp = shm_qp_of(core);
	bool stopped = core->state == IBV_QPS_RESET || core->state == IBV_QPS_ERR;

	if (qp->link && qp->rx.granted &&
	    (stopped || !(core->attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE)))
		shm_direct_revoke(qp->link);
	if (core->ibv.qp_type == IBV_QPT_XRC_RECV)
		shm_target_moved(qp);
	if (stopped) {
		if (qp->link)
			shm_replies_abort(qp);
		leave(qp);
		vb_timer_stop(&qp->timer);
		qp->tx = (struct shm_requester){ 0 };
		qp->rx = (struct shm_responder){ 0 };
	} else if (core->state == IBV_QPS_RTR && core->ibv.qp_type != IBV_QPT_UD) {
		qp->rx.psn = core->attr.rq_psn;
		/* Only to have the link ready in time: a failure matters when there is a request.
		 */
		find_peer(qp);
	} else if (from == IBV_QPS_RTR) {
		qp->tx.psn = core->attr.sq_psn;
	} else if (core->state == IBV_QPS_SQE) {
		qp->tx.offset = 0;
	}
}

/* The next request then has its connection checked. */
void shm_qp_cut_off(struct vb_qp *core)
{
	shm_qp_of(core)->rx.synced = false;
}

void shm_qp_pump(struct shm_qp *qp, uint32_t frames)
{
	if (qp->core.ibv.qp_type == IBV_QPT_UD) {
		shm_datagrams_send(qp, frames, false);
		return;
	}
	bool finished = shm_replies_send(qp, frames);

	/* A fault in either takes the queue pair off its link. */
	if (qp->link)
		finished &= shm_requests_send(qp, frames);
	if (!finished && qp->link)
		shm_qp_wait_for_room(qp, qp->link);
}

/* In a conversation, the answer to a lone message brings its receipt sooner than a look would. */
static void expect_answer(struct shm_link *link, bool alone)
{
	bool conversing = alone && link->requests_answered != link->requests_heard;

	link->requests_answered = link->requests_heard;
	link->receipt_due = conversing && link->produced - link->receipted == 1 &&
					    vb_bet_place(&link->answer_brings_receipt)
				    ? vb_now() + ANSWER_TIME
				    : 0;
}

VB_OUT_OF_LINE static void transmit_any(struct shm_qp *qp, struct shm_link *link)
{
	if (vb_list_empty(&link->waiting) && shm_requests_send(qp, SHM_SLOTS))
		return;
	shm_qp_wait_for_room(qp, link);
	/* Nobody will ring for a receipt that is there already. */
	shm_link_look(link);
	shm_link_serve_waiting(link);
}

VB_INLINE void transmit_by_ring(struct shm_qp *qp)
{
	struct shm_link *link = qp->link;
	bool alone = link->produced == link->receipted;

	if (!vb_list_empty(&link->waiting) || !shm_requests_send_small(qp))
		transmit_any(qp, link);
	shm_link_notify(link);
	expect_answer(link, alone);
}

void shm_transmit_by_ring(struct shm_qp *qp)
{
	transmit_by_ring(qp);
}

VB_OUT_OF_LINE static void transmit_without_link(struct shm_qp *qp)
{
	if (qp->core.ibv.qp_type == IBV_QPT_UD) {
		shm_datagrams_send(qp, SHM_SLOTS, true);
	} else if (!vb_timer_running(&qp->timer) && vb_send_next(&qp->core)) {
		int error = find_peer(qp);

		if (error)
			shm_requests_unreachable(qp, error);
		else
			shm_transmit_by_ring(qp);
	}
}

void shm_qp_transmit(struct vb_qp *core)
{
	struct shm_qp *qp = shm_qp_of(core);

	if (vb_unlikely(!qp->link))
		transmit_without_link(qp);
	else if (shm_is_lone_write(qp))
		shm_transmit_lone_writes(qp);
	else
		transmit_by_ring(qp);
}
