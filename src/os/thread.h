/* Threads, and the signals that reach them. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

#include "util/compiler.h"

/* Starts a thread that takes none of the program's signals. */
VB_API int vb_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
			   void *argument);
void vb_thread_ask_for_prompt_wakeups(void);
/* Prompt wakeups come with short turns on the core. */
void vb_thread_take_short_turns(bool short_turns);
/* The core that the caller runs on. Only a hint. */
int vb_thread_core(void);
/* For a thread of ours that shares its core. Moves it, and returns true, if some core is idle. */
bool vb_thread_leave_shared_core(void);
/* Sleeps, and is no cancellation point. */
void vb_thread_nap(uint64_t duration);

static inline int vb_cancellation_off(void)
{
	int before;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before);
	return before;
}

static inline void vb_cancellation_restore(const int *before)
{
	pthread_setcancelstate(*before, NULL);
}

/* The thread cannot be cancelled for the rest of the block. */
#define VB_UNCANCELLABLE                                                                           \
	const int uncancellable __attribute__((cleanup(vb_cancellation_restore), unused)) =        \
		vb_cancellation_off()

/* Makes every running thread of this process pass a full fence, if vb_threads_can_fence said so. */
void vb_threads_fence(void);
bool vb_threads_can_fence(void);

/* Holds back this thread's signals, so that a wait that starts by spinning misses none. */
void vb_signals_hold(sigset_t *before);
/* Delivers the held signals. Returns whether one of them would have interrupted a read(2). */
bool vb_signals_release(const sigset_t *before, bool would_block);
