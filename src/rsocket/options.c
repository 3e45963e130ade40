/* Socket options and flags. Those that mean nothing on this transport are only remembered. */
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <string.h>

#include "rsocket/socket.h"
#include "util/number.h"

#define SMALLEST_BUFFER (4 << 10)
#define LARGEST_BUFFER (64 << 20)

#define OPTION(level, name, member)                                                                \
	{                                                                                          \
		level, name, offsetof(struct rs_options, member),                                  \
			sizeof(((struct rs_options *)0)->member)                                   \
	}

static const struct option {
	int level, name;
	size_t offset, size;
} options[] = {
	OPTION(SOL_SOCKET, SO_SNDBUF, send_buffer),
	OPTION(SOL_SOCKET, SO_RCVBUF, receive_buffer),
	OPTION(SOL_SOCKET, SO_REUSEADDR, reuse_address),
	OPTION(SOL_SOCKET, SO_KEEPALIVE, keep_alive),
	OPTION(SOL_SOCKET, SO_OOBINLINE, urgent_inline),
	OPTION(SOL_SOCKET, SO_LINGER, linger),
	OPTION(SOL_SOCKET, SO_SNDTIMEO, send_timeout),
	OPTION(SOL_SOCKET, SO_RCVTIMEO, receive_timeout),
	OPTION(IPPROTO_TCP, TCP_NODELAY, no_delay),
	OPTION(IPPROTO_TCP, TCP_MAXSEG, max_segment),
	OPTION(IPPROTO_TCP, TCP_KEEPIDLE, keep_idle),
	OPTION(IPPROTO_TCP, TCP_KEEPINTVL, keep_interval),
	OPTION(IPPROTO_TCP, TCP_KEEPCNT, keep_count),
	OPTION(IPPROTO_IPV6, IPV6_V6ONLY, ipv6_only),
	OPTION(SOL_RDMA, RDMA_SQSIZE, send_queue),
	OPTION(SOL_RDMA, RDMA_RQSIZE, receive_queue),
	OPTION(SOL_RDMA, RDMA_INLINE, inline_size),
	OPTION(SOL_RDMA, RDMA_IOMAPSIZE, mappings),
};

struct request {
	int level, name;
	void *value;
	socklen_t *size;
};

static const struct option *find_option(const struct request *request)
{
	for (size_t i = 0; i < vb_count_of(options); i++)
		if (options[i].level == request->level && options[i].name == request->name)
			return &options[i];
	return NULL;
}

static int buffer_size(int asked)
{
	return (int)vb_round_to_power_of_two(
		(uint32_t)MIN(MAX(asked, SMALLEST_BUFFER), LARGEST_BUFFER));
}

static bool is_duration(const struct timeval *time)
{
	return time->tv_sec >= 0 && (unsigned long)time->tv_usec < 1000000;
}

static ssize_t set_option(struct rs_socket *socket, void *argument)
{
	const struct request *request = argument;
	const struct option *option = find_option(request);
	struct rs_options wanted = socket->options;

	if (!option)
		return -ENOPROTOOPT;
	if (!request->value || *request->size < option->size)
		return -EINVAL;
	memcpy((char *)&wanted + option->offset, request->value, option->size);
	if (!is_duration(&wanted.send_timeout) || !is_duration(&wanted.receive_timeout))
		return -EDOM;
	wanted.send_buffer = buffer_size(wanted.send_buffer);
	wanted.receive_buffer = buffer_size(wanted.receive_buffer);
	if (socket->state == RS_NEW &&
	    (rdma_set_option(socket->id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR,
			     &wanted.reuse_address, sizeof(int)) ||
	     rdma_set_option(socket->id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &wanted.ipv6_only,
			     sizeof(int))))
		return -errno;
	socket->options = wanted;
	return 0;
}

int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen)
{
	struct request request = { level, optname, (void *)optval, &optlen };

	return (int)rs_call(socket, set_option, &request, RS_NONE);
}

/* The options that cannot be set. */
static int find_fact(struct rs_socket *socket, const struct request *request)
{
	switch (request->level == SOL_SOCKET ? request->name : 0) {
	case SO_ERROR:
		return -rs_take_error(socket);
	case SO_TYPE:
		return SOCK_STREAM;
	case SO_DOMAIN:
		return socket->family;
	case SO_PROTOCOL:
		return IPPROTO_TCP;
	case SO_ACCEPTCONN:
		return socket->state == RS_LISTENING;
	default:
		return -ENOPROTOOPT;
	}
}

static ssize_t get_option(struct rs_socket *socket, void *argument)
{
	const struct request *request = argument;
	const struct option *option = find_option(request);

	if (!request->value || !request->size)
		return -EFAULT;
	int fact = option ? 0 : find_fact(socket, request);

	if (fact < 0)
		return fact;
	*request->size = (socklen_t)MIN(*request->size, option ? option->size : sizeof(fact));
	memcpy(request->value, option ? (char *)&socket->options + option->offset : (char *)&fact,
	       *request->size);
	return 0;
}

int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen)
{
	return (int)rs_call(socket, get_option, &(struct request){ level, optname, optval, optlen },
			    RS_NONE);
}

int rfcntl(int socket, int cmd, ...)
{
	va_list rest;

	va_start(rest, cmd);
	int flags = cmd == F_SETFL ? va_arg(rest, int) : 0;

	va_end(rest);
	rs_lock();
	struct rs_socket *own = rs_find(socket);

	if (!own)
		return (int)rs_finish(-EBADF);
	switch (cmd) {
	case F_GETFL:
		return (int)rs_finish(O_RDWR | (own->nonblocking ? O_NONBLOCK : 0));
	case F_SETFL:
		own->nonblocking = flags & O_NONBLOCK;
		return (int)rs_finish(0);
	case F_GETFD:
		return (int)rs_finish(FD_CLOEXEC);
	default:
		return (int)rs_finish(cmd == F_SETFD ? 0 : -EINVAL);
	}
}
