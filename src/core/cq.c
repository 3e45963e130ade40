#include "core/cq.h"

#include <errno.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/qp.h"
#include "core/roster.h"

#define TIMES (IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
#define KNOWN_FLAGS (IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)

static void discard_channel(struct vb_object *object)
{
	vb_channel_destroy(vb_container_of(object, struct vb_channel, object));
}

int vb_channel_create(struct vb_context *context, struct vb_channel **created)
{
	struct vb_channel *channel = calloc(1, sizeof(*channel));
	int error = channel ? vb_event_queue_open(&channel->queue) : -ENOMEM;

	if (error) {
		free(channel);
		return error;
	}
	channel->ibv.context = &context->verbs.context;
	channel->ibv.fd = channel->queue.fd;
	vb_object_add(context, &channel->object, VB_CHANNEL, discard_channel);
	vb_object_announce(&channel->object, channel);
	*created = channel;
	return 0;
}

int vb_channel_destroy(struct vb_channel *channel)
{
	int error = vb_object_remove(vb_context_of(channel->ibv.context), &channel->object);

	if (error)
		return error;
	vb_event_queue_close(&channel->queue);
	vb_handle_free(channel);
	return 0;
}

int vb_channel_take(struct vb_channel *channel, struct vb_cq **cq)
{
	int error = vb_event_queue_wait(&channel->queue);

	if (error)
		return error;
	struct vb_cq *first = vb_container_of(channel->queue.events.next, struct vb_cq, event);

	vb_event_queue_remove(&channel->queue, &first->event);
	if (--first->events_queued)
		vb_event_queue_push(&channel->queue, &first->event);
	first->events_taken++;
	vb_hook(event_taken, VB_CQ_EVENT, first);
	*cq = first;
	return 0;
}

void vb_cq_notify(struct vb_cq *cq)
{
	cq->arming = VB_UNARMED;
	if (!cq->events_queued++)
		vb_event_queue_push(&vb_channel_of(cq->ibv.channel)->queue, &cq->event);
}

int vb_cq_resize(struct vb_cq *cq, int size)
{
	int most = vb_context_of(cq->ibv.context)->device->attr.max_cqe;

	vb_cq_close_holes(cq);
	uint32_t waiting = cq->head - cq->tail;

	if (cq->object.adapter)
		return vb_refuse(EOPNOTSUPP, "a CQ whose ring the program holds keeps its size");
	if (size < 1 || size > most || (uint32_t)size < waiting)
		return vb_refuse(EINVAL, "a CQ size of %d is not within %u to %d", size,
				 MAX(waiting, 1), most);
	uint32_t slots = vb_round_to_power_of_two((uint32_t)size + 1);
	size_t slot_size = sizeof(struct vb_cqe) + (cq->timed ? sizeof(*cq->times) : 0);
	struct vb_storage storage;
	struct vb_cqe *entries = vb_storage_get(&storage, cq->parent, slots * slot_size);

	if (!entries)
		return -ENOMEM;
	uint64_t *times = cq->timed ? (uint64_t *)(void *)&entries[slots] : NULL;

	for (uint32_t i = 0; i < waiting; i++) {
		entries[i] = cq->entries[(cq->tail + i) & cq->mask];
		if (times)
			times[i] = cq->times[(cq->tail + i) & cq->mask];
	}
	vb_storage_put(&cq->storage);
	cq->storage = storage;
	cq->entries = entries;
	cq->times = times;
	cq->mask = slots - 1;
	cq->tail = 0;
	cq->head = waiting;
	cq->ibv.cqe = (int)cq->mask;
	return 0;
}

static void discard_cq(struct vb_object *object)
{
	struct vb_cq *cq = vb_container_of(object, struct vb_cq, object);

	vb_cq_destroy(cq);
	vb_handle_free(cq);
}

static void count_channel_user(struct ibv_comp_channel *channel, int change)
{
	channel->refcnt += change;
	vb_channel_of(channel)->object.users += (unsigned int)change;
}

static uint32_t flags_of(const struct ibv_cq_init_attr_ex *attr)
{
	return attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
}

static int check_init(struct vb_context *context, const struct ibv_cq_init_attr_ex *attr)
{
	const struct ibv_context *owner = &context->verbs.context;

	if (attr->comp_vector >= (uint32_t)owner->num_comp_vectors)
		return vb_refuse(EINVAL, "there is no completion vector %d",
				 (int)attr->comp_vector);
	if (attr->channel && attr->channel->context != owner)
		return vb_refuse(EINVAL, "the completion channel belongs to another context");
	if (attr->comp_mask & ~(uint32_t)(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD))
		return vb_refuse(EINVAL, "CQ comp_mask %#x has unknown flags", attr->comp_mask);
	if ((attr->wc_flags & ~(uint64_t)(IBV_WC_STANDARD_FLAGS | TIMES)) ||
	    (flags_of(attr) & ~(uint32_t)KNOWN_FLAGS))
		return vb_refuse(EOPNOTSUPP, "the CQ's flags or wc_flags are not supported");
	if ((attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD) &&
	    (!attr->parent_domain || attr->parent_domain->context != owner ||
	     vb_pd_of(attr->parent_domain)->object.kind != VB_PARENT_DOMAIN))
		return vb_refuse(EINVAL, "parent_domain is no parent domain of this context");
	return vb_object_admit(context, VB_CQ);
}

int vb_cq_create(struct vb_context *context, const struct ibv_cq_init_attr_ex *attr,
		 struct vb_cq **created)
{
	int error = check_init(context, attr);
	struct vb_cq *cq = error ? NULL : vb_roster_allocate(VB_CQ, sizeof(*cq));

	if (!cq)
		return error ? error : -ENOMEM;
	cq->ibv.context = &context->verbs.context;
	cq->timed = attr->wc_flags & TIMES;
	cq->ignores_overrun = flags_of(attr) & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
	if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_PD)
		cq->parent = vb_pd_of(attr->parent_domain);
	error = vb_cq_resize(cq, (int)attr->cqe);
	if (error) {
		vb_roster_free(cq);
		return error;
	}
	cq->irregular = vb_observed();
	cq->ibv.channel = attr->channel;
	cq->ibv.cq_context = attr->cq_context;
	cq->ibv.handle = vb_object_add(context, &cq->object, VB_CQ, discard_cq);
	pthread_mutex_init(&cq->ibv.mutex, NULL);
	pthread_cond_init(&cq->ibv.cond, NULL);
	if (attr->channel)
		count_channel_user(attr->channel, 1);
	if (cq->parent)
		cq->parent->object.users++;
	vb_cq_extend(cq);
	vb_object_announce(&cq->object, cq);
	*created = cq;
	return 0;
}

int vb_cq_destroy(struct vb_cq *cq)
{
	int error = vb_object_remove(vb_context_of(cq->ibv.context), &cq->object);

	if (error)
		return error;
	if (cq->ibv.channel) {
		vb_event_queue_remove(&vb_channel_of(cq->ibv.channel)->queue, &cq->event);
		count_channel_user(cq->ibv.channel, -1);
	}
	vb_timer_stop(&cq->overrun_timer);
	vb_cq_close_holes(cq);
	vb_storage_put(&cq->storage);
	if (cq->parent)
		cq->parent->object.users--;
	return 0;
}

static void fail_users(struct vb_timer *timer)
{
	struct vb_cq *cq = vb_container_of(timer, struct vb_cq, overrun_timer);
	struct vb_context *context = vb_context_of(cq->ibv.context);

	vb_list_each(qp, &context->objects[VB_QP], struct vb_qp, object.node) {
		if ((qp->send_cq == cq || qp->recv_cq == cq) && qp->state != IBV_QPS_RESET &&
		    qp->state != IBV_QPS_ERR) {
			vb_qp_raise(qp, IBV_EVENT_QP_FATAL);
			vb_qp_move(qp, IBV_QPS_ERR);
		}
	}
}

/* Returns whether it has made room. */
static bool overflow(struct vb_cq *cq)
{
	struct vb_context *context = vb_context_of(cq->ibv.context);
	const struct vb_cqe *lost = vb_cq_next(cq);

	if (cq->ignores_overrun) {
		vb_cq_pop(cq);
		return true;
	}
	/* The queue pairs fail later, because a driver is in the middle of one of them. */
	vb_timer_start(&cq->overrun_timer, 0, fail_users);
	if (cq->overrun)
		return false;
	cq->overrun = cq->irregular = true;
	vb_hook(overrun, cq, lost);
	vb_log_error("%s: CQ overrun: a completion of QP %#x found all %u entries unpolled",
		     context->device->ibv.name, lost->wc.qp_num, cq->mask);
	vb_async_raise(
		context, &cq->object,
		(struct ibv_async_event){ .element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR });
	return false;
}

VB_OUT_OF_LINE static void publish_next(struct vb_cq *cq, bool solicited)
{
	struct vb_adapter *adapter = cq->object.adapter;

	if (adapter && cq->head - cq->tail == cq->mask)
		adapter->make_room(adapter);
	if ((cq->head - cq->tail == cq->mask || cq->overrun) && !overflow(cq))
		return;
	if (adapter)
		adapter->show(adapter, vb_cq_next(cq), solicited);
	vb_cq_advance(cq, solicited);
}

void vb_cq_deliver(struct vb_cq *cq, const struct vb_cqe *entry, bool solicited)
{
	if (cq->head - cq->tail == cq->mask)
		vb_cq_close_holes(cq);
	*vb_cq_next(cq) = *entry;
	publish_next(cq, solicited);
}

void vb_cq_publish_slowly(struct vb_cq *cq, bool solicited)
{
	if (cq->object.adapter && !vb_observed()) {
		publish_next(cq, solicited);
		return;
	}
	/* A copy, because an observer may deliver others first. */
	struct vb_cqe entry = *vb_cq_next(cq);

	vb_hook(completed, cq, &entry);
	if (!vb_hook_ask(delays_completion, cq, &entry, solicited))
		vb_cq_deliver(cq, &entry, solicited);
}
