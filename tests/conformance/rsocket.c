/* rsockets behave as TCP sockets do. */
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/uio.h>

#include "harness/cm.h"

#define BULK (3 * MIB + 17)

struct sockets {
	int a, b;
};

static void close_socket(void *fd)
{
	rclose((int)(intptr_t)fd);
}

static int own(int fd)
{
	assert_true(fd > 0);
	defer(close_socket, (void *)(intptr_t)fd);
	return fd;
}

#define close_now(fd) release_now((void *)(intptr_t)(fd))
#define new_socket(flags) own(rsocket(AF_INET, SOCK_STREAM | (flags), 0))
#define set(fd, level, name, type, ...)                                                            \
	assert_ok(rsetsockopt(fd, level, name, &(type){ __VA_ARGS__ }, sizeof(type)))

static int get(int fd, int level, int name)
{
	socklen_t size = sizeof(int);
	int value;

	assert_ok(rgetsockopt(fd, level, name, &value, &size));
	return value;
}

static int listen_on(union address *address)
{
	int fd = new_socket(0);
	socklen_t size = sizeof(*address);

	*address = address_of(NULL, 0);
	assert_ok(rbind(fd, &address->any, sizeof(address->v4)));
	assert_ok(rlisten(fd, 1));
	assert_ok(rgetsockname(fd, &address->any, &size));
	return fd;
}

static int connect_to(const union address *address)
{
	int fd = new_socket(0);

	assert_ok(rconnect(fd, &address->any, sizeof(address->v4)));
	return fd;
}

static struct sockets connected(void)
{
	union address address;
	int listener = listen_on(&address), a = connect_to(&address);

	return (struct sockets){ a, own(raccept(listener, NULL, NULL)) };
}

static short events_of(int fd, short wanted, int timeout)
{
	struct pollfd one = { fd, wanted, 0 };
	int count = rpoll(&one, 1, timeout);

	assert_int_equal(count, one.revents != 0);
	return one.revents;
}

static void expect_text(int fd, const char *text, int flags)
{
	char got[64] = "";

	assert_int_equal(rrecv(fd, got, strlen(text) ?: 1, flags | MSG_WAITALL), strlen(text));
	assert_string_equal(got, text);
}

#define say(fd, text) assert_int_equal(rwrite(fd, text, strlen(text)), strlen(text))

static size_t some_size(unsigned int *seed, size_t most)
{
	size_t scale = (size_t)1 << rand_r(seed) % 19, size = (size_t)rand_r(seed) % scale + 1;

	return size < most ? size : most;
}

static void *send_bulk(void *fd)
{
	uint8_t *data = malloc(BULK);
	unsigned int seed = 1;
	ssize_t sent = 0;

	fill(data, BULK, 7);
	for (size_t at = 0; at < BULK && sent >= 0; at += (size_t)sent)
		sent = rsend(*(int *)fd, data + at, some_size(&seed, BULK - at), 0);
	rshutdown(*(int *)fd, SHUT_WR);
	free(data);
	return NULL;
}

static void receive_bulk(int fd)
{
	uint8_t *data = pages(BULK + 1);
	unsigned int seed = 2;
	size_t at = 0;

	for (ssize_t got; (got = rrecv(fd, data + at, some_size(&seed, BULK + 1 - at), 0));) {
		assert_true(got > 0);
		at += (size_t)got;
	}
	assert_int_equal(at, BULK);
	assert_filled(data, BULK, 7);
}

static const struct buffers {
	const char *name;
	int size;
} buffers[] = { { "tiny", 1 }, { "usual", 200000 }, { "large", 8 << 20 } };

static void bytes_arrive_in_order_both_ways(void **state)
{
	const struct buffers *row = *state;
	union address address;
	int listener = listen_on(&address), ends[2] = { new_socket(0) };
	pthread_t senders[2];

	set(listener, SOL_SOCKET, SO_RCVBUF, int, row->size);
	set(ends[0], SOL_SOCKET, SO_SNDBUF, int, row->size);
	assert_ok(rconnect(ends[0], &address.any, sizeof(address.v4)));
	ends[1] = own(raccept(listener, NULL, NULL));
	assert_true(get(ends[1], SOL_SOCKET, SO_RCVBUF) >= row->size);
	for (int i = 0; i < 2; i++)
		assert_ok(pthread_create(&senders[i], NULL, send_bulk, &ends[i]));
	for (int i = 0; i < 2; i++)
		receive_bulk(ends[i]);
	for (int i = 0; i < 2; i++)
		assert_ok(pthread_join(senders[i], NULL));
}

static void single_bytes_outlast_the_credits(void **state)
{
	struct sockets ends = connected();
	uint8_t sent = 0, got;

	for (int count = 0, total = 0; count < 3000; count++) {
		while (rsend(ends.a, &sent, 1, total == count ? 0 : MSG_DONTWAIT) == 1)
			sent = (uint8_t)++total;
		if (rrecv(ends.b, &got, 1, 0) != 1 || got != (uint8_t)count)
			fail();
	}
}

static void vectors_and_peeking(void **state)
{
	struct sockets ends = connected();
	char first[2], second[4];
	struct iovec out[] = { { (char *)"ab", 2 }, { NULL, 0 }, { (char *)"cdef", 4 } };
	struct iovec in[] = { { first, sizeof(first) }, { second, sizeof(second) } };
	struct msghdr message = { .msg_iov = in, .msg_iovlen = COUNT(in) };

	assert_int_equal(rwritev(ends.a, out, COUNT(out)), 6);
	expect_text(ends.b, "abcdef", MSG_PEEK);
	assert_int_equal(rrecvmsg(ends.b, &message, 0), 6);
	assert_memory_equal(second, "cdef", 4);
	assert_fails_errno(rrecv(ends.b, first, 1, MSG_DONTWAIT), EAGAIN);
	assert_fails_errno(rsend(ends.a, "x", 1, MSG_OOB), EOPNOTSUPP);
}

static void each_direction_shuts_alone(void **state)
{
	struct sockets ends = connected();

	say(ends.a, "last");
	assert_ok(rshutdown(ends.a, SHUT_WR));
	assert_fails_errno(rsend(ends.a, "x", 1, 0), EPIPE);
	expect_text(ends.b, "last", 0);
	expect_text(ends.b, "", 0);
	assert_int_equal(events_of(ends.b, POLLIN | POLLRDHUP, 0), POLLIN | POLLRDHUP);
	say(ends.b, "reply");
	close_now(ends.b);
	expect_text(ends.a, "reply", 0);
	expect_text(ends.a, "", 0);
}

static void a_close_by_the_peer_is_no_hang_up(void **state)
{
	struct sockets ends = connected();

	close_now(ends.b);
	await(events_of(ends.a, POLLIN, 0) && rsend(ends.a, "", 0, 0) < 0);
	assert_int_equal(events_of(ends.a, POLLIN, 0), POLLIN);
	assert_ok(rshutdown(ends.a, SHUT_WR));
	assert_int_equal(events_of(ends.a, POLLIN, 0), POLLIN | POLLHUP);
}

static void connecting_without_blocking(void **state)
{
	union address address, own_name, seen;
	socklen_t size = sizeof(seen);
	int listener = listen_on(&address), fd = new_socket(SOCK_NONBLOCK);

	assert_ok(rfcntl(listener, F_SETFL, O_NONBLOCK));
	assert_fails_errno(raccept(listener, NULL, NULL), EAGAIN);
	if (rconnect(fd, &address.any, sizeof(address.v4)))
		assert_int_equal(errno, EINPROGRESS);
	assert_int_equal(events_of(fd, POLLOUT, DEADLINE_MS), POLLOUT);
	assert_ok(get(fd, SOL_SOCKET, SO_ERROR));
	assert_fails_errno(rconnect(fd, &address.any, sizeof(address.v4)), EISCONN);
	assert_int_equal(events_of(listener, POLLIN, DEADLINE_MS), POLLIN);
	own(raccept(listener, &seen.any, &size));
	assert_ok(rgetsockname(fd, &own_name.any, &size));
	assert_memory_equal(&seen, &own_name, sizeof(seen.v4));
}

static void a_refused_socket_can_call_again(void **state)
{
	union address open, shut;
	int fd = new_socket(0);

	listen_on(&open);
	assert_fails_errno(rbind(fd, &open.any, sizeof(open.v4)), EADDRINUSE);
	shut = address_of("0.0.0.0", open.v4.sin_port);
	assert_fails_errno(rbind(fd, &shut.any, sizeof(shut.v4)), EADDRINUSE);
	shut = address_of("203.0.113.1", open.v4.sin_port);
	assert_fails_errno(rbind(fd, &shut.any, sizeof(shut.v4)), EADDRNOTAVAIL);
	close_now(listen_on(&shut));
	assert_fails_errno(rconnect(fd, &shut.any, sizeof(shut.v4)), ECONNREFUSED);
	assert_ok(rconnect(fd, &open.any, sizeof(open.v4)));
}

static void another_protocol_is_rejected(void **state)
{
	union address address;
	int listener = listen_on(&address);

	expect_cm(call(NULL, address.v4.sin_port, USUAL), REJECTED);
	assert_int_equal(events_of(listener, POLLIN, 0), 0);
}

static void a_full_stream_is_not_writable(void **state)
{
	struct sockets ends = connected();
	uint8_t *data = pages(BULK);
	size_t total = 0;

	while (events_of(ends.a, POLLOUT, 5 * WATCH_MS))
		total += (size_t)rsend(ends.a, data, BULK, MSG_DONTWAIT);
	assert_in_range(total, 1, get(ends.b, SOL_SOCKET, SO_RCVBUF));
	assert_int_equal(rrecv(ends.b, data, total, MSG_WAITALL), total);
	assert_int_equal(events_of(ends.a, POLLOUT, DEADLINE_MS), POLLOUT);
}

static void *say_later(void *fd)
{
	sleep_ms(WATCH_MS);
	return (void *)rwrite(*(int *)fd, "x", 1);
}

static void select_mixes_descriptors(void **state)
{
	struct sockets ends = connected();
	int pipe_ends[2];
	pthread_t thread;
	fd_set set;

	assert_ok(pipe(pipe_ends));
	for (int round = 1; round <= 2; round++) {
		FD_ZERO(&set);
		FD_SET(ends.b, &set);
		FD_SET(pipe_ends[0], &set);
		if (round == 1)
			assert_ok(pthread_create(&thread, NULL, say_later, &ends.a));
		else
			assert_int_equal(write(pipe_ends[1], "x", 1), 1);
		assert_int_equal(rselect(FD_SETSIZE, &set, NULL, NULL, NULL), round);
		assert_true(FD_ISSET(ends.b, &set));
	}
	assert_ok(pthread_join(thread, NULL));
	close(pipe_ends[0]);
	close(pipe_ends[1]);
}

static void select_takes_no_hang_up_for_an_exception(void **state)
{
	struct sockets ends = connected();
	int unconnected = own(rsocket(AF_INET, SOCK_STREAM, 0)), pipe_ends[2];
	fd_set readable, exceptional;
	pthread_t thread;

	assert_ok(pipe(pipe_ends));
	close(pipe_ends[1]);
	FD_ZERO(&readable);
	FD_SET(ends.b, &readable);
	FD_ZERO(&exceptional);
	FD_SET(unconnected, &exceptional);
	FD_SET(pipe_ends[0], &exceptional);
	assert_ok(pthread_create(&thread, NULL, say_later, &ends.a));
	int ready = rselect(FD_SETSIZE, &readable, NULL, &exceptional, NULL);

	assert_ok(pthread_join(thread, NULL));
	close(pipe_ends[0]);
	assert_int_equal(ready, 1);
	assert_true(FD_ISSET(ends.b, &readable));
}

static void epoll_has_levels_edges_and_single_shots(void **state)
{
	__typeof__(epoll_create1) *create = dlsym(RTLD_DEFAULT, "repoll_create");
	__typeof__(epoll_ctl) *control = dlsym(RTLD_DEFAULT, "repoll_ctl");
	__typeof__(epoll_wait) *wait = dlsym(RTLD_DEFAULT, "repoll_wait");
	struct sockets ends = connected();
	struct epoll_event got[4], wanted = { EPOLLIN, { .u32 = 5 } };
	int set = own(create(0)), pipe_ends[2];

	assert_ok(control(set, EPOLL_CTL_ADD, ends.b, &wanted));
	assert_fails_errno(control(set, EPOLL_CTL_ADD, ends.b, &wanted), EEXIST);
	assert_int_equal(wait(set, got, 4, WATCH_MS), 0);
	say(ends.a, "x");
	for (int i = 0; i < 2; i++)
		assert_int_equal(wait(set, got, 1, DEADLINE_MS), 1);
	assert_int_equal(got[0].data.u32, 5);

	for (int edges = 0; edges < 2; edges++) {
		wanted.events = EPOLLIN | (edges ? EPOLLET : EPOLLONESHOT);
		assert_ok(control(set, EPOLL_CTL_MOD, ends.b, &wanted));
		assert_int_equal(wait(set, got, 4, 0), 1);
		assert_int_equal(wait(set, got, 4, 0), 0);
		say(ends.a, "x");
		assert_int_equal(wait(set, got, 4, edges ? DEADLINE_MS : 5 * WATCH_MS), edges);
	}
	close_now(ends.b);
	assert_ok(pipe(pipe_ends));
	assert_ok(control(set, EPOLL_CTL_ADD, pipe_ends[1], &(struct epoll_event){ EPOLLOUT }));
	for (int i = 0; i < 2; i++)
		assert_int_equal(wait(set, got, 1, 0), 1);
	assert_int_equal(got[0].events, EPOLLOUT);
	close(pipe_ends[0]);
	close(pipe_ends[1]);
}

static void options_are_kept_and_checked(void **state)
{
	struct sockets ends = connected();
	char byte;

	set(ends.a, IPPROTO_TCP, TCP_NODELAY, int, 1);
	assert_int_equal(get(ends.a, IPPROTO_TCP, TCP_NODELAY), 1);
	assert_int_equal(get(ends.a, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
	assert_fails_errno(rsetsockopt(ends.a, SOL_SOCKET, SO_BROADCAST, &ends, 4), ENOPROTOOPT);
	assert_fails_errno(rsetsockopt(ends.a, SOL_SOCKET, SO_LINGER, &ends, 4), EINVAL);
	set(ends.a, SOL_SOCKET, SO_RCVTIMEO, struct timeval, 0, 5000);
	assert_fails_errno(rrecv(ends.a, &byte, 1, 0), EAGAIN);
	assert_fails_errno(rrecv(new_socket(0), &byte, 1, 0), ENOTCONN);
	assert_fails_errno(rrecv(STDIN_FILENO, &byte, 1, 0), EBADF);
}

static void mapped_memory_is_written_in_stream_order(void **state)
{
	struct sockets ends = connected();
	uint8_t *source = pages(BULK), *target = pages(BULK);

	fill(source, BULK, 3);
	assert_int_equal(riomap(ends.b, target, BULK, PROT_WRITE, 0, 4096), 4096);
	assert_fails_errno(riomap(ends.b, target, 2, PROT_WRITE, 0, 4095), EEXIST);
	say(ends.b, "mapped");
	expect_text(ends.a, "mapped", 0);
	assert_int_equal(riowrite(ends.a, source, BULK + 1, 4096, 0), BULK);
	say(ends.a, "written");
	expect_text(ends.b, "written", 0);
	assert_filled(target, BULK, 3);
	assert_ok(riounmap(ends.b, target, BULK));
	say(ends.b, "gone");
	expect_text(ends.a, "gone", 0);
	assert_fails_errno((ssize_t)riowrite(ends.a, source, 1, 4096, 0), EINVAL);
}

static void do_nothing(int number)
{
}

static void *receive_a_byte(void *fd)
{
	char byte;

	return (void *)(intptr_t)(rrecv(*(int *)fd, &byte, 1, 0) < 0 ? errno : 0);
}

static void a_blocked_call_yields_to_signals_cancellation_and_close(void **state)
{
	struct sockets ends = connected();
	pthread_t thread;
	void *result = NULL;

	assert_ok(sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = do_nothing }, NULL));
	assert_ok(pthread_create(&thread, NULL, receive_a_byte, &ends.b));
	await(pthread_kill(thread, SIGUSR1) || !pthread_tryjoin_np(thread, &result));
	assert_int_equal((intptr_t)result, EINTR);

	assert_ok(pthread_create(&thread, NULL, receive_a_byte, &ends.b));
	assert_ok(pthread_cancel(thread));
	assert_ok(pthread_join(thread, &result));
	assert_ptr_equal(result, PTHREAD_CANCELED);

	assert_ok(pthread_create(&thread, NULL, receive_a_byte, &ends.b));
	sleep_ms(WATCH_MS);
	close_now(ends.b);
	assert_ok(pthread_join(thread, &result));
	assert_int_equal((intptr_t)result, EBADF);
}

static void send_and_exit(struct peer *parent, const void *address)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	assert_ok(rconnect(fd, address, sizeof(struct sockaddr_in)));
	send_bulk(&fd);
	exit(0);
}

static void what_was_sent_outlives_the_sender(void **state)
{
	union address address;
	int listener = listen_on(&address);
	struct peer *child = peer_fork(send_and_exit, &address);

	receive_bulk(own(raccept(listener, NULL, NULL)));
	peer_join(child);
}

static void connect_and_stay(struct peer *parent, const void *address)
{
	say(connect_to(address), "here");
	meet(parent);
}

static void a_dead_peer_resets_the_connection(void **state)
{
	union address address;
	int listener = listen_on(&address);
	struct peer *child = peer_fork(connect_and_stay, &address);
	int fd = own(raccept(listener, NULL, NULL));
	char byte;

	expect_text(fd, "here", 0);
	peer_kill(child);
	assert_fails_errno(rrecv(fd, &byte, 1, 0), ECONNRESET);
	assert_fails_errno(rsend(fd, &byte, 1, 0), EPIPE);
}

RUN_TESTS(TABLE(bytes_arrive_in_order_both_ways, buffers), TEST(single_bytes_outlast_the_credits),
	  TEST(vectors_and_peeking), TEST(each_direction_shuts_alone),
	  TEST(a_close_by_the_peer_is_no_hang_up), TEST(connecting_without_blocking),
	  TEST(a_refused_socket_can_call_again), TEST(another_protocol_is_rejected),
	  TEST(a_full_stream_is_not_writable), TEST(select_mixes_descriptors),
	  TEST(select_takes_no_hang_up_for_an_exception),
	  TEST(epoll_has_levels_edges_and_single_shots), TEST(options_are_kept_and_checked),
	  TEST(mapped_memory_is_written_in_stream_order),
	  TEST(a_blocked_call_yields_to_signals_cancellation_and_close),
	  TEST(what_was_sent_outlives_the_sender), TEST(a_dead_peer_resets_the_connection))
