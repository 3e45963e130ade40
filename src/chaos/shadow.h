/* What chaos and the rules of --fail remember about each queue pair. */
#pragma once

#include "chaos/dice.h"
#include "core/hooks.h"
#include "core/qp.h"

/* Things that are held back, and let go in order. */
struct vb_delay_line {
	struct vb_list held;
	struct vb_timer timer;
};

/* One of the two work queues, as its completions show it. */
struct vb_lane {
	struct vb_delay_line line;
	uint64_t completed;
	bool swallows;
};

struct vb_shadow {
	RB_ENTRY(vb_shadow) node;
	struct vb_qp *qp;
	const struct vb_device *device; /* with `number`, the key */
	uint32_t number;
	uint64_t ordinal; /* 1 for the process's first */

	struct vb_delay_line gate;
	struct vb_timer patience; /* runs while requests wait for a link */
	uint64_t sends;

	struct vb_lane send_lane, receive_lane;
	uint64_t failures_polled;
	bool draining; /* on iWARP */

	struct vb_timer lag; /* runs while the error state is hidden */
	enum ibv_qp_state shown_state;
	uint32_t hidden_events; /* a VB_BIT for each ibv_event_type */
	uint64_t faults;

	uint32_t packets_judged;
	void *late_packet;
	uint32_t late_size;
	struct vb_timer packet_timer;
};

/* Comes before the other observers here, which may then count on a shadow until `dying`. */
extern struct vb_observer vb_shadow_maker;
/* Comes after them. */
extern struct vb_observer vb_shadow_reaper;

/*
 * NULL for a queue pair that is dying or inherited, or if memory ran out. An XRC target shares one
 * with its handles, for as long as this process has any.
 */
struct vb_shadow *vb_shadow_find(const struct ibv_context *context, uint32_t number);
struct vb_shadow *vb_shadow_of(const struct vb_qp *qp);
/* The shadow that goes with this dying object, if one does. */
struct vb_shadow *vb_shadow_ending(enum vb_object_kind kind, void *handle);
void vb_shadows_forget(void);

/* Gives a delay for the shadow's turn, and tells of one at debug level. */
uint64_t vb_shadow_delay(const struct vb_shadow *shadow, enum vb_chaos_topic topic, uint64_t turn,
			 const char *what);
