/*
 * What lies between the transport and a loaded driver. Going out, a frame gets its ICRC and its
 * station. Coming in, it is checked, and dropped unless it is this process's.
 *
 * A request to connect names a port and no process. If it is for this host, its sender finds the
 * listener and writes the answer in the PSN, which such a datagram has no use for. One from another
 * host goes to every station, and each looks for the listener itself.
 */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/log.h"
#include "core/multicast.h"
#include "core/tap.h"
#include "drivers/ibta/driver.h"
#include "drivers/ibta/frame.h"
#include "drivers/ibta/gids.h"
#include "drivers/link/link.h"
#include "os/fd.h"
#include "os/poller.h"
#include "wire/crc.h"

#define FIRST_SOURCE_PORT 0xc000U
#define STATION_BITS 10

struct cable {
	struct vb_list entry;
	const struct link_driver *driver;
	const struct vb_device *device;
	void *state; /* the driver's */
	int fd;
	int poller; /* stands in for `fd`, so that one that has failed can be taken out */
	bool failed;
	uint32_t station;
	uint32_t host_mark; /* tells our loopback addresses from another host's */
	uint32_t callee;    /* of the request that is being sent */
	struct vb_icrc_memo memo;
};

static struct vb_list cables = VB_LIST_INIT(cables);

/* A driver may use any system call, though posting and polling are no cancellation points. */
static int hold_cancellation(void)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	return state;
}

static void close_cable(void *state)
{
	struct cable *cable = state;
	int cancel_state = hold_cancellation();

	vb_fd_close(cable->poller);
	vb_fd_disown(cable->fd);
	cable->driver->loaded.close(cable->state);
	pthread_setcancelstate(cancel_state, NULL);
	vb_list_remove(&cable->entry);
	free(cable);
}

static int watch_descriptor(struct cable *cable)
{
	cable->poller = vb_poller_open();
	if (cable->poller < 0)
		return cable->poller;
	return vb_poller_add(cable->poller, cable->fd, POLLIN, cable) ?: vb_fd_borrow(cable->fd);
}

static int open_cable(const struct vb_link_end *end, void **opened, char why[VB_LINK_WHY])
{
	const struct vb_device *device = vb_container_of(end->device, const struct vb_device, ibv);
	const struct link_driver *driver = link_driver_of(device);
	char reason[VB_LINK_WHY] = "";
	void *state = NULL;
	struct cable *cable = malloc(sizeof(*cable));
	int fd = cable ? driver->loaded.open(end, &state, reason) : -ENOMEM;

	if (fd < 0) {
		(void)snprintf(why, VB_LINK_WHY, "the link does not open: %.*s", VB_LINK_WHY - 25,
			       *reason ? reason : strerror(-fd));
		free(cable);
		return fd;
	}
	*cable = (struct cable){
		.driver = driver,
		.device = device,
		.state = state,
		.fd = fd,
		.station = end->station,
		.host_mark = vb_crc32(0, &end->address, sizeof(end->address)) << STATION_BITS &
			     VB_PSN_MASK,
	};
	vb_list_append(&cables, &cable->entry);
	int error = watch_descriptor(cable);

	if (error) {
		(void)snprintf(why, VB_LINK_WHY, "cannot wait on the link's descriptor, %d: %s", fd,
			       strerror(-error));
		close_cable(cable);
		return error;
	}
	*opened = cable;
	return cable->poller;
}

static void forget_cables(void)
{
	vb_list_each(cable, &cables, struct cable, entry) {
		if (cable->driver->loaded.forget)
			cable->driver->loaded.forget();
		vb_list_remove(&cable->entry);
	}
	link_forget();
}

static int measure(void *state, const union ibv_gid *remote, struct vb_reach *reach)
{
	const struct cable *cable = state;
	const struct vb_link *loaded = &cable->driver->loaded;

	reach->largest_frame = (uint32_t)loaded->largest_frame;
	return loaded->measure ? loaded->measure(cable->state, remote, reach) : 0;
}

/* A sender's name in a capture. */
static struct vb_route sender_of(const struct vb_route *route)
{
	return (struct vb_route){ .source = route->source, .source_port = route->source_port };
}

VB_COLD static void show(const struct vb_route *route, const struct vb_frame *frames, size_t count,
			 bool sending)
{
	const struct vb_route sender = sender_of(route);

	if (sending)
		vb_tap->announce(&sender, sizeof(sender));
	else if (vb_tap->is_announced(&sender, sizeof(sender)))
		return;
	for (size_t i = 0; i < count; i++)
		ibta_frame_show(route, 0, &frames[i]);
	vb_tap->flush();
}

/* A multicast QP number is past the last block. */
static uint32_t station_named(const struct vb_frame *frame)
{
	uint32_t block = ibta_addressee(frame, VB_LINK_EVERYONE);

	return block <= IBTA_LAST_BLOCK ? block : VB_LINK_EVERYONE;
}

static uint32_t address_frame(const struct cable *cable, const struct vb_frame *frame)
{
	uint32_t service;

	if (!ibta_is_request(frame, &service))
		return station_named(frame);
	if (cable->callee)
		vb_put_be24(frame->bytes + VB_BTH_PSN_AT, cable->host_mark | cable->callee);
	return cable->callee;
}

static void send_frames(void *state, uint32_t unknown, const struct vb_route *route,
			const struct vb_frame *frames, size_t count)
{
	const struct cable *cable = state;
	uint32_t stations[VB_LINK_BATCH];
	struct vb_route sealed = *route;

	if (cable->failed)
		return;
	sealed.source_port = (uint16_t)(FIRST_SOURCE_PORT + cable->station);
	for (size_t i = 0; i < count; i++) {
		stations[i] = address_frame(cable, &frames[i]);
		vb_icrc_seal(&sealed, 0, frames[i].bytes, frames[i].size);
	}
	if (vb_tapped())
		show(&sealed, frames, count, true);
	int cancel_state = hold_cancellation();

	for (size_t first = 0, next = 1; first < count; first = next++) {
		while (next < count && stations[next] == stations[first])
			next++;
		cable->driver->loaded.send(cable->state, stations[first], &sealed, frames + first,
					   next - first);
	}
	pthread_setcancelstate(cancel_state, NULL);
}

/*
 * The path keeps the station, so that a repeat finds it even if the listener has since closed. With
 * no listener the request comes back to us, and we turn it away.
 */
int link_send_message(struct vb_ib_path *path, const struct vb_ib_message *message)
{
	const union ibv_gid *host = &path->address.grh.dgid;
	struct cable *cable = ibta_channel_find(ibta_node_of(path->device->driver), host)->state;

	if ((message->kind != VB_IB_REQ && message->kind != VB_IB_SIDR_REQ) ||
	    !ibta_gid_is_ours(host))
		return ibta_cm_send(path, message);
	uint32_t service =
		(uint32_t)message->port_space << 16 | vb_address_port(&message->destination);

	if (!path->route || !link_station_is_live((uint32_t)path->route))
		path->route = link_listener(host, service) ?: cable->station;
	cable->callee = (uint32_t)path->route;
	int error = ibta_cm_send(path, message);

	cable->callee = VB_LINK_EVERYONE;
	return error;
}

static bool is_ours(const struct cable *cable, const struct vb_route *route,
		    const struct vb_frame *frame)
{
	uint32_t service, station;

	if (!ibta_is_request(frame, &service)) {
		station = station_named(frame);
	} else if (ibta_gid_is_ours(&route->source)) {
		return vb_get_be24(frame->bytes + VB_BTH_PSN_AT) ==
		       (cable->host_mark | cable->station);
	} else {
		station = link_listener(&route->destination, service);
	}
	return station == cable->station || station == VB_LINK_EVERYONE;
}

static bool is_taken(struct cable *cable, const struct vb_route *route,
		     const struct vb_frame *frame)
{
	const struct ibta_driver *driver = &cable->driver->ibta;

	if (frame->size < VB_BTH_SIZE + VB_ICRC_SIZE || frame->size > VB_LINK_LARGEST_FRAME) {
		ibta_link_drops(driver, IBTA_DROP_MALFORMED);
		return false;
	}
	if (!is_ours(cable, route, frame))
		return false;
	if (vb_tapped())
		show(route, frame, 1, false);
	/* No other IPv4 id will do, so that the check keeps all its 32 bits. */
	if (vb_icrc_verify(route, 0, frame->bytes, frame->size, &cable->memo) == 0)
		return true;
	ibta_link_drops(driver, IBTA_DROP_CORRUPT);
	return false;
}

/* Its descriptor may stay readable for ever. Work then fails as it does for a silent peer. */
VB_COLD static void fail(struct cable *cable, int result)
{
	vb_log_error(
		"%s: the link has failed, and carries nothing until the device is opened afresh: %s",
		cable->device->ibv.name,
		result < 0 ? strerror(-result) : "it gave more frames than a batch");
	vb_poller_remove(cable->poller, cable->fd);
	cable->failed = true;
}

static int take_frames(struct cable *cable, struct vb_route *route, struct vb_frame *frames)
{
	int count = cable->driver->loaded.receive(cable->state, route, frames), kept = 0;

	if (!count || count == -EAGAIN || count == -EINTR)
		return -EAGAIN;
	if (count < 0 || count > VB_LINK_BATCH) {
		fail(cable, count);
		return -EAGAIN;
	}
	if (!ibta_gid_lookup(cable->device, &route->destination) &&
	    !vb_is_multicast_gid(cable->device, &route->destination))
		return 0;
	for (int i = 0; i < count; i++)
		if (is_taken(cable, route, &frames[i]))
			frames[kept++] = frames[i];
	return kept;
}

static int receive_frames(void *state, struct vb_route *route,
			  struct vb_frame frames[VB_LINK_BATCH])
{
	struct cable *cable = state;

	if (cable->failed)
		return -EAGAIN;
	int cancel_state = hold_cancellation();

	*route = (struct vb_route){ 0 };
	int count = take_frames(cable, route, frames);

	pthread_setcancelstate(cancel_state, NULL);
	return count;
}

const struct vb_link link_cable = {
	.size = sizeof(struct vb_link),
	.open = open_cable,
	.close = close_cable,
	.send = send_frames,
	.receive = receive_frames,
	.measure = measure,
	.forget = forget_cables,
};
