/*
 * One lock guards all of a process's state. Everything below src/abi runs with it held, unless
 * its comment says otherwise.
 *
 * Nobody may be cancelled while holding it. vb_enter, timers and watches switch cancellation off.
 * Posting and polling cannot afford to, so what they reach must call no cancellation point.
 */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "util/compiler.h"

struct vb_lock {
	VB_APART _Atomic(void *) owner;
	atomic_uint waiters;
};

extern struct vb_lock vb_process_lock __attribute__((visibility("hidden")));

/* Present in programs built with ThreadSanitizer, which sees our memcpy but not our atomics. */
extern void vb_tsan_acquire(void *lock) __asm__("__tsan_acquire") __attribute__((weak));
extern void vb_tsan_release(void *lock) __asm__("__tsan_release") __attribute__((weak));

void vb_lock_wait(void);
void vb_lock_give_way(void);

VB_INLINE bool vb_lock_is_mine(void)
{
	return atomic_load_explicit(&vb_process_lock.owner, memory_order_relaxed) ==
	       __builtin_thread_pointer();
}

#define vb_assert_locked() assert(vb_lock_is_mine())

VB_INLINE bool vb_try_lock(void)
{
	void *nobody = NULL;

	/* Acquire and release order each holder's changes before the next holder's reads. */
	return atomic_compare_exchange_strong_explicit(&vb_process_lock.owner, &nobody,
						       __builtin_thread_pointer(),
						       memory_order_acquire, memory_order_relaxed);
}

VB_INLINE void vb_lock(void)
{
	if (vb_unlikely(!vb_try_lock()))
		vb_lock_wait();
	if (vb_unlikely(vb_tsan_acquire))
		vb_tsan_acquire(&vb_process_lock);
}

/* For callers that spin, and would otherwise starve those who wait. */
VB_INLINE void vb_lock_politely(void)
{
	if (vb_unlikely(atomic_load_explicit(&vb_process_lock.waiters, memory_order_relaxed)))
		vb_lock_give_way();
	vb_lock();
}

VB_INLINE void vb_unlock(void)
{
	if (vb_unlikely(vb_tsan_release))
		vb_tsan_release(&vb_process_lock);
	atomic_store_explicit(&vb_process_lock.owner, NULL, memory_order_release);
}

/* The lock, with cancellation off. */
VB_API void vb_enter(void);
VB_API void vb_leave(void);
