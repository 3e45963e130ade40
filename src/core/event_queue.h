/* A queue of events behind a descriptor that is readable while the queue has any. */
#pragma once

#include "core/engine.h"
#include "util/list.h"

struct vb_event_queue {
	struct vb_list events;
	struct vb_list node; /* among those that are open */
	uint64_t serial;
	int fd;
	bool rung;
	unsigned int spinners;
	struct vb_spin spin;
	/* Above zero while the program is known to wait here rather than in its own poll. */
	unsigned int waits_here;
};

int vb_event_queue_open(struct vb_event_queue *queue);
void vb_event_queue_close(struct vb_event_queue *queue);
/* Whether the program has left O_NONBLOCK off. */
bool vb_event_queue_blocks(const struct vb_event_queue *queue);
void vb_event_queue_push(struct vb_event_queue *queue, struct vb_list *event);
/* Does nothing to an event that is not queued. */
void vb_event_queue_remove(struct vb_event_queue *queue, struct vb_list *event);
/*
 * Waits for an event as read(2) would, and leaves it first in the queue for the caller to remove.
 * Call it between vb_enter and vb_leave; it leaves while blocked, and may be cancelled then.
 */
int vb_event_queue_wait(struct vb_event_queue *queue);
