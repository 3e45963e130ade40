/* The ways to peers. A local address is opened when it is first used. */
#include <errno.h>
#include <stdlib.h>

#include "core/log.h"
#include "drivers/ibta/node.h"

struct ibta_channel *ibta_channel_find(const struct ibta_node *node, const union ibv_gid *local)
{
	vb_list_each(channel, &node->channels, struct ibta_channel, entry)
		if (node->driver->one_channel ||
		    !memcmp(channel->local.raw, local->raw, sizeof(local->raw)))
			return channel;
	return NULL;
}

static int open_channel(const struct vb_device *device, const union ibv_gid *local,
			enum vb_verbosity complaint)
{
	struct ibta_node *node = ibta_node_of(device->driver);
	const struct vb_link_end end = { &device->ibv, *local, node->block,
					 vb_process_config()->fabric };
	char why[VB_LINK_WHY];

	if (ibta_channel_find(node, local))
		return 0;
	struct ibta_channel *channel = calloc(1, sizeof(*channel));

	if (!channel)
		return -ENOMEM;
	int fd = node->driver->link.open(&end, &channel->state, why);

	if (fd < 0) {
		vb_log(complaint, "%s: %s", device->ibv.name, why);
		free(channel);
		return fd;
	}
	int error = vb_traffic_borrow(&channel->traffic, fd, POLLIN, ibta_channel_ready);

	if (error) {
		node->driver->link.close(channel->state);
		free(channel);
		return error;
	}
	channel->node = node;
	channel->local = *local;
	vb_list_append(&node->channels, &channel->entry);
	return 0;
}

int ibta_link_uses(const struct vb_device *device, const union ibv_gid *local, void **channel)
{
	int error = open_channel(device, local, VB_ERRORS);

	if (!error)
		*channel = ibta_channel_find(ibta_node_of(device->driver), local)->state;
	return error;
}

int ibta_channels_expect_datagrams(const struct vb_device *device)
{
	const struct ibta_node *node = ibta_node_of(device->driver);
	struct ibv_gid_entry entry;

	for (int index = 0; index < device->port.gid_tbl_len; index++) {
		if (vb_query_gid(device, VB_PORT, (uint32_t)index, &entry))
			continue;
		int error = open_channel(device, &entry.gid, index ? VB_DEBUG : VB_ERRORS);

		if (error && !index)
			return error;
		if (!error && node->driver->expect_datagrams)
			node->driver->expect_datagrams(ibta_channel_find(node, &entry.gid)->state);
	}
	return 0;
}

void ibta_channel_close(struct ibta_channel *channel)
{
	vb_list_remove(&channel->entry);
	vb_traffic_detach(&channel->traffic);
	channel->node->driver->link.close(channel->state);
	free(channel);
}

void ibta_channels_close(struct ibta_node *node)
{
	vb_list_each(channel, &node->channels, struct ibta_channel, entry)
		ibta_channel_close(channel);
}

static union ibv_gid source_of(const struct vb_device *device, const struct ibv_ah_attr *address)
{
	struct ibv_gid_entry entry;

	vb_query_gid(device, VB_PORT, address->grh.sgid_index, &entry);
	return entry.gid;
}

int ibta_check_address(const struct vb_device *device, const struct ibv_ah_attr *address)
{
	if (!address->is_global)
		return vb_refuse(EINVAL, "RoCE needs a GRH: set is_global, dgid and sgid_index");
	union ibv_gid source = source_of(device, address);
	const union ibv_gid *destination = &address->grh.dgid;

	if (!destination->global.subnet_prefix && !destination->global.interface_id)
		return vb_refuse(EINVAL, "the dgid is all zeros");
	if (vb_gid_is_ipv4(&source) != vb_gid_is_ipv4(destination))
		return vb_refuse(EINVAL, "sgid_index %u is %s, which cannot reach the dgid %s",
				 address->grh.sgid_index, vb_gid_text(&source).text,
				 vb_gid_text(destination).text);
	return open_channel(device, &source, VB_ERRORS);
}

struct ibta_path ibta_path_to(const struct vb_device *device, const struct ibv_ah_attr *address)
{
	const struct ibv_global_route *grh = &address->grh;
	union ibv_gid source = source_of(device, address);

	return (struct ibta_path){
		ibta_channel_find(ibta_node_of(device->driver), &source),
		{ source, grh->dgid, grh->flow_label, grh->traffic_class, grh->hop_limit, 0 },
	};
}

int ibta_path_measure(const struct ibta_path *path, struct vb_reach *reach)
{
	const struct ibta_node *node = path->channel->node;
	const struct vb_link *link = &node->driver->link;
	const struct vb_route *route = &path->route;

	*reach = (struct vb_reach){ IBTA_BATCH_BYTES, IBTA_DEFAULT_WINDOW };
	int error =
		link->measure ? link->measure(path->channel->state, &route->destination, reach) : 0;

	if (error)
		vb_log_error("%s: there is no route from %s to %s: %s", node->device->ibv.name,
			     vb_gid_text(&route->source).text,
			     vb_gid_text(&route->destination).text, strerror(-error));
	return error;
}

enum ibv_mtu ibta_mtu_within(uint32_t largest_packet)
{
	enum ibv_mtu mtu = IBV_MTU_4096;

	while (mtu && vb_mtu_bytes(mtu) + VB_IB_OVERHEAD > largest_packet)
		mtu--;
	return mtu;
}

struct ibta_peer *ibta_peer_get(const struct ibta_path *path, uint32_t qpn, uint32_t window)
{
	const union ibv_gid *address = &path->route.destination;
	struct vb_list *peers = &path->channel->node->peers;
	uint32_t block = qpn >> IBTA_INDEX_BITS;

	vb_list_each(peer, peers, struct ibta_peer, entry) {
		if (peer->block == block &&
		    !memcmp(peer->address.raw, address->raw, sizeof(address->raw))) {
			peer->users++;
			return peer;
		}
	}
	struct ibta_peer *peer = malloc(sizeof(*peer));

	if (!peer)
		return NULL;
	*peer = (struct ibta_peer){
		.address = *address, .block = block, .users = 1, .window = window
	};
	vb_list_init(&peer->waiting);
	vb_list_append(peers, &peer->entry);
	return peer;
}

void ibta_peer_put(struct ibta_peer *peer)
{
	if (!peer || --peer->users)
		return;
	vb_list_remove(&peer->entry);
	free(peer);
}
