/*
 * Preloaded into a server, this writes one line to descriptor $ANNOUNCE_FD when the server first
 * listens, by TCP, rdma_cm or rsockets. A script can then start the client without retrying.
 */
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

static void announce(void)
{
	static atomic_flag announced = ATOMIC_FLAG_INIT;
	const char *fd = getenv("ANNOUNCE_FD");

	if (fd && !atomic_flag_test_and_set(&announced))
		dprintf((int)strtol(fd, NULL, 10), "listening\n");
}

int listen(int fd, int backlog)
{
	int (*next)(int, int) = dlsym(RTLD_NEXT, "listen");
	int result = next(fd, backlog);
	struct sockaddr address = { 0 };
	socklen_t length = sizeof(address);

	/* Libraries listen on Unix sockets for purposes of their own. */
	if (!result && !getsockname(fd, &address, &length) && address.sa_family != AF_UNIX)
		announce();
	return result;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	int (*next)(struct rdma_cm_id *, int) = dlsym(RTLD_NEXT, "rdma_listen");
	int result = next(id, backlog);

	if (!result)
		announce();
	return result;
}

int rlisten(int socket, int backlog)
{
	int (*next)(int, int) = dlsym(RTLD_NEXT, "rlisten");
	int result = next(socket, backlog);

	if (!result)
		announce();
	return result;
}
