/* An epoll set is a real one for ordinary descriptors, and a list of rsockets beside it. */
#include <errno.h>
#include <stdlib.h>

#include "os/epoll.h"
#include "rsocket/socket.h"

struct interest {
	struct vb_list node;
	int fd;
	uint64_t serial;
	struct epoll_event wanted;
	bool reported; /* since it was added or changed */
	unsigned int changes_reported;
};

struct survey {
	struct rs_wait wait;
	int fd;
	struct epoll_event *events;
	int most;
};

int repoll_create(int flags)
{
	rs_lock();
	struct rs_socket *set = rs_socket_new(AF_UNSPEC);

	if (!set)
		return (int)rs_finish(-ENOMEM);
	set->state = RS_EPOLL;
	int fd = rs_install(set, vb_epoll_create(flags));

	if (fd < 0)
		rs_socket_free(set);
	return (int)rs_finish(fd);
}

static void drop(struct interest *interest)
{
	vb_list_remove(&interest->node);
	free(interest);
}

void rs_epoll_clear(struct rs_socket *set)
{
	vb_list_each(interest, &set->members, struct interest, node)
		drop(interest);
}

static struct rs_socket *find_set(int fd)
{
	struct rs_socket *set = rs_find(fd);

	return set && set->state == RS_EPOLL ? set : NULL;
}

static int control(struct rs_socket *set, int op, const struct rs_socket *socket,
		   const struct epoll_event *event)
{
	struct interest *found = NULL;

	if (socket->state == RS_EPOLL || op < EPOLL_CTL_ADD || op > EPOLL_CTL_MOD)
		return -EINVAL;
	if (!event && op != EPOLL_CTL_DEL)
		return -EFAULT;
	vb_list_each(interest, &set->members, struct interest, node)
		if (interest->serial == socket->serial)
			found = interest;
	if (!found == (op != EPOLL_CTL_ADD))
		return found ? -EEXIST : -ENOENT;
	if (op != EPOLL_CTL_DEL) {
		struct interest *interest = malloc(sizeof(*interest));

		if (!interest)
			return -ENOMEM;
		*interest = (struct interest){ .fd = socket->fd,
					       .serial = socket->serial,
					       .wanted = *event };
		vb_list_append(&set->members, &interest->node);
	}
	if (found)
		drop(found);
	rs_changed(NULL);
	return 0;
}

int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
	rs_lock();
	struct rs_socket *set = find_set(epfd), *socket = rs_find(fd);

	if (!set)
		return (int)rs_finish(-EBADF);
	if (socket)
		return (int)rs_finish(control(set, op, socket, event));
	return (int)rs_finish(vb_epoll_control(epfd, op, fd, event) ? -errno : 0);
}

/* The two calls give their flags the same values. */
static uint32_t news_for(struct interest *interest, struct rs_socket *socket, bool arm)
{
	uint32_t wanted = interest->wanted.events;

	if (interest->reported && (wanted & EPOLLONESHOT))
		return 0;
	rs_progress(socket, arm);
	if (interest->reported && (wanted & EPOLLET) &&
	    interest->changes_reported == socket->changes)
		return 0;
	uint32_t events = (uint32_t)rs_readiness(socket) & (wanted | EPOLLERR | EPOLLHUP);

	interest->reported |= events != 0;
	interest->changes_reported = socket->changes;
	return events;
}

static ssize_t look(struct rs_wait *wait, bool arm)
{
	struct survey *survey = vb_container_of(wait, struct survey, wait);
	struct rs_socket *set = find_set(survey->fd);
	struct vb_list served = VB_LIST_INIT(served);

	if (!set)
		return -EBADF;
	/* Ordinary descriptors get at most half of the room, or every other turn if it is one. */
	int share = (survey->most + (int)(set->changes++ % 2)) / 2;
	int count = share ? vb_epoll_ready(survey->fd, survey->events, share) : 0;

	if (count < 0)
		return -errno;
	vb_list_each(interest, &set->members, struct interest, node) {
		struct rs_socket *socket = rs_find_again(interest->fd, interest->serial);

		if (!socket) {
			drop(interest);
			continue;
		}
		uint32_t events = count < survey->most ? news_for(interest, socket, arm) : 0;

		if (!events)
			continue;
		survey->events[count++] = (struct epoll_event){ events, interest->wanted.data };
		vb_list_remove(&interest->node);
		vb_list_append(&served, &interest->node);
	}
	/* Those that were served go to the back. */
	vb_list_each(interest, &served, struct interest, node)
		vb_list_append(&set->members, &interest->node);
	if (!count && !share)
		count = vb_epoll_ready(survey->fd, survey->events, 1);
	return count > 0 ? count : -EAGAIN;
}

int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
	struct pollfd others[2] = { { epfd, POLLIN, 0 } };
	struct survey survey = {
		{ look, rs_timeout_from_ms(timeout), .others = others, .other_count = 1 },
		epfd,
		events,
		maxevents,
	};

	rs_lock();
	ssize_t count = maxevents > 0 ? rs_wait(&survey.wait) : -EINVAL;

	return (int)rs_finish(count == -EAGAIN ? 0 : count);
}
