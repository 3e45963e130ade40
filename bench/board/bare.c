/* The physical limits: the same bytes through a shared ring or a socket, with nothing checked. */
#include <errno.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "board.h"
#include "util/compiler.h"
#include "util/number.h"

#define SLOTS 1024U
#define CHUNK (32U << 10)
#define DATA (1U << 20)
#define BYTES_PER_CALL (256U << 10)

/* Each moves `count` messages of `size` bytes. */
typedef void move_messages(bool out, uint64_t count, uint64_t size);

static uint64_t messages_moved[2];

static char *next_place(bool out)
{
	return memory + place_of(messages_moved[out]++);
}

static void carry(move_messages *move, uint64_t count)
{
	if (shape.stream) {
		move(leads, count, shape.size);
		return;
	}
	while (count--) {
		move(leads, 1, shape.size);
		move(!leads, 1, is_two_sided() ? shape.size : 1);
	}
}

static struct ring {
	VB_APART _Atomic uint64_t consumed;
	VB_APART struct slot {
		_Atomic uint64_t stamp;
		char bytes[VB_CACHE_LINE - sizeof(uint64_t)];
	} slots[SLOTS];
	_Alignas(4096) char data[DATA];
} * rings;

/* A power of two of pieces fits in the ring's data. */
static uint64_t pieces_that_fit(uint64_t size)
{
	uint64_t pieces = SLOTS;

	while (pieces * MIN(size, CHUNK) > DATA)
		pieces /= 2;
	return pieces;
}

static void move_by_ring(bool out, uint64_t count, uint64_t size)
{
	static uint64_t positions[2], consumed;
	struct ring *ring = &rings[out == leads];
	const uint64_t room = pieces_that_fit(size),
		       piece = roundup(MIN(size, CHUNK), VB_CACHE_LINE);
	uint64_t at = positions[out];

	while (count--) {
		char *message = next_place(out);

		for (uint64_t done = 0; done < size; done += CHUNK, at++) {
			struct slot *slot = &ring->slots[at % SLOTS];
			char *bytes = size <= sizeof(slot->bytes)
					      ? slot->bytes
					      : ring->data + (at & (room - 1)) * piece;

			/* Each release hands the bytes over to the matching acquire. */
			if (out) {
				while (at - consumed >= room)
					consumed = atomic_load_explicit(&ring->consumed,
									memory_order_acquire);
				memcpy(bytes, message + done, MIN(size - done, CHUNK));
				atomic_store_explicit(&slot->stamp, at + 1, memory_order_release);
				continue;
			}
			while (atomic_load_explicit(&slot->stamp, memory_order_acquire) != at + 1)
				continue;
			memcpy(message + done, bytes, MIN(size - done, CHUNK));
			if (!(~at & (room / 16 - 1)))
				atomic_store_explicit(&ring->consumed, at + 1,
						      memory_order_release);
		}
	}
	positions[out] = at;
}

static void prepare_ring(void)
{
	rings = map(2 * sizeof(*rings), MAP_SHARED);
}

static void carry_by_ring(uint64_t count)
{
	carry(move_by_ring, count);
}

const struct carrier by_ring = { prepare_ring, carry_by_ring };

static int sockets[2];

static void move_all(bool out, struct iovec *pieces, size_t count)
{
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = count };

	while (message.msg_iovlen) {
		ssize_t moved = out ? sendmsg(sockets[leads], &message, MSG_DONTWAIT)
				    : recvmsg(sockets[leads], &message, MSG_DONTWAIT);

		must(moved > 0 || (moved && errno == EAGAIN));
		while (moved > 0) {
			size_t part = MIN((size_t)moved, message.msg_iov->iov_len);

			moved -= (ssize_t)part;
			message.msg_iov->iov_base = (char *)message.msg_iov->iov_base + part;
			if (!(message.msg_iov->iov_len -= part))
				message.msg_iov++, message.msg_iovlen--;
		}
	}
}

/* Up to a window of messages in each call. */
static void move_by_tcp(bool out, uint64_t count, uint64_t size)
{
	struct iovec pieces[WINDOW];

	while (count) {
		size_t batch = MIN(MIN(count, WINDOW), BYTES_PER_CALL / size ?: 1);

		for (size_t i = 0; i < batch; i++)
			pieces[i] = (struct iovec){ next_place(out), size };
		move_all(out, pieces, batch);
		count -= batch;
	}
}

static void prepare_tcp(void)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct sockaddr *name = (struct sockaddr *)&address;
	socklen_t size = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	must(!bind(listener, name, size) && !listen(listener, 1) &&
	     !getsockname(listener, name, &size));
	sockets[0] = socket(AF_INET, SOCK_STREAM, 0);
	must(!connect(sockets[0], name, size) && (sockets[1] = accept(listener, NULL, NULL)) >= 0);
	for (int i = 0; i < 2; i++)
		must(!setsockopt(sockets[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
}

static void carry_by_tcp(uint64_t count)
{
	carry(move_by_tcp, count);
}

const struct carrier by_tcp = { prepare_tcp, carry_by_tcp };
