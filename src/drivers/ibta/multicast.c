/* Multicast. To the link, a group's address is one more on which to receive. */
#include "core/multicast.h"

#include "drivers/ibta/qp.h"

int ibta_group_join(struct vb_device *device, struct vb_group *group)
{
	void *state;
	int error = ibta_link_uses(device, &group->gid, &state);

	if (error)
		return error;
	struct ibta_channel *channel = ibta_channel_find(ibta_node_of(device->driver), &group->gid);

	channel->groups++;
	group->membership = channel;
	return 0;
}

void ibta_group_leave(struct vb_device *device, struct vb_group *group)
{
	struct ibta_channel *channel = group->membership;

	if (--channel->groups == 0)
		ibta_channel_close(channel);
}

void ibta_multicast_arrives(struct ibta_node *node, const struct vb_route *route,
			    const struct vb_ib_packet *packet)
{
	struct vb_listeners listeners = { .driver = &node->driver->verbs,
					  .gid = &route->destination };
	struct vb_qp *qp;

	if (ibta_channel_find(node, &route->source))
		listeners.sender = packet->source_qpn;
	qp = vb_listeners_next(&listeners);
	if (!qp)
		ibta_drop(node, IBTA_DROP_NO_QP);
	for (; qp; qp = vb_listeners_next(&listeners))
		ibta_datagram_arrives(ibta_qp_of(qp), route, packet);
}
