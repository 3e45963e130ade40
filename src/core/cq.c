#include "core/cq.h"

#include <errno.h>
#include <stdlib.h>

#include "core/lock.h"
#include "core/log.h"
#include "core/qp.h"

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
	*created = channel;
	return 0;
}

int vb_channel_destroy(struct vb_channel *channel)
{
	int error = vb_object_remove(vb_context_of(channel->ibv.context), &channel->object);

	if (error)
		return error;
	vb_event_queue_close(&channel->queue);
	free(channel);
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
	uint32_t waiting = cq->head - cq->tail;

	if (size < 1 || size > most || (uint32_t)size < waiting)
		return vb_refuse(EINVAL, "a CQ size of %d is not within %u to %d", size,
				 MAX(waiting, 1), most);
	uint32_t slots = vb_round_to_power_of_two((uint32_t)size + 1);
	struct vb_cqe *entries = aligned_alloc(VB_CACHE_LINE, slots * sizeof(*entries));

	if (!entries)
		return -ENOMEM;
	for (uint32_t i = 0; i < waiting; i++)
		entries[i] = cq->entries[(cq->tail + i) & cq->mask];
	free(cq->entries);
	cq->entries = entries;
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
	free(cq);
}

static void count_channel_user(struct ibv_comp_channel *channel, int change)
{
	channel->refcnt += change;
	vb_channel_of(channel)->object.users += (unsigned int)change;
}

int vb_cq_create(struct vb_context *context, const struct ibv_cq_init_attr_ex *attr,
		 struct vb_cq **created)
{
	struct ibv_context *owner = &context->verbs.context;

	if (attr->comp_vector >= (uint32_t)owner->num_comp_vectors)
		return vb_refuse(EINVAL, "there is no completion vector %d",
				 (int)attr->comp_vector);
	if (attr->channel && attr->channel->context != owner)
		return vb_refuse(EINVAL, "the completion channel belongs to another context");
	int error = vb_object_admit(context, VB_CQ);
	struct vb_cq *cq = error ? NULL : calloc(1, sizeof(*cq));

	if (!cq)
		return error ? error : -ENOMEM;
	cq->ibv.context = owner;
	error = vb_cq_resize(cq, (int)attr->cqe);
	if (error) {
		free(cq);
		return error;
	}
	cq->ibv.channel = attr->channel;
	cq->ibv.cq_context = attr->cq_context;
	cq->ibv.handle = vb_object_add(context, &cq->object, VB_CQ, discard_cq);
	pthread_mutex_init(&cq->ibv.mutex, NULL);
	pthread_cond_init(&cq->ibv.cond, NULL);
	if (attr->channel)
		count_channel_user(attr->channel, 1);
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
	free(cq->entries);
	return 0;
}

void vb_cq_purge(struct vb_cq *cq, uint32_t qp_num)
{
	uint32_t kept = cq->tail;

	for (uint32_t at = cq->tail; at != cq->head; at++) {
		const struct vb_cqe *entry = &cq->entries[at & cq->mask];

		if (entry->wc.qp_num == qp_num)
			*entry->freed += entry->frees;
		else
			cq->entries[kept++ & cq->mask] = *entry;
	}
	cq->head = kept;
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

void vb_cq_overflow(struct vb_cq *cq)
{
	struct vb_context *context = vb_context_of(cq->ibv.context);
	const struct vb_cqe *lost = vb_cq_next(cq);

	/* The queue pairs fail later, because a driver is in the middle of one of them. */
	vb_timer_start(&cq->overrun_timer, 0, fail_users);
	if (cq->overrun)
		return;
	cq->overrun = true;
	vb_log_error("%s: CQ overrun: a completion of QP %#x found all %u entries unpolled",
		     context->device->ibv.name, lost->wc.qp_num, cq->mask);
	vb_async_raise(
		context, &cq->object,
		(struct ibv_async_event){ .element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR });
}

/* A program with an armed queue may go to sleep in its own poll(2), and we would not know. */
VB_INLINE bool may_sleep_unseen(const struct vb_cq *cq)
{
	return cq->arming != VB_UNARMED && !vb_channel_of(cq->ibv.channel)->queue.waits_here;
}

int vb_poll_cq(struct ibv_cq *ibv, int most, struct ibv_wc *wc)
{
	struct vb_cq *cq = vb_cq_of(ibv);
	int count = 0;

	vb_lock_politely();
	bool spinning = !may_sleep_unseen(cq);

	/* Taking in no more than is asked for lets the program repost its receives in time. */
	if ((int)(cq->head - cq->tail) < most) {
		if (vb_likely(spinning))
			vb_program_polls();
		else
			vb_progress(VB_PASS_THOROUGH);
	}
	for (; count < most && cq->tail != cq->head; count++) {
		const struct vb_cqe *entry = &cq->entries[cq->tail++ & cq->mask];

		wc[count] = entry->wc;
		*entry->freed += entry->frees;
	}
	if (vb_unlikely(cq->overrun) && !count)
		count = -EOVERFLOW;
	vb_program_found(count || !spinning);
	vb_unlock();
	return count;
}

int vb_req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	struct vb_cq *cq = vb_cq_of(ibv);

	if (!ibv->channel)
		return 0;
	vb_lock();
	if (cq->arming != VB_ARMED)
		cq->arming = solicited_only ? VB_ARMED_FOR_SOLICITED : VB_ARMED;
	if (may_sleep_unseen(cq))
		vb_program_may_sleep();
	vb_unlock();
	return 0;
}
