/* What RoCEv2 puts around an InfiniBand packet: IP and UDP headers, and a CRC that covers them. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <verbena/link.h>

#define VB_ROCE_PORT 4791
#define VB_GRH_SIZE 40

bool vb_gid_is_ipv4(const union ibv_gid *gid);
/* The size of the IP and UDP headers. */
size_t vb_roce_overhead(const union ibv_gid *gid);

size_t vb_ip_header_size(const union ibv_gid *gid);
/* Writes the IP header before a UDP datagram or TCP segment of this size, and that one's checksum.
 */
void vb_ip_seal(uint8_t *packet, const struct vb_route *route, uint8_t protocol, uint16_t ip_id,
		size_t size);

/* The network header as a datagram's receiver gets it. IPv4's is the second half. */
void vb_grh_build(uint8_t grh[VB_GRH_SIZE], const struct vb_route *route, size_t packet_size);
/* Reads InfiniBand's own form too. Returns false if it is none of the three. */
bool vb_grh_parse(const uint8_t grh[VB_GRH_SIZE], struct vb_route *route);

/* Fills in a packet's ICRC. An IPv4 header must have this id and the flag "don't fragment". */
void vb_icrc_seal(const struct vb_route *route, uint16_t ip_id, uint8_t *packet, size_t size);

/* Saves work between packets of one size. Starts as zeros. */
struct vb_icrc_memo {
	size_t size;
	uint32_t rewind;
};

/*
 * A socket does not show the IPv4 id. Returns the one id, if any, with which the ICRC is right,
 * and otherwise -1. It is quickest if that is `likely_id`. The packet has at least a BTH.
 */
int vb_icrc_verify(const struct vb_route *route, uint16_t likely_id, const uint8_t *packet,
		   size_t size, struct vb_icrc_memo *memo);
