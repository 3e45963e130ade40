#include "wire/roce.h"

#include <byteswap.h>
#include <netinet/in.h>

#include "wire/crc.h"
#include "wire/ib.h"

#define LRH_SIZE 8
#define IPV4_SIZE 20
#define IPV6_SIZE 40
#define UDP_SIZE 8
#define IPV4_START 0x45 /* the version, and a header of five words */
#define IPV4_ID_AT 4
#define DONT_FRAGMENT 0x4000
#define SHORT_PACKET 256 /* cheaper to copy than to take in a second piece */
#define FLOW_BITS 20
#define FLOW_MASK ((1U << FLOW_BITS) - 1)

/* Polynomials modulo the CRC's own, with x^0 in the top bit. */
#define POLYNOMIAL 0xedb88320U
#define ONE 0x80000000U
#define INVERSE_OF_X ((POLYNOMIAL ^ ONE) << 1 | 1)

static const uint8_t mapped_prefix[12] = { [10] = 0xff, [11] = 0xff };

bool vb_gid_is_ipv4(const union ibv_gid *gid)
{
	return !memcmp(gid->raw, mapped_prefix, sizeof(mapped_prefix));
}

size_t vb_ip_header_size(const union ibv_gid *gid)
{
	return vb_gid_is_ipv4(gid) ? IPV4_SIZE : IPV6_SIZE;
}

size_t vb_roce_overhead(const union ibv_gid *gid)
{
	return vb_ip_header_size(gid) + UDP_SIZE;
}

static void put_ipv4(uint8_t *header, const struct vb_route *route, uint16_t id, size_t size)
{
	header[0] = IPV4_START;
	header[1] = route->traffic_class;
	vb_put_be16(header + 2, (uint16_t)(IPV4_SIZE + UDP_SIZE + size));
	vb_put_be16(header + IPV4_ID_AT, id);
	vb_put_be16(header + 6, DONT_FRAGMENT);
	header[8] = route->hop_limit;
	header[9] = IPPROTO_UDP;
	memcpy(header + 12, route->source.raw + sizeof(mapped_prefix), 4);
	memcpy(header + 16, route->destination.raw + sizeof(mapped_prefix), 4);
}

static void put_ipv6(uint8_t *header, const struct vb_route *route, size_t size)
{
	vb_put_be32(header, 6U << 28 | (uint32_t)route->traffic_class << FLOW_BITS |
				    (route->flow_label & FLOW_MASK));
	vb_put_be16(header + 4, (uint16_t)(UDP_SIZE + size));
	header[6] = IPPROTO_UDP;
	header[7] = route->hop_limit;
	memcpy(header + 8, &route->source, sizeof(route->source));
	memcpy(header + 24, &route->destination, sizeof(route->destination));
}

/* The Internet checksum, of at most 64 KiB and a number. */
static uint16_t checksum(const uint8_t *bytes, size_t size, uint32_t sum)
{
	for (size_t at = 0; at + 1 < size; at += 2)
		sum += vb_get_be16(bytes + at);
	if (size % 2)
		sum += (uint32_t)bytes[size - 1] << 8;
	sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t) ~(sum + (sum >> 16));
}

/* Zero for a header that holds its checksum. */
static uint16_t ipv4_checksum(const uint8_t *header)
{
	return checksum(header, IPV4_SIZE, 0);
}

void vb_ip_seal(uint8_t *packet, const struct vb_route *route, uint8_t protocol, uint16_t ip_id,
		size_t size)
{
	size_t header = vb_ip_header_size(&route->source), addresses = header == IPV4_SIZE ? 8 : 32;
	uint8_t *field = packet + header + (protocol == IPPROTO_UDP ? 6 : 16);

	memset(packet, 0, header);
	if (header == IPV4_SIZE) {
		put_ipv4(packet, route, ip_id, size - UDP_SIZE);
		packet[9] = protocol;
		vb_put_be16(packet + 10, ipv4_checksum(packet));
	} else {
		put_ipv6(packet, route, size - UDP_SIZE);
		packet[6] = protocol;
	}
	/* The addresses end either header, and are most of the pseudo-header. */
	vb_put_be16(field, 0);
	uint16_t sum =
		checksum(packet + header - addresses, addresses + size, protocol + (uint32_t)size);

	vb_put_be16(field, sum || protocol != IPPROTO_UDP ? sum : UINT16_MAX);
}

void vb_grh_build(uint8_t grh[VB_GRH_SIZE], const struct vb_route *route, size_t packet_size)
{
	uint8_t *ipv4 = grh + VB_GRH_SIZE - IPV4_SIZE;

	if (!vb_gid_is_ipv4(&route->source)) {
		put_ipv6(grh, route, packet_size);
		return;
	}
	memset(grh, 0, VB_GRH_SIZE);
	put_ipv4(ipv4, route, 0, packet_size);
	vb_put_be16(ipv4 + 10, ipv4_checksum(ipv4));
}

static union ibv_gid map_ipv4(const uint8_t *address)
{
	union ibv_gid gid;

	memcpy(gid.raw, mapped_prefix, sizeof(mapped_prefix));
	memcpy(gid.raw + sizeof(mapped_prefix), address, 4);
	return gid;
}

bool vb_grh_parse(const uint8_t grh[VB_GRH_SIZE], struct vb_route *route)
{
	const uint8_t *ipv4 = grh + VB_GRH_SIZE - IPV4_SIZE;
	uint32_t first_word = vb_get_be32(grh);

	/* Cards leave the first half undefined, so only the checksum tells the two apart. */
	if (ipv4[0] == IPV4_START && !ipv4_checksum(ipv4)) {
		*route = (struct vb_route){ map_ipv4(ipv4 + 12), map_ipv4(ipv4 + 16),
					    .traffic_class = ipv4[1], .hop_limit = ipv4[8] };
		return true;
	}
	*route = (struct vb_route){ .flow_label = first_word & FLOW_MASK,
				    .traffic_class = (uint8_t)(first_word >> FLOW_BITS),
				    .hop_limit = grh[7] };
	memcpy(&route->source, grh + 8, sizeof(route->source));
	memcpy(&route->destination, grh + 24, sizeof(route->destination));
	return first_word >> 28 == 6;
}

/* Ones stand for InfiniBand's local header, and for each field that a router may change. */
static uint32_t icrc(const struct vb_route *route, uint16_t id, const uint8_t *packet, size_t size)
{
	uint8_t headers[LRH_SIZE + IPV6_SIZE + UDP_SIZE + SHORT_PACKET];
	uint8_t *ip = headers + LRH_SIZE, *udp;

	memset(headers, 0xff, LRH_SIZE);
	if (vb_gid_is_ipv4(&route->source)) {
		put_ipv4(ip, route, id, size);
		ip[1] = ip[8] = ip[10] = ip[11] = 0xff;
		udp = ip + IPV4_SIZE;
	} else {
		put_ipv6(ip, route, size);
		vb_put_be32(ip, 0x6fffffff);
		ip[7] = 0xff;
		udp = ip + IPV6_SIZE;
	}
	vb_put_be16(udp, route->source_port);
	vb_put_be16(udp + 2, VB_ROCE_PORT);
	vb_put_be16(udp + 4, (uint16_t)(UDP_SIZE + size));
	vb_put_be16(udp + 6, 0xffff);

	uint8_t *bth = udp + UDP_SIZE;
	size_t covered = size - VB_ICRC_SIZE;
	size_t copied = covered <= SHORT_PACKET ? covered : VB_BTH_SIZE;

	memcpy(bth, packet, copied);
	bth[4] = 0xff;

	uint32_t crc = vb_crc32(0, headers, (size_t)(bth - headers) + copied);

	return copied == covered ? crc : vb_crc32(crc, packet + copied, covered - copied);
}

void vb_icrc_seal(const struct vb_route *route, uint16_t ip_id, uint8_t *packet, size_t size)
{
	vb_put_le32(packet + size - VB_ICRC_SIZE, icrc(route, ip_id, packet, size));
}

static uint32_t multiply(uint32_t a, uint32_t b)
{
	uint32_t product = 0;

	for (; a; a <<= 1) {
		product ^= b & -(a >> 31);
		b = b >> 1 ^ (POLYNOMIAL & -(b & 1));
	}
	return product;
}

static uint32_t power(uint32_t base, size_t exponent)
{
	uint32_t result = ONE;

	for (; exponent; exponent /= 2, base = multiply(base, base))
		if (exponent % 2)
			result = multiply(result, base);
	return result;
}

/*
 * A CRC is linear: a wrong id adds its error times x^n, where n counts the bits from the id on.
 * Dividing by that leaves the error, which must fit in the id's 16 bits.
 */
int vb_icrc_verify(const struct vb_route *route, uint16_t likely_id, const uint8_t *packet,
		   size_t size, struct vb_icrc_memo *memo)
{
	uint32_t error =
		icrc(route, likely_id, packet, size) ^ vb_get_le32(packet + size - VB_ICRC_SIZE);

	if (!error)
		return likely_id;
	if (!vb_gid_is_ipv4(&route->source))
		return -1;
	if (memo->size != size) {
		size_t bytes = IPV4_SIZE - IPV4_ID_AT + UDP_SIZE + size - VB_ICRC_SIZE;

		*memo = (struct vb_icrc_memo){ size, power(INVERSE_OF_X, 8 * bytes) };
	}
	error = multiply(error, memo->rewind);
	return error > UINT16_MAX ? -1 : likely_id ^ bswap_16((uint16_t)error);
}
