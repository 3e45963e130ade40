/*
 * How the card reads ahead. It fetches each piece of the next 2 KB at a time of its own, and keeps
 * one that is not stamped. Under --chaos it then uses that copy; under --check it only compares.
 */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "chaos/dice.h"
#include "connectx/ring.h"
#include "core/log.h"

#define LONGEST_DAWDLE VB_MILLISECOND
#define MOST_PIECES (VB_CX_LARGEST_SLOT / VB_CX_PIECE)

struct cx_model {
	uint64_t subject; /* for the dice */
	uint32_t reach;	  /* in entries */
	bool blamed;	  /* one fault leads to others, which are no news */
	uint64_t due;	  /* of the entry at `next`, once it has been seen */
	/* The entries from `next` on, as they were fetched, and as many before, as they were read.
	 */
	uint8_t ahead[VB_CX_REACH], behind[VB_CX_REACH];
	uint16_t sizes_behind[VB_CX_REACH / VB_CX_PIECE];
};

static uint32_t slot_of(const struct cx_send_ring *ring, uint32_t index)
{
	return index & (ring->layout.slots - 1);
}

static uint8_t *copy_in(uint8_t *window, const struct cx_send_ring *ring, uint32_t index)
{
	return window + index % ring->model->reach * ring->layout.stride;
}

VB_PRINTF(3)
static void blame(struct cx_send_ring *ring, enum vb_ring_fault fault, const char *format, ...)
{
	char why[VB_CAUSE_MAX];
	va_list arguments;

	if (ring->model->blamed)
		return;
	/* An entry may be malformed only because it was not finished, which shows later. */
	ring->model->blamed = fault != VB_RING_MALFORMED;
	va_start(arguments, format);
	(void)vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	vb_log_debug("%s: QP %#x: %s", ring->qp->device->ibv.name, ring->qp->ibv.qp_num, why);
	vb_hook(ring_misused, ring->qp, fault, why);
}

void cx_model_malformed(struct cx_send_ring *ring, const char *why)
{
	blame(ring, VB_RING_MALFORMED, "%s", why);
}

int cx_model_open(struct cx_send_ring *ring)
{
	static uint64_t opened;

	if (!vb_chaos_is_on() && !vb_process_config()->check)
		return 0;
	ring->model = calloc(1, sizeof(*ring->model));
	if (!ring->model)
		return -ENOMEM;
	ring->model->subject = ++opened;
	ring->model->reach = VB_CX_REACH / ring->layout.stride;
	return 0;
}

void cx_model_clear(struct cx_send_ring *ring)
{
	struct cx_model *model = ring->model;

	memset(model->ahead, 0xff, sizeof(model->ahead));
	memset(model->sizes_behind, 0, sizeof(model->sizes_behind));
	model->due = 0;
}

static void audit_headroom(struct cx_send_ring *ring)
{
	const struct vb_cx_send_layout *layout = &ring->layout;
	uint32_t oldest = ring->qp->sq.freed, first = oldest + layout->slots - layout->headroom;

	if (!cx_send_is_posted(ring, first))
		return;
	blame(ring, VB_RING_HEADROOM,
	      "slot %u was posted in the headroom of %u slots, so the device can fetch piece %u of slot %u ahead, while that still holds an entry that no completion has covered",
	      slot_of(ring, first), layout->headroom, layout->stride > VB_CX_PIECE,
	      slot_of(ring, oldest));
}

/* Compares a piece with a copy of it, but for what the program may do to an entry that it posted.
 */
static bool was_rewritten(const uint8_t *slot, const uint8_t *copy, uint32_t at, uint32_t size)
{
	uint32_t length = MIN(size - at, VB_CX_PIECE);
	uint8_t now[VB_CX_PIECE];

	cx_fetch(now, slot + at, length);

	uint32_t stamp = vb_cx_is_stamped(now) ? sizeof(uint32_t) : 0;
	/* For BlueFlame, the control segment's first bytes are filled in afterwards. */
	uint32_t skip = at ? stamp : VB_CX_SIZE_AT;

	return memcmp(now + skip, copy + at + skip, length - skip) != 0;
}

/* The headroom keeps the program from using these slots again just yet. */
static void audit_behind(struct cx_send_ring *ring)
{
	struct cx_model *model = ring->model;

	for (uint32_t index = ring->next - model->reach; index != ring->next; index++) {
		uint32_t size = model->sizes_behind[index % model->reach];

		for (uint32_t at = 0; at < size; at += VB_CX_PIECE) {
			if (!was_rewritten(cx_send_slot(ring, index),
					   copy_in(model->behind, ring, index), at, size))
				continue;
			audit_headroom(ring);
			blame(ring, VB_RING_EARLY_OWNER,
			      "piece %u of slot %u was written after the slot's owner bit, when the device had already read it",
			      at / VB_CX_PIECE, slot_of(ring, index));
		}
	}
}

void cx_model_audit(struct cx_send_ring *ring)
{
	if (ring->model->blamed)
		return;
	audit_headroom(ring);
	audit_behind(ring);
}

/* A card may come late to an entry, and then finds whatever was stamped over it meanwhile. */
bool cx_model_dawdles(struct cx_send_ring *ring)
{
	struct cx_model *model = ring->model;
	uint64_t delay = vb_chaos_delay(
		(struct vb_chaos_question){ VB_CHAOS_ENTRY_READ, model->subject, ring->next },
		LONGEST_DAWDLE);

	if (!delay)
		return false;
	model->due = model->due ?: vb_now() + delay;
	return vb_now() < model->due;
}

void cx_model_read(struct cx_send_ring *ring, uint8_t *entry, uint32_t size)
{
	struct cx_model *model = ring->model;
	const uint8_t *fetched = copy_in(model->ahead, ring, ring->next);
	unsigned int stamped = vb_cx_stamped_piece(entry, size);

	/* That fault would explain either of the two below. */
	audit_headroom(ring);
	/* A no-op has no more than its control segment, whatever its size. */
	if ((uint8_t)vb_get_be32(entry) == MLX4_OPCODE_NOP)
		size = VB_CX_SEGMENT;
	else if (stamped && size == vb_cx_send_size(entry))
		blame(ring, VB_RING_EARLY_OWNER,
		      "slot %u has its owner bit and a size of %u bytes, but piece %u is still stamped",
		      slot_of(ring, ring->next), size, stamped);
	memcpy(copy_in(model->behind, ring, ring->next), entry, size);
	model->sizes_behind[ring->next % model->reach] = (uint16_t)size;

	for (uint32_t at = VB_CX_PIECE; at < size; at += VB_CX_PIECE) {
		uint32_t length = MIN(size - at, VB_CX_PIECE);

		if (vb_cx_is_stamped(fetched + at) || !memcmp(fetched + at, entry + at, length))
			continue;
		blame(ring, VB_RING_MISSING_STAMP,
		      "piece %u of slot %u had no stamp when the device fetched it ahead, and was written afterwards",
		      at / VB_CX_PIECE, slot_of(ring, ring->next));
		if (vb_chaos_is_on())
			memcpy(entry + at, fetched + at, length);
	}
}

/* Half of the pieces are left for their turn. The rest are wanted from some distance on. */
static bool is_wanted(const struct cx_send_ring *ring, uint32_t index, uint32_t piece)
{
	const struct cx_model *model = ring->model;

	if (!vb_chaos_is_on())
		return true;
	uint64_t bits = vb_chaos_draw((struct vb_chaos_question){
		VB_CHAOS_PREFETCH, model->subject, (uint64_t)index * MOST_PIECES + piece });

	return (bits & 1) && index - ring->next <= (bits >> 1) % model->reach;
}

static void fetch_piece(uint8_t *copy, const uint8_t *piece)
{
	uint8_t start[sizeof(uint64_t)];

	cx_fetch(start, piece, sizeof(start));
	if (vb_cx_is_stamped(start))
		return;
	/* The program writes a piece's first word last, so the rest is read after it. */
	atomic_thread_fence(memory_order_acquire);
	cx_fetch(copy, piece, VB_CX_PIECE);
}

void cx_model_advance(struct cx_send_ring *ring)
{
	struct cx_model *model = ring->model;
	uint32_t stride = ring->layout.stride;

	model->due = 0;
	memset(copy_in(model->ahead, ring, ring->next - 1), 0xff, stride);
	for (uint32_t index = ring->next; index != ring->next + model->reach; index++) {
		uint8_t *copy = copy_in(model->ahead, ring, index);

		for (uint32_t at = VB_CX_PIECE; at < stride; at += VB_CX_PIECE)
			if (vb_cx_is_stamped(copy + at) && is_wanted(ring, index, at / VB_CX_PIECE))
				fetch_piece(copy + at, cx_send_slot(ring, index) + at);
	}
}
