/* The connection manager's datagrams, to listeners and connections in every state on `roce`. */
#include "cm/ib_mad.h"
#include "manager.h"
#include "udp_peer.h"

static void add_message(struct input *in)
{
	struct vb_ib_message message = manager_message(in);
	uint8_t mad[VB_MAD_SIZE];

	if (message.kind < VB_IB_REQ || message.kind > VB_IB_SIDR_REP)
		return;
	vb_ib_mad_encode(mad, &message, &udp_peer_route);
	udp_peer_add(in, (struct vb_ib_packet){ .opcode = VB_IB_UD | VB_IB_SEND_ONLY,
						.qpn = VB_MAD_QPN,
						.qkey = VB_MAD_QKEY,
						.source_qpn = VB_MAD_QPN,
						.payload = mad,
						.size = sizeof(mad) });
}

static void listen_to_host(void)
{
	struct vb_ib_message message;
	struct vb_ib_packet packet;

	while (udp_peer_hear(&packet)) {
		check(vb_ib_mad_decode(packet.payload, packet.size, &message));
		manager_overhear(&message);
	}
}

static void run(struct input *in)
{
	host_open();
	manager_open(UDP_PEER_ADDRESS);
	while (in->size) {
		if (take_chance(in, 3))
			manager_act(in);
		else
			add_message(in);
		if (take_chance(in, 8))
			continue;
		udp_peer_flush(in);
		manager_answer(in);
		listen_to_host();
	}
	udp_peer_flush(in);
	manager_close();
	host_close();
	listen_to_host();
}

FUZZ_TARGET("cm", udp_peer_start, run, GOAL_ACCEPTED | GOAL_REFUSED);
