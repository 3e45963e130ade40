/* An id's multicast groups. No subnet manager hands them out, so every process derives the same. */
#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cm/id.h"
#include "core/log.h"
#include "core/multicast.h"
#include "os/random.h"

#define MULTICAST_LIDS (VB_PERMISSIVE_LID - VB_FIRST_MULTICAST_LID)
#define ETHERNET_HOP_LIMIT 64
/* The second pair of bytes of an InfiniBand group's GID says where it came from. */
#define FROM_IPV4 0x40
#define FROM_IPV6 0x60
#define ASSIGNED 0xa0
#define FOR_IPOIB 0x1b
#define FOR_UDP 0x01

struct membership {
	struct vb_list node;
	union vb_address address;
	struct vb_cm_group group;
};

/* RFC 4391, with the mark by which Linux keeps RDMA_PS_UDP apart from IP traffic. */
static union ibv_gid infiniband_gid(const struct vb_cm_id *id, const union vb_address *address)
{
	union ibv_gid gid = vb_address_to_gid(address);
	uint8_t prefix[] = { 0xff, 0x12, FROM_IPV6, FOR_IPOIB, 0xff, 0xff };

	if (gid.raw[0] == 0xff && gid.raw[2] == ASSIGNED && gid.raw[3] == FOR_IPOIB)
		return gid;
	if (vb_address_is_wildcard(address)) {
		gid = (union ibv_gid){ .global.interface_id = vb_random() };
		prefix[2] = ASSIGNED;
	} else if (id->rdma.ps == RDMA_PS_UDP) {
		prefix[3] = FOR_UDP;
	}
	if (address->any.sa_family == AF_INET && prefix[2] != ASSIGNED) {
		gid.global.interface_id &= htobe64(0x0fffffff);
		prefix[2] = FROM_IPV4;
	}
	memcpy(gid.raw, prefix, sizeof(prefix));
	return gid;
}

/* Groups may share a LID, since the GID tells them apart. */
static uint16_t lid_of(const union ibv_gid *gid)
{
	return (uint16_t)(VB_FIRST_MULTICAST_LID +
			  be64toh(gid->global.interface_id) % MULTICAST_LIDS);
}

static int find_address(const struct vb_cm_id *id, const union vb_address *address,
			struct ibv_ah_attr *attr)
{
	union ibv_gid own = vb_address_to_gid(vb_cm_local(id));
	struct ibv_gid_entry entry;

	*attr = (struct ibv_ah_attr){ .grh.traffic_class = id->tos,
				      .is_global = 1,
				      .port_num = VB_PORT };
	if (id->device->port.link_layer == IBV_LINK_LAYER_INFINIBAND) {
		attr->grh.dgid = infiniband_gid(id, address);
		attr->dlid = lid_of(&attr->grh.dgid);
		return 0;
	}
	attr->grh.dgid = vb_address_to_gid(address);
	attr->grh.hop_limit = ETHERNET_HOP_LIMIT;
	if (vb_address_is_wildcard(address))
		return vb_refuse(EINVAL, "only InfiniBand can assign a group");
	for (int index = 0; index < id->device->port.gid_tbl_len; index++) {
		attr->grh.sgid_index = (uint8_t)index;
		if (!vb_query_gid(id->device, VB_PORT, (uint32_t)index, &entry) &&
		    !memcmp(entry.gid.raw, own.raw, sizeof(own.raw)))
			return 0;
	}
	return vb_refuse(EADDRNOTAVAIL, "the id's address is none of its device's GIDs");
}

static int check_join(const struct vb_cm_id *id, const struct sockaddr *from,
		      union vb_address *address)
{
	if (!id->device || !vb_cm_is_datagram(id))
		return vb_refuse(EINVAL, "only a datagram id that has a device can join a group");
	if (!id->device->attr.max_mcast_grp)
		return vb_refuse(EOPNOTSUPP, "%s has no multicast", id->device->ibv.name);
	if (!from || vb_address_read(address, from) ||
	    !(vb_address_is_group(address) || vb_address_is_wildcard(address)))
		return vb_refuse(EINVAL, "a group needs an IPv4 or IPv6 multicast address");
	return 0;
}

int vb_cm_join(struct vb_cm_id *id, const struct sockaddr *from, bool send_only, void *context)
{
	struct rdma_ud_param param = { context, .qp_num = VB_MULTICAST_QPN, .qkey = RDMA_UDP_QKEY };
	union vb_address address;
	int error = check_join(id, from, &address) ?: find_address(id, &address, &param.ah_attr);

	if (error)
		return error;
	struct membership *member = malloc(sizeof(*member));
	struct vb_cm_event *event =
		member ? vb_cm_event_make(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0, NULL) : NULL;

	if (!event) {
		free(member);
		return -ENOMEM;
	}
	member->address = address;
	member->group =
		(struct vb_cm_group){ param.ah_attr.grh.dgid, param.ah_attr.dlid, !send_only };
	vb_list_append(&id->groups, &member->node);
	event->rdma.param.ud = param;
	event->group = member->group;
	vb_cm_event_post(id, event);
	return 0;
}

static void leave(struct vb_cm_id *id, struct membership *member)
{
	vb_list_each(event, &id->unread, struct vb_cm_event, owned) {
		if (event->rdma.event == RDMA_CM_EVENT_MULTICAST_JOIN &&
		    !memcmp(event->group.gid.raw, member->group.gid.raw, sizeof(union ibv_gid))) {
			vb_cm_event_drop(event);
			break;
		}
	}
	vb_list_remove(&member->node);
	free(member);
}

int vb_cm_leave(struct vb_cm_id *id, const struct sockaddr *from, struct vb_cm_group *left)
{
	union vb_address address;

	if (!from || vb_address_read(&address, from))
		return vb_refuse(EINVAL, "an address must be IPv4 or IPv6");
	vb_list_each(member, &id->groups, struct membership, node) {
		if (vb_address_same_host(&member->address, &address)) {
			*left = member->group;
			leave(id, member);
			return 0;
		}
	}
	return vb_refuse(EADDRNOTAVAIL, "the id has not joined %s", vb_address_text(&address).text);
}

void vb_cm_leave_all(struct vb_cm_id *id)
{
	vb_list_each(member, &id->groups, struct membership, node)
		leave(id, member);
}
