#include "cq/lock.h"

#include <sched.h>

#include "os/clock.h"
#include "os/thread.h"
#include "util/number.h"

#define SPINS 32
/* Some 50 us on an idle core, which is what the shortest sleep takes. */
#define YIELDS 200
/* Enough to pay for the system call that ends a favour. */
#define TURNS_TO_FAVOUR 2048

_Thread_local bool vb_in_callback;

static bool favour_allowed;

static void decide_on_favour(void)
{
#ifndef __SANITIZE_THREAD__
	/* A program's ThreadSanitizer sees our mutexes but not our atomics. */
	extern void tsan_init(void) __asm__("__tsan_init") __attribute__((weak));

	if (tsan_init)
		return;
#endif
	favour_allowed = vb_threads_can_fence();
}

void vb_biased_init(struct vb_biased_lock *lock)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, decide_on_favour);
	*lock = (struct vb_biased_lock){ .mutex = PTHREAD_MUTEX_INITIALIZER };
}

void vb_biased_destroy(struct vb_biased_lock *lock)
{
	pthread_mutex_destroy(&lock->mutex);
}

bool vb_back_off(unsigned int tries, uint64_t deadline)
{
	if (deadline != VB_NEVER && vb_now() >= deadline)
		return false;
	if (tries < SPINS)
		vb_cpu_relax();
	else if (tries < SPINS + YIELDS)
		sched_yield();
	else
		vb_thread_nap(
			MIN(10 * VB_MICROSECOND * (tries - SPINS - YIELDS + 1), VB_MILLISECOND));
	return true;
}

/* With the mutex held. Keeps it, and returns true, if the favourite is out. */
static bool displace_favourite(struct vb_biased_lock *lock)
{
	const void *self = &vb_in_callback;

	if (atomic_load_explicit(&lock->favourite, memory_order_relaxed)) {
		atomic_store_explicit(&lock->favourite, NULL, memory_order_relaxed);
		/* Either the favourite sees that it is one no longer, or we see it inside. */
		vb_threads_fence();
	}
	if (atomic_load_explicit(&lock->inside, memory_order_acquire)) {
		pthread_mutex_unlock(&lock->mutex);
		return false;
	}
	lock->ordinary = true;
	lock->turns = lock->last == self ? lock->turns + 1 : 0;
	lock->last = self;
	return true;
}

static bool take(struct vb_biased_lock *lock)
{
	return !pthread_mutex_trylock(&lock->mutex) && displace_favourite(lock);
}

static bool wanted(const struct vb_biased_lock *lock)
{
	return atomic_load_explicit(&lock->waiters, memory_order_relaxed);
}

bool vb_biased_try_ordinarily(struct vb_biased_lock *lock)
{
	return !wanted(lock) && take(lock);
}

bool vb_biased_lock_ordinarily(struct vb_biased_lock *lock, uint64_t deadline)
{
	bool taken;

	/* A thread that comes straight back would otherwise starve those who wait. */
	for (unsigned int tries = 0; wanted(lock) && tries <= SPINS + YIELDS; tries++)
		vb_back_off(tries, deadline);
	if (take(lock))
		return true;
	atomic_fetch_add_explicit(&lock->waiters, 1, memory_order_relaxed);
	for (unsigned int tries = 0; !(taken = take(lock)) && vb_back_off(tries, deadline);)
		tries++;
	atomic_fetch_sub_explicit(&lock->waiters, 1, memory_order_relaxed);
	return taken;
}

void vb_biased_unlock_ordinarily(struct vb_biased_lock *lock)
{
	if (lock->turns >= TURNS_TO_FAVOUR && favour_allowed && !wanted(lock) &&
	    (!lock->regular || lock->regular == lock->last)) {
		lock->regular = lock->last;
		atomic_store_explicit(&lock->favourite, lock->regular, memory_order_relaxed);
	}
	lock->ordinary = false;
	pthread_mutex_unlock(&lock->mutex);
}
