/* Descriptors that the engine watches. Handlers run with the lock held, outside any other work. */
#pragma once

#include <poll.h>
#include <stddef.h>

#include "core/timer.h"

struct vb_watch {
	int fd;
	void (*ready)(struct vb_watch *watch, unsigned int events);
	struct vb_timer pause;
};

/* Events are those of poll(2), and level-triggered. On failure the descriptor is closed. */
int vb_watch_open(struct vb_watch *watch, int fd, unsigned int events,
		  void (*ready)(struct vb_watch *watch, unsigned int events));
/*
 * A zeroed `type` on the heap, whose member `watch` is open for reading. NULL if `fd` is negative,
 * or if memory has run out, in which case it is closed.
 */
#define vb_watcher_create(type, fd, ready)                                                         \
	((type *)vb_watcher_allocate(sizeof(type), offsetof(type, watch), fd, ready))
void *vb_watcher_allocate(size_t size, size_t watch_at, int fd,
			  void (*ready)(struct vb_watch *watch, unsigned int events));
void vb_watch_change(struct vb_watch *watch, unsigned int events);
/* For a listener that could not accept: the caller stays queued, and would wake us without end. */
void vb_watch_pause(struct vb_watch *watch);
/* The handler is not called again. Returns the descriptor, still open. */
int vb_watch_detach(struct vb_watch *watch);
/* Closes the descriptor. The handler is not called again. */
void vb_watch_close(struct vb_watch *watch);

/* For the engine: vb_watches_open returns a descriptor that is readable while any is ready. */
int vb_watches_open(void);
void vb_watches_run(void);
