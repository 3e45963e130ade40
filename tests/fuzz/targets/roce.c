/* RoCEv2 packets, to queue pairs of every type that have work of their own under way. */
#include "core/multicast.h"
#include "core/xrc.h"
#include "drivers/ibta/qp.h"
#include "udp_peer.h"

#define PEER_QPN 0x123456

/* The peer looks into the queue pair for its PSNs, and counts what that has yet to see. */
struct conversation {
	const struct ibta_qp *qp;
	uint32_t requests, responses;
};

static struct vb_ib_packet packet_for(const struct ibta_qp *qp)
{
	return (struct vb_ib_packet){ .opcode = ibta_service(qp),
				      .qpn = qp->core.ibv.qp_num,
				      .qkey = HOST_QKEY,
				      .source_qpn = PEER_QPN,
				      .srq_number = host.srq_number };
}

static struct vb_ib_packet request_for(struct input *in, const struct conversation *talk,
				       uint32_t length)
{
	struct vb_ib_packet packet = packet_for(talk->qp);
	struct aim aim = arena_aim(in, length);

	packet.psn = talk->qp->rx.psn + talk->requests;
	packet.psn -= take_chance(in, 8) ? take_below(in, 8) : 0;
	packet.ack_request = !take_chance(in, 2);
	packet.address = aim.address;
	packet.key = packet.invalidated_key = aim.key;
	packet.length = take_near(in, length);
	return packet;
}

static void add_message(struct input *in, struct conversation *talk)
{
	static const uint8_t forms[][4] = {
		/* middle, first, last, only */
		{ VB_IB_WRITE_MIDDLE, VB_IB_WRITE_FIRST, VB_IB_WRITE_LAST, VB_IB_WRITE_ONLY },
		{ VB_IB_SEND_MIDDLE, VB_IB_SEND_FIRST, VB_IB_SEND_LAST, VB_IB_SEND_ONLY },
		{ VB_IB_WRITE_MIDDLE, VB_IB_WRITE_FIRST, VB_IB_WRITE_LAST_IMMEDIATE,
		  VB_IB_WRITE_ONLY_IMMEDIATE },
		{ VB_IB_SEND_MIDDLE, VB_IB_SEND_FIRST, VB_IB_SEND_LAST_IMMEDIATE,
		  VB_IB_SEND_ONLY_IMMEDIATE },
		{ VB_IB_SEND_MIDDLE, VB_IB_SEND_FIRST, VB_IB_SEND_LAST_INVALIDATE,
		  VB_IB_SEND_ONLY_INVALIDATE },
	};
	const uint8_t *form = take_from(in, forms);
	uint32_t length = take_length(in), mtu = talk->qp->mtu ?: length, sent = 0;
	struct vb_ib_packet packet = request_for(in, talk, length);

	if (ibta_service(talk->qp) == VB_IB_UD && take_chance(in, 4))
		packet.qpn = VB_MULTICAST_QPN;
	do {
		uint32_t size = MIN(mtu, length - sent);

		packet.opcode = ibta_service(talk->qp) | form[!sent + 2 * (sent + size == length)];
		packet.size = take_near(in, size);
		udp_peer_add(in, packet);
		packet.psn++;
		talk->requests++;
		sent += size;
		/* The program may act in the middle of a message. */
		if (take_chance(in, 32)) {
			udp_peer_flush(in);
			talk->requests = 0;
			host_act(in);
		}
	} while (sent < length);
}

static void add_fetch(struct input *in, struct conversation *talk)
{
	static const uint8_t operations[] = { VB_IB_READ_REQUEST, VB_IB_READ_REQUEST,
					      VB_IB_FETCH_ADD,	  VB_IB_COMPARE_SWAP,
					      VB_IB_FLUSH,	  VB_IB_ATOMIC_WRITE };
	uint8_t operation = take_from(in, operations);
	bool reads = operation == VB_IB_READ_REQUEST;
	struct vb_ib_packet packet = request_for(in, talk, reads ? take_length(in) : 8);

	packet.opcode |= operation;
	packet.size = operation == VB_IB_ATOMIC_WRITE ? 8 : 0;
	packet.swap_add = 1;
	packet.placement = VB_FLUSH_GLOBAL;
	udp_peer_add(in, packet);
	talk->requests += reads && talk->qp->mtu ? ibta_packets(talk->qp, packet.length) : 1;
}

static void add_response(struct input *in, struct conversation *talk)
{
	const struct ibta_qp *qp = talk->qp;
	const struct vb_send *oldest = qp->core.sq.done != qp->core.sq.posted
					       ? vb_send_at(&qp->core, qp->core.sq.done)
					       : NULL;
	uint32_t index = qp->tx.acked - qp->tx.oldest + talk->responses;
	struct vb_ib_packet packet = packet_for(qp);

	packet.psn = qp->tx.acked + talk->responses++;
	if (!oldest || !qp->mtu || !ibta_needs_answer(oldest) || take_chance(in, 8)) {
		packet.opcode |= VB_IB_ACKNOWLEDGE;
		packet.psn +=
			take_chance(in, 2) ? take_below(in, qp->tx.top - qp->tx.acked + 1) : 0;
		packet.syndrome = take_chance(in, 4) ? take_below(in, VB_IB_NAK_OPERATION + 2) : 0;
		packet.syndrome = take_chance(in, 8) ? VB_IB_NAK_SEQUENCE : packet.syndrome;
	} else if (vb_send_is_atomic(oldest)) {
		packet.opcode |= VB_IB_ATOMIC_ACKNOWLEDGE;
	} else {
		packet.opcode |= VB_IB_READ_RESPONSE_FIRST + take_below(in, 4);
		packet.size =
			ibta_places(oldest) ? 0 : ibta_payload_size(qp, oldest->length, index);
		packet.size = take_near(in, packet.size);
	}
	udp_peer_add(in, packet);
}

static void run(struct input *in)
{
	struct conversation talks[HOST_QPS];
	struct vb_ib_packet heard;

	host_open();
	host_connect(
		in,
		(struct ibv_ah_attr){
			.grh = { .dgid = udp_peer_route.source, .sgid_index = 1, .hop_limit = 1 },
			.is_global = true,
			.port_num = 1 },
		PEER_QPN);
	for (size_t i = 0; i < host.qp_count; i++) {
		struct vb_qp *qp = vb_qp_of(host.qps[i].qp);

		talks[i] = (struct conversation){ .qp = ibta_qp_of(qp->xrc.target ?: qp) };
	}
	while (in->size) {
		struct conversation *talk = &talks[take_below(in, host.qp_count)];
		unsigned int choice = take_below(in, 8);

		if (choice < 2)
			add_message(in, talk);
		else if (choice < 3)
			add_fetch(in, talk);
		else if (choice < 5)
			add_response(in, talk);
		else
			host_act(in);
		if (take_chance(in, 2))
			continue;
		udp_peer_flush(in);
		for (size_t i = 0; i < host.qp_count; i++)
			talks[i].requests = talks[i].responses = 0;
	}
	udp_peer_flush(in);
	host_stop();
	host_close();
	while (udp_peer_hear(&heard))
		continue;
}

FUZZ_TARGET("roce", udp_peer_start, run, GOAL_TRAFFIC);
