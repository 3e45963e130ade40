#include "core/domain.h"

#include <errno.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/log.h"
#include "util/number.h"

#define ALLOCATORS IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
#define PD_CONTEXT IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
/* What the allocators are told that they allocate. The upper half would name a vendor. */
#define QUEUE_RESOURCE 1

static void discard_pd(struct vb_object *object)
{
	vb_pd_destroy(vb_container_of(object, struct vb_pd, object));
}

static int create(struct vb_context *context, enum vb_object_kind kind, struct vb_pd **created)
{
	int error = vb_object_admit(context, kind);
	struct vb_pd *pd = error ? NULL : calloc(1, sizeof(*pd));

	if (!pd)
		return error ? error : -ENOMEM;
	pd->ibv.context = &context->verbs.context;
	pd->ibv.handle = vb_object_add(context, &pd->object, kind, discard_pd);
	pd->protection = pd;
	*created = pd;
	return 0;
}

int vb_pd_create(struct vb_context *context, struct vb_pd **created)
{
	int error = create(context, VB_PD, created);

	if (!error)
		vb_object_announce(&(*created)->object, *created);
	return error;
}

static void count_uses(const struct vb_pd *parent, int change)
{
	parent->protection->object.users += (unsigned int)change;
	if (parent->parent.td)
		vb_td_of(parent->parent.td)->object.users += (unsigned int)change;
}

int vb_parent_domain_create(struct vb_context *context,
			    const struct ibv_parent_domain_init_attr *attr, struct vb_pd **created)
{
	const struct ibv_context *owner = &context->verbs.context;

	if (attr->comp_mask & ~(uint32_t)(ALLOCATORS | PD_CONTEXT))
		return vb_refuse(EINVAL, "comp_mask %#x has unknown flags", attr->comp_mask);
	if (!attr->pd || attr->pd->context != owner || (attr->td && attr->td->context != owner))
		return vb_refuse(EINVAL, "a parent domain needs a PD, and any TD, of its context");
	if ((attr->comp_mask & ALLOCATORS) && (!attr->alloc || !attr->free))
		return vb_refuse(EINVAL, "a parent domain needs both allocators or neither");
	int error = create(context, VB_PARENT_DOMAIN, created);

	if (error)
		return error;
	struct vb_pd *pd = *created;

	/* An older program's structure ends where its mask does. */
	pd->parent = (struct ibv_parent_domain_init_attr){
		.td = attr->td,
		.alloc = attr->comp_mask & ALLOCATORS ? attr->alloc : NULL,
		.free = attr->comp_mask & ALLOCATORS ? attr->free : NULL,
		.pd_context = attr->comp_mask & PD_CONTEXT ? attr->pd_context : NULL,
	};
	pd->protection = vb_pd_of(attr->pd)->protection;
	count_uses(pd, 1);
	vb_object_announce(&pd->object, pd);
	return 0;
}

int vb_pd_destroy(struct vb_pd *pd)
{
	int error = vb_object_remove(vb_context_of(pd->ibv.context), &pd->object);

	if (error)
		return error;
	if (pd->protection != pd)
		count_uses(pd, -1);
	vb_handle_free(pd);
	return 0;
}

static void discard_td(struct vb_object *object)
{
	vb_td_destroy(vb_container_of(object, struct vb_td, object));
}

int vb_td_create(struct vb_context *context, const struct ibv_td_init_attr *attr,
		 struct vb_td **created)
{
	if (attr->comp_mask)
		return vb_refuse(EINVAL, "comp_mask %#x has unknown flags", attr->comp_mask);
	struct vb_td *td = malloc(sizeof(*td));

	if (!td)
		return -ENOMEM;
	td->ibv.context = &context->verbs.context;
	vb_object_add(context, &td->object, VB_TD, discard_td);
	vb_object_announce(&td->object, td);
	*created = td;
	return 0;
}

int vb_td_destroy(struct vb_td *td)
{
	int error = vb_object_remove(vb_context_of(td->ibv.context), &td->object);

	if (!error)
		vb_handle_free(td);
	return error;
}

void *vb_storage_get(struct vb_storage *storage, struct vb_pd *pd, size_t size)
{
	size = roundup(size, VB_CACHE_LINE);
	*storage = (struct vb_storage){ .lender = pd };
	if (pd && pd->parent.alloc) {
		storage->memory = pd->parent.alloc(&pd->ibv, pd->parent.pd_context, size,
						   VB_CACHE_LINE, QUEUE_RESOURCE);
		if (storage->memory != IBV_ALLOCATOR_USE_DEFAULT)
			return storage->memory;
	}
	storage->lender = NULL;
	return storage->memory = aligned_alloc(VB_CACHE_LINE, size);
}

void vb_storage_put(const struct vb_storage *storage)
{
	struct vb_pd *pd = storage->lender;

	if (!pd)
		free(storage->memory);
	else if (storage->memory)
		pd->parent.free(&pd->ibv, pd->parent.pd_context, storage->memory, QUEUE_RESOURCE);
}
