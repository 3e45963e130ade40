/* Contexts: the objects that they own, and the asynchronous events about those. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "core/cq.h"
#include "core/device.h"
#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/receive.h"
#include "core/reserve.h"
#include "core/roster.h"
#include "core/send.h"
#include "os/guard.h"

#define COMPLETION_VECTORS 4

struct async_event {
	struct vb_list node, owned;
	struct vb_object *object;
	struct ibv_async_event event;
};

static void publish(struct vb_context *context)
{
	struct ibv_context *ibv = &context->verbs.context;

	context->verbs.sz = sizeof(context->verbs);
	ibv->abi_compat = __VERBS_ABI_IS_EXTENDED;
	ibv->device = &context->device->ibv;
	/* There is no kernel to command, but programs duplicate it before they try to import. */
	ibv->cmd_fd = context->async.fd;
	ibv->async_fd = context->async.fd;
	ibv->num_comp_vectors = COMPLETION_VECTORS;
	pthread_mutex_init(&ibv->mutex, NULL);
	ibv->ops.post_send = vb_observed() ? vb_post_send_observed : vb_post_send;
	ibv->ops.post_recv = vb_observed() ? vb_post_recv_observed : vb_post_recv;
	ibv->ops.post_srq_recv = vb_observed() ? vb_post_srq_recv_observed : vb_post_srq_recv;
	ibv->ops.bind_mw = vb_bind_mw;
	ibv->ops.poll_cq = vb_observed() ? vb_poll_cq_observed : vb_poll_cq;
	ibv->ops.req_notify_cq = vb_observed() ? vb_req_notify_cq_observed : vb_req_notify_cq;
}

static int open_device(struct vb_device *device)
{
	int error = device->removed ? -ENODEV : vb_engine_hold();

	if (error || !vb_list_empty(&device->contexts))
		return error;
	error = device->driver->open(device);
	if (error)
		vb_engine_release();
	return error;
}

int vb_context_open(struct vb_device *device, struct vb_context **opened)
{
	struct vb_context *context = vb_roster_allocate(VB_CONTEXT, sizeof(*context));

	if (!context)
		return -ENOMEM;
	int error = vb_event_queue_open(&context->async);

	if (!error)
		error = open_device(device);
	if (error) {
		vb_event_queue_close(&context->async);
		vb_roster_free(context);
		return error;
	}
	vb_guard_install();
	context->device = device;
	for (int kind = 0; kind < VB_OBJECT_KINDS; kind++)
		vb_list_init(&context->objects[kind]);
	vb_list_append(&device->contexts, &context->node);
	publish(context);
	vb_hook(born, VB_CONTEXT, &context->verbs.context);
	*opened = context;
	return 0;
}

static void drop_event(struct vb_context *context, struct async_event *queued)
{
	vb_event_queue_remove(&context->async, &queued->node);
	vb_list_remove(&queued->owned);
	vb_reserve_free(queued);
}

void vb_context_close(struct vb_context *context)
{
	struct vb_device *device = context->device;

	if (context->lent)
		return;
	vb_hook(dying, VB_CONTEXT, &context->verbs.context);
	for (int kind = 0; kind < VB_OBJECT_KINDS; kind++)
		vb_list_each(object, &context->objects[kind], struct vb_object, node)
			object->discard(object);
	vb_list_each(queued, &context->async.events, struct async_event, node)
		drop_event(context, queued);
	vb_event_queue_close(&context->async);
	vb_list_remove(&context->node);
	vb_roster_hide(context);
	if (!vb_hook_ask(keeps, &context->verbs.context, context))
		vb_roster_free(context);
	if (vb_list_empty(&device->contexts))
		device->driver->close(device);
	vb_engine_release();
}

int vb_object_admit(const struct vb_context *context, enum vb_object_kind kind)
{
	const struct ibv_device_attr *attr = &context->device->attr;
	const struct {
		const char *name;
		int most;
	} limits[VB_OBJECT_KINDS] = {
		[VB_QP] = { "max_qp", attr->max_qp },
		[VB_AH] = { "max_ah", attr->max_ah },
		[VB_SRQ] = { "max_srq", attr->max_srq },
		[VB_MR] = { "max_mr", attr->max_mr },
		[VB_CQ] = { "max_cq", attr->max_cq },
		[VB_PD] = { "max_pd", attr->max_pd },
		[VB_CHANNEL] = { "channels", INT_MAX },
		[VB_MW] = { "max_mw", attr->max_mw },
		[VB_PARENT_DOMAIN] = { "max_pd", attr->max_pd },
	};

	if (context->object_count[kind] < (unsigned int)limits[kind].most)
		return 0;
	return vb_refuse(limits[kind].most ? ENOMEM : EOPNOTSUPP, "%s has reached its %s of %d",
			 context->device->ibv.name, limits[kind].name, limits[kind].most);
}

uint32_t vb_object_add(struct vb_context *context, struct vb_object *object,
		       enum vb_object_kind kind, void (*discard)(struct vb_object *object))
{
	vb_assert_locked();
	*object = (struct vb_object){ .kind = kind, .discard = discard };
	vb_list_init(&object->unread);
	vb_list_append(&context->objects[kind], &object->node);
	context->object_count[kind]++;
	return ++context->last_handle;
}

void vb_object_announce(struct vb_object *object, void *handle)
{
	object->handle = handle;
	vb_hook(born, object->kind, handle);
}

int vb_object_remove(struct vb_context *context, struct vb_object *object)
{
	vb_assert_locked();
	if (object->users)
		return vb_refuse(EBUSY, "cannot destroy an object with %u users", object->users);
	if (object->handle)
		vb_hook(dying, object->kind, object->handle);
	struct vb_adapter *adapter = object->adapter;

	object->adapter = NULL;
	if (adapter)
		adapter->release(adapter);
	vb_list_each(queued, &object->unread, struct async_event, owned)
		drop_event(context, queued);
	vb_list_remove(&object->node);
	context->object_count[object->kind]--;
	return 0;
}

void vb_async_raise(struct vb_context *context, struct vb_object *object,
		    struct ibv_async_event event)
{
	struct async_event *queued = vb_reserve_allocate(sizeof(*queued));

	if (!queued) {
		vb_log_error("out of memory: asynchronous event %d is lost", event.event_type);
		return;
	}
	*queued = (struct async_event){ .object = object, .event = event };
	if (object)
		vb_list_append(&object->unread, &queued->owned);
	vb_hook(async_raised, context, &event);
	vb_event_queue_push(&context->async, &queued->node);
}

int vb_async_take(struct vb_context *context, struct ibv_async_event *event)
{
	int error = vb_event_queue_wait(&context->async);

	if (error)
		return error;
	struct async_event *first =
		vb_container_of(context->async.events.next, struct async_event, node);

	*event = first->event;
	if (first->object) {
		first->object->async_events++;
		vb_hook(event_taken, VB_ASYNC_EVENT, first->object->handle);
	}
	drop_event(context, first);
	return 0;
}
