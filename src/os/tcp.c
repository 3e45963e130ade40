#include "os/tcp.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/fd.h"

/* A host that answers no probe is given up after half a minute. */
#define IDLE_SECONDS 15
#define PROBE_SECONDS 5
#define PROBES 3

static void set(int socket, int level, int name, int value)
{
	setsockopt(socket, level, name, &value, sizeof(value));
}

static ssize_t result_of(long result)
{
	return result < 0 ? -errno : result;
}

int vb_tcp_bind(const struct sockaddr *address, socklen_t size, enum vb_tcp_sharing sharing,
		bool ipv6_only)
{
	int fd = vb_fd_own(
		socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

	if (fd < 0)
		return fd;
	if (address->sa_family == AF_INET6)
		set(fd, IPPROTO_IPV6, IPV6_V6ONLY, ipv6_only);
	/* Without SO_REUSEADDR, if that will do, the socket keeps later ones off its port. */
	set(fd, SOL_SOCKET, SO_REUSEADDR, sharing == VB_TCP_WITH_BINDERS);
	int error = (int)result_of(bind(fd, address, size));

	if (error == -EADDRINUSE && sharing == VB_TCP_WITH_CONNECTIONS) {
		set(fd, SOL_SOCKET, SO_REUSEADDR, true);
		error = (int)result_of(bind(fd, address, size));
	}
	if (error)
		vb_fd_close(fd);
	return error ? error : fd;
}

/* Connections take SO_REUSEADDR from their socket, and so leave the port free when they end. */
int vb_tcp_listen(int socket)
{
	set(socket, SOL_SOCKET, SO_REUSEADDR, true);
	return (int)result_of(listen(socket, SOMAXCONN));
}

int vb_tcp_connect(int socket, const struct sockaddr *address, socklen_t size)
{
	set(socket, SOL_SOCKET, SO_REUSEADDR, true);
	return connect(socket, address, size) && errno != EINPROGRESS ? -errno : 0;
}

int vb_tcp_accept(int listener, struct sockaddr_storage *local, struct sockaddr_storage *remote)
{
	socklen_t local_size = sizeof(*local), remote_size = sizeof(*remote);
	int fd = vb_fd_own(accept4(listener, (struct sockaddr *)remote, &remote_size,
				   SOCK_NONBLOCK | SOCK_CLOEXEC));

	if (fd >= 0)
		getsockname(fd, (struct sockaddr *)local, &local_size);
	return fd;
}

int vb_tcp_connected_from(int socket, struct sockaddr_storage *local)
{
	struct tcp_info info = { 0 };
	socklen_t info_size = sizeof(info), size = sizeof(*local);

	getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &info_size);
	if (info.tcpi_state == TCP_SYN_SENT || info.tcpi_state == TCP_CLOSE)
		return info.tcpi_state == TCP_CLOSE ? -ENOTCONN : -EAGAIN;
	return (int)result_of(getsockname(socket, (struct sockaddr *)local, &size));
}

void vb_tcp_tune(int socket, uint8_t tos, bool within_host)
{
	set(socket, IPPROTO_TCP, TCP_NODELAY, true);
	set(socket, SOL_SOCKET, SO_KEEPALIVE, true);
	set(socket, IPPROTO_TCP, TCP_KEEPIDLE, IDLE_SECONDS);
	set(socket, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_SECONDS);
	set(socket, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
	/* Loopback has no congestion, and an algorithm that paces would only slow it. */
	if (within_host)
		setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
	/* An IPv6 socket may carry either version. */
	set(socket, IPPROTO_IP, IP_TOS, tos);
	set(socket, IPPROTO_IPV6, IPV6_TCLASS, tos);
}

uint32_t vb_tcp_segment_size(int socket)
{
	int segment_size = 0;
	socklen_t size = sizeof(segment_size);

	getsockopt(socket, IPPROTO_TCP, TCP_MAXSEG, &segment_size, &size);
	return (uint32_t)segment_size;
}

static uint32_t queued(int socket, unsigned long request)
{
	int bytes = 0;

	ioctl(socket, request, &bytes);
	return (uint32_t)bytes;
}

uint32_t vb_tcp_unacknowledged(int socket)
{
	return queued(socket, SIOCOUTQ);
}

uint32_t vb_tcp_unsent(int socket)
{
	return queued(socket, SIOCOUTQNSD);
}

/* Linux wakes a writer below half of the mark. */
void vb_tcp_limit_unsent(int socket, uint32_t bytes)
{
	set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, (int)(2 * bytes + 1));
}

void vb_tcp_unlimit_unsent(int socket)
{
	set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0);
}

ssize_t vb_tcp_send(int socket, const struct iovec *pieces, size_t count)
{
	struct msghdr message = { .msg_iov = (struct iovec *)(uintptr_t)pieces,
				  .msg_iovlen = count };

	if (count == 1)
		return result_of(syscall(SYS_sendto, socket, pieces->iov_base, pieces->iov_len,
					 MSG_NOSIGNAL, NULL, 0));
	return result_of(syscall(SYS_sendmsg, socket, &message, MSG_NOSIGNAL));
}

ssize_t vb_tcp_receive(int socket, void *to, size_t size)
{
	return result_of(syscall(SYS_recvfrom, socket, to, size, 0, NULL, NULL));
}

bool vb_tcp_discard(int socket)
{
	/* MSG_TRUNC writes nothing, but valgrind wants memory all the same. */
	static char nowhere[1 << 18];
	ssize_t size = result_of(
		syscall(SYS_recvfrom, socket, nowhere, sizeof(nowhere), MSG_TRUNC, NULL, NULL));

	return size > 0 || size == -EAGAIN;
}

void vb_tcp_stop_sending(int socket)
{
	shutdown(socket, SHUT_WR);
}

void vb_tcp_stop_receiving(int socket)
{
	shutdown(socket, SHUT_RD);
}
