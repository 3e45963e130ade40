/*
 * Progress. Whoever is awake does the work: the program when it polls, otherwise one engine
 * thread. tests/model/handover.pml checks that no work is stranded when they hand over.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "util/list.h"

/* Who will find new work, and so what a peer that brings some must do. */
enum vb_attention {
	VB_ASLEEP,  /* nobody: ring the bell */
	VB_POLLED,  /* the program, or the engine within two ticks: ring if that takes too long */
	VB_SERVING, /* the engine, at once */
};

enum vb_pass {
	VB_PASS_PATIENT,  /* the caller is likely to come straight back */
	VB_PASS_THOROUGH, /* the caller may sleep next, so nothing may be put off */
};

/* Something that brings work: a driver's rings or sockets. */
struct vb_source {
	struct vb_list node;
	/* Does a bounded amount of work, and returns whether there was any. */
	bool (*progress)(struct vb_source *source, enum vb_pass pass);
	/* Tells peers of a change. The engine fences, and makes a pass, after VB_ASLEEP. */
	void (*attend)(struct vb_source *source, enum vb_attention attention);
	/* Tells peers whether the program is spinning on an empty queue. Only a hint. */
	void (*await)(struct vb_source *source, bool awaiting);
};

/* How long to spin before sleeping, learnt from whether spinning has paid. Starts as zeros. */
struct vb_spin {
	unsigned int misses;
};

uint64_t vb_spin_budget(const struct vb_spin *spin);

/* The thread runs while anyone holds the engine. Releasing drops the lock to join it. */
int vb_engine_hold(void);
void vb_engine_release(void);
void vb_engine_stop_thread(void);
void vb_engine_forget(void);
bool vb_engine_is_thread(pid_t thread);

void vb_source_add(struct vb_source *source);
/* The same, but it comes before all others in each pass. */
void vb_source_add_first(struct vb_source *source);
void vb_source_remove(struct vb_source *source);
/* Peers and drivers ring this to have the engine make a pass. */
int vb_engine_bell(void);
void vb_engine_wake_by(uint64_t deadline);

bool vb_progress(enum vb_pass pass);

/* A driver that knows where the peer that brought work runs says so. */
void vb_peer_runs_on(int core);

/* What the program is doing, as far as the verbs show. */
void vb_program_polls(void);
/* It takes completions that are there already. */
void vb_program_takes(void);
/* Returns whether it gave the core away. The caller then looks again, for "empty" is stale. */
bool vb_program_found(bool something);
void vb_program_may_sleep(void);
void vb_program_woken(void);
/* Whether it may be spinning on queues in plain memory, which only the engine then serves. */
void vb_program_spins_outside(bool may);
/* Polls for the program for this long, or until its wait is over. Others get the lock meanwhile. */
void vb_program_spins(uint64_t duration, bool (*is_over)(void *wait), void *wait);
/* Between these, which hold the lock throughout, the caller makes progress and peers know it. */
enum vb_attention vb_linger_begin(void);
void vb_linger_end(enum vb_attention before);
