/* Cuts requests into packets, and sends them as the windows allow. */
#include "drivers/ibta/qp.h"

#define FULL_BATCH_COST (15 * ibta_cost(4096))

enum burst_end {
	NOTHING_TO_SEND, /* until the program posts, or the peer answers */
	BATCH_FULL,
	PEER_FULL,
};

/* By whether the packet is a message's first, and its last. */
#define PIECES(verb, ending)                                                                       \
	{                                                                                          \
		{ VB_IB_##verb##_MIDDLE, VB_IB_##verb##_LAST##ending },                            \
			{ VB_IB_##verb##_FIRST, VB_IB_##verb##_ONLY##ending },                     \
	}
#define WHOLE(operation)                                                                           \
	{                                                                                          \
		{ operation, operation }, { operation, operation },                                \
	}

static const struct {
	uint8_t operation[2][2];
	bool may_solicit;
} requests[] = {
	[IBV_WR_RDMA_WRITE] = { PIECES(WRITE, ), false },
	[IBV_WR_RDMA_WRITE_WITH_IMM] = { PIECES(WRITE, _IMMEDIATE), true },
	[IBV_WR_SEND] = { PIECES(SEND, ), true },
	[IBV_WR_SEND_WITH_IMM] = { PIECES(SEND, _IMMEDIATE), true },
	[IBV_WR_RDMA_READ] = { WHOLE(VB_IB_READ_REQUEST), false },
	[IBV_WR_ATOMIC_CMP_AND_SWP] = { WHOLE(VB_IB_COMPARE_SWAP), false },
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = { WHOLE(VB_IB_FETCH_ADD), false },
	[IBV_WR_SEND_WITH_INV] = { PIECES(SEND, _INVALIDATE), true },
	[VB_WR_FLUSH] = { WHOLE(VB_IB_FLUSH), false },
	[IBV_WR_ATOMIC_WRITE] = { WHOLE(VB_IB_ATOMIC_WRITE), false },
};

void ibta_request_describe(const struct vb_send *send, bool first, bool last,
			   struct vb_ib_packet *packet)
{
	packet->opcode = requests[send->opcode].operation[first][last];
	packet->solicited =
		last && (send->flags & IBV_SEND_SOLICITED) && requests[send->opcode].may_solicit;
	packet->immediate = send->immediate;
	packet->invalidated_key = send->key_to_invalidate;
}

/* The next packet of a request. A Read request takes a PSN for each packet of its answer. */
struct step {
	struct vb_ib_packet packet;
	uint32_t psns;
	bool last;
};

/*
 * Nothing paces an answer, so a long Read is asked for span by span. Short spans divide long ones
 * evenly, so a request that is repeated lies within whichever original the responder has taken.
 */
static uint32_t rest_of_span(const struct ibta_qp *qp)
{
	const struct ibta_requester *tx = &qp->tx;
	bool after_loss = vb_before(tx->psn, tx->top) || tx->window < IBTA_FEW_PACKETS;
	uint32_t span = after_loss ? IBTA_SHORT_SPAN : qp->read_span;

	return span - tx->index % span;
}

VB_INLINE void plan(const struct ibta_qp *qp, const struct vb_send *send, struct step *step)
{
	uint32_t index = qp->tx.index, left = ibta_packets(qp, send->length) - index;
	struct vb_ib_packet *packet = &step->packet;

	ibta_address(qp, packet, qp->tx.psn);
	packet->address = send->remote_address;
	packet->key = send->key;
	packet->srq_number = send->srq_number;
	packet->length = send->length;
	step->psns = 1;
	if (send->opcode == IBV_WR_RDMA_READ) {
		step->psns = MIN(left, rest_of_span(qp));
		packet->address += index * qp->mtu;
		packet->length = MIN(step->psns * qp->mtu, send->length - index * qp->mtu);
	} else if (vb_send_is_atomic(send)) {
		bool swaps = send->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;

		packet->swap_add = swaps ? send->swap : send->compare_add;
		packet->compare = swaps ? send->compare_add : 0;
	} else if (send->opcode == VB_WR_FLUSH) {
		packet->length = send->flush.length;
		packet->placement = send->flush.placement;
		packet->level = send->flush.level;
	} else {
		packet->size = ibta_payload_size(qp, send->length, index);
	}
	step->last = step->psns == left;
	ibta_request_describe(send, !index, step->last, packet);
	packet->opcode |= ibta_service(qp);
}

/* Returns the packet in the batch, or NULL after failing the request. */
VB_INLINE uint8_t *take(struct ibta_qp *qp, struct vb_send *send, const struct step *step)
{
	struct ibta_requester *tx = &qp->tx;
	uint8_t *payload = ibta_packet_begin(&qp->path, &step->packet);

	if (step->packet.size &&
	    !vb_send_gather(&qp->core, send, tx->index * qp->mtu, payload, step->packet.size))
		return NULL;
	tx->psn += step->psns;
	tx->index = step->last ? 0 : tx->index + step->psns;
	if (step->last)
		vb_send_advance(&qp->core, send);
	return ibta_packet_add(&qp->node->batch);
}

/* One batch a pass, so that a receiver in this very process keeps up. */
void ibta_unreliable_send(struct ibta_qp *qp)
{
	struct vb_send *send;
	struct step step;

	for (bool begun = false; (send = vb_send_next(&qp->core)); begun = true) {
		plan(qp, send, &step);
		if (begun && !ibta_batch_fits(&qp->node->batch, &step.packet)) {
			ibta_qp_later(qp);
			return;
		}
		if (take(qp, send, &step) && step.last)
			vb_send_complete(&qp->core, send);
	}
}

VB_INLINE bool own_window_admits(const struct ibta_qp *qp, const struct vb_send *send,
				 const struct step *step)
{
	const struct ibta_requester *tx = &qp->tx;
	uint32_t in_flight = tx->psn - tx->acked;
	uint32_t depth = MIN(MAX(qp->core.attr.max_rd_atomic, 1), IBTA_MOST_FETCHES);

	if (ibta_needs_answer(send) && tx->fetches >= depth &&
	    vb_before(tx->acked, tx->fetch_ends[(tx->fetches - depth) % IBTA_MOST_FETCHES]))
		return false;
	/* Once rxe has repeated part of a Read, it refuses to repeat any part before that. */
	bool alone = tx->probing ||
		     (send->opcode == IBV_WR_RDMA_READ && tx->index && vb_before(tx->psn, tx->top));

	return !in_flight || (!alone && in_flight + step->psns <= tx->window);
}

static bool peer_admits(const struct ibta_peer *peer, uint32_t cost)
{
	return !peer->charged || peer->charged + cost <= peer->window;
}

/*
 * Each batch and each ack costs both sides a system call. So a stream waits until a third of the
 * window is free, sends that in full batches, and asks for one ack.
 */
static uint32_t room_to_start(const struct ibta_qp *qp)
{
	return MIN(qp->peer->window / 3, qp->tx.unasked ? FULL_BATCH_COST : UINT32_MAX);
}

static bool ack_can_wait(const struct ibta_qp *qp)
{
	const struct ibta_peer *peer = qp->peer;

	return qp->tx.heard && qp->tx.unasked < peer->window / 3 &&
	       peer->waiting.next == peer->waiting.prev && peer_admits(peer, room_to_start(qp));
}

/* Sends up to a batch. Its last packet asks for an ack, unless another batch is sure to follow. */
static enum burst_end burst(struct ibta_qp *qp)
{
	struct ibta_requester *tx = &qp->tx;
	enum burst_end end = NOTHING_TO_SEND;
	uint8_t *latest = NULL, *packet;
	struct vb_send *send;
	struct step step;

	while (!tx->paused && (send = vb_send_next(&qp->core))) {
		plan(qp, send, &step);
		uint32_t cost =
			step.psns * ibta_cost(ibta_payload_size(qp, send->length, tx->index));

		if (!own_window_admits(qp, send, &step))
			break;
		if (!tx->in_doubt &&
		    !peer_admits(qp->peer, latest ? cost : MAX(cost, room_to_start(qp))))
			end = PEER_FULL;
		else if (latest && !ibta_batch_fits(&qp->node->batch, &step.packet))
			end = BATCH_FULL;
		step.packet.ack_request = tx->window < IBTA_FEW_PACKETS;
		if (end || !(packet = take(qp, send, &step)))
			break;
		latest = packet;
		if (ibta_needs_answer(send))
			tx->fetch_ends[tx->fetches++ % IBTA_MOST_FETCHES] = tx->psn;
		tx->charge += cost;
		tx->unasked += cost;
		qp->peer->charged += cost;
	}
	/* A fault that stopped the queue pair has sent the batch. */
	if (!latest || qp->core.state == IBV_QPS_ERR)
		return end;
	if (end != BATCH_FULL || !ack_can_wait(qp)) {
		vb_ib_request_ack(latest);
		tx->unasked = 0;
	}
	if (vb_before(tx->top, tx->psn))
		tx->top = tx->psn;
	ibta_retry_watch(qp);
	return end ? BATCH_FULL : NOTHING_TO_SEND;
}

void ibta_requests_send(struct ibta_qp *qp)
{
	struct vb_list *waiting = &qp->peer->waiting;

	if (vb_unlikely(qp->tx.in_doubt))
		burst(qp);
	else if (!vb_listed(&qp->turn) && qp->core.sent != qp->core.sq.posted)
		vb_list_append(waiting, &qp->turn);

	while ((qp = vb_list_first(waiting, struct ibta_qp, turn))) {
		enum burst_end end = burst(qp);

		if (end == PEER_FULL)
			return;
		vb_list_remove(&qp->turn);
		if (end == BATCH_FULL)
			vb_list_append(waiting, &qp->turn);
	}
}

void ibta_requests_refund(struct ibta_qp *qp, uint32_t amount)
{
	struct ibta_qp *next = vb_list_first(&qp->peer->waiting, struct ibta_qp, turn);

	qp->tx.charge -= amount;
	qp->peer->charged -= amount;
	/* The caller may be a verb that stops this queue pair, and sends for no other. */
	if (next && next != qp)
		ibta_qp_later(next);
}
