/* This process, and writing into another. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

/* Whether other processors see the kernel's copies of successive pieces in order. */
#if defined(__x86_64__)
#define VB_PROCESS_WRITE_IS_ORDERED true
#else
#define VB_PROCESS_WRITE_IS_ORDERED false
#endif

bool vb_under_valgrind(void);
/* Names our PID namespace; zero if /proc does not show it. */
uint64_t vb_pid_namespace(void);
/* False if the process has closed itself to debuggers. */
bool vb_process_is_dumpable(void);
/* Copies as much of the command's words as fits, each ended by a zero. Returns the bytes. */
size_t vb_process_command(char *words, size_t size);
pid_t vb_thread_id(void);
/* False once the thread is stopped, asleep or gone, so cannot be within vb_process_write. */
bool vb_thread_may_be_writing(pid_t process, pid_t thread);
/* Copies piece by piece, up to the first that faults. Returns the bytes or a negative errno. */
ssize_t vb_process_write(pid_t process, const struct iovec *from, size_t from_count,
			 const struct iovec *to, size_t to_count);
