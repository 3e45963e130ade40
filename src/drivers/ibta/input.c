/* Takes packets from the link, and finds the queue pair that each is for. */
#include "core/multicast.h"
#include "drivers/ibta/qp.h"
#include "wire/mad.h"

#define BATCHES_PER_THOROUGH_PASS 16
#define PARTITION_MASK 0x7fff

static bool follows_path(const struct ibta_qp *qp, const struct vb_route *route)
{
	const struct vb_route *out = &qp->path.route;

	return !memcmp(route->source.raw, out->destination.raw, sizeof(route->source)) &&
	       !memcmp(route->destination.raw, out->source.raw, sizeof(route->source));
}

VB_COLD static bool is_intercepted(struct ibta_qp *qp, const struct vb_frame *frame,
				   const struct vb_ib_packet *packet)
{
	const struct vb_request_packet request = {
		.bytes = frame->bytes,
		.size = frame->size,
		.place = qp->rx.psn - qp->core.attr.rq_psn,
		.retry_is_free = qp->rx.msn != 0,
	};

	return qp->core.cut_off || (!vb_psn_distance(packet->psn, qp->rx.psn) &&
				    vb_hook_ask(intercepts, &qp->core, &request));
}

void ibta_take_late_packet(struct vb_qp *core, const void *bytes, uint32_t size)
{
	struct ibta_qp *qp = ibta_qp_of(core);
	struct vb_ib_packet packet;

	if (vb_ib_parse(bytes, size, &packet))
		ibta_request_arrives(qp, &packet);
	ibta_finish(qp->node, VB_PASS_THOROUGH);
}

static bool is_for_this_half(const struct ibta_qp *qp, const struct vb_ib_packet *packet)
{
	return qp->core.ibv.qp_type ==
	       (packet->traits & VB_IB_RESPONSE ? IBV_QPT_XRC_SEND : IBV_QPT_XRC_RECV);
}

static void dispatch(struct ibta_node *node, const struct vb_route *route,
		     const struct vb_frame *frame, const struct vb_ib_packet *packet)
{
	struct ibta_qp *qp = ibta_qp_find(node, packet->qpn);
	enum vb_ib_service service = packet->opcode & VB_IB_SERVICE_MASK;

	if ((packet->pkey ^ VB_DEFAULT_PKEY) & PARTITION_MASK)
		ibta_drop(node, IBTA_DROP_PKEY);
	else if (packet->qpn == VB_MAD_QPN)
		ibta_mad_arrives(node, route, packet);
	else if (packet->qpn == VB_MULTICAST_QPN && service == VB_IB_UD)
		ibta_multicast_arrives(node, route, packet);
	else if (!qp || service != ibta_service(qp) ||
		 (service == VB_IB_XRC && !is_for_this_half(qp, packet)))
		ibta_drop(node, IBTA_DROP_NO_QP);
	else if (service == VB_IB_UD)
		ibta_datagram_arrives(qp, route, packet);
	else if (!qp->peer)
		ibta_drop(node, IBTA_DROP_STATE);
	else if (!follows_path(qp, route))
		ibta_drop(node, IBTA_DROP_STRANGER);
	else if (service == VB_IB_UC)
		ibta_unreliable_arrives(qp, packet);
	else if (packet->traits & VB_IB_RESPONSE)
		ibta_response_arrives(qp, packet);
	else if (vb_likely(!qp->core.irregular) || !is_intercepted(qp, frame, packet))
		ibta_request_arrives(qp, packet);
}

static void take_in(struct ibta_node *node, const struct vb_route *route,
		    const struct vb_frame *frames, size_t count, enum vb_pass pass)
{
	struct vb_ib_packet packet;

	for (size_t i = 0; i < count; i++) {
		if (vb_likely(vb_ib_parse(frames[i].bytes, frames[i].size, &packet)))
			dispatch(node, route, &frames[i], &packet);
		else
			ibta_drop(node, IBTA_DROP_MALFORMED);
	}
	ibta_finish(node, pass);
}

void ibta_link_delivers(const struct ibta_driver *driver, const struct vb_route *route,
			const struct vb_frame *frames, size_t count)
{
	take_in(ibta_node_of(&driver->verbs), route, frames, count, VB_PASS_THOROUGH);
}

static bool resume(struct ibta_node *node, enum vb_pass pass)
{
	bool any = !vb_list_empty(&node->later);

	vb_list_each(qp, &node->later, struct ibta_qp, job)
		ibta_qp_due(qp);
	ibta_finish(node, pass);
	return any;
}

/* A program that polls comes straight back, and is spared the call that would find nothing. */
bool ibta_channel_ready(struct vb_traffic *traffic, unsigned int events, enum vb_pass pass)
{
	struct ibta_channel *channel = vb_container_of(traffic, struct ibta_channel, traffic);
	int most = pass == VB_PASS_PATIENT ? 1 : BATCHES_PER_THOROUGH_PASS, batches = 0;
	struct ibta_node *node = channel->node;
	struct vb_frame frames[IBTA_BATCH_PACKETS];
	struct vb_route route;

	if (!events)
		return resume(node, pass);
	for (; batches < most; batches++) {
		int count = node->driver->link.receive(channel->state, &route, frames);

		if (count < 0)
			break;
		take_in(node, &route, frames, (size_t)count, pass);
	}
	return batches;
}
