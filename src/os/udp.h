/*
 * Non-blocking UDP sockets that move runs of datagrams in one call. Each call returns a negative
 * errno on failure. Sending and receiving are no cancellation points.
 */
#pragma once

#include <linux/filter.h>
#include <netinet/in.h>
#include <stdint.h>
#include <sys/types.h>

#define VB_UDP_LARGEST 65536

/* Datagrams of one size, end to end. The last may be shorter. */
struct vb_udp_run {
	void *bytes;
	uint32_t size;
	uint16_t datagram_size;
};

/* What an IP header says beside its addresses. A hop limit of zero means the system's own. */
struct vb_udp_marks {
	uint8_t traffic_class, hop_limit;
};

/*
 * Joins the group of this user's sockets with that address. A newcomer takes the next index; when
 * one is closed, the last takes its index.
 */
int vb_udp_open_receiver(const struct sockaddr *address, socklen_t size);
/* Has a receiver whose address is a multicast group's hear it on this interface. */
int vb_udp_join(int receiver, const struct sockaddr *group, socklen_t size, unsigned int interface);
/* Until this is called, the marks of what it receives read as zeros. */
void vb_udp_show_marks(int receiver, sa_family_t domain);
/* For the whole group. The program sees a datagram's payload, and returns an index. */
int vb_udp_steer(int receiver, struct sock_filter *program, size_t length);
/* How much of the kernel's memory the datagrams that wait can be sure of. */
uint32_t vb_udp_capacity(int receiver);
/* Fills in the run, whose `bytes` has room for VB_UDP_LARGEST. */
int vb_udp_receive(int receiver, struct vb_udp_run *run, struct sockaddr_in6 *from,
		   struct vb_udp_marks *marks);

/* Its datagrams are never fragmented, and over IPv4 the k-th of each run has the id k. */
int vb_udp_open_sender(const struct sockaddr *address, socklen_t size);
void vb_udp_mark(int sender, sa_family_t domain, struct vb_udp_marks marks);
/* Waits a moment for a busy interface. */
int vb_udp_send(int sender, const struct sockaddr *to, socklen_t size,
		const struct vb_udp_run *run);

/* The largest IP packet that the route carries. Sends nothing. */
int vb_udp_route_mtu(const struct sockaddr *from, const struct sockaddr *to, socklen_t size);
