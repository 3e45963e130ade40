/*
 * The library's descriptors, recorded so that a forked child can drop them all. The caller
 * serialises these calls with each other and with fork.
 */
#pragma once

#include <stddef.h>

/* Takes the result of a call that makes a descriptor. Returns it, or a negative errno. */
int vb_fd_own(int fd);
/* For one that somebody else will close, after vb_fd_disown. Returns zero or -ENOMEM. */
int vb_fd_borrow(int fd);
void vb_fd_disown(int fd);
/* Does nothing to a negative number. */
void vb_fd_close(int fd);
void vb_fd_close_all(void);
/* One write(2) that is no cancellation point, and leaves errno alone. */
void vb_fd_write(int fd, const void *data, size_t size);
