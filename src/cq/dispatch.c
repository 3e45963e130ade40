/* Turns completions into callbacks: each once, in order, whatever the device does. */
#include <inttypes.h>

#include "cq/internal.h"
#include "util/number.h"

#define BATCH 32

static const uint8_t completes_as[UINT8_MAX + 1] = {
	[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
	[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
	[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
	[IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
	[IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
	[IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
	[IBV_WR_TSO] = IBV_WC_TSO,
	[IBV_WR_ATOMIC_WRITE] = IBV_WC_ATOMIC_WRITE,
};
static_assert(IBV_WC_SEND == 0, "the opcodes left out are sends");

void vb_ignore_completion(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
}

static const char *name_of(const struct vb_queue *queue)
{
	return queue->receives ? "receive" : "send";
}

static enum ibv_wc_opcode opcode_of(const struct vb_queue *queue, const struct vb_record *record)
{
	return queue->receives ? IBV_WC_RECV : completes_as[record->opcode];
}

VB_INLINE struct vb_queue *find_queue(const struct vbcq *cq, const struct ibv_wc *wc)
{
	bool receives = wc->wr_id & VB_ID_RECEIVE;
	struct vb_queue *queue = *vb_bucket(cq, wc->qp_num, receives);

	while (queue && vb_unlikely(queue->qp_num != wc->qp_num))
		queue = queue->next_in_bucket;
	return queue;
}

VB_INLINE uint64_t tail_of(const struct vb_queue *queue)
{
	/* Acquire: the records before it are written, and their poster is done with the requests.
	 */
	return atomic_load_explicit(&queue->tail, memory_order_acquire);
}

/* The slot is freed first, so that the callback can post to a queue that was full. */
VB_INLINE void finish(struct vb_queue *queue, struct vb_ring ring, uint64_t head,
		      const struct ibv_wc *wc)
{
	const struct vb_record *record = vb_record_at(ring, head);
	void (*done)(struct vbcq_cqe *, const struct ibv_wc *) = record->done;
	struct vbcq_cqe *cqe = record->cqe;

	/* Release: the record has been read before a poster writes over it. */
	atomic_store_explicit(&queue->head, head + 1, memory_order_release);
	done(cqe, wc);
}

static void finish_as(struct vb_queue *queue, uint64_t head, enum ibv_wc_status status)
{
	finish(queue, queue->ring, head,
	       &(struct ibv_wc){ .status = status,
				 .opcode = opcode_of(queue, vb_record_at(queue->ring, head)),
				 .qp_num = queue->qp_num });
}

/*
 * Finishes requests for as long as their outcome is known. Before `flush_silent` unsignaled sends
 * count as flushed, and before `flush_all` everything does.
 */
static void advance(struct vb_queue *queue, uint64_t flush_silent, uint64_t flush_all)
{
	for (uint64_t head = vb_peek(queue->head); head < MAX(queue->passed_to, flush_all);
	     head++) {
		struct vb_record *record = vb_record_at(queue->ring, head);

		if (record->outcome == VB_PARKED) {
			queue->parked_count--;
			finish(queue, queue->ring, head, &queue->parked[head & queue->ring.mask]);
		} else if (!record->signaled && head < queue->succeeded_to) {
			finish_as(queue, head, IBV_WC_SUCCESS);
		} else if (head < flush_all || (!record->signaled && head < flush_silent)) {
			record->outcome = VB_SUPPLIED;
			vb_add(queue->cq->supplied, 1);
			finish_as(queue, head, IBV_WC_WR_FLUSH_ERR);
		} else {
			break;
		}
	}
}

void vb_supply_flushes(struct vb_queue *queue)
{
	vb_assert_held(&queue->cq->dispatcher);
	vb_in_callback = true;
	advance(queue, 0, tail_of(queue));
	vb_in_callback = false;
}

/* A flush says nothing of the cause, and may come before the completion that does. */
static void note_failure(struct vb_queue *queue, const struct ibv_wc *wc)
{
	enum ibv_wc_status none = IBV_WC_SUCCESS;

	if (wc->status == IBV_WC_WR_FLUSH_ERR) {
		if (!queue->flush_seen)
			vb_cq_log(queue->cq, VBCQ_LOG_DEBUG, "QP %#x is flushing its %s queue",
				  queue->qp_num, name_of(queue));
		queue->flush_seen = true;
		return;
	}
	bool first = atomic_compare_exchange_strong(&queue->qp->cause, &none, wc->status);

	vb_cq_log(queue->cq, first ? VBCQ_LOG_ERROR : VBCQ_LOG_DEBUG,
		  "QP %#x: a %s failed: %s (vendor error %#x)", queue->qp_num, name_of(queue),
		  ibv_wc_status_str(wc->status), wc->vendor_err);
}

static void reject(struct vbcq *cq, const struct ibv_wc *wc, const char *why)
{
	vb_add(cq->rejected, 1);
	vb_cq_log(cq, VBCQ_LOG_ERROR, "QP %#x: dropped a completion (%s): wr_id %#" PRIx64 " %s",
		  wc->qp_num, ibv_wc_status_str(wc->status), wc->wr_id, why);
}

static void complete_shared(struct vb_queue *queue, struct ibv_wc *wc)
{
	struct vb_record record;

	if (queue->srq_drained) {
		reject(queue->cq, wc, "comes after the drain; its request stays with the SRQ");
		return;
	}
	if (!vb_srq_claim(queue->srq, wc->wr_id, &record)) {
		reject(queue->cq, wc, "is not outstanding on the SRQ");
		return;
	}
	if (wc->status) {
		note_failure(queue, wc);
		wc->opcode = IBV_WC_RECV;
	}
	vb_add(queue->head, 1);
	record.done(record.cqe, wc);
}

/* For a wr_id that does not look outstanding. Returns whether it is after all. */
static bool look_again(struct vb_queue *queue, const struct ibv_wc *wc)
{
	struct vb_record *record = vb_record_at(queue->ring, wc->wr_id);
	uint64_t head = vb_peek(queue->head);

	/* A completion can beat the return of its own post. */
	vb_biased_lock(&queue->posting);
	uint64_t tail = tail_of(queue);
	bool recent = tail - wc->wr_id - 1 <= queue->ring.mask;
	bool belated = recent && record->outcome == VB_SUPPLIED;

	if (belated)
		record->outcome = VB_AWAITED;
	vb_biased_unlock(&queue->posting);

	if (wc->wr_id - head < tail - head)
		return true;
	if (!belated)
		reject(queue->cq, wc, recent ? "has completed before" : "is stale or foreign");
	else if (wc->status)
		note_failure(queue, wc);
	return false;
}

VB_OUT_OF_LINE static void complete(struct vbcq *cq, struct vb_queue *queue, struct ibv_wc *wc)
{
	if (!queue) {
		reject(cq, wc, "belongs to no queue of this CQ");
		return;
	}
	if (queue->srq) {
		complete_shared(queue, wc);
		return;
	}
	uint64_t id = wc->wr_id, head = vb_peek(queue->head);
	struct vb_record *record = vb_record_at(queue->ring, id);

	if (id - head >= tail_of(queue) - head && !look_again(queue, wc))
		return;
	if (record->outcome == VB_PARKED) {
		reject(cq, wc, "has completed before");
		return;
	}
	if (wc->status) {
		note_failure(queue, wc);
		wc->opcode = opcode_of(queue, record);
	} else {
		queue->succeeded_to = MAX(queue->succeeded_to, id);
	}
	if (id == head && !queue->parked_count) {
		finish(queue, queue->ring, head, wc);
		return;
	}
	queue->passed_to = MAX(queue->passed_to, id + 1);
	record->outcome = VB_PARKED;
	queue->parked[id & queue->ring.mask] = *wc;
	queue->parked_count++;
	advance(queue, 0, 0);
	if (queue->parked_count) {
		queue->stalled_at = vb_peek(cq->completions);
		if (!vb_listed(&queue->stalled))
			vb_list_append(&cq->stalled, &queue->stalled);
	}
}

/* Finishes the unsignaled sends before `id`, and returns the first request that is none. */
static uint64_t finish_unsignaled(struct vb_queue *queue, uint64_t head, uint64_t id)
{
	const struct vb_ring ring = queue->ring;
	struct ibv_wc wc = { .qp_num = queue->qp_num };

	for (; head != id && !vb_record_at(ring, head)->signaled; head++) {
		wc.opcode = completes_as[vb_record_at(ring, head)->opcode];
		finish(queue, ring, head, &wc);
	}
	return head;
}

/* The usual case: a run of successes on one queue, in order. Returns the first that is not. */
VB_INLINE struct ibv_wc *complete_run(struct vb_queue *queue, struct ibv_wc *wc,
				      const struct ibv_wc *end)
{
	const struct vb_ring ring = queue->ring;
	uint64_t head = vb_peek(queue->head), tail = tail_of(queue);

	if (vb_unlikely(queue->parked_count || queue->srq))
		return wc;
	for (; wc != end && head != tail && !wc->status && wc->qp_num == queue->qp_num; wc++) {
		if (wc->wr_id != head &&
		    (wc->wr_id - head >= tail - head ||
		     (head = finish_unsignaled(queue, head, wc->wr_id)) != wc->wr_id))
			break;
		finish(queue, ring, head++, wc);
	}
	return wc;
}

/*
 * An unsignaled send that a failure has passed either succeeded in silence, or has a completion
 * further back in the CQ. Which it is shows when the CQ is empty, or has turned over.
 */
VB_COLD static void settle_stalled(struct vbcq *cq, bool empty)
{
	vb_list_each(queue, &cq->stalled, struct vb_queue, stalled) {
		if (empty || vb_peek(cq->completions) - queue->stalled_at >= cq->attr.entries) {
			vb_list_remove(&queue->stalled);
			advance(queue, queue->passed_to, 0);
		}
	}
}

VB_COLD static int report_broken(struct vbcq *cq, int result)
{
	if (!cq->broken)
		vb_cq_log(cq, VBCQ_LOG_ERROR, "ibv_poll_cq failed with %d", result);
	cq->broken = true;
	return -EIO;
}

int vb_dispatch(struct vbcq *cq, int budget)
{
	struct ibv_wc batch[BATCH];
	int taken = 0, asked, count;

	vb_assert_held(&cq->dispatcher);
	vb_in_callback = true;
	do {
		asked = MIN(budget - taken, BATCH);
		count = ibv_poll_cq(cq->verbs, asked, batch);
		if (vb_unlikely(count < 0)) {
			taken = report_broken(cq, count);
			break;
		}
		taken += count;
		vb_add(cq->completions, (uint64_t)count);
		for (struct ibv_wc *wc = batch, *next; wc != batch + count; wc = next) {
			struct vb_queue *queue = find_queue(cq, wc);

			next = queue ? complete_run(queue, wc, batch + count) : wc;
			if (vb_unlikely(next == wc))
				complete(cq, queue, next++);
		}
		if (vb_unlikely(!vb_list_empty(&cq->stalled)))
			settle_stalled(cq, count < asked);
	} while (count == asked && taken < budget);
	vb_in_callback = false;
	return taken;
}
