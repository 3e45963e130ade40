/* What this process's threads are doing, as /proc shows it. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * Counts the threads that could still act by themselves: all but the caller, those that wait for
 * another thread with no timeout, and those that `is_excused`. Gives -1 if it cannot tell.
 */
int vb_threads_at_large(bool (*is_excused)(pid_t thread));
/* All threads, whatever they do. */
int vb_threads_count(void);
bool vb_thread_exists(pid_t thread);
