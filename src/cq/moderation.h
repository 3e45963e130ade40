/*
 * Decides how long an empty CQ should rest on a timer instead of being armed. A longer rest is
 * tried while wake-ups are frequent and small, and kept if it grows the batches at no cost in rate.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct vb_moderation {
	uint64_t delay;
	uint64_t seen; /* completions at the last sleep */
	uint64_t epoch_began, epoch_seen;
	unsigned int sleeps;
	/* While a longer delay is on trial, the figures of the epoch before. */
	bool on_trial;
	double rate, batch;
	unsigned int pause, next_pause; /* epochs before another trial */
};

/* Call at each sleep with the total of completions. Returns the delay, or zero to arm. */
uint64_t vb_moderate(struct vb_moderation *state, uint64_t completions, uint64_t now);
