/* A responder's answers to Reads and atomics. The latest are kept, in case they are lost. */
#include <assert.h>

#include "core/responder.h"
#include "core/xrc.h"
#include "drivers/ibta/qp.h"

/* By whether the packet is the first of its answer, and the last. */
static const uint8_t read_responses[2][2] = {
	{ VB_IB_READ_RESPONSE_MIDDLE, VB_IB_READ_RESPONSE_LAST },
	{ VB_IB_READ_RESPONSE_FIRST, VB_IB_READ_RESPONSE_ONLY },
};

static void schedule(struct ibta_qp *qp, uint32_t slot, uint32_t from, uint32_t to)
{
	qp->core.replies[slot].sent = qp->rx.answers[slot].from = from;
	qp->rx.answers[slot].to = to;
	qp->rx.unsent |= 1U << slot;
	ibta_qp_due(qp);
}

void ibta_answer_queue(struct ibta_qp *qp, struct vb_reply *reply, uint32_t packets)
{
	struct ibta_responder *rx = &qp->rx;
	uint32_t slot = (uint32_t)(reply - qp->core.replies);

	assert(qp->core.reply_mask == IBTA_MOST_FETCHES - 1);
	rx->answers[slot] =
		(struct ibta_answer){ .psn = rx->psn, .packets = packets, .msn = ++rx->msn };
	if (qp->core.srq)
		rx->answers[slot].srq_number = qp->core.srq->number;
	rx->psn += packets;
	/* The answer acknowledges all that came before it. */
	rx->owes = false;
	schedule(qp, slot, 0, packets);
}

/* A repeated Read may ask for any part of the original. */
static bool repeats(const struct ibta_qp *qp, const struct vb_ib_packet *packet,
		    const struct vb_reply *reply, uint32_t index)
{
	uint32_t offset = index * qp->mtu;

	if (packet->traits & VB_IB_PLACES)
		return !reply->source.length && packet->key == reply->source.key;
	if (!(packet->traits & (reply->atomic ? VB_IB_ATOMIC : VB_IB_READ)))
		return false;
	return packet->key == reply->source.key &&
	       packet->address == reply->source.address + offset &&
	       (reply->atomic || packet->length <= reply->source.length - offset);
}

bool ibta_answer_repeat(struct ibta_qp *qp, const struct vb_ib_packet *packet, uint32_t psn)
{
	for (uint32_t slot = 0; slot < IBTA_MOST_FETCHES; slot++) {
		const struct ibta_answer *answer = &qp->rx.answers[slot];
		const struct vb_reply *reply = &qp->core.replies[slot];
		uint32_t index = psn - answer->psn;

		if (index >= answer->packets || !repeats(qp, packet, reply, index))
			continue;
		ibta_answers_send(qp);
		if (qp->core.state == IBV_QPS_ERR)
			return true;
		if (!(qp->rx.unsent & 1U << slot))
			schedule(qp, slot, index,
				 index + (packet->traits & VB_IB_READ
						  ? ibta_packets(qp, packet->length)
						  : 1));
		else if (index < reply->sent)
			schedule(qp, slot, index, answer->to);
		return true;
	}
	return false;
}

/*
 * A stale duplicate may come after the program has rightly withdrawn the memory. That must not
 * end the queue pair.
 */
static bool still_readable(const struct ibta_qp *qp, struct vb_access source)
{
	char *memory = vb_responder_resolve(&qp->core, source), byte;

	return !source.length || (memory && vb_guarded_copy(&byte, memory, 1));
}

/* Returns false after a fault. */
static bool send_packet(struct ibta_qp *qp, const struct ibta_answer *answer,
			struct vb_reply *reply)
{
	uint32_t index = reply->sent++;
	struct vb_ib_packet packet;

	ibta_address(qp, &packet, answer->psn + index);
	packet.syndrome = VB_IB_ACK_WITHOUT_CREDITS;
	packet.msn = answer->msn;
	packet.original = reply->original;
	packet.opcode = VB_IB_ATOMIC_ACKNOWLEDGE;
	if (!reply->atomic) {
		packet.opcode = read_responses[index == answer->from][reply->sent == answer->to];
		packet.size = ibta_payload_size(qp, (uint32_t)reply->source.length, index);
	}
	packet.opcode |= ibta_service(qp);
	uint8_t *payload = ibta_packet_begin(&qp->path, &packet);
	enum vb_fault fault = reply->atomic
				      ? VB_NO_FAULT
				      : vb_responder_read(&qp->core, reply->source, index * qp->mtu,
							  payload, packet.size);

	if (fault)
		ibta_nak_fault(qp, packet.psn, fault);
	else
		ibta_packet_add(&qp->node->batch);
	return !fault;
}

static void send_in_order(struct ibta_qp *qp)
{
	struct vb_qp *core = &qp->core;
	uint32_t budget = qp->peer->window / ibta_cost(qp->mtu) + 1;

	for (uint32_t number = core->replies_accepted - IBTA_MOST_FETCHES; qp->rx.unsent;
	     number++) {
		uint32_t slot = number % IBTA_MOST_FETCHES;
		const struct ibta_answer *answer = &qp->rx.answers[slot];
		struct vb_reply *reply = &core->replies[slot];
		bool repeated = vb_before(number, core->replies_done);

		if (!(qp->rx.unsent & 1U << slot))
			continue;
		/* Later requests may have gone to an XRC SRQ with another PD. */
		if (core->xrc.domain && vb_xrc_srq_find(answer->srq_number))
			core->pd = vb_xrc_srq_find(answer->srq_number)->pd;
		if (repeated && !reply->atomic && !still_readable(qp, reply->source))
			reply->sent = answer->to;
		for (; reply->sent < answer->to; budget--)
			if (!budget || !send_packet(qp, answer, reply))
				return;
		qp->rx.unsent &= ~(1U << slot);
		core->replies_done += !repeated;
	}
}

void ibta_answers_send(struct ibta_qp *qp)
{
	/* A fault in one of them stops the queue pair, which comes back here. */
	if (!qp->rx.unsent || qp->rx.answering)
		return;
	qp->rx.answering = true;
	struct vb_pd *pd = qp->core.pd;

	send_in_order(qp);
	qp->core.pd = pd;
	qp->rx.answering = false;
	if (qp->rx.unsent)
		ibta_qp_later(qp);
}
