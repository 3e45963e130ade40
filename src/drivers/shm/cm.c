#include "drivers/shm/cm.h"

#include <string.h>

static bool reaches(const struct vb_device *device, const union vb_address *local,
		    const union vb_address *remote)
{
	return vb_address_is_local(remote);
}

/* The first device reaches all that any does, so it is at both ends of every path. */
static int find_path(struct vb_ib_path *path)
{
	uint16_t lid = path->device->port.lid;

	path->local_gid = shm_gid(lid, 0);
	path->address = (struct ibv_ah_attr){
		.grh.dgid = path->local_gid,
		.dlid = lid,
		.port_num = VB_PORT,
	};
	path->mtu = path->device->port.active_mtu;
	return 0;
}

static bool gets_answer(enum vb_ib_kind kind)
{
	return kind == VB_IB_REQ || kind == VB_IB_REP || kind == VB_IB_DREQ ||
	       kind == VB_IB_SIDR_REQ;
}

/* A path's route is the peer's node. */
static int send_message(struct vb_ib_path *path, const struct vb_ib_message *message)
{
	struct shm_link *link;
	int node = path->route ? (int)path->route : shm_owner_find(message);
	int error = node < 0 ? node : shm_link_get((uint32_t)node, &link);

	if (error)
		return error;
	path->route = (uint64_t)node;
	link->expects_frames |= gets_answer(message->kind);
	shm_link_send_control(
		link, (struct shm_frame){ .kind = SHM_CM, .length = sizeof(*message) }, message);
	return 0;
}

static struct vb_device *first_device(void)
{
	struct vb_device *device;

	vb_devices(&device);
	while (device->driver != &vb_shm_driver)
		device++;
	return device;
}

void shm_cm_receive(struct shm_link *link, const struct shm_arrival *arrival)
{
	struct vb_ib_path path = { .device = first_device(), .route = link->peer_node };
	struct vb_ib_message message;

	if (arrival->size != sizeof(message)) {
		shm_link_break(link, "it sent a connection manager's message of the wrong size");
		return;
	}
	memcpy(&message, arrival->bytes, sizeof(message));
	path.local = message.destination;
	path.remote = message.source;
	find_path(&path);
	vb_ib_receive(&path, &message);
}

void shm_cm_link_lost(struct shm_link *link)
{
	vb_ib_route_lost(&shm_cm_driver, link->peer_node);
}

const struct vb_cm_driver shm_cm_driver = {
	.protocol = &vb_ib_protocol,
	.has_datagrams = true,
	.binding_size = sizeof(struct shm_binding),
	.reaches = reaches,
	.bind = shm_port_bind,
	.listen = shm_port_listen,
	.unbind = shm_port_unbind,
	.hold_block = shm_block_hold,
	.release_block = shm_block_release,
	.block_hold_size = sizeof(struct vb_claim),
	.find_path = find_path,
	.send = send_message,
};
