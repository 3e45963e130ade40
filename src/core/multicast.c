#include "core/multicast.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/log.h"

static bool has_lids(const struct vb_device *device)
{
	return device->port.link_layer == IBV_LINK_LAYER_INFINIBAND;
}

bool vb_is_multicast_gid(const struct vb_device *device, const union ibv_gid *gid)
{
	static const uint8_t ipv4_prefix[12] = { [10] = 0xff, 0xff };

	return gid->raw[0] == 0xff ||
	       (!has_lids(device) && !memcmp(gid->raw, ipv4_prefix, sizeof(ipv4_prefix)) &&
		gid->raw[sizeof(ipv4_prefix)] >> 4 == 0xe);
}

static struct vb_group *find_group(const struct vb_device *device, const union ibv_gid *gid,
				   uint16_t lid)
{
	vb_list_each(group, &device->groups, struct vb_group, node)
		if ((group->lid == lid || !has_lids(device)) &&
		    !memcmp(group->gid.raw, gid->raw, sizeof(gid->raw)))
			return group;
	return NULL;
}

static struct vb_member *find_member(const struct vb_group *group, const struct vb_qp *qp)
{
	vb_list_each(member, &group->members, struct vb_member, node)
		if (member->qp == qp)
			return member;
	return NULL;
}

static int check_group(const struct vb_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	const struct vb_device *device = qp->device;

	if (!device->attr.max_mcast_grp)
		return vb_refuse(EOPNOTSUPP, "%s has no multicast", device->ibv.name);
	if (qp->ibv.qp_type != IBV_QPT_UD)
		return vb_refuse(EINVAL, "only a UD QP can be in a multicast group");
	if (!vb_is_multicast_gid(device, gid) || (has_lids(device) && !vb_is_multicast_lid(lid)))
		return vb_refuse(EINVAL, "a group needs a multicast GID, and a multicast LID");
	return 0;
}

static int create_group(struct vb_device *device, const union ibv_gid *gid, uint16_t lid,
			struct vb_group **created)
{
	if (device->group_count == device->attr.max_mcast_grp)
		return vb_refuse(ENOMEM, "%s has reached its max_mcast_grp", device->ibv.name);
	struct vb_group *group = calloc(1, sizeof(*group));

	if (!group)
		return -ENOMEM;
	group->gid = *gid;
	group->lid = has_lids(device) ? lid : 0;
	vb_list_init(&group->members);
	int error = device->driver->join_group(device, group);

	if (error) {
		free(group);
		return error;
	}
	vb_list_append(&device->groups, &group->node);
	device->group_count++;
	*created = group;
	return 0;
}

int vb_group_attach(struct vb_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	struct vb_device *device = qp->device;
	int error = check_group(qp, gid, lid);

	if (!error && device->driver->prepare_groups)
		error = device->driver->prepare_groups(device);
	if (error)
		return error;
	/* What was sent before now is not for this queue pair. */
	vb_progress(VB_PASS_THOROUGH);
	struct vb_group *group = find_group(device, gid, lid);

	if (group && find_member(group, qp))
		return 0;
	if (group && group->member_count == device->attr.max_mcast_qp_attach)
		return vb_refuse(ENOMEM, "the group has reached max_mcast_qp_attach");
	struct vb_member *member = malloc(sizeof(*member));

	if (!member)
		return -ENOMEM;
	error = group ? 0 : create_group(device, gid, lid, &group);
	if (error) {
		free(member);
		return error;
	}
	member->qp = qp;
	vb_list_append(&group->members, &member->node);
	group->member_count++;
	qp->object.users++;
	return 0;
}

static bool detach(struct vb_group *group, struct vb_qp *qp)
{
	struct vb_member *member = find_member(group, qp);

	if (!member)
		return false;
	vb_list_remove(&member->node);
	free(member);
	qp->object.users--;
	if (--group->member_count)
		return true;
	vb_list_remove(&group->node);
	qp->device->group_count--;
	qp->driver->leave_group(qp->device, group);
	free(group);
	return true;
}

int vb_group_detach(struct vb_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	int error = check_group(qp, gid, lid);

	if (error)
		return error;
	/* What a card would have taken in by now still arrives. */
	vb_progress(VB_PASS_THOROUGH);
	struct vb_group *group = find_group(qp->device, gid, lid);

	if (!group || !detach(group, qp))
		return vb_refuse(EINVAL, "QP %#x is not attached to the group", qp->ibv.qp_num);
	return 0;
}

void vb_groups_detach(struct vb_qp *qp)
{
	vb_list_each(group, &qp->device->groups, struct vb_group, node)
		if (qp->object.users)
			detach(group, qp);
}

static bool enter_next_device(struct vb_listeners *listeners)
{
	struct vb_device *devices;

	for (int count = vb_devices(&devices); listeners->devices_seen < count;) {
		const struct vb_device *device = &devices[listeners->devices_seen++];
		struct vb_group *group = find_group(device, listeners->gid, listeners->lid);

		if (group && device->driver == listeners->driver) {
			listeners->at = group->members.next;
			listeners->end = &group->members;
			return true;
		}
	}
	return false;
}

struct vb_qp *vb_listeners_next(struct vb_listeners *listeners)
{
	while (listeners->at != listeners->end || enter_next_device(listeners)) {
		struct vb_qp *qp = vb_container_of(listeners->at, struct vb_member, node)->qp;

		listeners->at = listeners->at->next;
		if (!qp->deaf_to_itself || qp->ibv.qp_num != listeners->sender)
			return qp;
	}
	return NULL;
}
