/* A set of descriptors that is itself readable while any of them is ready. */
#pragma once

#define VB_POLLER_BATCH 32

struct vb_ready {
	void *owner;
	unsigned int events;
};

/* Events are those of poll(2). */
int vb_poller_open(void);
int vb_poller_add(int poller, int fd, unsigned int events, void *owner);
void vb_poller_change(int poller, int fd, unsigned int events, void *owner);
void vb_poller_remove(int poller, int fd);
/* Returns the owner of one ready descriptor, each in turn, or NULL. Never blocks. */
void *vb_poller_next(int poller, unsigned int *events);
/* Returns how many it listed. Never blocks, and is no cancellation point. */
int vb_poller_batch(int poller, struct vb_ready ready[VB_POLLER_BATCH]);
