/* The observers behind --chaos and --fail, and what they ask of each other. */
#pragma once

#include "chaos/rule.h"
#include "chaos/shadow.h"

/* For src/observers.c. */
int vb_chaos_start(const struct vb_config *config);

/* Both options: send requests that wait. */
extern struct vb_observer vb_gate_observer;
/* Stops the queue pair's traffic both ways, or lets it go on. */
void vb_gate_cut(struct vb_shadow *shadow, bool cut);

/* --chaos */
extern struct vb_observer vb_completion_observer, vb_event_observer, vb_packet_observer;
void vb_cm_delays_forget(void);

/* --fail */
struct vb_fault_plan {
	const struct vb_fail_rule *rule;
	uint64_t seen; /* calls or requests that it has counted */
	bool fired;
	/* For an outage. */
	bool active;
	struct vb_device *device;
	struct vb_timer timer;
};

extern struct vb_observer vb_fail_observer, vb_outage_observer;
/* Up to an entry whose rule is NULL. */
extern struct vb_fault_plan vb_plans[];

int vb_plans_load(const struct vb_config *config);
/* In a forked child, which counts afresh. */
void vb_plans_reset(void);
/* Whether the rule is about this device and queue pair, either of which may be NULL. */
bool vb_plan_covers(const struct vb_fault_plan *plan, const struct vb_device *device,
		    const struct vb_shadow *shadow);
/* Counts a call or request if the rule covers it, and returns whether its turn has come. */
bool vb_plan_counts(struct vb_fault_plan *plan, const struct vb_device *device,
		    const struct vb_shadow *shadow);
void vb_plan_fire(struct vb_fault_plan *plan);

/* A negative errno if the device is removed, or lacks the link that the verb needs. */
int vb_outage_refuses(const struct vb_verb *verb, const struct vb_device *device);
uint64_t vb_outage_delay(const struct vb_shadow *shadow);
void vb_outages_forget(void);
