#include "drivers/ibta/frame.h"

#include "core/tap.h"

#define UDP_HEADER_SIZE 8

void ibta_frame_show(const struct vb_route *route, uint16_t ip_id, const struct vb_frame *frame)
{
	size_t headers = vb_roce_overhead(&route->source), size = UDP_HEADER_SIZE + frame->size;
	uint8_t *packet = vb_tap->add(VB_MEDIUM_IP, headers + frame->size);
	uint8_t *udp = packet + headers - UDP_HEADER_SIZE;

	vb_put_be16(udp, route->source_port);
	vb_put_be16(udp + 2, VB_ROCE_PORT);
	vb_put_be16(udp + 4, (uint16_t)size);
	memcpy(packet + headers, frame->bytes, frame->size);
	vb_ip_seal(packet, route, IPPROTO_UDP, ip_id, size);
}
