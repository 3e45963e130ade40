/* What a requester does about refusals: it goes back, waits, and tries again or gives up. */
#include <errno.h>

#include "drivers/shm/qp.h"
#include "os/clock.h"

#define FIRST_EARLY_RETRY (4 * VB_MICROSECOND)
/* A receiver that is merely behind has caught up by then. */
#define RETRIES_IN_FULL 6
/* A quarter of a second in all, for a process to learn of an XRC target. */
#define MOST_ASKINGS 16
/* Time for a peer's farewell to reach the program before its requests fail. */
#define LONGEST_GRACE (50 * VB_MILLISECOND)

static const char *const silences[SHM_REFUSALS] = {
	[SHM_NO_SUCH_QP] = "does not exist",
	[SHM_WRONG_PEER] = "is not a QP of the right type, connected to this one",
	[SHM_WRONG_LID] = "is on a port whose LID or GID differs from the address in one QP's path",
	[SHM_WRONG_PSN] = "expects another PSN; its rq_psn must equal this QP's sq_psn",
	[SHM_ASKING] = "is not in the XRC domain of the SRQ, or its process is stopped",
	[SHM_OUT_OF_SYNC] = "was reset",
	[SHM_CUT_OFF] = "has lost its link to --fail",
};

static struct vb_send *go_back(struct shm_qp *qp, uint32_t index)
{
	struct vb_qp *core = &qp->core;
	struct vb_send *send = vb_send_at(core, index);

	if (index != core->sent)
		qp->tx.psn = send->psn;
	if (index == core->sq.done)
		qp->tx.fetched = 0;
	vb_send_rewind(core, index);
	qp->tx.offset = 0;
	qp->tx.synced = qp->tx.roaming = false;
	qp->tx.probe = SHM_NO_PROBE;
	if (qp->link)
		shm_link_untrack(qp->link, qp);
	if (qp->tx.troubled_psn != qp->tx.psn)
		qp->tx.retries = qp->tx.rnr_retries = qp->tx.askings = 0;
	qp->tx.troubled_psn = qp->tx.psn;
	return send;
}

static struct shm_qp *qp_of_timer(struct vb_timer *timer)
{
	return vb_container_of(timer, struct shm_qp, timer);
}

static void resume(struct vb_timer *timer)
{
	struct shm_qp *qp = qp_of_timer(timer);

	if (qp->link)
		shm_transmit_by_ring(qp);
	else
		shm_qp_transmit(&qp->core);
}

static void try_again(struct vb_timer *timer)
{
	qp_of_timer(timer)->core.counters.retries++;
	resume(timer);
}

/* Not at once, because the caller is taking the link's receipts. */
void shm_probe_taken(struct shm_qp *qp)
{
	qp->tx.probe = SHM_NO_PROBE;
	if (qp->core.sent != qp->core.sq.posted)
		vb_timer_start(&qp->timer, 0, resume);
}

static void give_up(struct vb_timer *timer)
{
	struct shm_qp *qp = qp_of_timer(timer);
	struct vb_qp *core = &qp->core;
	struct vb_send *send = vb_send_at(core, core->sent);
	struct shm_verdict trouble = qp->tx.trouble;
	const char *why = silences[trouble.refusal], *detail = "";

	if (qp->tx.link_error == -ECONNREFUSED) {
		why = "belongs to no live process on this fabric";
	} else if (qp->tx.link_error) {
		why = "cannot be reached: ";
		detail = strerror(-qp->tx.link_error);
	} else if (trouble.refusal == SHM_WRONG_STATE) {
		why = "is in ";
		detail = vb_qp_state_name(trouble.detail);
	}
	vb_send_fail(core, send, IBV_WC_RETRY_EXC_ERR, "peer QP %#x %s%s", core->attr.dest_qp_num,
		     why, detail);
}

/* As if nothing had come back. With no timeout, a card would wait for ever; so do we. */
static void time_out(struct shm_qp *qp)
{
	uint64_t timeout = vb_qp_ack_timeout(&qp->core);

	if (timeout == VB_NEVER)
		vb_timer_start(&qp->timer, LONGEST_GRACE, try_again);
	else
		vb_timer_start(&qp->timer, timeout,
			       qp->tx.retries++ < qp->core.attr.retry_cnt ? try_again : give_up);
}

static void not_ready(struct shm_qp *qp, struct vb_send *send, uint8_t timer_code)
{
	const struct ibv_qp_attr *attr = &qp->core.attr;
	uint64_t delay = vb_rnr_delay(timer_code);
	unsigned int tries = qp->tx.rnr_retries++;

	if (tries >= RETRIES_IN_FULL)
		qp->tx.probe = SHM_PROBE_DUE;
	/* Retries that are not counted may come early: only their speed shows. */
	if (attr->rnr_retry == VB_RNR_RETRY_FOREVER)
		vb_timer_start(&qp->timer, MIN(delay, FIRST_EARLY_RETRY << MIN(tries, 12)),
			       try_again);
	else if (vb_send_survives_rnr(&qp->core, send, tries))
		vb_timer_start(&qp->timer, delay, try_again);
}

static void act_on(struct shm_qp *qp, struct vb_send *send, struct shm_verdict verdict)
{
	if (verdict.refusal == SHM_NOT_READY) {
		not_ready(qp, send, verdict.detail);
	} else if (verdict.refusal == SHM_ASKING && qp->tx.askings < MOST_ASKINGS) {
		vb_timer_start(&qp->timer, FIRST_EARLY_RETRY << qp->tx.askings++, try_again);
	} else if (verdict.refusal == SHM_BUSY) {
		qp->tx.behind_reads = true;
		shm_qp_wait_for_room(qp, qp->link);
	} else if (verdict.refusal == SHM_FAULT && verdict.detail && verdict.detail < VB_FAULTS) {
		vb_send_fail_remotely(&qp->core, send, verdict.detail);
	} else if (verdict.refusal > SHM_BUSY && verdict.refusal < SHM_REFUSALS) {
		qp->tx.trouble = verdict;
		qp->tx.link_error = 0;
		time_out(qp);
	} else {
		vb_send_fail(&qp->core, send, IBV_WC_BAD_RESP_ERR,
			     "the peer's answer makes no sense");
	}
}

/* The link's receipts have been taken up to the frame that was refused. */
void shm_requests_refused(struct shm_qp *qp, struct shm_verdict verdict)
{
	const struct vb_qp *core = &qp->core;
	uint32_t index = core->sq.done;

	while (index != core->sent &&
	       !vb_before(qp->link->receipted, vb_send_at(core, index)->mark))
		index++;
	if (index != core->sq.posted)
		act_on(qp, go_back(qp, index), verdict);
}

void shm_requests_aborted(struct shm_qp *qp, enum vb_fault fault)
{
	act_on(qp, go_back(qp, qp->core.sq.done),
	       fault ? (struct shm_verdict){ SHM_FAULT, (uint8_t)fault }
		     : (struct shm_verdict){ SHM_WRONG_STATE, IBV_QPS_ERR });
}

/* Unreliable requests to nobody are lost, and succeed. */
static void lose_requests(struct shm_qp *qp)
{
	const struct vb_send *send;

	qp->tx.offset = 0;
	while ((send = vb_send_next(&qp->core))) {
		vb_send_advance(&qp->core, send);
		vb_send_complete(&qp->core, send);
	}
}

void shm_requests_unreachable(struct shm_qp *qp, int error)
{
	if (qp->core.ibv.qp_type == IBV_QPT_UC) {
		lose_requests(qp);
		return;
	}
	/* In SQD, what was posted since has not begun, and cannot fail until it does. */
	if (qp->core.sq.done == qp->core.sent && !vb_send_is_due(&qp->core))
		return;
	go_back(qp, qp->core.sq.done);
	qp->tx.link_error = error;
	if (error == -ECONNREFUSED)
		vb_timer_start(&qp->timer, MIN(vb_qp_ack_timeout(&qp->core) / 2, LONGEST_GRACE),
			       give_up);
	else
		time_out(qp);
}
