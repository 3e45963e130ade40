/* The completion ring. It mirrors the core's queue, entry for entry and with the same counters. */
#include <errno.h>

#include "connectx/ring.h"

#define INDEX_MASK 0xffffffU
#define MOST_STAGED 128
#define COMMAND_MASK (MLX4_CQ_DB_REQ_NOT_SOL | MLX4_CQ_DB_REQ_NOT)
#define OWNER_AT offsetof(struct mlx4_cqe, owner_sr_opcode)

struct cx_cq {
	struct cx_object object;
	struct vb_cq *core;
	bool ethernet;
	uint32_t arming;	  /* the record, when it was last acted on */
	uint32_t after_solicited; /* the index that follows the last solicited entry */
	uint32_t nothing;	  /* what entries free once they are shown */
	uint32_t written,
		staged; /* the index of the first entry that waits here, and how many do */
	uint8_t stage[MOST_STAGED][VB_CX_COMPLETION_SIZE];
};

static struct cx_cq *raw_of(struct vb_adapter *adapter)
{
	return vb_container_of(adapter, struct cx_cq, object.adapter);
}

static uint8_t *entry_at(const struct cx_cq *raw, uint32_t index)
{
	return raw->object.rings + (size_t)(index & raw->core->mask) * VB_CX_COMPLETION_SIZE;
}

/*
 * The program spins on the first of these. Were that written first, it would follow close behind,
 * and take each cache line away just as we wrote to it.
 */
static void flush(struct cx_object *object)
{
	struct cx_cq *raw = raw_of(&object->adapter);

	for (uint32_t i = raw->staged; i-- > 0;) {
		uint8_t *slot = entry_at(raw, raw->written + i);

		memcpy(slot, raw->stage[i], OWNER_AT);
		/* Release: the rest of the entry, and the data that it tells of, are in place. */
		atomic_store_explicit((_Atomic uint8_t *)&slot[OWNER_AT], raw->stage[i][OWNER_AT],
				      memory_order_release);
	}
	raw->written += raw->staged;
	raw->staged = 0;
}

static void stage(struct cx_cq *raw, struct vb_cqe *entry)
{
	uint32_t index = raw->written + raw->staged;
	const struct vb_work_queue *queue =
		vb_container_of(entry->freed, struct vb_work_queue, freed);
	struct vb_cx_completion completion = { .wc = &entry->wc,
					       .owner = vb_cx_lap(index, raw->core->mask + 1),
					       .ethernet = raw->ethernet };

	if (entry->wc.opcode & IBV_WC_RECV) {
		completion.index = cx_receive_identify(queue, &entry->wc);
	} else {
		uint32_t last = queue->freed + entry->frees - 1;

		completion.index = (uint16_t)last;
		completion.sent = ((struct vb_send *)vb_work_queue_slot(queue, last))->opcode;
	}
	/* The program may use the slots again as soon as it sees this, before it tells us so. */
	*entry->freed += entry->frees;
	entry->freed = &raw->nothing;
	entry->frees = 0;

	vb_prefetch_to_write(entry_at(raw, index));
	vb_cx_build_completion(raw->stage[raw->staged++], &completion);
	/* A CQ that ignores overruns must not have two laps waiting. */
	if (raw->staged == MIN(MOST_STAGED, raw->core->mask) || !cx_flush_follows())
		flush(&raw->object);
}

static void show(struct vb_adapter *adapter, struct vb_cqe *entry, bool solicited)
{
	struct cx_cq *raw = raw_of(adapter);

	stage(raw, entry);
	if (solicited)
		raw->after_solicited = raw->core->head + 1;
	cx_expect_work();
}

/* Whether the index in a record, which has 24 bits, is before `end` by at most a ring. */
static bool is_before(const struct vb_cq *cq, uint32_t record, uint32_t end)
{
	return ((end - record) & INDEX_MASK) - 1 <= cq->mask;
}

static void make_room(struct vb_adapter *adapter)
{
	struct cx_cq *raw = raw_of(adapter);
	struct vb_cq *cq = raw->core;
	uint32_t count = (cx_read_record(&raw->object.records->counter) - cq->tail) & INDEX_MASK;

	/* A program that polls with the verbs leaves the record behind. */
	if (count > cq->head - cq->tail)
		return;
	if (!vb_observed()) {
		cq->tail += count;
		return;
	}
	while (count--) {
		struct ibv_wc wc = vb_cq_pop(cq)->wc;

		vb_hook(polled, cq, &wc, 1);
	}
}

static void tidy(struct cx_object *object)
{
	make_room(&object->adapter);
}

/* Each arming changes the record, since it holds the count of events so far. */
static bool poll_arming(struct cx_object *object)
{
	struct cx_cq *raw = raw_of(&object->adapter);
	struct vb_cq *cq = raw->core;
	uint32_t record = cx_read_record(&object->records->arming);

	if (record == raw->arming)
		return false;
	raw->arming = record;
	if (!cq->ibv.channel || !(record & COMMAND_MASK))
		return false;
	if ((record & MLX4_CQ_DB_REQ_NOT) || cq->arming == VB_ARMED)
		cq->arming = VB_ARMED;
	else
		cq->arming = VB_ARMED_FOR_SOLICITED;
	/* Unlike the verb, it also asks about what has come since the index that it gives. */
	if (is_before(cq, record, cq->arming == VB_ARMED ? cq->head : raw->after_solicited))
		vb_cq_notify(cq);
	return true;
}

static int adapt(struct vb_cq *cq)
{
	uint32_t slots = cq->mask + 1;
	struct cx_cq *raw = cx_object_new(sizeof(*raw), (size_t)slots * VB_CX_COMPLETION_SIZE);

	if (!raw)
		return -ENOMEM;
	vb_cq_close_holes(cq);
	raw->core = cq;
	raw->ethernet = cx_is_ethernet(vb_context_of(cq->ibv.context)->device);
	raw->written = raw->after_solicited = cq->tail;
	for (uint32_t index = cq->tail - slots; index != cq->tail; index++)
		entry_at(raw, index)[OWNER_AT] = vb_cx_lap(index, slots) ? MLX4_CQE_OWNER_MASK : 0;
	for (uint32_t index = cq->tail; index != cq->head; index++)
		stage(raw, &cq->entries[index & cq->mask]);
	raw->object.records->counter = htobe32(cq->tail & INDEX_MASK);
	raw->object.adapter = (struct vb_adapter){ .release = cx_object_free,
						   .make_room = make_room,
						   .show = show };
	raw->object.poll = poll_arming;
	raw->object.flush = flush;
	raw->object.tidy = tidy;
	cq->irregular = true;
	cx_object_attach(&raw->object, &cq->object);
	return 0;
}

int vb_connectx_open_cq(struct ibv_cq *ibv, struct mlx4dv_cq *out)
{
	struct vb_cq *cq = vb_cq_of(ibv);
	int error = cq->object.adapter ? 0 : adapt(cq);

	if (error)
		return error;
	const struct cx_object *object = &raw_of(cq->object.adapter)->object;

	/* Member by member, because an older program's structure ends at comp_mask. */
	out->buf.buf = object->rings;
	out->buf.length = object->size;
	out->cqe_cnt = cq->mask + 1;
	out->cqn = ibv->handle;
	out->set_ci_db = (__be32 *)&object->records->counter;
	out->arm_db = (__be32 *)&object->records->arming;
	out->arm_sn = (int)cq->events_taken + 1;
	out->cqe_size = VB_CX_COMPLETION_SIZE;
	out->comp_mask &= MLX4DV_CQ_MASK_UAR;
	if (out->comp_mask)
		out->cq_uar = cx_doorbells();
	return 0;
}
