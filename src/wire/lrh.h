/* What an InfiniBand link puts around a transport packet: the route headers, and a second CRC. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct vb_ib_route {
	uint16_t source, destination; /* LIDs */
	uint8_t service_level;
	bool is_global; /* and so has the rest */
	uint8_t hop_limit;
	uint32_t class_and_flow;
	union ibv_gid source_gid, destination_gid;
};

void vb_ib_grh_put(uint8_t *grh, const struct vb_ib_route *route, size_t packet_size);
size_t vb_lrh_size(const struct vb_ib_route *route, size_t packet_size);
/* Writes the headers. Returns where the transport packet goes. */
uint8_t *vb_lrh_wrap(uint8_t *bytes, const struct vb_ib_route *route, size_t packet_size);
/* Writes both CRCs, once all else is there. The size is that of vb_lrh_size. */
void vb_lrh_seal(uint8_t *bytes, size_t size);
