#include "cq/moderation.h"

#include "os/clock.h"
#include "util/number.h"

#define EPOCH 32 /* sleeps */
#define SHORTEST (8 * VB_MICROSECOND)
#define LONGEST (64 * VB_MICROSECOND)
#define AMPLE_BATCH 32
#define LONGEST_PAUSE 256

static void fail_trial(struct vb_moderation *state)
{
	state->delay = state->delay > SHORTEST ? state->delay / 2 : 0;
	state->pause = state->next_pause = MIN(2 * state->next_pause + 1, LONGEST_PAUSE);
}

static void judge(struct vb_moderation *state, double completions, uint64_t duration)
{
	double rate = completions / (double)MAX(duration, 1), batch = completions / EPOCH;

	if (state->on_trial) {
		state->on_trial = false;
		/* Traffic that waits for its own completions gains nothing and slows down. */
		if (rate < 0.9 * state->rate || batch < 1.1 * state->batch) {
			fail_trial(state);
			return;
		}
		state->next_pause = 0;
	} else if (state->delay && batch < 0.75 * state->batch) {
		state->delay = 0; /* the traffic has changed */
		return;
	} else if (state->pause) {
		state->pause--;
		return;
	}
	state->rate = rate;
	state->batch = batch;
	if (batch < AMPLE_BATCH && state->delay < LONGEST && duration / EPOCH < LONGEST) {
		state->delay = MAX(2 * state->delay, SHORTEST);
		state->on_trial = true;
	}
}

uint64_t vb_moderate(struct vb_moderation *state, uint64_t completions, uint64_t now)
{
	/* A rest that brought nothing is not repeated, so an idle CQ costs no CPU. */
	if (completions == state->seen)
		return 0;
	state->seen = completions;
	if (++state->sleeps == EPOCH) {
		judge(state, (double)(completions - state->epoch_seen), now - state->epoch_began);
		state->sleeps = 0;
		state->epoch_began = now;
		state->epoch_seen = completions;
	}
	return state->delay;
}
