/* A set of descriptors that is itself readable while any of them is ready. */
#pragma once

/* Events are those of poll(2). */
int vb_poller_open(void);
int vb_poller_add(int poller, int fd, unsigned int events, void *owner);
void vb_poller_change(int poller, int fd, unsigned int events, void *owner);
void vb_poller_remove(int poller, int fd);
/* Returns the owner of one ready descriptor, each in turn, or NULL. Never blocks. */
void *vb_poller_next(int poller, unsigned int *events);
