/* Waiting: a short spin, then a sleep on a pipe that whoever changes the socket writes to. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include "rsocket/socket.h"
#include "util/result.h"

#define SPIN (30 * VB_MICROSECOND)

struct sleeper {
	struct vb_list node; /* until it is woken */
	const struct rs_socket *only;
	int pipe[2];
};

static struct vb_list sleepers = VB_LIST_INIT(sleepers);

void rs_changed(struct rs_socket *socket)
{
	rs_assert_locked();
	if (socket)
		socket->changes++;
	vb_list_each(sleeper, &sleepers, struct sleeper, node)
		if ((!sleeper->only || sleeper->only == socket) &&
		    write(sleeper->pipe[1], "", 1) == 1)
			vb_list_remove(&sleeper->node);
}

void rs_sleepers_forget(void)
{
	vb_list_init(&sleepers);
}

static void get_up(void *argument)
{
	struct sleeper *sleeper = argument;

	rs_lock();
	vb_list_remove(&sleeper->node);
	close(sleeper->pipe[0]);
	close(sleeper->pipe[1]);
}

static void cancelled(void *sleeper)
{
	get_up(sleeper);
	rs_unlock();
}

/* Unlike poll, read is restarted after a signal when the program has asked for that. */
static int block(const struct rs_wait *wait, int bell, uint64_t duration)
{
	struct pollfd alone, *all = wait->others ? wait->others : &alone;
	struct timespec timeout = vb_timespec(duration);
	char ring;

	if (wait->only && duration == VB_NEVER)
		return read(bell, &ring, 1) < 0 ? -errno : 0;
	all[wait->other_count] = (struct pollfd){ bell, POLLIN, 0 };
	return ppoll(all, wait->other_count + 1, duration == VB_NEVER ? NULL : &timeout, NULL) < 0
		       ? -errno
		       : 0;
}

static int sleep_for(const struct rs_wait *wait, uint64_t duration)
{
	struct sleeper sleeper = { .only = wait->only };
	int error;

	if (pipe2(sleeper.pipe, O_CLOEXEC))
		return -errno;
	vb_list_append(&sleepers, &sleeper.node);
	rs_unlock();
	pthread_cleanup_push(cancelled, &sleeper);
	error = block(wait, sleeper.pipe[0], duration);
	pthread_cleanup_pop(false);
	get_up(&sleeper);
	return error == -EINTR && wait->uninterrupted ? 0 : error;
}

ssize_t rs_wait(struct rs_wait *wait)
{
	ssize_t result = wait->look(wait, false);

	for (uint64_t start = result == -EAGAIN ? vb_now() : 0; result == -EAGAIN;) {
		uint64_t waited = vb_now() - start;

		if (waited >= wait->timeout)
			break;
		if (waited < SPIN) {
			rs_unlock();
			rs_lock();
		} else {
			result = wait->look(wait, true);
			if (result != -EAGAIN)
				break;
			int error =
				sleep_for(wait, wait->timeout == VB_NEVER ? VB_NEVER
									  : wait->timeout - waited);

			if (error)
				return error;
		}
		result = wait->look(wait, false);
	}
	return result;
}

uint64_t rs_timeout_from(const struct timeval *time)
{
	if (time->tv_sec > INT32_MAX)
		return VB_NEVER;
	return (uint64_t)time->tv_sec * VB_SECOND + (uint64_t)time->tv_usec * VB_MICROSECOND;
}

uint64_t rs_timeout_from_ms(int milliseconds)
{
	return milliseconds < 0 ? VB_NEVER : (uint64_t)milliseconds * VB_MILLISECOND;
}

void rs_progress(struct rs_socket *socket, bool arm)
{
	struct rs_stream *stream = socket->stream;

	if (!stream)
		return;
	if (arm && !socket->armed)
		socket->armed = !ibv_req_notify_cq(stream->cq, 0);
	if (rs_stream_progress(stream))
		rs_changed(socket);
	if (stream->broken && stream->open) {
		stream->open = false;
		rdma_disconnect(socket->id);
	}
	/* Only the flush shows that the last message is in; events may overtake it. */
	if (stream->flushed && socket->state == RS_CONNECTED) {
		socket->state = RS_CLOSED;
		socket->error = stream->peer_ended ? 0 : -ECONNRESET;
		rs_changed(socket);
	}
}

short rs_readiness(const struct rs_socket *socket)
{
	const short readable = POLLIN | POLLRDNORM, writable = POLLOUT | POLLWRNORM;
	const struct rs_stream *stream = socket->stream;

	switch (socket->state) {
	case RS_LISTENING:
		vb_list_each(connection, &socket->members, struct rs_socket, waiting)
			if (connection->state != RS_CONNECTING)
				return readable;
		return 0;
	case RS_CONNECTED: {
		bool ended = stream->peer_ended || socket->reading_is_shut;

		return (ended || rs_ring_used(&stream->in) ? readable : 0) |
		       (ended ? POLLRDHUP : 0) |
		       (stream->end_is_due || rs_stream_is_writable(stream) ? writable : 0) |
		       (ended && stream->end_is_due ? POLLHUP : 0);
	}
	case RS_CLOSED:
		/* As in TCP, an orderly close by the peer alone is no hang-up. */
		return readable | writable | POLLRDHUP | (socket->error ? POLLERR : 0) |
		       (stream && stream->peer_ended && !stream->end_is_due ? 0 : POLLHUP);
	case RS_NEW:
		return writable | POLLHUP;
	default:
		return 0;
	}
}

struct persistence {
	struct rs_wait wait;
	int fd;
	uint64_t serial;
	rs_attempt *attempt;
	void *argument;
};

static ssize_t attempt_again(struct rs_wait *wait, bool arm)
{
	struct persistence *call = vb_container_of(wait, struct persistence, wait);
	struct rs_socket *socket = rs_find_again(call->fd, call->serial);

	if (!socket)
		return -EBADF;
	rs_progress(socket, arm);
	return call->attempt(socket, call->argument);
}

static uint64_t timeout_of(const struct rs_socket *socket, enum rs_patience patience)
{
	const struct timeval *limit = patience == RS_AS_FOR_SENDING
					      ? &socket->options.send_timeout
					      : &socket->options.receive_timeout;

	if (patience == RS_ENDLESS)
		return VB_NEVER;
	if (patience == RS_NONE || socket->nonblocking)
		return 0;
	return rs_timeout_from(limit) ?: VB_NEVER;
}

ssize_t rs_persist(struct rs_socket *socket, rs_attempt *attempt, void *argument,
		   enum rs_patience patience)
{
	struct persistence call = {
		.wait = { attempt_again, timeout_of(socket, patience), .only = socket },
		.fd = socket->fd,
		.serial = socket->serial,
		.attempt = attempt,
		.argument = argument,
	};
	/* Polling costs more than most attempts, and most succeed without it. */
	ssize_t result = attempt(socket, argument);

	return result == -EAGAIN ? rs_wait(&call.wait) : result;
}

ssize_t rs_finish(ssize_t result)
{
	rs_unlock();
	return result < 0 ? vb_as_minus_one((int)result) : result;
}

ssize_t rs_call(int fd, rs_attempt *attempt, void *argument, enum rs_patience patience)
{
	rs_lock();
	struct rs_socket *socket = rs_find(fd);

	if (!socket || socket->state == RS_EPOLL)
		return rs_finish(socket ? -ENOTSOCK : -EBADF);
	return rs_finish(rs_persist(socket, attempt, argument, patience));
}

int rs_take_error(struct rs_socket *socket)
{
	int error = socket->error;

	socket->error = 0;
	return error;
}
