/* poll and select, on any mix of rsockets and ordinary descriptors. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "rsocket/socket.h"
#include "util/result.h"

#define FEW 16

struct survey {
	struct rs_wait wait;
	struct pollfd *all;
	nfds_t count;
	short (*heeded)(short asked);
};

static short heeded_by_poll(short asked)
{
	return (short)(asked | POLLERR | POLLHUP | POLLNVAL);
}

/* A hang-up counts only as readable, and an error is no exception. */
static short heeded_by_select(short asked)
{
	return (short)(asked | (asked & POLLIN ? POLLHUP : 0) |
		       (asked & (POLLIN | POLLOUT) ? POLLERR : 0) | POLLNVAL);
}

static ssize_t look(struct rs_wait *wait, bool arm)
{
	struct survey *survey = vb_container_of(wait, struct survey, wait);
	ssize_t ready = 0;

	wait->other_count = 0;
	for (struct pollfd *one = survey->all; one < survey->all + survey->count; one++) {
		struct rs_socket *socket = rs_find(one->fd);

		if (socket)
			rs_progress(socket, arm);
		else
			wait->others[wait->other_count++] = *one;
	}
	if (wait->other_count && poll(wait->others, wait->other_count, 0) < 0)
		return -errno;
	struct pollfd *other = wait->others;

	for (struct pollfd *one = survey->all; one < survey->all + survey->count; one++) {
		const struct rs_socket *socket = rs_find(one->fd);

		one->revents = (short)((socket ? rs_readiness(socket) : other->revents) &
				       survey->heeded(one->events));
		ready += one->revents != 0;
		if (socket)
			continue;
		/* A hang-up that is not heeded would cut every sleep short. */
		if (other->revents)
			other->fd = -1;
		other++;
	}
	return ready ? ready : -EAGAIN;
}

static int wait_for(struct pollfd *all, nfds_t count, uint64_t timeout, short (*heeded)(short))
{
	struct pollfd few[FEW], *many = count < FEW ? NULL : calloc(count + 1, sizeof(*many));
	struct survey survey = {
		{ look, timeout, .others = many ? many : few }, all, count, heeded
	};
	ssize_t ready;

	if (count >= FEW && !many)
		return -1;
	pthread_cleanup_push(free, many);
	rs_lock();
	ready = rs_wait(&survey.wait);
	ready = rs_finish(ready == -EAGAIN ? 0 : ready);
	pthread_cleanup_pop(true);
	return (int)ready;
}

static bool has_rsocket(const struct pollfd *all, nfds_t count)
{
	bool found = false;

	rs_lock();
	for (nfds_t i = 0; i < count && !found; i++)
		found = rs_find(all[i].fd);
	rs_unlock();
	return found;
}

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	if (!has_rsocket(fds, nfds))
		return poll(fds, nfds, timeout);
	return wait_for(fds, nfds, rs_timeout_from_ms(timeout), heeded_by_poll);
}

int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds, struct timeval *timeout)
{
	const struct {
		fd_set *set;
		short asked;
	} kinds[] = { { readfds, POLLIN }, { writefds, POLLOUT }, { exceptfds, POLLPRI } };
	struct pollfd all[FD_SETSIZE];
	nfds_t count = 0;
	int ready = 0;

	if (nfds < 0 || nfds > FD_SETSIZE ||
	    (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)))
		return vb_as_minus_one(-EINVAL);
	for (int fd = 0; fd < nfds; fd++) {
		all[count] = (struct pollfd){ .fd = fd };
		for (size_t k = 0; k < vb_count_of(kinds); k++)
			if (kinds[k].set && FD_ISSET(fd, kinds[k].set))
				all[count].events |= kinds[k].asked;
		count += all[count].events != 0;
	}
	if (wait_for(all, count, timeout ? rs_timeout_from(timeout) : VB_NEVER, heeded_by_select) <
	    0)
		return -1;
	for (const struct pollfd *one = all; one < all + count; one++) {
		if (one->revents & POLLNVAL)
			return vb_as_minus_one(-EBADF);
		for (size_t k = 0; k < vb_count_of(kinds); k++) {
			if (!kinds[k].set || !(one->events & kinds[k].asked))
				continue;
			if (one->revents & heeded_by_select(kinds[k].asked))
				ready++;
			else
				FD_CLR(one->fd, kinds[k].set);
		}
	}
	return ready;
}
