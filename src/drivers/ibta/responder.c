/* Puts a peer's request packets in sequence, and has the core carry them out. */
#include "core/responder.h"

#include "core/hooks.h"
#include "core/receive.h"
#include "core/xrc.h"
#include "drivers/ibta/qp.h"

#define MESSAGES (VB_IB_SEND | VB_IB_WRITE)

static enum vb_fault check_form(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	unsigned int traits = packet->traits;
	struct vb_qp *core = &qp->core;

	if (!traits)
		return vb_responder_refuse(core, VB_FAULT_MALFORMED, "opcode %#x is not supported",
					   packet->opcode);
	if (qp->rx.message != (traits & VB_IB_FIRST ? 0 : traits & MESSAGES))
		return vb_responder_refuse(core, VB_FAULT_MALFORMED,
					   "opcode %#x cannot follow the packet before it",
					   packet->opcode);
	if (traits & VB_IB_LAST ? packet->size > qp->mtu || !(packet->size || traits & VB_IB_FIRST)
				: packet->size != qp->mtu)
		return vb_responder_refuse(core, VB_FAULT_MALFORMED,
					   "a packet of %u bytes does not suit the path MTU of %u; "
					   "both sides must set the same",
					   packet->size, qp->mtu);
	if (((traits & VB_IB_RETH) && packet->length > core->max_message) ||
	    qp->rx.offset + packet->size > core->max_message)
		return vb_responder_refuse(core, VB_FAULT_MALFORMED,
					   "the message is longer than %u bytes",
					   core->max_message);
	return VB_NO_FAULT;
}

VB_INLINE enum vb_fault place_write(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_responder *rx = &qp->rx;
	uint32_t end = rx->offset + packet->size;

	if (packet->traits & VB_IB_FIRST)
		rx->target = (struct vb_access){ packet->address, packet->length, packet->key,
						 IBV_ACCESS_REMOTE_WRITE };
	if (packet->traits & VB_IB_LAST ? end != rx->target.length : end >= rx->target.length)
		return vb_responder_refuse(&qp->core, VB_FAULT_MALFORMED,
					   "a write's packets do not add up to its %u bytes",
					   (uint32_t)rx->target.length);
	return vb_responder_write(&qp->core, rx->target, rx->offset, packet->payload, packet->size);
}

VB_INLINE void complete(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibv_wc arrival = {
		.opcode = packet->traits & VB_IB_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
		.byte_len = qp->rx.offset,
		.src_qp = qp->core.attr.dest_qp_num,
	};

	if (packet->traits & VB_IB_IMMEDIATE) {
		arrival.wc_flags = IBV_WC_WITH_IMM;
		arrival.imm_data = packet->immediate;
	} else if (packet->traits & VB_IB_IETH) {
		arrival.wc_flags = IBV_WC_WITH_INV;
		arrival.invalidated_rkey = packet->invalidated_key;
	}
	vb_receive_complete(&qp->core, arrival, packet->solicited);
}

/* A packet of a Send or a Write. */
VB_INLINE enum vb_fault take_message(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_responder *rx = &qp->rx;
	struct vb_qp *core = &qp->core;
	bool send = packet->traits & VB_IB_SEND,
	     receives = packet->traits & (VB_IB_SEND | VB_IB_IMMEDIATE);
	enum vb_fault fault = receives && !send ? vb_receive_claim_for_write(core) : VB_NO_FAULT;

	if (send && !vb_receive_claim(core))
		return VB_FAULT_NO_RECEIVE;
	if (vb_likely(!fault))
		fault = send ? vb_receive_place(core, rx->offset, packet->payload, packet->size)
			     : place_write(qp, packet);
	if (vb_unlikely(packet->traits & VB_IB_IETH) && !fault)
		fault = vb_responder_invalidate(core, packet->invalidated_key);
	if (vb_unlikely(fault))
		return fault;
	rx->psn++;
	rx->offset += packet->size;
	rx->message = packet->traits & MESSAGES;
	if (!(packet->traits & VB_IB_LAST))
		return VB_NO_FAULT;
	if (!send)
		vb_qp_count_arrival(core, rx->offset, true);
	if (receives)
		complete(qp, packet);
	rx->msn++;
	rx->message = 0;
	rx->offset = 0;
	return VB_NO_FAULT;
}

static enum vb_fault place(struct vb_qp *core, const struct vb_ib_packet *packet)
{
	if (packet->traits & VB_IB_FETH)
		return vb_responder_flush(core, packet->key, packet->address, packet->length,
					  packet->placement, packet->level);
	if (packet->size != sizeof(uint64_t) || packet->length != sizeof(uint64_t))
		return vb_responder_refuse(core, VB_FAULT_MALFORMED,
					   "an atomic write is not of 8 bytes");
	return vb_responder_atomic_write(core, packet->key, packet->address, packet->payload);
}

/* Its answer is that of a Read of nothing, under the right that it has just used. */
static enum vb_fault take_placement(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct vb_access nothing = { packet->address, 0, packet->key,
				     packet->traits & VB_IB_FETH ? VB_ACCESS_FLUSH
								 : IBV_ACCESS_REMOTE_WRITE };
	struct vb_reply *reply;
	enum vb_fault fault = place(&qp->core, packet);

	if (!fault)
		fault = vb_responder_accept_read(&qp->core, nothing, &reply);
	if (!fault)
		ibta_answer_queue(qp, reply, 1);
	return fault;
}

static enum vb_fault take_fetch(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	bool read = packet->traits & VB_IB_READ,
	     adds = (packet->opcode & ~VB_IB_SERVICE_MASK) == VB_IB_FETCH_ADD;
	struct vb_reply *reply;
	enum vb_fault fault;

	if (read)
		fault = vb_responder_accept_read(&qp->core,
						 (struct vb_access){ packet->address,
								     packet->length, packet->key,
								     IBV_ACCESS_REMOTE_READ },
						 &reply);
	else
		fault = vb_responder_atomic(
			&qp->core,
			&(struct vb_atomic){ .opcode = adds ? IBV_WR_ATOMIC_FETCH_AND_ADD
							    : IBV_WR_ATOMIC_CMP_AND_SWP,
					     .key = packet->key,
					     .address = packet->address,
					     .compare_add =
						     adds ? packet->swap_add : packet->compare,
					     .swap = packet->swap_add },
			&reply);
	if (!fault)
		ibta_answer_queue(qp, reply, read ? ibta_packets(qp, packet->length) : 1);
	return fault;
}

/*
 * Answers wait for the end of the batch, so that max_dest_rd_atomic is enforced as on a card. They
 * go sooner before a change to memory, and before the next span of the same Read.
 */
static bool answers_go_first(const struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	const struct vb_qp *core = &qp->core;
	const struct vb_reply *last =
		&core->replies[(core->replies_accepted - 1) & core->reply_mask];

	if (!(packet->traits & VB_IB_READ))
		return !(packet->traits & VB_IB_ATOMIC) || !last->atomic;
	return last->source.length > qp->mtu && last->source.key == packet->key &&
	       last->source.address + last->source.length == packet->address;
}

static void take_next(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_responder *rx = &qp->rx;

	if (vb_unlikely(rx->unsent) && answers_go_first(qp, packet)) {
		ibta_answers_send(qp);
		if (qp->core.state == IBV_QPS_ERR)
			return;
	}
	/* A NAK that waits behind answers names this PSN, and is out of date. */
	if (vb_unlikely(rx->nak_given)) {
		rx->nak_given = false;
		rx->syndrome = VB_IB_ACK_WITHOUT_CREDITS;
	}
	enum vb_fault fault = check_form(qp, packet);
	bool message = packet->traits & MESSAGES;

	if (vb_unlikely(packet->traits & VB_IB_XRCETH) && !fault)
		fault = vb_xrc_select(&qp->core, packet->srq_number);
	if (vb_likely(!fault && message))
		fault = take_message(qp, packet);
	else if (!fault)
		fault = packet->traits & VB_IB_PLACES ? take_placement(qp, packet)
						      : take_fetch(qp, packet);
	if (fault == VB_FAULT_NO_RECEIVE)
		ibta_nak(qp, VB_IB_RNR_NAK | qp->core.attr.min_rnr_timer);
	else if (fault)
		ibta_nak_fault(qp, rx->psn, fault);
	else if (message && packet->ack_request)
		ibta_ack_owe(qp);
}

/* The ack or NAK that went out just before the error may have been lost. */
static void repeat_last_word(struct ibta_qp *qp, int32_t ahead)
{
	if (qp->rx.refusal)
		ibta_nak(qp, qp->rx.refusal);
	else if (ahead < 0 && qp->rx.msn)
		ibta_ack_owe(qp);
	else
		ibta_drop(qp->node, IBTA_DROP_STATE);
}

void ibta_request_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_responder *rx = &qp->rx;
	int32_t ahead = vb_psn_distance(packet->psn, rx->psn);

	if (vb_unlikely(ahead < 0) && !rx->msn && rx->psn == qp->core.attr.rq_psn)
		vb_hook(mismatched, &qp->core,
			"its peer's first PSN is below its rq_psn, so requests are taken for repeats and lost");
	if (vb_unlikely(qp->core.state == IBV_QPS_ERR)) {
		repeat_last_word(qp, ahead);
	} else if (vb_likely(!ahead)) {
		vb_responder_admits(&qp->core);
		take_next(qp, packet);
	} else if (ahead > 0) {
		ibta_drop(qp->node, IBTA_DROP_SEQUENCE);
		if (!rx->nak_given)
			ibta_nak(qp, VB_IB_NAK_SEQUENCE);
	} else if (packet->traits & MESSAGES) {
		ibta_ack_owe(qp);
	} else if (!ibta_answer_repeat(qp, packet, rx->psn + (uint32_t)ahead)) {
		ibta_drop(qp->node, IBTA_DROP_SEQUENCE);
	}
}

/* Any first packet starts afresh, and any fault loses the rest of its message. */
void ibta_unreliable_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	struct ibta_responder *rx = &qp->rx;

	if (packet->traits & VB_IB_FIRST) {
		rx->psn = packet->psn;
		rx->message = 0;
		rx->offset = 0;
	} else if (!rx->message || vb_psn_distance(packet->psn, rx->psn)) {
		rx->message = 0;
		ibta_drop(qp->node, IBTA_DROP_SEQUENCE);
		return;
	}
	if (!vb_responder_admits(&qp->core)) {
		ibta_drop(qp->node, IBTA_DROP_STATE);
		return;
	}
	enum vb_fault fault = check_form(qp, packet);

	if (!fault)
		fault = take_message(qp, packet);
	if (fault) {
		rx->message = 0;
		ibta_drop(qp->node,
			  fault == VB_FAULT_NO_RECEIVE ? IBTA_DROP_NO_RECEIVE : IBTA_DROP_REFUSED);
	}
}
