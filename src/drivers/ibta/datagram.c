/* Unreliable datagrams. Each is one packet, and is complete once it is in the batch. */
#include "core/receive.h"
#include "core/responder.h"
#include "drivers/ibta/qp.h"

/* mlx5 puts the kind of packet where RoCE has no service level. UCX reads the GRH by it. */
#define UDP_IPV6 0x9
#define UDP_IPV4 0xa

void ibta_datagrams_send(struct ibta_qp *qp)
{
	struct vb_qp *core = &qp->core;
	struct vb_send *send;

	while ((send = vb_send_next(core))) {
		struct ibta_path path = ibta_path_to(core->device, &send->address);
		struct vb_ib_packet packet;

		ibta_address(qp, &packet, qp->tx.psn++);
		ibta_request_describe(send, true, true, &packet);
		packet.opcode |= VB_IB_UD;
		packet.qpn = send->remote_qpn;
		packet.qkey = send->key;
		packet.source_qpn = core->ibv.qp_num;
		packet.size = send->length;
		if (!vb_send_gather(core, send, 0, ibta_packet_begin(&path, &packet), packet.size))
			return;
		ibta_packet_add(&qp->node->batch);
		vb_send_advance(core, send);
		vb_send_complete(core, send);
	}
}

static void deliver(struct vb_qp *core, const struct vb_route *route,
		    const struct vb_ib_packet *packet)
{
	bool immediate = packet->traits & VB_IB_IMMEDIATE;
	uint8_t grh[VB_GRH_SIZE];

	vb_grh_build(grh, route, vb_ib_size(packet->opcode, packet->size));
	vb_receive_datagram(
		core, grh, packet->payload,
		(struct ibv_wc){ .byte_len = packet->size,
				 .imm_data = immediate ? packet->immediate : 0,
				 .wc_flags = immediate ? IBV_WC_WITH_IMM : 0,
				 .src_qp = packet->source_qpn,
				 .sl = vb_gid_is_ipv4(&route->source) ? UDP_IPV4 : UDP_IPV6 },
		packet->solicited);
}

void ibta_datagram_arrives(struct ibta_qp *qp, const struct vb_route *route,
			   const struct vb_ib_packet *packet)
{
	struct vb_qp *core = &qp->core;

	if (!packet->traits || packet->size > vb_mtu_bytes(core->device->port.max_mtu))
		ibta_drop(qp->node, IBTA_DROP_MALFORMED);
	else if (!vb_responder_admits(core))
		ibta_drop(qp->node, IBTA_DROP_STATE);
	else if (packet->qkey != core->attr.qkey)
		ibta_drop(qp->node, IBTA_DROP_QKEY);
	else if (!vb_receive_claim(core))
		ibta_drop(qp->node, IBTA_DROP_NO_RECEIVE);
	else
		deliver(core, route, packet);
}
