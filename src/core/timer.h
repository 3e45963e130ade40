/* Timers. One that is all zeros is idle. They fire with the lock held, outside any other work. */
#pragma once

#include <bsd/sys/tree.h>
#include <stdbool.h>
#include <stdint.h>

struct vb_timer {
	RB_ENTRY(vb_timer) node;
	uint64_t due;
	void (*fire)(struct vb_timer *timer);
};

/* Restarts a timer that is running. */
void vb_timer_start(struct vb_timer *timer, uint64_t delay, void (*fire)(struct vb_timer *timer));
void vb_timer_stop(struct vb_timer *timer);

static inline bool vb_timer_running(const struct vb_timer *timer)
{
	return timer->due != 0;
}

/* For the engine. vb_timers_next needs no lock. */
uint64_t vb_timers_next(void);
void vb_timers_run(uint64_t now);
void vb_timers_forget(void);
