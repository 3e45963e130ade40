/* Event channels and events. */
#include "abi/rdmacm/id.h"

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct vb_cm_channel *channel = NULL;
	int error = vb_open_devices() ?: VB_VERB(__func__, NULL, vb_cm_channel_create(&channel));

	return vb_as_null(error, channel);
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	if (channel)
		vb_as_errno(VB_VERB(__func__, channel,
				    vb_cm_channel_destroy(vb_cm_channel_of(channel))));
}

static void attach(struct rdma_cm_event *event, const struct vb_cm_group *group)
{
	event->status = -ibv_attach_mcast(event->id->qp, &group->gid, group->lid);
	if (event->status)
		event->event = RDMA_CM_EVENT_MULTICAST_ERROR;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	struct vb_cm_event *taken = NULL;

	if (!channel || !event)
		return vb_as_minus_one(-EINVAL);
	int error = VB_VERB(__func__, channel, vb_cm_event_take(vb_cm_channel_of(channel), &taken));

	if (taken) {
		if (taken->group.receives && taken->rdma.id->qp)
			attach(&taken->rdma, &taken->group);
		*event = &taken->rdma;
	}
	return vb_as_minus_one(error);
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return vb_as_minus_one(-EINVAL);
	const struct vb_call call = { __func__, NULL, __builtin_return_address(0), true };
	struct vb_cm_id *owner = NULL;
	int error = vb_cm_event_release(&call, vb_container_of(event, struct vb_cm_event, rdma),
					&owner);

	if (owner)
		VB_ACKNOWLEDGE(VB_CM_EVENT, owner, events_acknowledged, 1);
	return vb_as_minus_one(error);
}

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg)
{
	if (!id || event != RDMA_CM_EVENT_USER)
		return vb_as_minus_one(-EINVAL);
	return VB_ON_ID(id, vb_cm_write_event(vb_cm_id_of(id), event, status, arg));
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
	return vb_cm_event_name(event);
}
