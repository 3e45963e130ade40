#include "core/ah.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/log.h"
#include "wire/roce.h"

int vb_address_check(const struct vb_device *device, const struct ibv_ah_attr *address)
{
	struct ibv_gid_entry source;

	if (address->port_num != VB_PORT)
		return vb_refuse(EINVAL, "the address names port %u, and %s has only port %d",
				 address->port_num, device->ibv.name, VB_PORT);
	if (address->is_global && vb_query_gid(device, VB_PORT, address->grh.sgid_index, &source))
		return vb_refuse(EINVAL, "sgid_index %u names no GID", address->grh.sgid_index);
	return device->driver->check_address ? device->driver->check_address(device, address) : 0;
}

static void discard_ah(struct vb_object *object)
{
	vb_ah_destroy(vb_container_of(object, struct vb_ah, object));
}

int vb_ah_create(struct vb_pd *pd, const struct ibv_ah_attr *address, struct vb_ah **created)
{
	struct vb_context *context = vb_context_of(pd->ibv.context);
	int error = vb_object_admit(context, VB_AH);

	if (!error)
		error = vb_address_check(context->device, address);
	struct vb_ah *ah = error ? NULL : malloc(sizeof(*ah));

	if (!ah)
		return error ? error : -ENOMEM;
	ah->address = *address;
	ah->ibv = (struct ibv_ah){ pd->ibv.context, &pd->ibv,
				   vb_object_add(context, &ah->object, VB_AH, discard_ah) };
	pd->object.users++;
	vb_object_announce(&ah->object, ah);
	*created = ah;
	return 0;
}

int vb_ah_destroy(struct vb_ah *ah)
{
	vb_object_remove(vb_context_of(ah->ibv.context), &ah->object);
	vb_pd_of(ah->ibv.pd)->object.users--;
	vb_handle_free(ah);
	return 0;
}

int vb_gid_find(const struct vb_device *device, const union ibv_gid *gid)
{
	struct ibv_gid_entry entry;

	for (int index = 0; index < device->port.gid_tbl_len; index++)
		if (!vb_query_gid(device, VB_PORT, (uint32_t)index, &entry) &&
		    !memcmp(entry.gid.raw, gid->raw, sizeof(gid->raw)))
			return index;
	return -ENOENT;
}

int vb_address_of_sender(const struct vb_device *device, uint8_t port, const struct ibv_wc *wc,
			 const struct ibv_grh *grh, struct ibv_ah_attr *address)
{
	*address = (struct ibv_ah_attr){
		.dlid = wc->slid,
		.sl = wc->sl,
		.src_path_bits = wc->dlid_path_bits,
		.port_num = port,
	};
	if (!(wc->wc_flags & IBV_WC_GRH))
		return 0;

	struct vb_route route;

	if (!vb_grh_parse((const uint8_t *)grh, &route))
		return vb_refuse(EPROTONOSUPPORT, "the GRH is neither an IPv4 nor an IPv6 header");
	int index = port == VB_PORT ? vb_gid_find(device, &route.destination) : -ENOENT;

	if (index < 0)
		return vb_refuse(ENOENT, "the datagram's destination is none of this port's GIDs");
	address->is_global = 1;
	address->grh = (struct ibv_global_route){
		.dgid = route.source,
		.flow_label = route.flow_label,
		.sgid_index = (uint8_t)index,
		.hop_limit = route.hop_limit,
		.traffic_class = route.traffic_class,
	};
	return 0;
}
