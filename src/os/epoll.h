/* epoll by system call, since librspreload takes over libc's functions for every caller. */
#pragma once

#include <stddef.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

static inline int vb_epoll_create(int flags)
{
	return (int)syscall(SYS_epoll_create1, flags);
}

static inline int vb_epoll_control(int set, int operation, int fd, struct epoll_event *event)
{
	return (int)syscall(SYS_epoll_ctl, set, operation, fd, event);
}

/* Never waits, and is no cancellation point. */
static inline int vb_epoll_ready(int set, struct epoll_event *events, int most)
{
	return (int)syscall(SYS_epoll_pwait, set, events, most, 0, NULL, 0);
}
