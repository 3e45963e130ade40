/* Shared receive queues. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/receive.h"
#include "core/roster.h"
#include "core/xrc.h"

static void discard_srq(struct vb_object *object)
{
	struct vb_srq *srq = vb_container_of(object, struct vb_srq, object);

	vb_srq_destroy(srq);
	vb_handle_free(srq);
}

int vb_srq_create(struct vb_pd *pd, struct ibv_srq_init_attr *init, struct vb_srq **created)
{
	struct vb_context *context = vb_context_of(pd->ibv.context);
	const struct ibv_device_attr *limits = &context->device->attr;
	struct ibv_srq_attr *attr = &init->attr;

	if (!attr->max_wr || attr->max_wr > (uint32_t)limits->max_srq_wr ||
	    attr->max_sge > (uint32_t)limits->max_srq_sge)
		return vb_refuse(EINVAL, "an SRQ takes 1 to %d requests of up to %d SGEs",
				 limits->max_srq_wr, limits->max_srq_sge);
	int error = vb_object_admit(context, VB_SRQ);
	struct vb_srq *srq = error ? NULL : vb_roster_allocate(VB_SRQ, sizeof(*srq));

	if (!srq ||
	    vb_receive_queue_init(&srq->rq, &pd->ibv, attr->max_wr, MAX(attr->max_sge, 1))) {
		vb_roster_free(srq);
		return error ? error : -ENOMEM;
	}
	srq->ibv = (struct ibv_srq){
		.context = pd->ibv.context,
		.srq_context = init->srq_context,
		.pd = &pd->ibv,
		.handle = vb_object_add(context, &srq->object, VB_SRQ, discard_srq),
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	srq->pd = pd->protection;
	pd->object.users++;
	attr->max_sge = srq->rq.max_sge;
	vb_object_announce(&srq->object, srq);
	*created = srq;
	return 0;
}

static int resize(struct vb_srq *srq, uint32_t depth)
{
	struct vb_work_queue *rq = &srq->rq;
	uint32_t least = MAX(rq->posted - rq->freed, 1);
	int most = vb_context_of(srq->ibv.context)->device->attr.max_srq_wr;

	if (depth < least || depth > (uint32_t)most)
		return vb_refuse(EINVAL, "max_wr %u is not within %u to %d", depth, least, most);
	if (rq->adapter)
		return vb_refuse(EOPNOTSUPP, "an SRQ whose ring the program holds keeps its size");
	return vb_work_queue_resize(rq, srq->ibv.pd, depth, rq->max_sge, rq->stride);
}

int vb_srq_modify(struct vb_srq *srq, const struct ibv_srq_attr *attr, int mask)
{
	uint32_t depth = mask & IBV_SRQ_MAX_WR ? attr->max_wr : srq->rq.depth;
	uint32_t limit = mask & IBV_SRQ_LIMIT ? attr->srq_limit : srq->limit;

	if (mask & ~(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT))
		return vb_refuse(EINVAL, "the SRQ's mask %#x has unknown flags", mask);
	if (limit > depth)
		return vb_refuse(EINVAL, "srq_limit %u is above max_wr %u", limit, depth);
	int error = depth == srq->rq.depth ? 0 : resize(srq, depth);

	if (!error)
		srq->limit = limit;
	return error;
}

int vb_srq_query(const struct vb_srq *srq, struct ibv_srq_attr *attr)
{
	*attr = (struct ibv_srq_attr){ srq->rq.depth, srq->rq.max_sge, srq->limit };
	return 0;
}

int vb_srq_destroy(struct vb_srq *srq)
{
	int error = vb_object_remove(vb_context_of(srq->ibv.context), &srq->object);

	if (error)
		return error;
	if (srq->xrcd)
		vb_xrc_srq_remove(srq);
	vb_pd_of(srq->ibv.pd)->object.users--;
	vb_storage_put(&srq->rq.storage);
	return 0;
}

const struct vb_receive *vb_srq_take(struct vb_srq *srq, struct vb_receive *copy)
{
	struct vb_work_queue *rq = &srq->rq;

	if (vb_unlikely(rq->posted - rq->done <= srq->limit)) {
		vb_receives_refill(rq);
		if (rq->done == rq->posted)
			return NULL;
	}
	memcpy(copy, vb_work_queue_slot(rq, rq->done++), rq->stride);
	if (vb_unlikely(rq->posted - rq->done < srq->limit)) {
		srq->limit = 0;
		vb_async_raise(
			vb_context_of(srq->ibv.context), &srq->object,
			(struct ibv_async_event){ .element.srq = &srq->ibv,
						  .event_type = IBV_EVENT_SRQ_LIMIT_REACHED });
	}
	return copy;
}
