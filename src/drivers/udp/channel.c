/* The sockets of one local address: the shared one that receives, and our own that sends. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/log.h"
#include "core/multicast.h"
#include "core/tap.h"
#include "drivers/udp/udp.h"
#include "os/fd.h"
#include "os/random.h"
#include "wire/ib.h"

#define FIRST_SOURCE_PORT 0xc000U
#define SOURCE_PORTS 0x4000U
/* More would only push the packets out of the cache before they are read. */
#define LARGEST_WINDOW (2000U << 10)

union vb_address udp_socket_address(const union ibv_gid *gid, uint16_t port, unsigned int interface)
{
	union vb_address address = vb_address_from_gid(gid, port);

	if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
		address.v6.sin6_scope_id = interface;
	return address;
}

static int open_sender(struct udp_channel *channel)
{
	uint32_t start = (uint32_t)vb_random();
	int fd = -EADDRINUSE;

	for (uint32_t tried = 0; tried < SOURCE_PORTS && fd == -EADDRINUSE; tried++) {
		channel->source_port = FIRST_SOURCE_PORT + (start + tried) % SOURCE_PORTS;
		union vb_address own = udp_socket_address(&channel->local, channel->source_port,
							  channel->interface);

		fd = vb_udp_open_sender(&own.any, vb_address_size(&own));
	}
	return fd;
}

static int open_sockets(struct udp_channel *channel, const struct vb_device *device)
{
	channel->interface = ibta_gid_lookup(device, &channel->local)->index;
	vb_list_append(&udp_self.channels, &channel->entry);
	union vb_address shared =
		udp_socket_address(&channel->local, VB_ROCE_PORT, channel->interface);

	channel->sender = open_sender(channel);
	if (channel->sender < 0)
		return channel->sender;
	channel->receiver = vb_udp_open_receiver(&shared.any, vb_address_size(&shared));
	return channel->receiver < 0 ? channel->receiver : udp_group_enter(channel);
}

/* Every member process has a socket of its own, and gets a copy. */
static int open_multicast(struct udp_channel *channel, const struct vb_device *device)
{
	union vb_address group =
		udp_socket_address(&channel->local, VB_ROCE_PORT, ibta_gid_at(device, 0)->index);
	int error = -ENODEV;

	channel->sender = -1;
	channel->receiver = vb_udp_open_receiver(&group.any, vb_address_size(&group));
	if (channel->receiver < 0)
		return channel->receiver;
	vb_udp_show_marks(channel->receiver, group.any.sa_family);
	for (uint32_t index = 0; index < IBTA_GIDS; index++) {
		const struct vb_host_address *own = ibta_gid_at(device, index);

		/* Several addresses share an interface, and it is enough that one interface works.
		 */
		if (own && !vb_udp_join(channel->receiver, &group.any, vb_address_size(&group),
					own->index))
			error = 0;
	}
	return error;
}

static const char *explain(int error)
{
	if (error == -EADDRINUSE)
		return "it is held by another user, by another program, or by the kernel's rdma_rxe";
	return error == -ENOENT ? "sharing it needs /proc" : strerror(-error);
}

int udp_channel_open(const struct vb_link_end *end, void **opened, char why[VB_LINK_WHY])
{
	const struct vb_device *device = vb_container_of(end->device, const struct vb_device, ibv);
	const union ibv_gid *local = &end->address;
	struct udp_channel *channel = calloc(1, sizeof(*channel));
	int error = -ENOMEM;

	if (channel) {
		channel->local = *local;
		channel->multicast = vb_is_multicast_gid(device, local);
		channel->receiver = channel->name = -1;
		vb_list_init(&channel->strays.list);
		error = channel->multicast ? open_multicast(channel, device)
					   : open_sockets(channel, device);
	}
	if (!error) {
		*opened = channel;
		return channel->receiver;
	}
	(void)snprintf(why, VB_LINK_WHY, "cannot use UDP port %d of %s: %s", VB_ROCE_PORT,
		       vb_gid_text(local).text, explain(error));
	if (channel)
		udp_channel_close(channel);
	return error;
}

void udp_channel_close(void *state)
{
	struct udp_channel *channel = state;

	udp_strays_finish(channel);
	vb_list_remove(&channel->entry);
	vb_fd_close(channel->receiver);
	vb_fd_close(channel->sender);
	vb_fd_close(channel->name);
	free(channel->roster.services);
	free(channel);
}

void udp_expect_datagrams(void *state)
{
	const struct udp_channel *channel = state;

	vb_udp_show_marks(channel->receiver, vb_gid_is_ipv4(&channel->local) ? AF_INET : AF_INET6);
}

int udp_measure(void *state, const union ibv_gid *remote, struct vb_reach *reach)
{
	const struct udp_channel *channel = state;
	union vb_address from = udp_socket_address(&channel->local, 0, channel->interface);
	union vb_address to = udp_socket_address(remote, VB_ROCE_PORT, channel->interface);
	int mtu = vb_udp_route_mtu(&from.any, &to.any, vb_address_size(&to));

	if (mtu < 0)
		return mtu;
	reach->largest_frame =
		(uint32_t)mtu - MIN((uint32_t)vb_roce_overhead(remote), (uint32_t)mtu);
	/* A peer on this host has asked for the same buffer, under the same limit. */
	if (ibta_gid_is_ours(remote))
		reach->window = MIN(vb_udp_capacity(channel->receiver), LARGEST_WINDOW);
	return 0;
}

static uint32_t block_named(const struct vb_frame *frame)
{
	return vb_get_be24(frame->bytes + VB_BTH_QPN_AT) >> IBTA_INDEX_BITS;
}

/* A run is steered as a whole, by its first packet. */
static size_t run_length(const struct vb_frame *frames, size_t count)
{
	size_t length = 1;

	while (length < count && frames[length - 1].size == frames->size &&
	       frames[length].size <= frames->size &&
	       block_named(&frames[length]) == block_named(frames))
		length++;
	return length;
}

void udp_send(void *state, uint32_t station, const struct vb_route *route,
	      const struct vb_frame *frames, size_t count)
{
	struct udp_channel *channel = state;
	union vb_address to =
		udp_socket_address(&route->destination, VB_ROCE_PORT, channel->interface);
	const struct vb_udp_marks marks = { route->traffic_class, route->hop_limit };
	struct vb_route sealed = *route;

	sealed.source_port = channel->source_port;
	if (vb_unlikely(memcmp(&marks, &channel->marks, sizeof(marks)) != 0))
		vb_udp_mark(channel->sender, to.any.sa_family, marks);
	channel->marks = marks;
	while (count) {
		size_t length = channel->sends_singly ? 1 : run_length(frames, count);
		struct vb_udp_run run = { frames->bytes, 0, (uint16_t)frames->size };

		for (size_t id = 0; id < length; id++) {
			vb_icrc_seal(&sealed, (uint16_t)id, frames[id].bytes, frames[id].size);
			run.size += frames[id].size;
		}
		if (vb_tapped())
			udp_tap_sending(channel, &sealed, frames, length);
		int error = vb_udp_send(channel->sender, &to.any, vb_address_size(&to), &run);

		/* Before Linux 6.11, a run needs an interface that computes checksums. */
		if (error == -EIO && length > 1) {
			channel->sends_singly = true;
			continue;
		}
		if (vb_unlikely(error))
			vb_log_debug("lost %zu packets to %s: %s", length,
				     vb_address_text(&to).text, strerror(-error));
		frames += length;
		count -= length;
	}
}

int udp_send_afresh(struct udp_channel *channel, const struct vb_route *route,
		    const struct vb_frame *frame)
{
	const struct vb_udp_marks marks = channel->marks;
	uint16_t port = channel->source_port;
	int sender = channel->sender, result = open_sender(channel);

	if (result >= 0) {
		channel->sender = result;
		udp_send(channel, VB_LINK_EVERYONE, route, frame, 1);
		vb_fd_close(channel->sender);
		result = channel->source_port;
	}
	channel->sender = sender;
	channel->source_port = port;
	channel->marks = marks;
	return result;
}

static bool is_for_the_group(const struct vb_frame *frame)
{
	if (vb_get_be24(frame->bytes + VB_BTH_QPN_AT) == VB_MULTICAST_QPN)
		return true;
	ibta_link_drops(&vb_udp_driver, IBTA_DROP_NO_QP);
	return false;
}

static bool is_ours(struct udp_channel *channel, const struct vb_route *route,
		    const struct vb_frame *frame, uint16_t likely_id)
{
	if (vb_unlikely(frame->size < VB_BTH_SIZE + VB_ICRC_SIZE))
		ibta_link_drops(&vb_udp_driver, IBTA_DROP_MALFORMED);
	else if (vb_unlikely(vb_icrc_verify(route, likely_id, frame->bytes, frame->size,
					    &channel->memo) < 0))
		ibta_link_drops(&vb_udp_driver, IBTA_DROP_CORRUPT);
	else if (vb_unlikely(channel->multicast))
		return is_for_the_group(frame);
	else if (vb_unlikely(udp_is_probe(frame)))
		udp_probe_arrives(channel, route, frame);
	else if (vb_unlikely(udp_addressee(&channel->roster, frame) != udp_self.block))
		udp_stray_keep(channel, route, frame);
	else
		return true;
	return false;
}

int udp_receive(void *state, struct vb_route *route, struct vb_frame frames[IBTA_BATCH_PACKETS])
{
	struct udp_channel *channel = state;
	struct vb_udp_run run = { channel->arrivals, 0, 0 };
	struct vb_udp_marks marks;
	union vb_address from;
	uint32_t at = 0;
	int count = 0;

	if (vb_udp_receive(channel->receiver, &run, &from.v6, &marks))
		return -EAGAIN;
	*route = (struct vb_route){ .source = vb_address_to_gid(&from),
				    .destination = channel->local,
				    .traffic_class = marks.traffic_class,
				    .hop_limit = marks.hop_limit,
				    .source_port = vb_address_port(&from) };
	for (uint16_t id = 0; at < run.size || !id; at += run.datagram_size, id++) {
		struct vb_frame frame = { channel->arrivals + at,
					  MIN(run.datagram_size, run.size - at) };

		if (vb_tapped())
			udp_tap_received(channel, route, &frame, id);
		if (!is_ours(channel, route, &frame, id))
			continue;
		if (count < IBTA_BATCH_PACKETS)
			frames[count++] = frame;
		else
			ibta_link_drops(&vb_udp_driver, IBTA_DROP_OVERLOAD);
	}
	return count;
}
