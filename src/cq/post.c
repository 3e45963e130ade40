/*
 * Posting to a QP. Records are written before the device sees the requests, and published only
 * when it has returned, so no callback can free a request that the post is still reading.
 */
#include "cq/internal.h"

VB_INLINE uint64_t room_in(const struct vb_queue *queue, uint64_t tail)
{
	/* Acquire: the dispatcher has read the records that we are about to write over. */
	return queue->depth - (tail - atomic_load_explicit(&queue->head, memory_order_acquire));
}

VB_INLINE int admit(const struct vb_queue *queue, uint64_t room, unsigned int count)
{
	if (vb_unlikely(vb_peek(queue->shut)))
		return -ESHUTDOWN;
	if (vb_unlikely(!count || count > room))
		return count && count <= queue->depth ? -EAGAIN : -EINVAL;
	return 0;
}

VB_INLINE void publish(struct vb_queue *queue, uint64_t tail)
{
	/* Release: pairs with the dispatcher's look at the tail. */
	atomic_store_explicit(&queue->tail, tail, memory_order_release);
}

VB_INLINE bool record(struct vb_ring ring, uint64_t id, struct vbcq_cqe *cqe,
		      enum ibv_wr_opcode opcode, bool signaled)
{
	struct vb_record *slot = vb_record_at(ring, id);

	slot->opcode = (uint8_t)opcode;
	slot->signaled = signaled;
	slot->outcome = VB_AWAITED;
	return vb_likely(vb_record_callback(slot, cqe));
}

/*
 * siw and rxe name no request when only the doorbell fails, as siw's does in the error state. The
 * requests are in the device's queue then, so their buffers are not the caller's to free.
 */
VB_COLD static int sort_out_refusal(struct vb_queue *queue, int result,
				    const struct ibv_send_wr *bad, uint64_t end)
{
	if (bad) {
		publish(queue, bad->wr_id);
		return vb_verb_error(result);
	}
	publish(queue, end);
	return 0;
}

/* Of a full queue that ends at `tail`. */
static bool any_signaled(const struct vb_queue *queue, uint64_t tail)
{
	for (uint64_t back = 1; back <= queue->depth; back++)
		if (vb_record_at(queue->ring, tail - back)->signaled)
			return true;
	return false;
}

VB_INLINE int post_sends(struct vb_queue *queue, struct ibv_send_wr *first,
			 struct vbcq_cqe *const *cqes, unsigned int count, struct ibv_send_wr **bad)
{
	const struct vb_ring ring = queue->ring;
	uint64_t id = vb_peek(queue->tail), room = room_in(queue, id);
	unsigned int always = queue->qp->signals_all ? IBV_SEND_SIGNALED : 0;
	struct ibv_send_wr *wr = first, *last = NULL;

	for (unsigned int i = 0; i < count; i++, last = wr, wr = wr->next) {
		if (vb_unlikely(!wr))
			return -EINVAL;
		bool signaled = (wr->send_flags | always) & IBV_SEND_SIGNALED;

		if (vb_unlikely(!record(ring, id, cqes[i], wr->opcode, signaled)))
			return -EINVAL;
		wr->wr_id = id++;
	}
	if (vb_unlikely(wr || !last))
		return -EINVAL;

	/* A full queue with nothing signaled could never empty, nor take a drain's marker. */
	bool forced = vb_unlikely(count == room) && !any_signaled(queue, id);

	if (vb_unlikely(forced)) {
		last->send_flags |= IBV_SEND_SIGNALED;
		vb_record_at(queue->ring, id - 1)->signaled = true;
	}
	int result = ibv_post_send(vb_peek(queue->qp->verbs), first, bad);

	if (vb_unlikely(forced))
		last->send_flags &= ~(unsigned int)IBV_SEND_SIGNALED;
	if (vb_unlikely(result))
		return sort_out_refusal(queue, result, *bad, id);
	publish(queue, id);
	return 0;
}

VB_INLINE int post_receives(struct vb_queue *queue, struct ibv_recv_wr *first,
			    struct vbcq_cqe *const *cqes, unsigned int count,
			    struct ibv_recv_wr **bad)
{
	const struct vb_ring ring = queue->ring;
	uint64_t id = vb_peek(queue->tail);
	struct ibv_recv_wr *wr = first;

	if (vb_unlikely(queue->srq))
		return -EINVAL;
	for (unsigned int i = 0; i < count; i++, wr = wr->next) {
		if (vb_unlikely(!wr || !record(ring, id, cqes[i], 0, true)))
			return -EINVAL;
		wr->wr_id = id++;
	}
	if (vb_unlikely(wr || !first))
		return -EINVAL;
	int result = ibv_post_recv(vb_peek(queue->qp->verbs), first, bad);

	if (vb_unlikely(result)) {
		*bad = *bad ? *bad : first;
		publish(queue, (*bad)->wr_id);
		return vb_verb_error(result);
	}
	publish(queue, id);
	return 0;
}

/* Takes the posting lock, even when it refuses. */
VB_INLINE int enter(struct vb_queue *queue, unsigned int count)
{
	vb_biased_lock(&queue->posting);
	return admit(queue, room_in(queue, vb_peek(queue->tail)), count);
}

VB_INLINE int send_list(struct vbcq_qp *qp, struct ibv_send_wr *wr, struct vbcq_cqe *const *cqes,
			unsigned int count, struct ibv_send_wr **bad)
{
	int error = enter(&qp->sq, count);

	*bad = wr;
	if (vb_likely(!error))
		error = post_sends(&qp->sq, wr, cqes, count, bad);
	vb_biased_unlock(&qp->sq.posting);
	return error;
}

VB_INLINE int receive_list(struct vbcq_qp *qp, struct ibv_recv_wr *wr, struct vbcq_cqe *const *cqes,
			   unsigned int count, struct ibv_recv_wr **bad)
{
	int error = enter(&qp->rq, count);

	*bad = wr;
	if (vb_likely(!error))
		error = post_receives(&qp->rq, wr, cqes, count, bad);
	vb_biased_unlock(&qp->rq.posting);
	return error;
}

int vbcq_post_send(struct vbcq_qp *qp, struct ibv_send_wr *wr, struct vbcq_cqe *cqe)
{
	struct ibv_send_wr *bad;

	return send_list(qp, wr, &cqe, 1, &bad);
}

int vbcq_post_recv(struct vbcq_qp *qp, struct ibv_recv_wr *wr, struct vbcq_cqe *cqe)
{
	struct ibv_recv_wr *bad;

	return receive_list(qp, wr, &cqe, 1, &bad);
}

int vbcq_post_send_list(struct vbcq_qp *qp, struct ibv_send_wr *wr, struct vbcq_cqe *const *cqes,
			unsigned int count, struct ibv_send_wr **bad_wr)
{
	return send_list(qp, wr, cqes, count, bad_wr);
}

int vbcq_post_recv_list(struct vbcq_qp *qp, struct ibv_recv_wr *wr, struct vbcq_cqe *const *cqes,
			unsigned int count, struct ibv_recv_wr **bad_wr)
{
	return receive_list(qp, wr, cqes, count, bad_wr);
}

/*
 * Unsignaled sends that succeeded have no completion, so only a later one shows that the device is
 * done with them. Should it refuse or swallow the marker, the grace period ends the wait.
 */
void vb_post_marker(struct vb_queue *queue)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED };
	struct ibv_send_wr *bad = &wr;
	struct vbcq_cqe *nobody = NULL;

	vb_assert_held(&queue->cq->dispatcher);
	vb_biased_lock(&queue->posting);
	uint64_t tail = vb_peek(queue->tail);

	if (!vb_record_at(queue->ring, tail - 1)->signaled && room_in(queue, tail)) {
		queue->marked = true;
		post_sends(queue, &wr, &nobody, 1, &bad);
	}
	vb_biased_unlock(&queue->posting);
}
