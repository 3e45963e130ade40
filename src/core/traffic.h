/*
 * Sockets that carry data. Whoever makes progress serves them, so they wake the engine only when
 * nobody does. Idle ones cost nothing.
 */
#pragma once

#include <poll.h>

#include "core/engine.h"

struct vb_traffic;

/*
 * Does a bounded amount of work, and returns whether there was any. POLLIN may be only a guess,
 * and `events` is zero for a call that vb_traffic_defer asked for. It may close any socket.
 * Polling reaches it, so it must call no cancellation point.
 */
typedef bool vb_traffic_handler(struct vb_traffic *traffic, unsigned int events, enum vb_pass pass);

struct vb_traffic {
	int fd;
	unsigned int events;
	vb_traffic_handler *ready;
	struct vb_list deferred;
	bool in_line; /* `deferred` is its place there */
};

/* Events are those of poll(2), and level-triggered. On failure the descriptor is closed. */
int vb_traffic_open(struct vb_traffic *traffic, int fd, unsigned int events,
		    vb_traffic_handler *ready);
/* The same for a descriptor that stays the caller's, who must detach it. */
int vb_traffic_borrow(struct vb_traffic *traffic, int fd, unsigned int events,
		      vb_traffic_handler *ready);
/* Costs nothing if the events stay the same. */
void vb_traffic_change(struct vb_traffic *traffic, unsigned int events);
/* The handler is not called again. Returns the descriptor, still open. */
int vb_traffic_detach(struct vb_traffic *traffic);
/* Detaches and closes. It is no cancellation point. */
void vb_traffic_close(struct vb_traffic *traffic);
/*
 * Has the handler called in the next pass, as for work that was put off to make a batch. If the
 * program has just stopped polling, that pass is up to two ticks away.
 */
void vb_traffic_defer(struct vb_traffic *traffic);
/*
 * The socket has had a long turn, and goes to the end of a line of such sockets. Each pass calls
 * the first, with POLLIN and POLLOUT as guesses. Only a thorough pass calls the others.
 */
void vb_traffic_make_way(struct vb_traffic *traffic);
/* Whether the program is polling, so that the engine will not spin on what is deferred. */
bool vb_traffic_is_polled(void);

void vb_traffic_forget(void);
