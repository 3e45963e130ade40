/* A socket's life: making, binding, connecting and closing it. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "core/lock.h"
#include "rsocket/socket.h"
#include "util/number.h"
#include "util/result.h"

/* Only its number matters. It is of no use after an exec. */
static int give_descriptor(struct rs_socket *socket)
{
	return rs_install(socket, open("/dev/null", O_RDONLY | O_CLOEXEC));
}

int rsocket(int domain, int type, int protocol)
{
	/* librspreload sends the library's own socket() here, and falls back when we refuse. */
	if ((domain != AF_INET && domain != AF_INET6) || vb_in_library())
		return vb_as_minus_one(-EAFNOSUPPORT);
	if ((type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != SOCK_STREAM ||
	    (protocol && protocol != IPPROTO_TCP))
		return vb_as_minus_one(-EOPNOTSUPP);
	rs_lock();
	struct rs_socket *socket = rs_socket_new((sa_family_t)domain);

	if (!socket)
		return (int)rs_finish(-ENOMEM);
	socket->nonblocking = type & SOCK_NONBLOCK;
	int fd = rs_service_admit(socket) ?: give_descriptor(socket);

	if (fd < 0)
		rs_socket_free(socket);
	return (int)rs_finish(fd);
}

struct given_address {
	const struct sockaddr *address;
	socklen_t size;
};

static int read_address(const struct rs_socket *socket, const struct given_address *given,
			union vb_address *address)
{
	address->any.sa_family = socket->family;
	if (!given->address || given->size < vb_address_size(address))
		return -EINVAL;
	memcpy(address, given->address, vb_address_size(address));
	return address->any.sa_family == socket->family ? 0 : -EAFNOSUPPORT;
}

static bool is_local(union vb_address address)
{
	struct rdma_cm_id *probe;

	vb_address_set_port(&address, 0);
	if (rdma_create_id(NULL, &probe, NULL, RDMA_PS_TCP))
		return false;
	bool bound = !rdma_bind_addr(probe, &address.any);

	rdma_destroy_id(probe);
	return bound;
}

static ssize_t bind_socket(struct rs_socket *socket, void *given)
{
	union vb_address address;
	int error = socket->state == RS_NEW ? read_address(socket, given, &address) : -EINVAL;

	if (error || !rdma_bind_addr(socket->id, &address.any))
		return error;
	error = -errno;
	/* rdma_cm has one errno for a foreign address and for a clash with a wildcard. */
	return error == -EADDRNOTAVAIL && is_local(address) ? -EADDRINUSE : error;
}

int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return (int)rs_call(socket, bind_socket, &(struct given_address){ addr, addrlen }, RS_NONE);
}

static ssize_t start_listening(struct rs_socket *socket, void *unused)
{
	if (socket->state != RS_NEW)
		return socket->state == RS_LISTENING ? 0 : -EINVAL;
	if (rdma_listen(socket->id, 0))
		return -errno;
	socket->state = RS_LISTENING;
	return 0;
}

int rlisten(int socket, int backlog)
{
	return (int)rs_call(socket, start_listening, NULL, RS_NONE);
}

struct wanted_address {
	struct sockaddr *address;
	socklen_t *size;
};

/* An IPv6 socket shows IPv4 addresses mapped. */
static void show_address(const struct rs_socket *socket, const struct sockaddr *from,
			 const struct wanted_address *wanted)
{
	union vb_address address = *(const union vb_address *)(const void *)from;

	if (address.any.sa_family == AF_INET && socket->family == AF_INET6) {
		struct in6_addr mapped = { .s6_addr32 = { 0, 0, htonl(0xffff),
							  address.v4.sin_addr.s_addr } };

		address.v6 = (struct sockaddr_in6){ .sin6_port = address.v4.sin_port,
						    .sin6_addr = mapped };
	}
	address.any.sa_family = socket->family;
	if (!wanted->address || !wanted->size)
		return;
	memcpy(wanted->address, &address, MIN(*wanted->size, vb_address_size(&address)));
	*wanted->size = vb_address_size(&address);
}

static ssize_t take_connection(struct rs_socket *listener, void *wanted)
{
	if (listener->state != RS_LISTENING)
		return -EINVAL;
	vb_list_each(socket, &listener->members, struct rs_socket, waiting) {
		if (socket->state == RS_CONNECTING)
			continue;
		int fd = give_descriptor(socket);

		if (fd >= 0) {
			vb_list_remove(&socket->waiting);
			socket->listener = NULL;
			show_address(socket, rdma_get_peer_addr(socket->id), wanted);
		}
		return fd;
	}
	return -EAGAIN;
}

int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)rs_call(socket, take_connection, &(struct wanted_address){ addr, addrlen },
			    RS_AS_FOR_RECEIVING);
}

static ssize_t await_connection(struct rs_socket *socket, void *unused)
{
	return socket->state == RS_CONNECTING ? -EAGAIN : rs_take_error(socket);
}

/* As with TCP, a socket whose call has failed can call again. */
static int renew(struct rs_socket *socket)
{
	if (socket->stream)
		rs_stream_destroy(socket->stream);
	rdma_destroy_id(socket->id);
	socket->stream = NULL;
	socket->id = NULL;
	socket->armed = false;
	return rs_service_admit(socket);
}

static bool has_had_peer(const struct rs_socket *socket)
{
	return socket->stream && socket->stream->remote.size && socket->state != RS_CONNECTING;
}

static ssize_t call_peer(struct rs_socket *socket, void *given)
{
	union vb_address address;
	int error = read_address(socket, given, &address) ?: rs_take_error(socket);

	if (error || socket->state == RS_CONNECTING)
		return error ? error : -EALREADY;
	if (socket->state == RS_LISTENING || has_had_peer(socket) || !socket->id)
		return -EISCONN;
	error = socket->state == RS_CLOSED ? renew(socket) : 0;
	if (error || rdma_resolve_addr(socket->id, NULL, &address.any, RS_RESOLVE_TIMEOUT_MS))
		return error ? error : -errno;
	socket->state = RS_CONNECTING;
	/* So that the socket has its own address when this returns. */
	rs_service_run();
	ssize_t result = rs_persist(socket, await_connection, NULL, RS_AS_FOR_SENDING);

	return result == -EAGAIN ? -EINPROGRESS : result;
}

int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return (int)rs_call(socket, call_peer, &(struct given_address){ addr, addrlen }, RS_NONE);
}

static ssize_t show_own_name(struct rs_socket *socket, void *wanted)
{
	if (!socket->id)
		return -EIO;
	show_address(socket, rdma_get_local_addr(socket->id), wanted);
	return 0;
}

int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)rs_call(socket, show_own_name, &(struct wanted_address){ addr, addrlen },
			    RS_NONE);
}

static ssize_t show_peer_name(struct rs_socket *socket, void *wanted)
{
	if (!has_had_peer(socket))
		return -ENOTCONN;
	show_address(socket, rdma_get_peer_addr(socket->id), wanted);
	return 0;
}

int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)rs_call(socket, show_peer_name, &(struct wanted_address){ addr, addrlen },
			    RS_NONE);
}

static ssize_t shut(struct rs_socket *socket, void *argument)
{
	int how = *(int *)argument;

	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		return -EINVAL;
	if (!has_had_peer(socket))
		return -ENOTCONN;
	socket->reading_is_shut |= how != SHUT_WR;
	if (how != SHUT_RD)
		rs_stream_end(socket->stream);
	rs_changed(socket);
	return 0;
}

int rshutdown(int socket, int how)
{
	return (int)rs_call(socket, shut, &how, RS_NONE);
}

int rclose(int socket)
{
	rs_lock();
	struct rs_socket *own = rs_find(socket);
	uint64_t serial = own ? own->serial : 0;

	if (own)
		rs_drain(own);
	own = rs_find_again(socket, serial);
	if (!own)
		return (int)rs_finish(-EBADF);
	rs_socket_free(own);
	return (int)rs_finish(0);
}
