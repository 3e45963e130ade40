#include "wire/lrh.h"

#include "wire/ib.h"
#include "wire/roce.h"

#define LRH_SIZE 8
#define VCRC_SIZE 2
#define NEXT_IS_BTH 2
#define NEXT_IS_GRH 3
#define GRH_VERSION (6U << 28)
#define GRH_NEXT_IS_BTH 0x1b
#define ICRC_POLYNOMIAL 0xedb88320U
#define VCRC_POLYNOMIAL 0xd008U

size_t vb_lrh_size(const struct vb_ib_route *route, size_t packet_size)
{
	return LRH_SIZE + (route->is_global ? VB_GRH_SIZE : 0) + packet_size + VCRC_SIZE;
}

void vb_ib_grh_put(uint8_t *grh, const struct vb_ib_route *route, size_t packet_size)
{
	vb_put_be32(grh, GRH_VERSION | route->class_and_flow % (1U << 28));
	vb_put_be16(grh + 4, (uint16_t)packet_size);
	grh[6] = GRH_NEXT_IS_BTH;
	grh[7] = route->hop_limit;
	memcpy(grh + 8, &route->source_gid, sizeof(route->source_gid));
	memcpy(grh + 24, &route->destination_gid, sizeof(route->destination_gid));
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
	if (!route->is_global)
		return grh;
	vb_ib_grh_put(grh, route, packet_size);
	return grh + VB_GRH_SIZE;
}

/* Low bit first, with no inversions. Not ISA-L's, since the `ib` device needs only libc. */
static uint32_t divide(uint32_t polynomial, uint32_t crc, const uint8_t *bytes, size_t size)
{
	uint32_t table[256] = { 0 }, remainder = 1;

	for (unsigned int bit = 128; bit; bit /= 2) {
		remainder = remainder >> 1 ^ (polynomial & -(remainder & 1));
		for (unsigned int higher = 0; higher < 256; higher += 2 * bit)
			table[higher + bit] = table[higher] ^ remainder;
	}
	while (size--)
		crc = crc >> 8 ^ table[(uint8_t)crc ^ *bytes++];
	return crc;
}

/* Ones stand for each field that a switch, or for a global packet a router, may change. */
static uint32_t invariant_crc(const uint8_t *bytes, size_t size)
{
	bool is_global = (bytes[1] & NEXT_IS_GRH) == NEXT_IS_GRH;
	size_t bth = LRH_SIZE + (is_global ? VB_GRH_SIZE : 0), copied = bth + VB_BTH_SIZE;
	uint8_t headers[LRH_SIZE + VB_GRH_SIZE + VB_BTH_SIZE];

	memcpy(headers, bytes, copied);
	headers[0] |= 0xf0;
	headers[bth + 4] = 0xff;
	if (is_global) {
		memset(headers, 0xff, LRH_SIZE);
		vb_put_be32(headers + LRH_SIZE, GRH_VERSION | ((1U << 28) - 1));
		headers[LRH_SIZE + 7] = 0xff;
	}
	return ~divide(ICRC_POLYNOMIAL, divide(ICRC_POLYNOMIAL, UINT32_MAX, headers, copied),
		       bytes + copied, size - copied);
}

void vb_lrh_seal(uint8_t *bytes, size_t size)
{
	size_t vcrc_at = size - VCRC_SIZE, icrc_at = vcrc_at - VB_ICRC_SIZE;

	vb_put_le32(bytes + icrc_at, invariant_crc(bytes, icrc_at));
	uint32_t vcrc = ~divide(VCRC_POLYNOMIAL, UINT16_MAX, bytes, vcrc_at);

	bytes[vcrc_at] = (uint8_t)vcrc;
	bytes[vcrc_at + 1] = (uint8_t)(vcrc >> 8);
}
