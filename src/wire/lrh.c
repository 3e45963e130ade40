#include "wire/lrh.h"

#include "wire/ib.h"
#include "wire/roce.h"

#define LRH_SIZE 8
#define VCRC_SIZE 2
#define NEXT_IS_BTH 2
#define NEXT_IS_GRH 3
#define GRH_VERSION (6U << 28)
#define GRH_NEXT_IS_BTH 0x1b

size_t vb_lrh_size(const struct vb_ib_route *route, size_t packet_size)
{
	return LRH_SIZE + (route->is_global ? VB_GRH_SIZE : 0) + packet_size + VCRC_SIZE;
}

uint8_t *vb_lrh_wrap(uint8_t *bytes, const struct vb_ib_route *route, size_t packet_size)
{
	size_t size = vb_lrh_size(route, packet_size);
	uint8_t *grh = bytes + LRH_SIZE;

	bytes[0] = 0;
	bytes[1] = (uint8_t)(route->service_level << 4 |
			     (route->is_global ? NEXT_IS_GRH : NEXT_IS_BTH));
	vb_put_be16(bytes + 2, route->destination);
	vb_put_be16(bytes + 4, (uint16_t)(size / 4));
	vb_put_be16(bytes + 6, route->source);
	memset(bytes + size - VCRC_SIZE - VB_ICRC_SIZE, 0, VCRC_SIZE + VB_ICRC_SIZE);
	if (!route->is_global)
		return grh;
	vb_put_be32(grh, GRH_VERSION | route->class_and_flow % (1U << 28));
	vb_put_be16(grh + 4, (uint16_t)packet_size);
	grh[6] = GRH_NEXT_IS_BTH;
	grh[7] = route->hop_limit;
	memcpy(grh + 8, &route->source_gid, sizeof(route->source_gid));
	memcpy(grh + 24, &route->destination_gid, sizeof(route->destination_gid));
	return grh + VB_GRH_SIZE;
}
