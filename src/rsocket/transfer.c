/* Sending and receiving, and writing into memory that the peer has mapped. */
#include <errno.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "rsocket/socket.h"
#include "util/number.h"
#include "util/result.h"

#define KNOWN_FLAGS                                                                                \
	(MSG_DONTWAIT | MSG_PEEK | MSG_WAITALL | MSG_NOSIGNAL | MSG_MORE | MSG_CMSG_CLOEXEC)

struct transfer {
	const struct iovec *parts;
	size_t part_count;
	size_t within; /* the first part */
	size_t done;
	int flags;
	bool mapped;
	uint64_t offset;
};

/* Returns false at the end. */
static bool next_part(struct transfer *transfer, struct iovec *rest)
{
	for (; transfer->part_count;
	     transfer->parts++, transfer->part_count--, transfer->within = 0) {
		if (transfer->within < transfer->parts->iov_len) {
			rest->iov_base = (char *)transfer->parts->iov_base + transfer->within;
			rest->iov_len = transfer->parts->iov_len - transfer->within;
			return true;
		}
	}
	return false;
}

static void count(struct transfer *transfer, size_t size)
{
	transfer->within += size;
	transfer->done += size;
}

static int check_sendable(const struct rs_socket *socket)
{
	if (socket->state == RS_CONNECTED)
		return socket->stream->end_is_due ? -EPIPE : 0;
	if (socket->state == RS_CLOSED)
		return socket->error ?: -EPIPE;
	return socket->state == RS_CONNECTING ? -EAGAIN : -ENOTCONN;
}

static ssize_t send_some(struct rs_socket *socket, void *argument)
{
	struct transfer *transfer = argument;
	int error = check_sendable(socket);
	struct iovec rest;

	if (error)
		return socket->error && !transfer->done ? rs_take_error(socket) : error;
	while (next_part(transfer, &rest)) {
		ssize_t sent =
			transfer->mapped
				? rs_stream_write_mapped(socket->stream, rest.iov_base,
							 rest.iov_len,
							 transfer->offset + transfer->done)
				: rs_stream_send(socket->stream, rest.iov_base, rest.iov_len);

		if (sent < 0)
			return sent;
		count(transfer, (size_t)sent);
	}
	return 0;
}

static ssize_t receive_some(struct rs_socket *socket, void *argument)
{
	struct transfer *transfer = argument;
	struct rs_stream *stream = socket->stream;
	bool peeking = transfer->flags & MSG_PEEK;
	struct iovec rest;

	if (socket->state != RS_CONNECTED && socket->state != RS_CLOSED)
		return socket->state == RS_CONNECTING ? -EAGAIN : -ENOTCONN;
	while (next_part(transfer, &rest)) {
		size_t size = stream ? rs_stream_peek(stream, rest.iov_base, rest.iov_len,
						      peeking ? transfer->done : 0)
				     : 0;

		if (size) {
			count(transfer, size);
			if (!peeking)
				rs_stream_consume(stream, size);
		} else if (!stream || socket->state == RS_CLOSED) {
			return transfer->done ? 0 : rs_take_error(socket);
		} else {
			bool enough = transfer->done && !(transfer->flags & MSG_WAITALL);

			return enough || stream->peer_ended || socket->reading_is_shut ? 0
										       : -EAGAIN;
		}
	}
	return 0;
}

/* Bytes that have moved count for more than the error that stopped the rest. */
static ssize_t carry_out(int fd, rs_attempt *attempt, struct transfer transfer)
{
	enum rs_patience patience = attempt == send_some ? RS_AS_FOR_SENDING : RS_AS_FOR_RECEIVING;

	if (transfer.flags & ~KNOWN_FLAGS)
		return vb_as_minus_one(-EOPNOTSUPP);
	if (transfer.part_count > IOV_MAX)
		return vb_as_minus_one(-EINVAL);
	ssize_t result =
		rs_call(fd, attempt, &transfer, transfer.flags & MSG_DONTWAIT ? RS_NONE : patience);

	return transfer.done ? (ssize_t)transfer.done : result;
}

#define PARTS(vector, length, with)                                                                \
	((struct transfer){ .parts = (vector), .part_count = (size_t)(length), .flags = (with) })
#define WHOLE(data, size, with) PARTS((&(struct iovec){ (void *)(data), (size) }), 1, with)

ssize_t rsend(int socket, const void *buf, size_t len, int flags)
{
	return carry_out(socket, send_some, WHOLE(buf, len, flags));
}

ssize_t rsendto(int socket, const void *buf, size_t len, int flags,
		const struct sockaddr *dest_addr, socklen_t addrlen)
{
	return rsend(socket, buf, len, flags);
}

ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags)
{
	if (msg->msg_controllen)
		return vb_as_minus_one(-EOPNOTSUPP);
	return carry_out(socket, send_some, PARTS(msg->msg_iov, msg->msg_iovlen, flags));
}

ssize_t rwrite(int socket, const void *buf, size_t count)
{
	return rsend(socket, buf, count, 0);
}

ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt)
{
	return carry_out(socket, send_some, PARTS(iov, iovcnt, 0));
}

ssize_t rrecv(int socket, void *buf, size_t len, int flags)
{
	return carry_out(socket, receive_some, WHOLE(buf, len, flags));
}

ssize_t rrecvfrom(int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
		  socklen_t *addrlen)
{
	if (src_addr && addrlen)
		*addrlen = 0;
	return rrecv(socket, buf, len, flags);
}

ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags)
{
	msg->msg_namelen = 0;
	msg->msg_controllen = 0;
	msg->msg_flags = 0;
	return carry_out(socket, receive_some, PARTS(msg->msg_iov, msg->msg_iovlen, flags));
}

ssize_t rread(int socket, void *buf, size_t count)
{
	return rrecv(socket, buf, count, 0);
}

ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt)
{
	return carry_out(socket, receive_some, PARTS(iov, iovcnt, 0));
}

size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags)
{
	struct transfer transfer = WHOLE(buf, count, flags);

	transfer.mapped = true;
	transfer.offset = (uint64_t)offset;
	return (size_t)carry_out(socket, send_some, transfer);
}

struct map_request {
	struct rs_mapping mapping;
	bool writable;
};

static ssize_t map(struct rs_socket *socket, void *argument)
{
	const struct map_request *request = argument;
	struct rs_mapping mapping = request->mapping;
	int error = check_sendable(socket);

	if (error)
		return error;
	struct rs_mappings *ours = &socket->stream->ours;

	if (ours->count == RS_MAPPINGS)
		return -ENOMEM;
	for (unsigned int i = 0; i < ours->count && request->writable; i++)
		if (ours->all[i].mr && ours->all[i].offset < mapping.offset + mapping.length &&
		    mapping.offset < ours->all[i].offset + ours->all[i].length)
			return -EEXIST;
	if (request->writable) {
		mapping.mr = ibv_reg_mr(socket->id->pd, (void *)(uintptr_t)mapping.address,
					mapping.length,
					IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
		if (!mapping.mr)
			return -errno;
		mapping.rkey = mapping.mr->rkey;
		error = rs_stream_announce(socket->stream, &mapping);
	}
	if (error)
		ibv_dereg_mr(mapping.mr);
	else
		ours->all[ours->count++] = mapping;
	return error;
}

off_t riomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset)
{
	struct map_request request = {
		{ .offset = offset == -1 ? (uintptr_t)buf : (uint64_t)offset,
		  .length = len,
		  .address = (uintptr_t)buf },
		prot == PROT_WRITE,
	};

	if ((prot & ~PROT_WRITE) || !len || offset < -1 || len > INT64_MAX - request.mapping.offset)
		return vb_as_minus_one(-EINVAL);
	return rs_call(socket, map, &request, RS_ENDLESS) ?: (off_t)request.mapping.offset;
}

static ssize_t unmap(struct rs_socket *socket, void *argument)
{
	const struct iovec *buffer = argument;
	struct rs_mappings *ours = socket->stream ? &socket->stream->ours : NULL;

	for (unsigned int i = 0; ours && i < ours->count; i++) {
		struct rs_mapping *mapping = &ours->all[i], gone = { .offset = mapping->offset };

		if (mapping->address != (uintptr_t)buffer->iov_base ||
		    mapping->length != buffer->iov_len)
			continue;
		if (mapping->mr && socket->state == RS_CONNECTED &&
		    rs_stream_announce(socket->stream, &gone))
			return -EAGAIN;
		if (mapping->mr)
			ibv_dereg_mr(mapping->mr);
		*mapping = ours->all[--ours->count];
		return 0;
	}
	return -EINVAL;
}

int riounmap(int socket, void *buf, size_t len)
{
	return (int)rs_call(socket, unmap, &(struct iovec){ buf, len }, RS_ENDLESS);
}
