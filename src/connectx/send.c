/* The send ring. Each entry whose owner bit is set becomes a request in the core's queue. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "connectx/ring.h"
#include "core/ah.h"
#include "core/log.h"

#define ENTRIES_PER_PASS 64
#define ENTRIES_CACHED_AHEAD 16

/* A slot of the core's has room for the scatter list, and behind that for the inline data. */
#define LIST_ROOM(layout) ((layout).stride - VB_CX_SEGMENT)

__attribute__((no_sanitize("thread"))) void cx_fetch(void *to, const void *from, size_t size)
{
	/* Not memcpy, which a program's ThreadSanitizer would see. */
	const volatile uint64_t *words = from;

	for (size_t i = 0; i < size / sizeof(*words); i++) {
		uint64_t word = words[i];

		memcpy((char *)to + i * sizeof(word), &word, sizeof(word));
	}
}

int cx_send_plan(struct cx_send_ring *ring, struct vb_qp *qp)
{
	struct ibv_qp_cap asked = qp->attr.cap;

	asked.max_inline_data = qp->inline_asked;
	*ring = (struct cx_send_ring){ .qp = qp,
				       .layout = vb_cx_send_layout(qp->ibv.qp_type, &asked) };
	ring->kind = (struct vb_cx_queue){ qp->ibv.qp_type, ring->layout.stride,
					   cx_is_ethernet(qp->device) };
	if (ring->layout.stride <= VB_CX_LARGEST_SLOT)
		return 0;
	vb_log_error(
		"%s: QP %#x: max_send_sge %u and max_inline_data %u need send entries of %u bytes, and a raw ring's have at most %d",
		qp->device->ibv.name, qp->ibv.qp_num, asked.max_send_sge, asked.max_inline_data,
		ring->layout.stride, VB_CX_LARGEST_SLOT);
	return -EOPNOTSUPP;
}

int cx_send_open(struct cx_send_ring *ring)
{
	const struct vb_cx_send_layout *layout = &ring->layout;
	struct vb_qp *qp = ring->qp;
	struct ibv_qp_cap *cap = &qp->attr.cap;

	if (vb_work_queue_resize(&qp->sq, qp->ibv.pd, layout->slots,
				 LIST_ROOM(*layout) / VB_CX_SEGMENT,
				 sizeof(struct vb_send) + LIST_ROOM(*layout) + layout->stride))
		return -ENOMEM;
	cap->max_send_wr = qp->sq.depth = layout->slots - layout->headroom;
	cap->max_send_sge = layout->max_sge;
	cap->max_inline_data = MAX(cap->max_inline_data, layout->max_inline);
	ring->copies = (struct vb_region){ .pd = qp->pd,
					   .iova = (uintptr_t)qp->sq.slots,
					   .length = (uint64_t)layout->slots * qp->sq.stride,
					   .memory = qp->sq.slots };
	if (vb_key_add(&ring->copies))
		return -ENOMEM;
	if (cx_model_open(ring)) {
		cx_send_close(ring);
		return -ENOMEM;
	}
	cx_send_clear(ring);
	return 0;
}

void cx_send_close(struct cx_send_ring *ring)
{
	vb_key_remove(&ring->copies);
	free(ring->model);
}

static void write_no_op(struct cx_send_ring *ring, uint32_t index, uint32_t size)
{
	uint8_t *slot = cx_send_slot(ring, index);

	vb_put_be32(slot, vb_cx_lap(index, ring->layout.slots) ? VB_CX_OWNER : 0);
	slot[VB_CX_SIZE_AT] = (uint8_t)(size / VB_CX_SEGMENT);
}

static void stamp(struct cx_send_ring *ring, uint32_t index)
{
	for (uint32_t at = VB_CX_PIECE; at < ring->layout.stride; at += VB_CX_PIECE)
		vb_put_be32(cx_send_slot(ring, index) + at, VB_CX_STAMP);
}

void cx_send_clear(struct cx_send_ring *ring)
{
	ring->next = ring->qp->sq.posted;
	for (uint32_t index = ring->next - ring->layout.slots; index != ring->next; index++) {
		write_no_op(ring, index, ring->layout.stride);
		stamp(ring, index);
	}
	if (ring->model)
		cx_model_clear(ring);
}

void cx_send_follow_verbs(struct cx_send_ring *ring)
{
	if (vb_likely(ring->next == ring->qp->sq.posted))
		return;
	for (; ring->next != ring->qp->sq.posted; ring->next++) {
		write_no_op(ring, ring->next, VB_CX_SEGMENT);
		stamp(ring, ring->next + ring->layout.headroom);
	}
	if (ring->model)
		cx_model_clear(ring);
}

/* Returns NULL, or why this queue pair cannot carry out an entry that is well formed. */
static const char *examine(const struct vb_qp *qp, const struct vb_cx_send *entry)
{
	if (entry->opcode == VB_WR_NOP)
		return NULL;
	if (!(qp->opcodes & VB_BIT(entry->opcode)))
		return "this type of QP lacks its opcode on this device";
	if (entry->opcode == IBV_WR_RDMA_READ &&
	    entry->count > (unsigned int)qp->device->attr.max_sge_rd)
		return "it has more data segments than a read's max_sge_rd";
	if (qp->ibv.qp_type == IBV_QPT_UD && vb_address_check(qp->device, &entry->address))
		return "its datagram segment has a wrong port, GID index or destination";
	return NULL;
}

static void copy_target(const struct vb_qp *qp, struct vb_send *send,
			const struct vb_cx_send *entry)
{
	send->immediate = entry->immediate;
	if (entry->opcode == VB_WR_NOP || entry->opcode == IBV_WR_LOCAL_INV)
		return;
	if (entry->opcode == IBV_WR_BIND_MW) {
		send->bind = (struct vb_bind){ .address = entry->remote_address,
					       .length = entry->bind.length,
					       .window_key = entry->key,
					       .region_key = entry->bind.region_key,
					       .access = entry->bind.access,
					       .tag = (uint8_t)entry->key };
	} else if (qp->ibv.qp_type == IBV_QPT_UD) {
		vb_send_address(qp, send, &entry->address, entry->remote_qpn, entry->key);
	} else {
		send->remote_address = entry->remote_address;
		send->key = entry->key;
		send->compare_add = entry->compare_add;
		send->swap = entry->swap;
		send->srq_number = entry->srq_number;
	}
}

static void copy_data(const struct cx_send_ring *ring, struct vb_send *send,
		      const struct vb_cx_send *entry, const uint8_t *bytes)
{
	bool all_inline = entry->count && entry->inlined == (1U << entry->count) - 1;
	char *copy = (char *)send->sge + (all_inline ? 0 : LIST_ROOM(ring->layout));

	send->length = (uint32_t)entry->length;
	if (all_inline)
		send->flags |= IBV_SEND_INLINE;
	for (unsigned int i = 0; i < entry->count; i++) {
		struct ibv_sge sge = entry->sge[i];

		if (entry->inlined & VB_BIT(i)) {
			memcpy(copy, bytes + sge.addr, sge.length);
			sge = (struct ibv_sge){ (uintptr_t)copy, sge.length, ring->copies.key };
			copy += sge.length;
		}
		if (!all_inline)
			send->sge[i] = sge;
	}
}

VB_COLD static void refuse(struct cx_send_ring *ring, const uint8_t *bytes, const char *fault)
{
	struct vb_qp *qp = ring->qp;
	struct vb_send *send = vb_send_at(qp, ring->next);
	char why[VB_CAUSE_MAX];

	(void)snprintf(why, sizeof(why), "slot %u, with opcode %#x and %u bytes, is malformed: %s",
		       ring->next & (ring->layout.slots - 1), (uint8_t)vb_get_be32(bytes),
		       vb_cx_send_size(bytes), fault);
	if (ring->model)
		cx_model_malformed(ring, why);
	vb_send_init(qp, send, ring->next, VB_WR_NOP, 0);
	send->length = 0;
	send->status = VB_SEND_HELD;
	vb_send_enqueue(qp, send, 0, vb_observed());
	if (qp->sq.done != qp->sq.posted)
		vb_send_fail(qp, send, IBV_WC_LOC_QP_OP_ERR, "%s", why);
}

static void take(struct cx_send_ring *ring)
{
	struct vb_qp *qp = ring->qp;
	const uint8_t *slot = cx_send_slot(ring, ring->next);
	uint8_t bytes[VB_CX_LARGEST_SLOT];
	struct vb_cx_send entry;

	/* Only the copy is looked at, because the program may go on writing. */
	cx_fetch(bytes, slot, VB_CX_SEGMENT);

	uint32_t size = MAX(MIN(vb_cx_send_size(bytes), ring->layout.stride), VB_CX_SEGMENT);

	cx_fetch(bytes + VB_CX_SEGMENT, slot + VB_CX_SEGMENT, size - VB_CX_SEGMENT);
	if (vb_unlikely(ring->model))
		cx_model_read(ring, bytes, size);

	const char *fault = vb_cx_parse_send(bytes, &ring->kind, &entry) ?: examine(qp, &entry);
	struct vb_send *send = vb_send_at(qp, ring->next);

	if (vb_unlikely(fault)) {
		refuse(ring, bytes, fault);
		return;
	}
	vb_send_init(qp, send, ring->next, entry.opcode, 0);
	/* sq_sig_all is the card's library's doing, so it means nothing here. */
	send->flags = (uint8_t)entry.flags;
	copy_target(qp, send, &entry);
	copy_data(ring, send, &entry, bytes);
	vb_send_enqueue(qp, send, entry.length, vb_observed());
}

/* The entries lie in another core's cache, and one miss after another would set the rate. */
static void cache_ahead(const struct cx_send_ring *ring)
{
	for (uint32_t i = 1; i <= ENTRIES_CACHED_AHEAD; i++)
		__builtin_prefetch(cx_send_slot(ring, ring->next + i));
}

bool cx_send_poll(struct cx_send_ring *ring)
{
	struct vb_qp *qp = ring->qp;
	unsigned int taken = 0;

	if (qp->state < IBV_QPS_RTS || qp->builder.turn.owner)
		return false;
	cx_send_follow_verbs(ring);
	if (vb_unlikely(ring->model))
		cx_model_audit(ring);
	for (; taken < ENTRIES_PER_PASS && ring->next - qp->sq.freed < ring->layout.slots &&
	       cx_send_is_posted(ring, ring->next);
	     taken++) {
		if (vb_unlikely(ring->model) && cx_model_dawdles(ring))
			break;
		if (taken % ENTRIES_CACHED_AHEAD == 0)
			cache_ahead(ring);
		take(ring);
		ring->next = qp->sq.posted;
		if (vb_unlikely(ring->model))
			cx_model_advance(ring);
	}
	if (taken)
		vb_send_start(qp);
	return taken;
}
