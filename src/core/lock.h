/*
 * One lock guards all of a process's state. Everything below src/abi runs with it held, unless
 * its comment says otherwise.
 *
 * Nobody may be cancelled while holding it. vb_enter, timers and watches switch cancellation off.
 * Posting and polling cannot afford to, so what they reach must call no cancellation point.
 *
 * An atomic instruction costs a quarter of a small message. So a thread that keeps taking the
 * lock becomes its favourite and enters by plain stores, until another thread wants it.
 */
#pragma once

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "util/compiler.h"

struct vb_locker {
	atomic_bool inside; /* as the favourite */
	bool holds;	    /* in the ordinary way */
	int cancel_state;
};

struct vb_lock {
	VB_APART _Atomic(struct vb_locker *) favourite;
	atomic_bool taken;
	atomic_uint waiters;
};

extern struct vb_lock vb_process_lock __attribute__((visibility("hidden")));
extern _Thread_local struct vb_locker vb_locker
	__attribute__((visibility("hidden"), tls_model("initial-exec")));

/* Lets the lock have favourites. It is quickest before the process has a second thread. */
void vb_lock_prepare(void);
void vb_lock_forget(void);
void vb_lock_ordinarily(bool politely);
void vb_unlock_ordinarily(void);
VB_COLD _Noreturn void vb_lock_reentered(void);

VB_INLINE bool vb_lock_is_mine(void)
{
	return atomic_load_explicit(&vb_locker.inside, memory_order_relaxed) || vb_locker.holds;
}

#define vb_assert_locked() assert(vb_lock_is_mine())

VB_INLINE bool vb_lock_as_favourite(void)
{
	if (vb_unlikely(vb_lock_is_mine()))
		vb_lock_reentered();
	atomic_store_explicit(&vb_locker.inside, true, memory_order_relaxed);
	/* The processor's half of this fence is supplied by whoever ends the favour. */
	atomic_signal_fence(memory_order_seq_cst);
	/* Acquire: nothing that the lock guards is read before this. */
	if (vb_likely(atomic_load_explicit(&vb_process_lock.favourite, memory_order_acquire) ==
		      &vb_locker))
		return true;
	/* Release: whoever ends the favour may see only this store, and needs our last turn. */
	atomic_store_explicit(&vb_locker.inside, false, memory_order_release);
	return false;
}

VB_INLINE void vb_lock(void)
{
	if (!vb_lock_as_favourite())
		vb_lock_ordinarily(false);
}

/* For callers that spin, and would otherwise starve those who wait. */
VB_INLINE void vb_lock_politely(void)
{
	if (!vb_lock_as_favourite())
		vb_lock_ordinarily(true);
}

VB_INLINE void vb_unlock(void)
{
	/* Release: the next holder sees all that this one did. */
	if (vb_likely(!vb_locker.holds))
		atomic_store_explicit(&vb_locker.inside, false, memory_order_release);
	else
		vb_unlock_ordinarily();
}

/* The lock, with cancellation off. */
VB_API void vb_enter(void);
VB_API void vb_leave(void);
/* vb_lock_is_mine, for the other libraries. */
VB_API bool vb_in_library(void);

/* A stretch of several calls that is one thread's alone, though it drops the lock between them. */
struct vb_turn {
	const struct vb_locker *owner;
};

VB_COLD void vb_turn_wait(const struct vb_turn *turn);

/* Drops the lock for as long as another thread has the turn. */
VB_INLINE void vb_turn_await(const struct vb_turn *turn)
{
	if (vb_unlikely(turn->owner))
		vb_turn_wait(turn);
}

VB_INLINE void vb_turn_take(struct vb_turn *turn)
{
	vb_turn_await(turn);
	turn->owner = &vb_locker;
}

VB_INLINE void vb_turn_give(struct vb_turn *turn)
{
	turn->owner = NULL;
}
