/* Each request, from its post until the device is done with it. */
#include <inttypes.h>
#include <stdlib.h>

#include "check/check.h"

void vb_finding_request(struct vb_finding *finding, const struct vb_request *request)
{
	if (request)
		vb_finding_place(finding, request->posted, "%s %#" PRIx64 " was posted",
				 request->operation, request->wr_id);
}

static void check_key(struct vb_request *request, uint32_t key)
{
	const struct vb_record *region = vb_record_of_dead_key(key);

	if (!region)
		return;
	struct vb_finding finding = vb_finding_here(VB_RULE_USE_AFTER_DESTROY, VB_LEVEL_ERROR);

	vb_finding_history(&finding, region);
	vb_finding_report(&finding, "%s %#" PRIx64 " on %s names %s, which has been deregistered",
			  request->operation, request->wr_id, request->queue->name, region->name);
	request->reported = true;
}

static void add_buffer(struct vb_request *request, const struct ibv_sge *sge)
{
	struct vb_record *record = vb_region_record(sge->lkey);

	if (!record) {
		check_key(request, sge->lkey);
		return;
	}
	const struct vb_region *region = &((struct vb_mr *)record->handle)->region;

	if (!record->region.memory.end ||
	    !vb_range_holds(region->iova, region->length, sge->addr, sge->length))
		return;
	struct vb_buffer *buffer = &request->buffers[request->buffer_count++];
	uintptr_t start = (uintptr_t)region->memory + (sge->addr - region->iova);

	*buffer = (struct vb_buffer){ .memory = { .start = start, .end = start + sge->length },
				      .request = request };
	vb_list_append(&record->region.buffers, &buffer->in_region);
	request->reported |= vb_region_check_pages(record, start, buffer->memory.end, request);
	if (!request->is_receive)
		vb_contents_watch(buffer);
}

/* The core keeps a list's length in bytes, not in entries. */
static void add(struct vb_list *queue, struct vb_request model, const struct ibv_sge *sge,
		uint64_t length, uint32_t most)
{
	unsigned int count = 0;

	for (uint64_t seen = 0; seen < length && count < most; count++)
		seen += sge[count].length;

	struct vb_request *request = malloc(sizeof(*request) + count * sizeof(struct vb_buffer));

	if (!request)
		return;
	*request = model;
	request->posted = vb_current_stack();
	request->serial = vb_serial_next();
	vb_list_append(queue, &request->node);
	for (unsigned int i = 0; i < count; i++)
		if (sge[i].length)
			add_buffer(request, &sge[i]);
}

static void drop(struct vb_request *request)
{
	for (unsigned int i = 0; i < request->buffer_count; i++) {
		vb_contents_ignore(&request->buffers[i]);
		vb_list_remove(&request->buffers[i].in_region);
	}
	vb_list_remove(&request->node);
	free(request);
}

void vb_request_send_posted(struct vb_qp *qp, struct vb_send *send)
{
	struct vb_record *record = vb_record_of(qp);
	bool signaled = send->flags & IBV_SEND_SIGNALED;

	if (!record)
		return;
	vb_fault_send_accepted(record);
	add(&record->queues.sends,
	    (struct vb_request){ .queue = record,
				 .operation = vb_send_name(send),
				 .wr_id = send->wr_id,
				 .time = signaled ? 0 : vb_now(),
				 .is_sink = vb_send_fetches(send),
				 .signaled = signaled },
	    send->sge, send->flags & IBV_SEND_INLINE ? 0 : send->length, qp->sq.max_sge);
	vb_contents_delay_start(record, send);
}

void vb_request_receive_posted(void *handle, struct vb_work_queue *queue,
			       struct vb_receive *receive)
{
	struct vb_record *record = vb_record_of(handle);

	if (record)
		add(&record->queues.receives,
		    (struct vb_request){ .queue = record,
					 .operation = "receive",
					 .wr_id = receive->wr_id,
					 .is_receive = true,
					 .signaled = true },
		    receive->sge, receive->length, queue->max_sge);
}

void vb_request_send_done(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status)
{
	struct vb_record *record = vb_record_of(qp);
	struct vb_request *oldest =
		record ? vb_list_first(&record->queues.sends, struct vb_request, node) : NULL;

	if (!oldest || oldest->wr_id != send->wr_id)
		return;
	if (status == IBV_WC_SUCCESS)
		vb_contents_verify(oldest);
	else if (status == IBV_WC_WR_FLUSH_ERR)
		vb_fault_flushed(record);
	record->queues.last_done = oldest->posted;
	drop(oldest);
}

static struct vb_request *find_receive(struct vb_record *queue, uint64_t wr_id)
{
	if (queue)
		vb_list_each(request, &queue->queues.receives, struct vb_request, node)
			if (request->wr_id == wr_id)
				return request;
	return NULL;
}

struct vb_request *vb_request_find_receive(struct vb_qp *qp, uint64_t wr_id)
{
	return find_receive(qp->srq ? vb_record_of(qp->srq) : vb_record_of(qp), wr_id);
}

/* An entry names its work queue only by the counter in which it frees slots. */
static struct vb_record *receive_queue_of(const struct vb_cqe *entry)
{
	struct vb_record *record =
		vb_record_of(vb_container_of(entry->freed, struct vb_qp, own_rq.freed));

	if (record && record->kind == VB_QP)
		return record;
	record = vb_record_of(vb_container_of(entry->freed, struct vb_srq, rq.freed));
	return record && record->kind == VB_SRQ ? record : NULL;
}

void vb_request_completed(struct vb_cq *cq, struct vb_cqe *entry)
{
	const struct ibv_wc *wc = &entry->wc;
	struct vb_record *queue = wc->opcode & IBV_WC_RECV ? receive_queue_of(entry) : NULL;
	struct vb_request *request = find_receive(queue, wc->wr_id);

	vb_waits_stir();
	if (!queue || !request)
		return;
	if (wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV && wc->byte_len)
		vb_region_receive_used(request);
	if (wc->status == IBV_WC_WR_FLUSH_ERR)
		vb_fault_flushed(queue);
	queue->queues.last_done = request->posted;
	queue->queues.answered = wc->status == IBV_WC_SUCCESS;
	drop(request);
}

void vb_requests_drop(struct vb_record *queue)
{
	vb_list_each(request, &queue->queues.sends, struct vb_request, node)
		drop(request);
	vb_list_each(request, &queue->queues.receives, struct vb_request, node)
		drop(request);
	vb_list_remove(&queue->queues.delayed);

	const struct vb_qp *qp = queue->kind == VB_QP ? queue->handle : NULL;
	struct vb_request *claimed =
		qp && qp->srq && qp->receiving && !queue->dead
			? find_receive(vb_record_of(qp->srq), qp->receiving->wr_id)
			: NULL;

	if (claimed)
		drop(claimed);
}
