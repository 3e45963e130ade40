#include "os/poller.h"

#include <errno.h>
#include <poll.h>
#include <stddef.h>

#include "os/epoll.h"
#include "os/fd.h"

_Static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT && POLLHUP == EPOLLHUP &&
		       POLLERR == EPOLLERR,
	       "events pass between poll and epoll unchanged");

static int control(int poller, int operation, int fd, unsigned int events, void *owner)
{
	struct epoll_event event = { .events = events, .data.ptr = owner };

	return vb_epoll_control(poller, operation, fd, &event) ? -errno : 0;
}

int vb_poller_open(void)
{
	return vb_fd_own(vb_epoll_create(EPOLL_CLOEXEC));
}

int vb_poller_add(int poller, int fd, unsigned int events, void *owner)
{
	return control(poller, EPOLL_CTL_ADD, fd, events, owner);
}

void vb_poller_change(int poller, int fd, unsigned int events, void *owner)
{
	control(poller, EPOLL_CTL_MOD, fd, events, owner);
}

void vb_poller_remove(int poller, int fd)
{
	control(poller, EPOLL_CTL_DEL, fd, 0, NULL);
}

void *vb_poller_next(int poller, unsigned int *events)
{
	struct epoll_event event;

	if (vb_epoll_ready(poller, &event, 1) != 1)
		return NULL;
	*events = event.events;
	return event.data.ptr;
}

int vb_poller_batch(int poller, struct vb_ready ready[VB_POLLER_BATCH])
{
	struct epoll_event events[VB_POLLER_BATCH];
	int count = vb_epoll_ready(poller, events, VB_POLLER_BATCH);

	for (int i = 0; i < count; i++)
		ready[i] = (struct vb_ready){ events[i].data.ptr, events[i].events };
	return count < 0 ? 0 : count;
}
