#include "core/timer.h"

#include "core/engine.h"
#include "core/lock.h"
#include "os/clock.h"
#include "os/thread.h"

static int compare(const struct vb_timer *a, const struct vb_timer *b)
{
	if (a->due != b->due)
		return a->due < b->due ? -1 : 1;
	return (a > b) - (a < b);
}

static RB_HEAD(timer_tree, vb_timer) timers;
RB_GENERATE_INTERNAL(timer_tree, vb_timer, node, compare, __attribute__((unused)) static)

/* No timer is due sooner. A stopped timer may leave it early, which costs one idle look. */
static _Atomic uint64_t next_due = VB_NEVER;

uint64_t vb_timers_next(void)
{
	return atomic_load_explicit(&next_due, memory_order_relaxed);
}

void vb_timer_start(struct vb_timer *timer, uint64_t delay, void (*fire)(struct vb_timer *timer))
{
	vb_timer_stop(timer);
	timer->due = vb_now() + delay;
	timer->fire = fire;
	RB_INSERT(timer_tree, &timers, timer);
	if (timer->due < vb_timers_next()) {
		atomic_store_explicit(&next_due, timer->due, memory_order_relaxed);
		vb_engine_wake_by(timer->due);
	}
}

void vb_timer_stop(struct vb_timer *timer)
{
	vb_assert_locked();
	if (vb_timer_running(timer))
		RB_REMOVE(timer_tree, &timers, timer);
	timer->due = 0;
}

void vb_timers_run(uint64_t now)
{
	struct vb_timer *first;

	if (now < vb_timers_next())
		return;
	VB_UNCANCELLABLE;
	while ((first = RB_MIN(timer_tree, &timers)) && first->due <= now) {
		vb_timer_stop(first);
		first->fire(first);
	}
	atomic_store_explicit(&next_due, first ? first->due : VB_NEVER, memory_order_relaxed);
	vb_engine_wake_by(vb_timers_next());
}

void vb_timers_forget(void)
{
	RB_INIT(&timers);
	next_due = VB_NEVER;
}
