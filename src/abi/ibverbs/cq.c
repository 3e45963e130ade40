/* Completion queues and channels. Polling and arming go straight to the core. */
#include "core/cq.h"

#include <stdlib.h>

#include "abi/ibverbs/object.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct vb_channel *channel = NULL;
	int error = VB_IN_CONTEXT(context, vb_channel_create(vb_context_of(context), &channel));

	return vb_as_null(error, channel);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return vb_as_errno(VB_ON(channel, vb_channel_destroy(vb_channel_of(channel))));
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	struct vb_cq *cq = NULL;
	int error = VB_NAMED("ibv_create_cq", context, context,
			     vb_call_uses(attr->channel)
				     ?: vb_cq_create(vb_context_of(context), attr, &cq));

	return vb_as_null(error, cq);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = (uint32_t)cqe,
		.cq_context = cq_context,
		.channel = channel,
		.comp_vector = (uint32_t)comp_vector,
	};

	return ibv_cq_ex_to_cq(create_cq_ex(context, &attr));
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
	return vb_as_errno(VB_ON(cq, vb_cq_resize(vb_cq_of(cq), cqe)));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	struct vb_cq *own = vb_cq_of(cq);
	int error = VB_ON(cq, vb_cq_destroy(own));

	if (error)
		return vb_as_errno(error);
	VB_AWAIT_ACKNOWLEDGED(cq, comp_events_completed, own->events_taken);
	VB_AWAIT_ACKNOWLEDGED(cq, async_events_completed, own->object.async_events);
	vb_handle_free(own);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	struct vb_cq *ready = NULL;
	int error = VB_ON(channel, vb_channel_take(vb_channel_of(channel), &ready));

	if (error)
		return vb_as_minus_one(error);
	*cq = &ready->ibv;
	*cq_context = ready->ibv.cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
	VB_ACKNOWLEDGE(VB_CQ_EVENT, cq, comp_events_completed, nevents);
}

void vb_offer_cq_verbs(struct verbs_context *verbs)
{
	verbs->create_cq_ex = create_cq_ex;
}
