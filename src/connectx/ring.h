/* What the files of the adapter share. */
#pragma once

#include "connectx/connectx.h"
#include "core/receive.h"
#include "core/send.h"
#include "wire/connectx.h"

/* rings.c: every object that has rings, and the polling of them */

/* Words that the program writes and the device polls. */
struct cx_records {
	VB_APART _Atomic __be32 counter; /* of receives posted, or of completions consumed */
	VB_APART _Atomic __be32 arming;
};

struct cx_object {
	struct vb_adapter adapter;
	struct vb_list node;
	/* Takes what the program has written. Returns whether there was any. */
	bool (*poll)(struct cx_object *object);
	/* Optional: what it has put off until the end of a pass. */
	void (*flush)(struct cx_object *object);
	/* Optional: what can wait for a tick, and for the process's exit. */
	void (*tidy)(struct cx_object *object);
	uint8_t *rings;
	size_t size;
	struct cx_records *records;
};

/* Returns a zeroed structure of `own_size` that starts with the object, or NULL. */
void *cx_object_new(size_t own_size, size_t ring_size);
void cx_object_attach(struct cx_object *object, struct vb_object *core);
/* The object need not have been attached. */
void cx_object_free(struct vb_adapter *adapter);
/* The program is likely to write to a ring soon. */
void cx_expect_work(void);
/* Whether every `flush` will be called before the lock is released. */
bool cx_flush_follows(void);
/* The page of doorbells. Nothing reads it: the owner bits and the records say it all. */
uint8_t *cx_doorbells(void);

static inline bool cx_is_ethernet(const struct vb_device *device)
{
	return device->port.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static inline uint32_t cx_read_record(const _Atomic __be32 *record)
{
	/* Acquire: the program has finished with the entries that it counts. */
	return be32toh(atomic_load_explicit(record, memory_order_acquire));
}

/* receive.c */

struct cx_receive_ring {
	uint8_t *entries;
	uint32_t slots, stride;
	uint32_t next;	  /* the core's `posted`, but for what the verbs have posted lately */
	uint32_t counter; /* the record, when the device last read it */
};

/* Sizes the ring. Only `entries` is then missing. */
void cx_receive_plan(struct cx_receive_ring *ring, const struct vb_qp *qp);
/* Lets the core's queue hold all that the ring can. */
int cx_receive_prepare(struct cx_receive_ring *ring, struct vb_qp *qp);
bool cx_receive_poll(struct cx_receive_ring *ring, struct vb_qp *qp, _Atomic __be32 *record);
/* What a completion must say in `wqe_index`, and with XRC in place of the source. */
uint16_t cx_receive_identify(const struct vb_work_queue *queue, struct ibv_wc *wc);

/* send.c */

struct cx_send_ring {
	struct vb_qp *qp;
	uint8_t *entries;
	struct vb_cx_send_layout layout;
	struct vb_cx_queue kind;
	uint32_t next; /* the core's `posted`, but for what the verbs have posted lately */
	/* The core's slots, as a region for inline data that comes beside pointers. */
	struct vb_region copies;
	struct cx_model *model; /* with --chaos or --check */
};

static inline uint8_t *cx_send_slot(const struct cx_send_ring *ring, uint32_t index)
{
	return ring->entries + (size_t)(index & (ring->layout.slots - 1)) * ring->layout.stride;
}

static inline bool cx_send_is_posted(const struct cx_send_ring *ring, uint32_t index)
{
	/* Acquire: the program wrote the rest of the entry first. */
	uint32_t word = be32toh(atomic_load_explicit(
		(_Atomic __be32 *)(void *)cx_send_slot(ring, index), memory_order_acquire));

	return (bool)(word & VB_CX_OWNER) == vb_cx_lap(index, ring->layout.slots);
}

/* Like a card's DMA, it may race with the program. `size` is a multiple of eight. */
void cx_fetch(void *to, const void *from, size_t size);
/* Sizes the ring. Only `entries` is then missing. */
int cx_send_plan(struct cx_send_ring *ring, struct vb_qp *qp);
int cx_send_open(struct cx_send_ring *ring);
void cx_send_close(struct cx_send_ring *ring);
/* Gives every slot to the program, stamped, to go on from the core's `posted`. */
void cx_send_clear(struct cx_send_ring *ring);
/* Leaves the slots of what the verbs have posted as the card's own library would. */
void cx_send_follow_verbs(struct cx_send_ring *ring);
bool cx_send_poll(struct cx_send_ring *ring);

/* model.c: how the card reads ahead, and the rules that follow from that */

int cx_model_open(struct cx_send_ring *ring);
void cx_model_clear(struct cx_send_ring *ring);
/* Looks for writes that the rules forbid. */
void cx_model_audit(struct cx_send_ring *ring);
/* Whether the device has yet to come to the entry at `next`, which is posted. */
bool cx_model_dawdles(struct cx_send_ring *ring);
/* Takes a fresh copy of the entry at `next`. May put stale pieces into it. */
void cx_model_read(struct cx_send_ring *ring, uint8_t *entry, uint32_t size);
/* `next` has gone up by one. */
void cx_model_advance(struct cx_send_ring *ring);
void cx_model_malformed(struct cx_send_ring *ring, const char *why);
