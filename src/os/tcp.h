/*
 * Non-blocking TCP sockets. Each call returns a negative errno on failure. Those that take a
 * connected socket are no cancellation points, and raise no SIGPIPE.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/uio.h>

/* Who else may have the port. */
enum vb_tcp_sharing {
	VB_TCP_ALONE,
	VB_TCP_WITH_CONNECTIONS, /* those that an earlier listener left */
	VB_TCP_WITH_BINDERS,	 /* and those that share in turn, until one listens */
};

int vb_tcp_bind(const struct sockaddr *address, socklen_t size, enum vb_tcp_sharing sharing,
		bool ipv6_only);
int vb_tcp_listen(int socket);
int vb_tcp_accept(int listener, struct sockaddr_storage *local, struct sockaddr_storage *remote);
/* Only starts to connect. Until that is done, sending gives -EAGAIN; if it fails, the cause. */
int vb_tcp_connect(int socket, const struct sockaddr *address, socklen_t size);
/* Gives -EAGAIN while it is connecting. Leaves the cause of a failure for sending to give. */
int vb_tcp_connected_from(int socket, struct sockaddr_storage *local);

/* Sends without delay, and notices a host that has vanished. Call it before connecting. */
void vb_tcp_tune(int socket, uint8_t tos, bool within_host);
uint32_t vb_tcp_segment_size(int socket);
uint32_t vb_tcp_unacknowledged(int socket);
/* How many bytes the kernel has taken and not yet put on the network. */
uint32_t vb_tcp_unsent(int socket);
/* The socket counts as writable only while at most this many are. It also limits sending. */
void vb_tcp_limit_unsent(int socket, uint32_t bytes);
void vb_tcp_unlimit_unsent(int socket);

ssize_t vb_tcp_send(int socket, const struct iovec *pieces, size_t count);
ssize_t vb_tcp_receive(int socket, void *to, size_t size);
/* Drops what has arrived. Returns whether more may come. */
bool vb_tcp_discard(int socket);
void vb_tcp_stop_sending(int socket);
/* The stream then seems to end after what has arrived. */
void vb_tcp_stop_receiving(int socket);
