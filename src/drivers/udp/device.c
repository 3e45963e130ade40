/* The RoCEv2 device: the InfiniBand transport over the UDP link. */
#include <errno.h>

#include "drivers/ibta/driver.h"
#include "drivers/udp/udp.h"
#include "os/fd.h"

static bool someone_receives_at(union vb_address address)
{
	vb_address_set_port(&address, VB_ROCE_PORT);
	int fd = vb_udp_open_sender(&address.any, vb_address_size(&address));

	vb_fd_close(fd);
	return fd == -EADDRINUSE;
}

static int find_path(struct vb_ib_path *path)
{
	return ibta_find_path(path, someone_receives_at);
}

static const char *scope(void)
{
	return UDP_SCOPE;
}

static int publish(void *channel, const union ibv_gid *local, uint32_t service)
{
	return udp_publish_service(channel, service);
}

static int services_changed(void *channel)
{
	return udp_group_refresh(channel);
}

const struct ibta_driver vb_udp_driver = {
	.verbs = {
		IBTA_VERBS,
		.cm = &vb_udp_driver.cm,
		.describe = ibta_describe,
		.query_gid = ibta_query_gid,
		.open = ibta_open_with_gids,
	},
	.cm = {
		IBTA_CM,
		.find_path = find_path,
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
	.scope = scope,
	.publish = publish,
	.services_changed = services_changed,
	.write_receipt = udp_write_receipt,
	.read_receipt = udp_read_receipt,
	.expect_datagrams = udp_expect_datagrams,
};
