/*
 * A lock that costs nothing while one thread keeps it to itself.
 *
 * An atomic instruction costs a quarter of a small message. So the first thread to take a lock many
 * times running becomes its favourite and enters by plain stores, until another thread wants it.
 * No other thread can become the favourite later, because the two would share `inside`.
 *
 * The stack's own lock keeps that flag in each thread, which works only because a thread holds one
 * such lock, briefly. These nest, and are held through callbacks.
 */
#pragma once

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/compiler.h"

struct vb_biased_lock {
	_Atomic(const void *) favourite;
	atomic_bool inside;
	bool ordinary; /* how the holder came in */
	atomic_uint waiters;
	pthread_mutex_t mutex;
	const void *regular, *last;
	unsigned int turns;
};

/* Its address names the thread. */
extern _Thread_local bool vb_in_callback
	__attribute__((visibility("hidden"), tls_model("initial-exec")));

void vb_biased_init(struct vb_biased_lock *lock);
void vb_biased_destroy(struct vb_biased_lock *lock);
/* Fails if the lock is held or another thread waits for it. */
bool vb_biased_try_ordinarily(struct vb_biased_lock *lock);
bool vb_biased_lock_ordinarily(struct vb_biased_lock *lock, uint64_t deadline);
void vb_biased_unlock_ordinarily(struct vb_biased_lock *lock);

/* Waits a little, and longer for each try. Returns false instead once the deadline has passed. */
bool vb_back_off(unsigned int tries, uint64_t deadline);

#define vb_assert_held(lock) assert((lock)->ordinary || atomic_load(&(lock)->inside))

VB_INLINE bool vb_biased_is_favourite(const struct vb_biased_lock *lock)
{
	return atomic_load_explicit(&lock->favourite, memory_order_relaxed) == &vb_in_callback;
}

VB_INLINE bool vb_biased_enter(struct vb_biased_lock *lock)
{
	if (vb_unlikely(!vb_biased_is_favourite(lock)))
		return false;
	atomic_store_explicit(&lock->inside, true, memory_order_relaxed);
	/* The processor's half of this fence is supplied by whoever ends the favour. */
	atomic_signal_fence(memory_order_seq_cst);
	if (vb_likely(vb_biased_is_favourite(lock)))
		return true;
	atomic_store_explicit(&lock->inside, false, memory_order_release);
	return false;
}

VB_INLINE bool vb_biased_try(struct vb_biased_lock *lock)
{
	return vb_biased_enter(lock) || vb_biased_try_ordinarily(lock);
}

VB_INLINE bool vb_biased_lock_by(struct vb_biased_lock *lock, uint64_t deadline)
{
	return vb_biased_enter(lock) || vb_biased_lock_ordinarily(lock, deadline);
}

VB_INLINE void vb_biased_lock(struct vb_biased_lock *lock)
{
	vb_biased_lock_by(lock, UINT64_MAX);
}

VB_INLINE void vb_biased_unlock(struct vb_biased_lock *lock)
{
	/* Release: the next holder sees all that this one did. */
	if (vb_likely(!lock->ordinary))
		atomic_store_explicit(&lock->inside, false, memory_order_release);
	else
		vb_biased_unlock_ordinarily(lock);
}
