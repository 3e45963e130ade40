/*
 * rsockets: stream sockets on the public calls of libibverbs and librdmacm.
 *
 * One mutex guards them all, and is taken before the library's lock. Callers do their own work. A
 * service thread takes events: it makes connections, and wakes the callers that sleep.
 */
#pragma once

#include <poll.h>
#include <rdma/rsocket.h>
#include <sys/epoll.h>

#include "cm/address.h"
#include "os/clock.h"
#include "rsocket/stream.h"
#include "util/list.h"

/* Older headers lack these. */
int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

#define RS_RESOLVE_TIMEOUT_MS 2000

enum rs_state {
	RS_NEW,
	RS_LISTENING,
	RS_CONNECTING,
	RS_CONNECTED,
	RS_CLOSED, /* what has arrived can still be read */
	RS_EPOLL,
};

/* A connection inherits its listener's. */
struct rs_options {
	int send_buffer, receive_buffer;
	int reuse_address, ipv6_only, keep_alive, keep_idle, keep_interval, keep_count;
	int no_delay, max_segment, urgent_inline, send_queue, receive_queue, inline_size, mappings;
	struct linger linger;
	struct timeval send_timeout, receive_timeout;
};

struct rs_socket {
	int fd;		 /* negative until it is accepted */
	uint64_t serial; /* tells it from a later socket with the same descriptor */
	enum rs_state state;
	sa_family_t family;
	int error; /* a negative errno, which is reported once */
	bool nonblocking, reading_is_shut, armed;
	unsigned int changes;
	struct rs_options options;
	struct rdma_cm_id *id;
	struct rs_stream *stream;

	struct vb_list members; /* a listener's connections, or an epoll set's interests */
	struct vb_list waiting; /* among its listener's */
	struct rs_socket *listener;
};

/* table.c: the mutex, and sockets by descriptor. All else runs with the mutex held. */

void rs_lock(void);
void rs_unlock(void);
void rs_assert_locked(void);
struct rs_socket *rs_socket_new(sa_family_t family);
/* Takes the result of a call that makes a descriptor. Returns it, or a negative errno. */
int rs_install(struct rs_socket *socket, int fd);
/* Gives NULL for an ordinary descriptor. */
struct rs_socket *rs_find(int fd);
/* Gives NULL if the socket was closed while the mutex was not held. */
struct rs_socket *rs_find_again(int fd, uint64_t serial);
void rs_socket_free(struct rs_socket *socket);
/* Waits for what was sent to arrive, but not for long. May drop the mutex. */
void rs_drain(struct rs_socket *socket);

/* wait.c */

struct rs_wait {
	/* Gives -EAGAIN to go on waiting. Before a sleep it must arm the sockets that it needs. */
	ssize_t (*look)(struct rs_wait *wait, bool arm);
	uint64_t timeout;
	const struct rs_socket *only; /* whose changes matter, or NULL for all */
	struct pollfd *others;	      /* ordinary descriptors, with room for one more */
	nfds_t other_count;
	bool uninterrupted;
};

/* Looks until it has a result, which is -EAGAIN once the time is up. May drop the mutex. */
ssize_t rs_wait(struct rs_wait *wait);
uint64_t rs_timeout_from(const struct timeval *time);
/* A negative number is for ever. */
uint64_t rs_timeout_from_ms(int milliseconds);
/* With NULL, wakes those who wait for any socket. */
void rs_changed(struct rs_socket *socket);
void rs_sleepers_forget(void);
void rs_progress(struct rs_socket *socket, bool arm);
/* What poll(2) would say, without progress. */
short rs_readiness(const struct rs_socket *socket);

typedef ssize_t rs_attempt(struct rs_socket *socket, void *argument);
enum rs_patience {
	RS_AS_FOR_SENDING,
	RS_AS_FOR_RECEIVING,
	RS_NONE,
	RS_ENDLESS
};

/* Repeats an attempt on a socket while it gives -EAGAIN. May drop the mutex. */
ssize_t rs_persist(struct rs_socket *socket, rs_attempt *attempt, void *argument,
		   enum rs_patience patience);
/* A whole exported call: takes the mutex, persists, and fails with -1 and errno. */
ssize_t rs_call(int fd, rs_attempt *attempt, void *argument, enum rs_patience patience);
/* Releases the mutex, and converts a negative errno. */
ssize_t rs_finish(ssize_t result);
int rs_take_error(struct rs_socket *socket);

/* service.c */

/* Gives the socket its id, and starts the service if need be. */
int rs_service_admit(struct rs_socket *socket);
/* Takes the events that are there now. */
void rs_service_run(void);
void rs_service_forget(void);

/* Frees an epoll set's interests. */
void rs_epoll_clear(struct rs_socket *set);
