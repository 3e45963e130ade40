#include "core/lock.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "core/log.h"
#include "os/clock.h"
#include "os/thread.h"

#define SPINS 128
#define YIELDS 16

struct vb_lock vb_process_lock;

static _Thread_local int cancel_state;

static bool looks_free(void)
{
	return !atomic_load_explicit(&vb_process_lock.owner, memory_order_relaxed);
}

void vb_lock_wait(void)
{
	if (vb_lock_is_mine()) {
		vb_log_error("a signal handler called a verb while its thread was inside another");
		abort();
	}
	atomic_fetch_add_explicit(&vb_process_lock.waiters, 1, memory_order_relaxed);
	for (unsigned int tries = 0; !looks_free() || !vb_try_lock(); tries++) {
		if (tries < SPINS)
			vb_cpu_relax();
		else if (tries < SPINS + YIELDS)
			sched_yield();
		else
			vb_thread_nap(20 * VB_MICROSECOND);
	}
	atomic_fetch_sub_explicit(&vb_process_lock.waiters, 1, memory_order_relaxed);
}

void vb_lock_give_way(void)
{
	for (unsigned int tries = 0; tries < SPINS; tries++) {
		if (!looks_free() ||
		    !atomic_load_explicit(&vb_process_lock.waiters, memory_order_relaxed))
			return;
		vb_cpu_relax();
	}
	/* The waiter has no core, perhaps for want of ours. */
	sched_yield();
}

void vb_enter(void)
{
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	vb_lock();
}

void vb_leave(void)
{
	vb_assert_locked();
	vb_unlock();
	pthread_setcancelstate(cancel_state, NULL);
}
