#include "core/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/log.h"

#define REMOTE_CHANGE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define KNOWN_ACCESS                                                                               \
	(IBV_ACCESS_LOCAL_WRITE | REMOTE_CHANGE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND |    \
	 IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB |                       \
	 IBV_ACCESS_OPTIONAL_RANGE)

static int check_region(const struct vb_region *region)
{
	bool writable = region->access & IBV_ACCESS_LOCAL_WRITE;
	uint64_t last = region->length - 1;

	if (region->access & ~(unsigned int)KNOWN_ACCESS)
		return vb_refuse(EINVAL, "access %#x has unknown flags", region->access);
	if ((region->access & REMOTE_CHANGE) && !writable)
		return vb_refuse(EINVAL, "remote write or atomic access needs local write access");
	if (region->access & IBV_ACCESS_ON_DEMAND)
		return vb_refuse(EOPNOTSUPP, "the device has no on-demand paging");
	if (!region->length || last > UINTPTR_MAX - (uintptr_t)region->memory ||
	    last > UINT64_MAX - region->iova)
		return vb_refuse(EINVAL, "a region cannot be empty or wrap around");
	if (!vb_guarded_probe(region->memory, region->length, writable))
		return vb_refuse(EFAULT, "%" PRIu64 " bytes at %p are not all %s", region->length,
				 (void *)region->memory, writable ? "writable" : "readable");
	return 0;
}

static void discard_mr(struct vb_object *object)
{
	vb_mr_destroy(vb_container_of(object, struct vb_mr, object));
}

int vb_mr_create(struct vb_pd *pd, void *memory, size_t length, uint64_t iova, unsigned int access,
		 struct vb_mr **created)
{
	struct vb_context *context = vb_context_of(pd->ibv.context);
	struct vb_mr *mr = calloc(1, sizeof(*mr));

	if (!mr)
		return -ENOMEM;
	mr->region = (struct vb_region){
		.access = access,
		.pd = pd->protection,
		.iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova,
		.length = length,
		.memory = memory,
	};
	int error = vb_object_admit(context, VB_MR);

	if (!error)
		error = check_region(&mr->region);
	if (!error)
		error = vb_key_add(&mr->region);
	if (error) {
		free(mr);
		return error;
	}
	mr->ibv = (struct ibv_mr){
		.context = pd->ibv.context,
		.pd = &pd->ibv,
		.addr = memory,
		.length = length,
		.handle = vb_object_add(context, &mr->object, VB_MR, discard_mr),
		.lkey = mr->region.key,
		.rkey = mr->region.key,
	};
	pd->object.users++;
	vb_object_announce(&mr->object, mr);
	*created = mr;
	return 0;
}

int vb_mr_destroy(struct vb_mr *mr)
{
	struct vb_context *context = vb_context_of(mr->ibv.context);
	struct vb_device *device = context->device;
	int error = vb_object_remove(context, &mr->object);

	if (error)
		return error;
	vb_key_remove(&mr->region);
	if ((mr->region.access & IBV_ACCESS_REMOTE_WRITE) && device->driver->revoke)
		device->driver->revoke(device);
	vb_pd_of(mr->ibv.pd)->object.users--;
	vb_handle_free(mr);
	return 0;
}

const char *vb_right_name(unsigned int right)
{
	switch (right) {
	case IBV_ACCESS_LOCAL_WRITE:
		return "IBV_ACCESS_LOCAL_WRITE";
	case IBV_ACCESS_REMOTE_WRITE:
		return "IBV_ACCESS_REMOTE_WRITE";
	case IBV_ACCESS_REMOTE_READ:
		return "IBV_ACCESS_REMOTE_READ";
	default:
		return "IBV_ACCESS_REMOTE_ATOMIC";
	}
}

static enum vb_denial explain(const struct vb_pd *pd, struct vb_access access,
			      char cause[VB_CAUSE_MAX])
{
	const struct vb_region *region = vb_region_find(access.key);
	int lead = snprintf(cause, VB_CAUSE_MAX, "%" PRIu64 " bytes at %#" PRIx64 ": %ckey %#x ",
			    access.length, access.address,
			    access.right > IBV_ACCESS_LOCAL_WRITE ? 'r' : 'l', access.key);
	size_t room = VB_CAUSE_MAX - (size_t)lead;
	char *reason = cause + lead;

	if (!region || !region->pd) {
		(void)snprintf(reason, room,
			       region ? "was invalidated by the peer" : "is not registered");
		return VB_DENIED_KEY;
	}
	if (region->pd != pd) {
		(void)snprintf(reason, room, "belongs to another protection domain (PD)");
		return VB_DENIED_PD;
	}
	if (access.right & ~region->access) {
		(void)snprintf(reason, room, "lacks %s", vb_right_name(access.right));
		return VB_DENIED_RIGHT;
	}
	if (!vb_range_holds(region->iova, region->length, access.address, access.length)) {
		(void)snprintf(reason, room,
			       "covers only the range of %" PRIu64 " bytes at %#" PRIx64,
			       region->length, region->iova);
		return VB_DENIED_RANGE;
	}
	(void)snprintf(reason, room,
		       "names memory that was unmapped or protected while registered");
	return VB_DENIED_UNMAPPED;
}

enum vb_denial vb_access_explain(const struct vb_pd *pd, struct vb_access access,
				 char cause[VB_CAUSE_MAX])
{
	enum vb_denial denial = explain(pd, access, cause);

	vb_hook(denied, &access, (int)denial, cause);
	return denial;
}

char *vb_access_resolve_slowly(const struct vb_pd *pd, uint64_t address, uint64_t length,
			       uint32_t key, unsigned int right)
{
	const struct vb_access access = { address, length, key, right };
	const struct vb_region *region = vb_region_find(key);

	if (!vb_region_allows(region, pd, access))
		return NULL;
	char *memory = region->memory + (address - region->iova);

	vb_hook(accessing, &access, memory);
	return memory;
}

/* Moves on to the entry that holds the byte at `offset`, and returns how much to take of it. */
static uint32_t next_piece(const struct ibv_sge **sge, uint32_t *offset, uint32_t size)
{
	for (; *offset >= (*sge)->length; ++*sge)
		*offset -= (*sge)->length;
	return MIN(size, (*sge)->length - *offset);
}

const struct ibv_sge *vb_buffers_copy_across(struct vb_buffers buffers, unsigned int right,
					     uint32_t offset, char *bytes, uint32_t size)
{
	for (uint32_t piece; size; size -= piece, offset += piece, bytes += piece) {
		piece = next_piece(&buffers.sge, &offset, size);
		if (!vb_sge_copy(buffers.pd, buffers.sge, right, offset, bytes, piece))
			return buffers.sge;
	}
	return NULL;
}

const struct ibv_sge *vb_buffers_list(struct vb_buffers buffers, unsigned int right,
				      uint32_t offset, uint32_t size, struct iovec *pieces,
				      size_t *count)
{
	*count = 0;
	for (uint32_t piece; size; size -= piece, offset += piece) {
		piece = next_piece(&buffers.sge, &offset, size);
		char *memory = vb_access_resolve(buffers.pd, vb_access_of(buffers.sge, right));

		if (!memory)
			return buffers.sge;
		pieces[(*count)++] = (struct iovec){ memory + offset, piece };
	}
	return NULL;
}
