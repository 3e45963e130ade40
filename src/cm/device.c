/* The devices as the connection manager has them: one context and one default PD each. */
#include <endian.h>
#include <errno.h>

#include "cm/ib_connection.h"
#include "core/log.h"
#include "core/process.h"

#define SELECTOR_EXACTLY 2

unsigned int vb_cm_life;

static struct shared {
	struct vb_context *context;
	struct vb_pd *pd;
} shared[VB_MAX_DEVICES];

static struct shared *shared_by(const struct vb_device *device)
{
	return &shared[device->config - vb_process_config()->devices];
}

static void forget(void)
{
	for (size_t i = 0; i < vb_count_of(shared); i++)
		shared[i] = (struct shared){ 0 };
	vb_cm_life++;
	vb_cm_channels_forget();
	vb_cm_ports_forget();
	vb_ib_forget();
}

int vb_cm_check_life(unsigned int life)
{
	if (life == vb_cm_life)
		return 0;
	return vb_refuse(EIO, "a forked child cannot use its parent's ids and event channels");
}

struct ibv_context *vb_cm_context(const struct vb_device *device)
{
	struct vb_context *context = shared_by(device)->context;

	return context ? &context->verbs.context : NULL;
}

int vb_cm_adopt_context(struct vb_context *context)
{
	static struct vb_process_observer observer = { .forget = forget, .exit = vb_ib_exit };
	struct shared *own = shared_by(context->device);
	int error = own->context ? -EEXIST : vb_pd_create(context, &own->pd);

	if (error)
		return error;
	own->context = context;
	context->lent = true;
	own->pd->object.users++;
	vb_process_observe(&observer);
	return 0;
}

bool vb_cm_device_suits(const struct vb_device *device, const struct vb_cm_id *id)
{
	const struct vb_cm_driver *driver = device->driver->cm;

	return driver && vb_cm_context(device) && !device->removed &&
	       (driver->has_datagrams || !vb_cm_is_datagram(id));
}

struct vb_device *vb_cm_find_device(const struct vb_cm_driver *driver,
				    const union vb_address *local, const union vb_address *remote)
{
	struct vb_device *devices;

	for (int i = 0, count = vb_devices(&devices); i < count; i++)
		if (devices[i].driver->cm == driver && vb_cm_context(&devices[i]) &&
		    !devices[i].removed && driver->reaches(&devices[i], local, remote))
			return &devices[i];
	return NULL;
}

void vb_cm_attach_device(struct vb_cm_id *id, struct vb_device *device)
{
	struct rdma_ib_addr *address = &id->rdma.route.addr.addr.ibaddr;
	struct ibv_gid_entry first;

	id->device = device;
	id->rdma.verbs = vb_cm_context(device);
	id->rdma.pd = &shared_by(device)->pd->ibv;
	id->rdma.port_num = VB_PORT;
	address->pkey = htobe16(VB_DEFAULT_PKEY);
	if (vb_cm_driver_of(id)->find_path && device->port.link_layer == IBV_LINK_LAYER_ETHERNET)
		address->sgid = vb_address_to_gid(vb_cm_local(id));
	else if (!vb_query_gid(device, VB_PORT, 0, &first))
		address->sgid = first.gid;
}

int vb_cm_find_path(const struct vb_cm_id *id, struct vb_ib_path *path)
{
	*path = (struct vb_ib_path){
		.device = id->device,
		.local = *vb_cm_local(id),
		.remote = *vb_cm_remote(id),
	};
	int error = vb_cm_driver_of(id)->find_path(path);

	path->address.grh.traffic_class = id->tos;
	return error;
}

void vb_cm_show_path(struct vb_cm_id *id, const struct vb_ib_path *path)
{
	const struct ibv_global_route *route = &path->address.grh;

	id->rdma.route.addr.addr.ibaddr.sgid = path->local_gid;
	id->rdma.route.addr.addr.ibaddr.dgid = route->dgid;
	id->path_record = (struct ibv_sa_path_rec){
		.dgid = route->dgid,
		.sgid = path->local_gid,
		.dlid = htobe16(path->address.dlid),
		.slid = htobe16(path->device->port.lid),
		.flow_label = htobe32(route->flow_label),
		.hop_limit = route->hop_limit,
		.traffic_class = route->traffic_class,
		.reversible = 1,
		.numb_path = 1,
		.pkey = htobe16(VB_DEFAULT_PKEY),
		.mtu_selector = SELECTOR_EXACTLY,
		.mtu = path->mtu,
		.rate_selector = SELECTOR_EXACTLY,
		.rate = IBV_RATE_100_GBPS,
		.packet_life_time_selector = SELECTOR_EXACTLY,
		.packet_life_time = id->ack_timeout ? id->ack_timeout - 1 : 0,
	};
	if (id->state >= VB_CM_ROUTED) {
		id->rdma.route.path_rec = &id->path_record;
		id->rdma.route.num_paths = 1;
	}
}
