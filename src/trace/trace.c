/* Follows each request from post to completion to poll, and notes what else happens. */
#include "trace/trace.h"

#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "cm/cm.h"
#include "core/receive.h"
#include "core/send.h"
#include "core/status.h"
#include "trace/timeline.h"

#define NAME_SIZE 64

struct span {
	struct vb_list node;
	uint64_t id, wr_id;
	uint32_t qp_num; /* once it has completed */
	char name[NAME_SIZE];
};

/* The spans that wait in a work queue or in a CQ, oldest first. */
struct line {
	const void *owner; /* the CQ, or the work queue's `freed`, by which completions name it */
	struct vb_list spans;
};

static void *lines;
static uint64_t last_id;

static int compare_owners(const void *a, const void *b)
{
	uintptr_t first = (uintptr_t)((const struct line *)a)->owner;
	uintptr_t second = (uintptr_t)((const struct line *)b)->owner;

	return (first > second) - (first < second);
}

static struct line *find_line(const void *owner)
{
	struct line **found = tfind(&(struct line){ .owner = owner }, &lines, compare_owners);

	return found ? *found : NULL;
}

static void drop(struct span *span)
{
	vb_list_remove(&span->node);
	free(span);
}

/* Without memory for that, the span stays open. */
static void join_line(const void *owner, struct span *span)
{
	struct line *line = find_line(owner);

	if (!line && (line = malloc(sizeof(*line)))) {
		*line = (struct line){ owner, VB_LIST_INIT(line->spans) };
		if (!tsearch(line, &lines, compare_owners)) {
			free(line);
			line = NULL;
		}
	}
	vb_list_remove(&span->node);
	if (line)
		vb_list_append(&line->spans, &span->node);
	else
		free(span);
}

/* It is nearly always the first. */
static struct span *find_span(const void *owner, uint64_t wr_id, uint32_t qp_num)
{
	struct line *line = find_line(owner);

	if (line)
		vb_list_each(span, &line->spans, struct span, node)
			if (span->wr_id == wr_id && span->qp_num == qp_num)
				return span;
	return NULL;
}

static void end(struct span *span, const char *how)
{
	vb_timeline_add('e', span->id, span->name, "\"end\":\"%s\"", how);
	drop(span);
}

/* All the spans that wait there, or with a number only that queue pair's. */
static void discard(const void *owner, uint32_t qp_num)
{
	struct line *line = find_line(owner);

	if (!line)
		return;
	vb_list_each(span, &line->spans, struct span, node)
		if (!qp_num || span->qp_num == qp_num)
			end(span, "discarded");
	if (!qp_num) {
		tdelete(line, &lines, compare_owners);
		free(line);
	}
}

static void begin(const struct vb_work_queue *queue, const char *name, uint64_t wr_id,
		  uint64_t length, const char *more)
{
	struct span *span = malloc(sizeof(*span));

	if (!span)
		return;
	*span = (struct span){ .id = ++last_id, .wr_id = wr_id };
	(void)snprintf(span->name, sizeof(span->name), "%s", name);
	vb_timeline_add('b', span->id, name, "\"wr_id\":\"0x%" PRIx64 "\",\"length\":%" PRIu64 "%s",
			wr_id, length, more);
	join_line(&queue->freed, span);
}

static void send_posted(struct vb_qp *qp, struct vb_send *send)
{
	char name[NAME_SIZE], target[80] = "";

	(void)snprintf(name, sizeof(name), "QP %#x %s", qp->ibv.qp_num, vb_send_name(send));
	if (send->opcode <= IBV_WR_RDMA_WRITE_WITH_IMM || vb_send_fetches(send))
		(void)snprintf(target, sizeof(target),
			       ",\"remote_address\":\"0x%" PRIx64 "\",\"rkey\":\"0x%x\"",
			       send->remote_address, send->key);
	begin(&qp->sq, name, send->wr_id, send->length, target);
}

static void receive_posted(void *handle, struct vb_work_queue *queue, struct vb_receive *receive)
{
	const struct vb_srq *srq = handle;
	char name[NAME_SIZE];

	if (queue == &srq->rq)
		(void)snprintf(name, sizeof(name), "SRQ %u receive", srq->ibv.handle);
	else
		(void)snprintf(name, sizeof(name), "QP %#x receive",
			       ((struct ibv_qp *)handle)->qp_num);
	begin(queue, name, receive->wr_id, receive->length, "");
}

static void complete(struct span *span, const struct vb_cq *cq, const struct ibv_wc *wc)
{
	vb_timeline_add('n', span->id, "completed",
			"\"status\":\"%s\",\"bytes\":%u,\"qp\":\"0x%x\",\"cq\":%u",
			vb_status_name(wc->status), wc->byte_len, wc->qp_num, cq->ibv.handle);
	span->qp_num = wc->qp_num;
	join_line(cq, span);
}

static void send_done(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status)
{
	if (status || (send->flags & IBV_SEND_SIGNALED))
		return;
	struct span *span = find_span(&qp->sq.freed, send->wr_id, 0);

	if (span)
		end(span, "done, unsignaled");
}

static void completed(struct vb_cq *cq, struct vb_cqe *entry)
{
	struct span *span = find_span(entry->freed, entry->wc.wr_id, 0);

	if (span)
		complete(span, cq, &entry->wc);
}

static void polled(struct vb_cq *cq, struct ibv_wc *wc, int count)
{
	for (int i = 0; i < count; i++) {
		struct span *span = find_span(cq, wc[i].wr_id, wc[i].qp_num);

		if (span)
			end(span, "polled");
	}
}

static void overrun(struct vb_cq *cq, const struct vb_cqe *lost)
{
	struct span *span = find_span(cq, lost->wc.wr_id, lost->wc.qp_num);

	vb_timeline_add('i', 0, "CQ overrun", "\"cq\":%u", cq->ibv.handle);
	if (span)
		end(span, "lost in an overrun");
}

static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	char name[NAME_SIZE];

	(void)snprintf(name, sizeof(name), "QP %#x to %s", qp->ibv.qp_num,
		       vb_qp_state_name(qp->state));
	if (from != qp->state)
		vb_timeline_add('i', 0, name, "\"from\":\"%s\",\"device\":\"%s\",\"peer\":\"0x%x\"",
				vb_qp_state_name(from), qp->device->ibv.name, qp->attr.dest_qp_num);
	/* An XRC target has no queue of its own. */
	if (qp->state != IBV_QPS_RESET || qp->xrc.domain)
		return;
	discard(&qp->sq.freed, 0);
	discard(&qp->own_rq.freed, 0);
	discard(qp->send_cq, qp->ibv.qp_num);
	discard(qp->recv_cq, qp->ibv.qp_num);
}

static void dying(enum vb_object_kind kind, void *handle)
{
	if (kind == VB_CQ)
		discard(handle, 0);
	else if (kind == VB_SRQ)
		discard(&vb_srq_of(handle)->rq.freed, 0);
}

static void failed(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send)
{
	char name[NAME_SIZE];

	(void)snprintf(name, sizeof(name), "QP %#x fails", qp->ibv.qp_num);
	vb_timeline_add('i', 0, name, "\"cause\":\"%s\"", vb_timeline_escape(qp->cause).text);
}

static void note_cm_event(const struct vb_cm_event *event, const char *stage)
{
	const struct vb_cm_id *id = vb_cm_id_of(event->rdma.id);
	const union vb_address *local = vb_cm_local(id), *remote = vb_cm_remote(id);

	vb_timeline_add('i', 0, vb_cm_event_name(event->rdma.event),
			"\"stage\":\"%s\",\"status\":%d,\"id\":\"%p\",\"local\":\"%s port %u\","
			"\"remote\":\"%s port %u\"",
			stage, event->rdma.status, (const void *)id, vb_address_text(local).text,
			vb_address_port(local), vb_address_text(remote).text,
			vb_address_port(remote));
}

static void cm_raised(struct vb_cm_event *event)
{
	note_cm_event(event, "raised");
}

static void cm_taken(struct vb_cm_event *event)
{
	note_cm_event(event, "taken");
}

static void forget(void)
{
	vb_process_abandon(lines);
	lines = NULL;
}

int vb_trace_start(const struct vb_config *config)
{
	static struct vb_process_observer process_observer = { .forget = forget };
	static struct vb_observer observer = {
		.dying = dying,
		.moved = moved,
		.send_posted = send_posted,
		.receive_posted = receive_posted,
		.send_done = send_done,
		.completed = completed,
		.polled = polled,
		.failed = failed,
		.overrun = overrun,
		.cm_raised = cm_raised,
		.cm_taken = cm_taken,
	};

	if (!config->trace[0])
		return 0;
	/* A program that this one execs keeps its PID, and must not repeat its ids. */
	last_id = vb_now() / VB_MICROSECOND;
	vb_timeline_start(config->trace);
	vb_process_observe(&process_observer);
	vb_observe(&observer);
	return 0;
}
