/* What a requester does about loss and refusal: it goes back, and tries again or gives up. */
#include "drivers/ibta/qp.h"
#include "os/clock.h"

#define LARGEST_WINDOW 4096
#define SMALLEST_WINDOW 8

/*
 * A socket loses far more than a lossless fabric, so once a peer has answered or the link has lost
 * a packet, we probe long before the QP's timeout. Such a try is not counted. The first allows for
 * an ack that takes two of the peer's ticks.
 */
#define FIRST_PROBE (2500 * VB_MICROSECOND)
#define FIRST_PROBE_AFTER_LOSS (250 * VB_MICROSECOND)
/* While all goes well we look less often, since each look takes the core from the program. */
#define CALM_PROBE (16 * VB_MILLISECOND)
#define LONGEST_PROBE VB_SECOND
/* After this, other queue pairs get the silent one's share of the peer's window. */
#define LONGEST_STALL (16 * VB_MILLISECOND)
/* A peer may go without a core for this long, however short the QP's timeout. */
#define LEAST_PATIENCE (500 * VB_MILLISECOND)

bool ibta_has_seen_loss;

int ibta_copies_of_last_word(void)
{
	return ibta_has_seen_loss ? 4 : 1;
}

static struct ibta_qp *qp_of_timer(struct vb_timer *timer)
{
	return vb_container_of(timer, struct ibta_qp, tx.timer);
}

void ibta_retry_reset(struct ibta_qp *qp, uint32_t psn)
{
	vb_timer_stop(&qp->tx.timer);
	qp->tx = (struct ibta_requester){
		.oldest = psn, .acked = psn, .psn = psn, .top = psn, .window = LARGEST_WINDOW
	};
}

static uint64_t counted_timeout(const struct ibta_qp *qp)
{
	return MAX(vb_qp_ack_timeout(&qp->core), LEAST_PATIENCE / (qp->core.attr.retry_cnt + 1U));
}

static void check_progress(struct vb_timer *timer);

static void wait_for_progress(struct ibta_qp *qp, uint64_t interval)
{
	struct ibta_requester *tx = &qp->tx;

	tx->progressed = false;
	tx->interval = MIN(MIN(interval, LONGEST_PROBE), counted_timeout(qp) - tx->silence);
	vb_timer_start(&tx->timer, tx->interval, check_progress);
}

static uint64_t first_probe(const struct ibta_requester *tx)
{
	return (tx->window < IBTA_FEW_PACKETS ? FIRST_PROBE_AFTER_LOSS : FIRST_PROBE) +
	       2 * tx->round_trip;
}

static void wait_afresh(struct ibta_qp *qp)
{
	qp->tx.silence = 0;
	wait_for_progress(qp, first_probe(&qp->tx));
}

/* The timer runs on while acks come, since restarting it for each would cost more than they do. */
void ibta_retry_watch(struct ibta_qp *qp)
{
	if (vb_likely(vb_timer_running(&qp->tx.timer)))
		return;
	qp->tx.timed_at = qp->tx.recovering ? 0 : vb_now();
	wait_afresh(qp);
}

void ibta_retry_progress(struct ibta_qp *qp)
{
	struct ibta_requester *tx = &qp->tx;

	if (vb_unlikely(tx->timed_at)) {
		uint64_t sample = vb_now() - tx->timed_at;

		tx->round_trip = tx->round_trip ? MIN(tx->round_trip, sample) : sample;
		tx->timed_at = 0;
	}
	/* The timer may be set far ahead. */
	if (vb_unlikely(tx->paused || tx->probing))
		wait_afresh(qp);
	else
		tx->progressed = true;
	ibta_has_seen_loss |= tx->retries != 0;
	tx->heard = true;
	tx->paused = tx->probing = tx->in_doubt = tx->recovering = false;
	tx->retries = tx->rnr_retries = 0;
	tx->window += tx->window < LARGEST_WINDOW;
}

static void go_back(struct ibta_qp *qp)
{
	qp->core.counters.retries++;
	qp->tx.recovering = true;
	qp->tx.timed_at = 0;
	ibta_requests_rewind(qp);
	ibta_qp_due(qp);
}

static void shrink_window(struct ibta_requester *tx)
{
	if (!tx->recovering)
		tx->window = MAX(MIN(tx->window, tx->top - tx->acked) / 2, SMALLEST_WINDOW);
}

void ibta_retry_after_gap(struct ibta_qp *qp)
{
	if (qp->tx.recovering)
		return;
	ibta_has_seen_loss = true;
	shrink_window(&qp->tx);
	ibta_requests_refund(qp, qp->tx.charge);
	go_back(qp);
	wait_afresh(qp);
}

static void give_up(struct ibta_qp *qp)
{
	struct vb_qp *core = &qp->core;

	vb_send_fail(core, vb_send_at(core, core->sq.done), IBV_WC_RETRY_EXC_ERR,
		     "peer QP %#x at %s %s", core->attr.dest_qp_num,
		     vb_gid_text(&qp->path.route.destination).text,
		     qp->tx.heard ? "no longer answers; it may be in error, destroyed or stopped"
				  : "never took a packet; check its state, and that GIDs, QP "
				    "numbers and PSNs match");
}

static void bear_silence(struct ibta_qp *qp)
{
	struct ibta_requester *tx = &qp->tx;

	tx->silence += tx->interval;
	bool counted = tx->silence >= counted_timeout(qp);

	if (counted && tx->retries++ >= qp->core.attr.retry_cnt) {
		give_up(qp);
		return;
	}
	if (tx->silence >= LONGEST_STALL) {
		ibta_requests_refund(qp, tx->charge);
		/* If it is first in line, it must pass on its turn and send no more. */
		tx->probing = tx->in_doubt = true;
		ibta_qp_due(qp);
	}
	if (counted || tx->heard || ibta_has_seen_loss) {
		shrink_window(tx);
		tx->probing = tx->in_doubt = true;
		go_back(qp);
	}
	if (counted)
		tx->silence = 0;
	wait_for_progress(qp, 2 * tx->interval);
}

/* A reused queue pair might find the receipt of an earlier life, with the same PSNs. */
static void look_for_receipt(struct ibta_qp *qp)
{
	const struct ibta_driver *driver = qp->node->driver;
	struct vb_ib_packet ack = { .syndrome = VB_IB_ACK_WITHOUT_CREDITS };

	if (driver->read_receipt && !qp->reused &&
	    driver->read_receipt(&qp->path.route.destination, qp->core.attr.dest_qp_num,
				 qp->core.ibv.qp_num, &ack.psn) &&
	    ack.psn - qp->tx.acked < qp->tx.top - qp->tx.acked)
		ibta_response_arrives(qp, &ack);
}

/* Silence is the sum of the timer's intervals, so time for which we were stopped is not in it. */
static void check_progress(struct vb_timer *timer)
{
	struct ibta_qp *qp = qp_of_timer(timer);
	struct ibta_requester *tx = &qp->tx;

	/* With nothing in flight, the peer owes no answer. Its turn starts the timer again. */
	if (tx->psn == tx->acked && vb_listed(&qp->turn) && !tx->in_doubt)
		return;
	/* The answer may be waiting in the socket. */
	if (!tx->progressed && tx->acked != tx->top)
		vb_progress(VB_PASS_THOROUGH);
	if (!tx->progressed && tx->acked != tx->top &&
	    tx->silence + tx->interval >= LONGEST_STALL) {
		look_for_receipt(qp);
		ibta_finish(qp->node, VB_PASS_THOROUGH);
	}
	if (tx->acked == tx->top || vb_timer_running(timer))
		return;
	if (!tx->progressed) {
		bear_silence(qp);
	} else if (tx->window < IBTA_FEW_PACKETS) {
		wait_afresh(qp);
	} else {
		tx->silence = 0;
		wait_for_progress(qp, MAX(MIN(2 * tx->interval, CALM_PROBE), first_probe(tx)));
	}
	ibta_finish(qp->node, VB_PASS_THOROUGH);
}

static void end_pause(struct vb_timer *timer)
{
	struct ibta_qp *qp = qp_of_timer(timer);

	qp->tx.paused = false;
	ibta_qp_due(qp);
	ibta_finish(qp->node, VB_PASS_THOROUGH);
}

void ibta_retry_after_rnr(struct ibta_qp *qp, uint8_t timer_code)
{
	struct ibta_requester *tx = &qp->tx;
	struct vb_qp *core = &qp->core;

	if (tx->paused ||
	    !vb_send_survives_rnr(core, vb_send_at(core, core->sq.done), tx->rnr_retries++))
		return;
	ibta_requests_refund(qp, tx->charge);
	go_back(qp);
	tx->heard = tx->paused = tx->probing = true;
	tx->in_doubt = false;
	tx->retries = 0;
	vb_timer_start(&tx->timer, vb_rnr_delay(timer_code), end_pause);
}
