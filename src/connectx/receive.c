/* Receive rings: a queue pair's, which is used in order, and an SRQ's, which is a linked list. */
#include <errno.h>

#include "connectx/ring.h"
#include "core/log.h"

#define LINK sizeof(struct mlx4_wqe_srq_next_seg)
#define NEXT_AT offsetof(struct mlx4_wqe_srq_next_seg, next_wqe_index)

struct cx_srq {
	struct cx_object object;
	struct vb_srq *core;
	uint32_t slots, stride;
	uint32_t head;	/* the slot of the next entry to take */
	uint16_t taken; /* the card reads only 16 bits of the record */
};

static bool has_room(const struct vb_work_queue *queue)
{
	return queue->posted - queue->freed < queue->depth;
}

static void post(struct vb_work_queue *queue, void *handle, const uint8_t *list, uint64_t wr_id)
{
	struct vb_receive *receive = vb_work_queue_slot(queue, queue->posted++);

	receive->wr_id = wr_id;
	receive->length = (int64_t)vb_cx_parse_scatter(list, queue->max_sge, receive->sge);
	vb_hook(receive_posted, handle, queue, receive);
}

static uint8_t *entry_at(const struct cx_receive_ring *ring, uint32_t index)
{
	return ring->entries + (size_t)(index & (ring->slots - 1)) * ring->stride;
}

void cx_receive_plan(struct cx_receive_ring *ring, const struct vb_qp *qp)
{
	bool receives = !qp->srq && qp->ibv.qp_type != IBV_QPT_XRC_SEND;

	*ring = (struct cx_receive_ring){
		.slots = receives ? vb_round_to_power_of_two(qp->own_rq.depth) : 0,
		.stride = vb_round_to_power_of_two(qp->own_rq.max_sge) * VB_CX_SEGMENT,
	};
}

int cx_receive_prepare(struct cx_receive_ring *ring, struct vb_qp *qp)
{
	uint32_t segments = ring->stride / VB_CX_SEGMENT;

	if (!ring->slots)
		return 0;
	if (vb_work_queue_resize(&qp->own_rq, qp->ibv.pd, ring->slots, segments,
				 sizeof(struct vb_receive) + segments * sizeof(struct ibv_sge)))
		return -ENOMEM;
	qp->attr.cap.max_recv_wr = ring->slots;
	qp->attr.cap.max_recv_sge = segments;
	return 0;
}

/* Puts what the verbs have posted into the ring, so that the program can post it again. */
VB_COLD static void follow_verbs(struct cx_receive_ring *ring, const struct vb_work_queue *queue,
				 _Atomic __be32 *record)
{
	uint32_t count = MIN(queue->posted - ring->next, queue->posted - queue->freed);
	__be32 unchanged = htobe32(ring->counter);

	for (uint32_t index = queue->posted - count; index != queue->posted; index++) {
		const struct vb_receive *receive = vb_work_queue_slot(queue, index);

		vb_cx_build_scatter(entry_at(ring, index), queue->max_sge, receive->sge,
				    (uint64_t)MAX(receive->length, 0));
	}
	ring->next = queue->posted;
	/* Unless the program has already gone on from there. */
	atomic_compare_exchange_strong(record, &unchanged, htobe32((uint16_t)ring->next));
}

bool cx_receive_poll(struct cx_receive_ring *ring, struct vb_qp *qp, _Atomic __be32 *record)
{
	struct vb_work_queue *queue = &qp->own_rq;

	if (vb_unlikely(ring->next != queue->posted))
		follow_verbs(ring, queue, record);

	uint32_t counter = cx_read_record(record), start = ring->next;

	for (; (uint16_t)ring->next != (uint16_t)counter && has_room(queue); ring->next++)
		post(queue, qp, entry_at(ring, ring->next), ring->next);
	ring->counter = counter;
	return ring->next != start;
}

static struct cx_srq *raw_of(struct vb_adapter *adapter)
{
	return vb_container_of(adapter, struct cx_srq, object.adapter);
}

static uint8_t *shared_entry(const struct cx_srq *raw, uint32_t slot)
{
	return raw->object.rings + (size_t)slot * raw->stride;
}

static bool poll_shared(struct cx_object *object)
{
	struct cx_srq *raw = raw_of(&object->adapter);
	struct vb_work_queue *queue = &raw->core->rq;
	uint16_t counter = (uint16_t)cx_read_record(&object->records->counter), start = raw->taken;

	for (; raw->taken != counter && has_room(queue); raw->taken++) {
		const uint8_t *entry = shared_entry(raw, raw->head);

		post(queue, raw->core, entry + LINK, raw->head);
		raw->head = vb_get_be16(entry + NEXT_AT) & (raw->slots - 1);
	}
	return raw->taken != start;
}

static void refill_shared(struct vb_adapter *adapter)
{
	poll_shared(&raw_of(adapter)->object);
}

uint16_t cx_receive_identify(const struct vb_work_queue *queue, struct ibv_wc *wc)
{
	if (!queue->adapter || queue->adapter->refill != refill_shared)
		return (uint16_t)queue->freed;
	if (raw_of(queue->adapter)->core->xrcd)
		wc->src_qp = raw_of(queue->adapter)->core->number;
	return (uint16_t)wc->wr_id;
}

static void release_shared(struct vb_adapter *adapter)
{
	raw_of(adapter)->core->rq.adapter = NULL;
	cx_object_free(adapter);
}

static int adapt_shared(struct vb_srq *srq)
{
	struct vb_work_queue *queue = &srq->rq;
	/* The list always keeps one entry, at its tail. */
	uint32_t slots = vb_round_to_power_of_two(queue->depth + 1);
	uint32_t stride = vb_round_to_power_of_two(LINK + queue->max_sge * VB_CX_SEGMENT);

	if (queue->posted != queue->freed)
		return vb_refuse(EBUSY, "the SRQ has receives that the verbs posted");
	if (vb_work_queue_resize(queue, srq->ibv.pd, slots - 1, queue->max_sge, queue->stride))
		return -ENOMEM;
	struct cx_srq *raw = cx_object_new(sizeof(*raw), (size_t)slots * stride);

	if (!raw)
		return -ENOMEM;
	raw->core = srq;
	raw->slots = slots;
	raw->stride = stride;
	for (uint32_t slot = 0; slot < slots; slot++) {
		uint8_t *entry = shared_entry(raw, slot);

		vb_put_be16(entry + NEXT_AT, (uint16_t)((slot + 1) & (slots - 1)));
		vb_cx_build_scatter(entry + LINK, (stride - LINK) / VB_CX_SEGMENT, NULL, 0);
	}
	raw->object.adapter =
		(struct vb_adapter){ .release = release_shared, .refill = refill_shared };
	raw->object.poll = poll_shared;
	queue->adapter = &raw->object.adapter;
	cx_object_attach(&raw->object, &srq->object);
	return 0;
}

int vb_connectx_open_srq(struct ibv_srq *ibv, struct mlx4dv_srq *out)
{
	struct vb_srq *srq = vb_srq_of(ibv);
	int error = srq->object.adapter ? 0 : adapt_shared(srq);

	if (error)
		return error;
	const struct cx_srq *raw = raw_of(srq->object.adapter);

	/* The list's ends are the program's to move, so these are where they began. */
	*out = (struct mlx4dv_srq){ .buf = { raw->object.rings, raw->object.size },
				    .wqe_shift = __builtin_ctz(raw->stride),
				    .head = 0,
				    .tail = (int)raw->slots - 1,
				    .db = (__be32 *)&raw->object.records->counter };
	return 0;
}
