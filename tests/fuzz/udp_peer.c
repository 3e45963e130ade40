#include "udp_peer.h"

#include <arpa/inet.h>

#include "core/lock.h"
#include "drivers/udp/udp.h"

#define LONGEST_HEADERS 48

struct vb_route udp_peer_route;

static struct sockaddr_in host_port;
static int peer_socket;
static struct vb_frame frames[IBTA_BATCH_PACKETS];
static size_t frame_count;

static struct sockaddr_in port_at(const char *address, union ibv_gid *gid)
{
	union vb_address port = { .v4 = { .sin_family = AF_INET,
					  .sin_port = htons(VB_ROCE_PORT),
					  .sin_addr.s_addr = inet_addr(address) } };

	*gid = vb_address_to_gid(&port);
	return port.v4;
}

void udp_peer_start(void)
{
	struct sockaddr_in own = port_at(UDP_PEER_ADDRESS, &udp_peer_route.source);

	host_start("roce");
	port_at("239.1.1.1", &host.group);
	host_port = port_at("127.0.0.1", &udp_peer_route.destination);
	udp_peer_route.source_port = VB_ROCE_PORT;
	peer_socket = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
	check(!bind(peer_socket, (struct sockaddr *)&own, sizeof(own)));
}

void udp_peer_add(struct input *in, struct vb_ib_packet packet)
{
	static uint8_t bytes[2 * UDP_LARGEST_PACKET];

	if (frame_count == vb_count_of(frames))
		return;
	packet.pkey = VB_DEFAULT_PKEY;
	packet.size %= UDP_LARGEST_PACKET;

	size_t size = take_near(in, vb_ib_size(packet.opcode, packet.size)) % sizeof(bytes);

	memset(bytes, 1, size);

	uint8_t *payload = vb_ib_build(bytes, &packet);

	if (packet.payload)
		memcpy(payload, packet.payload, packet.size);
	damage(in, bytes, packet.payload ? size : MIN(size, LONGEST_HEADERS));
	frames[frame_count++] = (struct vb_frame){ .bytes = exact_copy(bytes, size), .size = size };
}

static void send_frame(struct input *in, const struct vb_frame *frame)
{
	if (frame->size >= VB_BTH_SIZE + VB_ICRC_SIZE) {
		vb_icrc_seal(&udp_peer_route, take_near(in, 0), frame->bytes, frame->size);
		damage(in, frame->bytes + frame->size - VB_ICRC_SIZE, VB_ICRC_SIZE);
	}
	check(sendto(peer_socket, frame->bytes, frame->size, 0, (struct sockaddr *)&host_port,
		     sizeof(host_port)) == frame->size);
}

void udp_peer_flush(struct input *in)
{
	struct vb_route route = udp_peer_route;

	if (take_chance(in, 4)) {
		for (size_t i = 0; i < frame_count; i++)
			send_frame(in, &frames[i]);
	} else if (frame_count) {
		if (take_chance(in, 32))
			route.destination = host.group;
		vb_enter();
		ibta_link_delivers(&vb_udp_driver, &route, frames, frame_count);
		vb_leave();
	}
	while (frame_count)
		free(frames[--frame_count].bytes);
	host_pump();
}

bool udp_peer_hear(struct vb_ib_packet *packet)
{
	static uint8_t bytes[VB_UDP_LARGEST];
	ssize_t size = recv(peer_socket, bytes, sizeof(bytes), 0);

	check(size < 0 || (vb_ib_parse(bytes, size, packet) && packet->traits));
	return size >= 0;
}
