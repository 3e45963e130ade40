/* A responder's acks and NAKs. One ack covers all that a batch of packets asked for. */
#include "core/responder.h"
#include "drivers/ibta/qp.h"
#include "os/clock.h"

/* An ack that is held dies with its process, so it is held only in a settled conversation. */
#define ROUNDS_TO_TRUST 3
#define LONGEST_HOLD (200 * VB_MICROSECOND)
/* A program that polls this often without answering is waiting for something else. */
#define MOST_PASSES_HELD 8

static void end_hold(struct ibta_conversation *talk, bool answered)
{
	vb_bet_settle(&talk->answer_comes, answered);
	talk->holding = false;
	if (vb_timer_running(&talk->timer))
		vb_timer_stop(&talk->timer);
}

void ibta_ack_send(struct ibta_qp *qp)
{
	struct ibta_responder *rx = &qp->rx;
	struct vb_ib_packet packet;

	if (qp->talk.holding)
		end_hold(&qp->talk, false);
	if (!rx->owes || rx->unsent)
		return;
	/* An ack names the last packet that was taken, and a NAK the one that was not. */
	ibta_address(qp, &packet, rx->psn - (rx->syndrome == VB_IB_ACK_WITHOUT_CREDITS));
	packet.opcode = ibta_service(qp) | VB_IB_ACKNOWLEDGE;
	packet.syndrome = rx->syndrome;
	packet.msn = rx->msn;
	ibta_packet_begin(&qp->path, &packet);
	ibta_packet_add(&qp->node->batch);
	rx->owes = false;
}

/* If this one were lost, the peer's request would fail although it was carried out. */
void ibta_ack_last(struct ibta_qp *qp)
{
	struct ibta_responder *rx = &qp->rx;
	int copies = ibta_copies_of_last_word();

	if (!vb_qp_is_reliable(&qp->core) || !(rx->msn || rx->refusal))
		return;
	rx->syndrome = rx->refusal ? rx->refusal : VB_IB_ACK_WITHOUT_CREDITS;
	while (copies--) {
		rx->owes = true;
		ibta_ack_send(qp);
		ibta_batch_flush(qp->node);
	}
}

void ibta_ack_owe(struct ibta_qp *qp)
{
	struct ibta_conversation *talk = &qp->talk;
	const struct ibta_driver *driver = qp->node->driver;
	bool answers_us = talk->posted && qp->rx.msn - talk->msn == 1;

	if (driver->write_receipt && !qp->rx.unsent)
		driver->write_receipt(qp->core.ibv.qp_num, qp->core.attr.dest_qp_num,
				      qp->rx.psn - 1);
	talk->rounds = answers_us ? MIN(talk->rounds + 1, ROUNDS_TO_TRUST) : 0;
	talk->posted = false;
	talk->msn = qp->rx.msn;
	if (talk->holding) {
		end_hold(talk, false);
	} else if (talk->rounds == ROUNDS_TO_TRUST && vb_bet_place(&talk->answer_comes)) {
		talk->holding = true;
		talk->passes = 0;
	}
	/* A NAK that is owed acknowledges as much. */
	if (!qp->rx.owes)
		qp->rx.syndrome = VB_IB_ACK_WITHOUT_CREDITS;
	qp->rx.owes = true;
	ibta_qp_due(qp);
}

void ibta_nak(struct ibta_qp *qp, uint8_t syndrome)
{
	ibta_has_seen_loss |= syndrome == VB_IB_NAK_SEQUENCE;
	qp->rx.syndrome = syndrome;
	qp->rx.owes = qp->rx.nak_given = true;
	ibta_ack_send(qp);
}

void ibta_nak_fault(struct ibta_qp *qp, uint32_t psn, enum vb_fault fault)
{
	enum ibv_wc_status status = vb_fault_status(fault);
	struct ibta_responder *rx = &qp->rx;

	/* The last answers that a fault lets out may meet an earlier one. */
	if (rx->refusal)
		return;
	rx->refusal = status == IBV_WC_REM_ACCESS_ERR ? VB_IB_NAK_ACCESS
		      : status == IBV_WC_REM_OP_ERR   ? VB_IB_NAK_OPERATION
						      : VB_IB_NAK_INVALID_REQUEST;
	rx->psn = psn;
	rx->unsent = 0;
	ibta_nak(qp, rx->refusal);
}

static void stop_holding(struct vb_timer *timer)
{
	struct ibta_qp *qp = vb_container_of(timer, struct ibta_qp, talk.timer);

	ibta_ack_send(qp);
	ibta_finish(qp->node, VB_PASS_THOROUGH);
}

/*
 * Holding also keeps a peer that awaits its completion polling. It then takes in the answer itself,
 * even if it would otherwise have gone on to spin on its memory, and left that to its engine.
 */
void ibta_ack_send_or_hold(struct ibta_qp *qp, enum vb_pass pass)
{
	struct ibta_conversation *talk = &qp->talk;

	if (!talk->holding || talk->passes++ == MOST_PASSES_HELD)
		ibta_ack_send(qp);
	else if (pass == VB_PASS_PATIENT || vb_traffic_is_polled())
		ibta_qp_later(qp);
	else if (!vb_timer_running(&talk->timer))
		vb_timer_start(&talk->timer, LONGEST_HOLD, stop_holding);
}

void ibta_ack_join_request(struct ibta_qp *qp)
{
	qp->talk.posted = true;
	if (qp->talk.holding)
		end_hold(&qp->talk, true);
	ibta_ack_send(qp);
}
