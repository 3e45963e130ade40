/* What a requester makes of acks, NAKs and the answers to its Reads and atomics. */
#include "core/hooks.h"
#include "drivers/ibta/qp.h"

void ibta_requests_rewind(struct ibta_qp *qp)
{
	struct ibta_requester *tx = &qp->tx;

	vb_send_rewind(&qp->core, qp->core.sq.done);
	tx->psn = tx->acked;
	tx->index = tx->acked - tx->oldest;
	tx->fetches = 0;
}

static struct vb_send *oldest_request(const struct ibta_qp *qp)
{
	return vb_send_at(&qp->core, qp->core.sq.done);
}

/* Packets of the oldest request are done. Returns false if the queue pair then stops. */
VB_INLINE bool pass_packets(struct ibta_qp *qp, const struct vb_send *oldest, uint32_t count)
{
	struct ibta_requester *tx = &qp->tx;
	struct vb_qp *core = &qp->core;

	tx->acked += count;
	/* After going back, an answer to the first attempt may overtake the second. */
	if (vb_unlikely(vb_before(tx->psn, tx->acked)))
		ibta_requests_rewind(qp);
	if (tx->acked - tx->oldest < ibta_packets(qp, oldest->length))
		return true;
	if (vb_unlikely(core->sent == core->sq.done)) {
		vb_send_advance(core, oldest);
		tx->index = 0;
	}
	tx->oldest = tx->acked;
	vb_send_complete(core, oldest);
	return core->state != IBV_QPS_ERR;
}

/* Takes everything before `psn` as received. Returns whether that is now all done with. */
static bool pass_until(struct ibta_qp *qp, uint32_t psn)
{
	struct ibta_requester *tx = &qp->tx;

	while (tx->acked != psn) {
		const struct vb_send *oldest = oldest_request(qp);
		uint32_t end = tx->oldest + ibta_packets(qp, oldest->length);

		/* Only its own answer completes a Read or an atomic, so that answer was lost. */
		if (ibta_needs_answer(oldest) ||
		    !pass_packets(qp, oldest, MIN(end - tx->acked, psn - tx->acked)))
			return false;
	}
	return true;
}

static void take_answer(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct vb_send *send = oldest_request(qp);
	uint32_t index = qp->tx.acked - qp->tx.oldest;
	uint32_t size = ibta_payload_size(qp, send->length, index);
	bool atomic = packet->traits & VB_IB_ATOMIC;

	if (ibta_places(send) && !atomic && !packet->size) {
		pass_packets(qp, send, 1);
		return;
	}
	if (atomic ? !vb_send_is_atomic(send) : send->opcode != IBV_WR_RDMA_READ)
		vb_send_fail(&qp->core, send, IBV_WC_BAD_RESP_ERR,
			     "the peer answered with opcode %#x", packet->opcode);
	else if (!atomic && packet->size != size)
		vb_send_fail(&qp->core, send, IBV_WC_BAD_RESP_ERR,
			     "the peer answered with a packet of %u bytes instead of %u, as when "
			     "the path MTUs differ",
			     packet->size, size);
	else if (vb_send_scatter(&qp->core, send, index * qp->mtu,
				 atomic ? (const void *)&packet->original : packet->payload, size))
		pass_packets(qp, send, 1);
}

static enum vb_fault fault_of(uint8_t syndrome)
{
	if (syndrome == VB_IB_NAK_ACCESS)
		return VB_FAULT_SOME_ACCESS;
	return syndrome == VB_IB_NAK_OPERATION ? VB_FAULT_RECEIVE_BUFFER : VB_FAULT_SOME_REQUEST;
}

static void take_nak(struct ibta_qp *qp, uint8_t syndrome)
{
	if (syndrome == VB_IB_NAK_SEQUENCE)
		ibta_retry_after_gap(qp);
	else if ((syndrome & VB_IB_SYNDROME_KIND) == VB_IB_RNR_NAK)
		ibta_retry_after_rnr(qp, syndrome & VB_IB_SYNDROME_CODE);
	else
		vb_send_fail_remotely(&qp->core, oldest_request(qp), fault_of(syndrome));
}

/* A Read that has failed part of the way will never get the responses that were lost. */
static bool ends_oldest(const struct ibta_qp *qp, uint8_t syndrome, uint32_t psn)
{
	return syndrome > VB_IB_NAK_SEQUENCE &&
	       psn - qp->tx.oldest < ibta_packets(qp, oldest_request(qp)->length);
}

static bool is_known(uint8_t syndrome)
{
	return syndrome <= (VB_IB_RNR_NAK | VB_IB_SYNDROME_CODE) ||
	       (syndrome >= VB_IB_NAK_SEQUENCE && syndrome <= VB_IB_NAK_OPERATION);
}

/* Returns false if the queue pair has stopped. */
static bool note_progress(struct ibta_qp *qp, uint32_t acked_before)
{
	struct ibta_requester *tx = &qp->tx;

	if (qp->core.state == IBV_QPS_ERR)
		return false;
	if (tx->acked == acked_before)
		return true;
	ibta_requests_refund(qp, (uint32_t)((uint64_t)tx->charge * (tx->acked - acked_before) /
					    (tx->psn - acked_before)));
	ibta_retry_progress(qp);
	ibta_qp_due(qp);
	return true;
}

void ibta_response_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_requester *tx = &qp->tx;
	uint32_t before = tx->acked, ahead = (packet->psn - before) & VB_PSN_MASK;
	bool answer = packet->traits & (VB_IB_READ | VB_IB_ATOMIC);
	bool ack = !answer && (packet->syndrome & VB_IB_SYNDROME_KIND) == VB_IB_ACK;

	if (!answer && !is_known(packet->syndrome)) {
		ibta_drop(qp->node, IBTA_DROP_MALFORMED);
		return;
	}
	if (ahead >= tx->top - before) {
		if (!answer && packet->syndrome == VB_IB_NAK_SEQUENCE &&
		    before == qp->core.attr.sq_psn && !tx->heard)
			vb_hook(mismatched, &qp->core,
				"its peer expects another PSN than its sq_psn");
		/* A repeated ack is ordinary. */
		if (!ack || vb_psn_distance(packet->psn, before) >= 0)
			ibta_drop(qp->node, IBTA_DROP_SEQUENCE);
		return;
	}
	uint32_t psn = before + ahead;
	bool in_order = pass_until(qp, psn + ack);

	if (in_order && answer)
		take_answer(qp, packet);
	if (!note_progress(qp, before))
		return;
	if (!answer && !ack && (in_order || ends_oldest(qp, packet->syndrome, psn)))
		take_nak(qp, packet->syndrome);
	else if (!in_order)
		ibta_retry_after_gap(qp);
}
