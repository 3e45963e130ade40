/* The RoCEv2 device: the InfiniBand transport over the UDP link. */
#include <errno.h>

#include "core/log.h"
#include "drivers/ibta/driver.h"
#include "drivers/isal.h"
#include "drivers/udp/udp.h"

static void describe(struct vb_device *device)
{
	device->attr.max_qp = IBTA_QPS - 1;
	/* As on rxe: perftest takes its own depth from the peer. We never use more than we offer.
	 */
	device->attr.max_qp_init_rd_atom = 128;
	device->port.gid_tbl_len = UDP_GIDS;
	device->port.port_cap_flags |= IBV_PORT_IP_BASED_GIDS;
	device->port.flags = IBV_QPF_GRH_REQUIRED;
	udp_gids_load(device);
}

static int query_gid(const struct vb_device *device, uint32_t index, struct ibv_gid_entry *entry)
{
	const struct vb_host_address *address = udp_gid_at(device, index);

	if (!address)
		return -ENODATA;
	entry->gid = udp_gid_of(address);
	entry->gid_type = IBV_GID_TYPE_ROCE_V2;
	entry->ndev_ifindex = address->index;
	return 0;
}

static int open_device(struct vb_device *device)
{
	const char *interface = device->config->interface;

	if (udp_gids_load(device))
		return vb_isal_load(device->ibv.name) ?: ibta_open(device);
	if (interface[0])
		vb_log_error("%s: there is no interface '%s' that is up and has an address",
			     device->ibv.name, interface);
	else
		vb_log_error("%s: no interface is up with an IPv4 address, not even lo",
			     device->ibv.name);
	return -ENODEV;
}

const struct ibta_driver vb_udp_driver = {
	.verbs = {
		IBTA_VERBS,
		.cm = &vb_udp_driver.cm,
		.describe = describe,
		.query_gid = query_gid,
		.open = open_device,
	},
	.cm = {
		IBTA_CM,
		.binding_size = sizeof(struct udp_binding),
		.reaches = udp_reaches,
		.find_path = udp_find_path,
		.bind = udp_bind,
		.listen = udp_listen,
		.unbind = udp_unbind,
	},
	.link = {
		.size = sizeof(struct vb_link),
		.open = udp_channel_open,
		.close = udp_channel_close,
		.send = udp_send,
		.receive = udp_receive,
		.measure = udp_measure,
		.forget = udp_forget,
	},
	.join = udp_join,
	.leave = udp_leave,
	.watch = udp_watch,
	.expect_datagrams = udp_expect_datagrams,
};
