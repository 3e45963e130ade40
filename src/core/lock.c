#include "core/lock.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "core/log.h"
#include "os/clock.h"
#include "os/thread.h"

#define SPINS 128
#define YIELDS 16
/* Enough to pay for the system call that ends a favour. */
#define TURNS_TO_FAVOUR 2048

/* Present in programs built with ThreadSanitizer, which sees our memcpy but not our atomics. */
extern void tsan_acquire(void *lock) __asm__("__tsan_acquire") __attribute__((weak));
extern void tsan_release(void *lock) __asm__("__tsan_release") __attribute__((weak));

struct vb_lock vb_process_lock;
_Thread_local struct vb_locker vb_locker;

static struct {
	bool allowed;
	pthread_key_t on_exit;
	const struct vb_locker *last;
	unsigned int turns;
} favour;

void vb_lock_reentered(void)
{
	vb_log_error("a signal handler called a verb while its thread was inside another");
	abort();
}

static void back_off(unsigned int tries)
{
	if (tries < SPINS)
		vb_cpu_relax();
	else if (tries < SPINS + YIELDS)
		sched_yield();
	else
		vb_thread_nap(20 * VB_MICROSECOND);
}

static bool looks_taken(void)
{
	return atomic_load_explicit(&vb_process_lock.taken, memory_order_relaxed);
}

static bool take(void)
{
	/* Acquire: pairs with the release in vb_unlock_ordinarily. */
	return !atomic_exchange_explicit(&vb_process_lock.taken, true, memory_order_acquire);
}

static void wait_and_take(void)
{
	atomic_fetch_add_explicit(&vb_process_lock.waiters, 1, memory_order_relaxed);
	for (unsigned int tries = 0; looks_taken() || !take(); tries++)
		back_off(tries);
	atomic_fetch_sub_explicit(&vb_process_lock.waiters, 1, memory_order_relaxed);
}

/* It ends by yielding once: a waiter that has not come by then may want our core. */
static void give_way(void)
{
	for (unsigned int tries = 0; tries <= SPINS && !looks_taken(); tries++) {
		if (!atomic_load_explicit(&vb_process_lock.waiters, memory_order_relaxed))
			return;
		back_off(tries);
	}
}

static void end_favour(void)
{
	const struct vb_locker *favourite =
		atomic_load_explicit(&vb_process_lock.favourite, memory_order_relaxed);

	if (!favourite)
		return;
	atomic_store_explicit(&vb_process_lock.favourite, NULL, memory_order_relaxed);
	if (favourite == &vb_locker)
		return;
	/* Either the favourite sees that it is one no longer, or we see it inside. */
	vb_threads_fence();
	/* Acquire: pairs with the release in vb_unlock. */
	for (unsigned int tries = 0; atomic_load_explicit(&favourite->inside, memory_order_acquire);
	     tries++)
		back_off(tries);
}

void vb_lock_ordinarily(bool politely)
{
	/* Set early and cleared late, so that a signal handler never waits for its own thread. */
	vb_locker.holds = true;
	atomic_signal_fence(memory_order_seq_cst);
	if (politely)
		give_way();
	if (!take())
		wait_and_take();
	if (tsan_acquire)
		tsan_acquire(&vb_process_lock);
	end_favour();
	favour.turns = favour.last == &vb_locker ? favour.turns + 1 : 0;
	favour.last = &vb_locker;
}

void vb_unlock_ordinarily(void)
{
	if (favour.turns == TURNS_TO_FAVOUR && favour.allowed &&
	    !pthread_setspecific(favour.on_exit, &vb_locker))
		atomic_store_explicit(&vb_process_lock.favourite, &vb_locker, memory_order_relaxed);
	if (tsan_release)
		tsan_release(&vb_process_lock);
	/* Release: the next holder sees all that this one did. */
	atomic_store_explicit(&vb_process_lock.taken, false, memory_order_release);
	/* Or a signal handler could find the lock taken by its thread, and `holds` cleared. */
	atomic_signal_fence(memory_order_seq_cst);
	vb_locker.holds = false;
}

/* Nobody may look at a thread's vb_locker once the thread is gone. */
static void retire_thread(void *locker)
{
	vb_lock_ordinarily(false);
	favour.turns = 0;
	vb_unlock_ordinarily();
}

void vb_lock_prepare(void)
{
	vb_assert_locked();
	favour.allowed = !tsan_acquire && vb_threads_can_fence() &&
			 !pthread_key_create(&favour.on_exit, retire_thread);
}

/* A thread that did not come through the fork may have been in the middle of taking it. */
void vb_lock_forget(void)
{
	vb_process_lock.waiters = 0;
	vb_process_lock.taken = vb_locker.holds;
}

void vb_enter(void)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	vb_lock();
	vb_locker.cancel_state = cancel_state;
}

void vb_leave(void)
{
	vb_assert_locked();
	vb_unlock();
	pthread_setcancelstate(vb_locker.cancel_state, NULL);
}

void vb_turn_wait(const struct vb_turn *turn)
{
	vb_assert_locked();
	for (unsigned int tries = 0; turn->owner && turn->owner != &vb_locker; tries++) {
		vb_unlock();
		back_off(tries);
		vb_lock_politely();
	}
}

bool vb_in_library(void)
{
	return vb_lock_is_mine();
}
