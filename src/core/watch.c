#include "core/watch.h"

#include <stdlib.h>

#include "core/lock.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/poller.h"
#include "util/list.h"

#define HANDLERS_PER_RUN 32
#define PAUSE (10 * VB_MILLISECOND)

static int poller;

int vb_watches_open(void)
{
	poller = vb_poller_open();
	return poller;
}

int vb_watch_open(struct vb_watch *watch, int fd, unsigned int events,
		  void (*ready)(struct vb_watch *watch, unsigned int events))
{
	vb_assert_locked();
	int error = vb_poller_add(poller, fd, events, watch);

	if (error)
		vb_fd_close(fd);
	*watch = (struct vb_watch){ .fd = error ? -1 : fd, .ready = ready };
	return error;
}

void *vb_watcher_allocate(size_t size, size_t watch_at, int fd,
			  void (*ready)(struct vb_watch *watch, unsigned int events))
{
	void *watcher = fd < 0 ? NULL : calloc(1, size);

	if (!watcher)
		vb_fd_close(fd);
	else if (!vb_watch_open((void *)((char *)watcher + watch_at), fd, POLLIN, ready))
		return watcher;
	free(watcher);
	return NULL;
}

void vb_watch_change(struct vb_watch *watch, unsigned int events)
{
	vb_assert_locked();
	vb_poller_change(poller, watch->fd, events, watch);
}

static void resume(struct vb_timer *timer)
{
	vb_watch_change(vb_container_of(timer, struct vb_watch, pause), POLLIN);
}

void vb_watch_pause(struct vb_watch *watch)
{
	vb_watch_change(watch, 0);
	vb_timer_start(&watch->pause, PAUSE, resume);
}

int vb_watch_detach(struct vb_watch *watch)
{
	int fd = watch->fd;

	vb_assert_locked();
	vb_timer_stop(&watch->pause);
	vb_poller_remove(poller, fd);
	watch->fd = -1;
	return fd;
}

void vb_watch_close(struct vb_watch *watch)
{
	/* Closing alone is not enough while a child between fork and exec shares the file. */
	vb_fd_close(vb_watch_detach(watch));
}

/* One at a time, because a handler may close any other watch. */
void vb_watches_run(void)
{
	vb_assert_locked();
	for (int handled = 0; handled < HANDLERS_PER_RUN; handled++) {
		unsigned int events;
		struct vb_watch *watch = vb_poller_next(poller, &events);

		if (!watch)
			return;
		watch->ready(watch, events);
	}
}
