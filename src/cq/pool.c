/* A pool of CQs that QPs share. */
#include <stdlib.h>
#include <unistd.h>

#include "cq/internal.h"
#include "util/number.h"

#define DEFAULT_ENTRIES 4096

struct vbcq_pool {
	struct ibv_context *context;
	struct vbcq_attr attr;
	unsigned int width; /* how many CQs can work at once */
	unsigned int max_entries;

	pthread_mutex_t mutex;
	struct vb_list cqs;
	unsigned int count;
};

struct vbcq_pool *vbcq_pool_create(struct ibv_context *context, const struct vbcq_attr *attr)
{
	static const struct vbcq_attr defaults = { .poll = VBCQ_POLL_THREAD };
	struct ibv_device_attr device;

	attr = attr ? attr : &defaults;
	if (!context || attr->poll != VBCQ_POLL_THREAD)
		return vb_null_with(-EINVAL);
	int error = vb_verb_error(ibv_query_device(context, &device));

	if (error || attr->entries > (unsigned int)device.max_cqe)
		return vb_null_with(error ? error : -EINVAL);
	struct vbcq_pool *pool = malloc(sizeof(*pool));

	if (!pool)
		return NULL;
	*pool = (struct vbcq_pool){
		.context = context,
		.attr = *attr,
		.width = MAX(MIN(context->num_comp_vectors, sysconf(_SC_NPROCESSORS_ONLN)), 1),
		.max_entries = (unsigned int)device.max_cqe,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cqs = VB_LIST_INIT(pool->cqs),
	};
	if (!attr->entries)
		pool->attr.entries = MIN(DEFAULT_ENTRIES, pool->max_entries);
	return pool;
}

static struct vbcq *grow(struct vbcq_pool *pool, uint64_t entries)
{
	struct vbcq_attr attr = pool->attr;

	if (entries > pool->max_entries)
		return vb_null_with(-ENOSPC);
	/* Each CQ has a thread, so their number should grow far more slowly than the QPs'. */
	uint64_t doubled = (uint64_t)attr.entries << MIN(pool->count / pool->width, 31);

	attr.entries = (unsigned int)MAX(MIN(doubled, pool->max_entries), entries);
	attr.comp_vector = pool->count % pool->width;
	struct vbcq *cq = vbcq_alloc(pool->context, &attr);

	if (cq) {
		vb_list_append(&pool->cqs, &cq->in_pool);
		pool->count++;
	}
	return cq;
}

/* Room can only grow until the release, since nobody else reserves on these CQs. */
struct vbcq *vb_pool_choose(struct vbcq_pool *pool, uint64_t entries)
{
	struct vbcq *lightest = NULL;

	pthread_mutex_lock(&pool->mutex);
	vb_list_each(cq, &pool->cqs, struct vbcq, in_pool)
		if (entries <= cq->attr.entries - cq->reserved &&
		    (!lightest || cq->reserved < lightest->reserved))
			lightest = cq;
	if (lightest && (!lightest->reserved || pool->count >= pool->width))
		return lightest;
	return grow(pool, entries);
}

void vb_pool_release(struct vbcq_pool *pool)
{
	pthread_mutex_unlock(&pool->mutex);
}

int vbcq_pool_destroy(struct vbcq_pool *pool)
{
	if (!pool)
		return 0;
	if (vb_in_callback)
		return -EDEADLK;
	vb_list_each(cq, &pool->cqs, struct vbcq, in_pool)
		if (cq->queues)
			return -EBUSY;
	vb_list_each(cq, &pool->cqs, struct vbcq, in_pool)
		vbcq_free(cq);
	pthread_mutex_destroy(&pool->mutex);
	free(pool);
	return 0;
}
