/* Verbena has no rsockets, but programs that use none still wait on descriptors with rpoll. */
#include <rdma/rsocket.h>
#include <sys/epoll.h>

#include "abi/unsupported.h"

/* Older headers lack these. */
int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

/* With no rsocket, every descriptor is an ordinary one */

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	return poll(fds, nfds, timeout);
}

int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds, struct timeval *timeout)
{
	return select(nfds, readfds, writefds, exceptfds, timeout);
}

/* The rest */

int rsocket(int domain, int type, int protocol)
{
	return vb_unsupported_minus_one();
}

int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return vb_unsupported_minus_one();
}

int rlisten(int socket, int backlog)
{
	return vb_unsupported_minus_one();
}

int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return vb_unsupported_minus_one();
}

int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return vb_unsupported_minus_one();
}

int rshutdown(int socket, int how)
{
	return vb_unsupported_minus_one();
}

int rclose(int socket)
{
	return vb_unsupported_minus_one();
}

ssize_t rrecv(int socket, void *buf, size_t len, int flags)
{
	return vb_unsupported_minus_one();
}

ssize_t rrecvfrom(int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
		  socklen_t *addrlen)
{
	return vb_unsupported_minus_one();
}

ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags)
{
	return vb_unsupported_minus_one();
}

ssize_t rsend(int socket, const void *buf, size_t len, int flags)
{
	return vb_unsupported_minus_one();
}

ssize_t rsendto(int socket, const void *buf, size_t len, int flags,
		const struct sockaddr *dest_addr, socklen_t addrlen)
{
	return vb_unsupported_minus_one();
}

ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags)
{
	return vb_unsupported_minus_one();
}

ssize_t rread(int socket, void *buf, size_t count)
{
	return vb_unsupported_minus_one();
}

ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt)
{
	return vb_unsupported_minus_one();
}

ssize_t rwrite(int socket, const void *buf, size_t count)
{
	return vb_unsupported_minus_one();
}

ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt)
{
	return vb_unsupported_minus_one();
}

int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return vb_unsupported_minus_one();
}

int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return vb_unsupported_minus_one();
}

int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen)
{
	return vb_unsupported_minus_one();
}

int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen)
{
	return vb_unsupported_minus_one();
}

int rfcntl(int socket, int cmd, ...)
{
	return vb_unsupported_minus_one();
}

off_t riomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset)
{
	return vb_unsupported_minus_one();
}

int riounmap(int socket, void *buf, size_t len)
{
	return vb_unsupported_minus_one();
}

size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags)
{
	return vb_unsupported_minus_one();
}

int repoll_create(int flags)
{
	return vb_unsupported_minus_one();
}

int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
	return vb_unsupported_minus_one();
}

int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
	return vb_unsupported_minus_one();
}
