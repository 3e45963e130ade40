/*
 * Non-blocking sockets that carry whole messages and descriptors between one user's processes.
 * A name is a file in `folder`; with no folder it is abstract, and vanishes with its socket.
 * Each call returns a negative errno on failure.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define VB_LOCAL_MAX_FDS 3

struct vb_folder {
	const char *path;
	int fd;
};

int vb_local_listen(const struct vb_folder *folder, const char *name);
/* Both give -EACCES if the other end is another user's. Connecting needs no help from it. */
int vb_local_connect(const struct vb_folder *folder, const char *name);
int vb_local_accept(int listener);
/* Whether a live socket has this name. Its owner notices nothing. */
bool vb_local_name_is_live(const struct vb_folder *folder, const char *name);
/* Reports the rest of each abstract name that has this start and a listener, whoever's it is. */
int vb_local_list(const char *start, void (*found)(const char *rest, void *context), void *context);
/* The other end's process, as our PID namespace numbers it; zero if it cannot. */
pid_t vb_local_peer(int socket);
bool vb_local_hung_up(int socket);

int vb_local_send(int socket, const void *message, size_t size, const int *fds, size_t fd_count);
/* Returns the size, zero at the end. Unless it is NULL, `fds` is filled, with -1 where none came.
 */
ssize_t vb_local_receive(int socket, void *message, size_t size, int fds[VB_LOCAL_MAX_FDS]);
