#include "core/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/roster.h"

#define KNOWN_ACCESS                                                                               \
	(IBV_ACCESS_LOCAL_WRITE | VB_REMOTE_ACCESS | IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED |  \
	 IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB | VB_ACCESS_FLUSH | IBV_ACCESS_OPTIONAL_RANGE)

static int check_access(struct ibv_context *context, const struct vb_region *region)
{
	bool writable = region->access & IBV_ACCESS_LOCAL_WRITE;

	if (region->access & ~(unsigned int)KNOWN_ACCESS)
		return vb_refuse(EINVAL, "access %#x has unknown flags", region->access);
	if ((region->access & VB_REMOTE_CHANGE) && !writable)
		return vb_refuse(EINVAL, "remote write or atomic access needs local write access");
	if ((region->access & VB_ACCESS_FLUSH) &&
	    !(vb_device_of(context->device)->driver->opcodes & VB_BIT(VB_WR_FLUSH)))
		return vb_refuse(EOPNOTSUPP, "%s has no flush", context->device->name);
	return 0;
}

static int check_region(struct ibv_context *context, const struct vb_region *region)
{
	bool writable = region->access & IBV_ACCESS_LOCAL_WRITE;
	uint64_t last = region->length - 1;
	int error = check_access(context, region);

	if (error)
		return error;
	if (!region->length || last > UINTPTR_MAX - (uintptr_t)region->memory ||
	    last > UINT64_MAX - region->iova)
		return vb_refuse(EINVAL, "a region cannot be empty or wrap around");
	if (!(region->access & IBV_ACCESS_ON_DEMAND) &&
	    !vb_guarded_probe(region->memory, region->length, writable))
		return vb_refuse(EFAULT, "%" PRIu64 " bytes at %p are not all %s", region->length,
				 (void *)region->memory, writable ? "writable" : "readable");
	return 0;
}

static void discard_mr(struct vb_object *object)
{
	vb_mr_destroy(vb_container_of(object, struct vb_mr, object));
}

int vb_mr_create_in(struct vb_object *backing, struct vb_pd *pd, void *memory, size_t length,
		    uint64_t iova, unsigned int access, struct vb_mr **created)
{
	struct vb_context *context = vb_context_of(pd->ibv.context);

	if ((iova ^ (uintptr_t)memory) % (size_t)getpagesize())
		return vb_refuse(EINVAL, "the iova and the address must have one offset in a page");
	struct vb_mr *mr = vb_roster_allocate(VB_MR, sizeof(*mr));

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
		error = (backing ? check_access : check_region)(pd->ibv.context, &mr->region)
				?: vb_hook_ask(registering, &mr->region, NULL);
	if (!error)
		error = vb_key_add(&mr->region);
	if (error) {
		vb_roster_free(mr);
		return error;
	}
	mr->ibv = (struct ibv_mr){
		.context = pd->ibv.context,
		.pd = &pd->ibv,
		.addr = backing ? NULL : memory,
		.length = length,
		.handle = vb_object_add(context, &mr->object, VB_MR, discard_mr),
		.lkey = mr->region.key,
		.rkey = mr->region.key,
	};
	mr->backing = backing;
	if (backing)
		backing->users++;
	pd->object.users++;
	vb_object_announce(&mr->object, mr);
	*created = mr;
	return 0;
}

int vb_mr_create(struct vb_pd *pd, void *memory, size_t length, uint64_t iova, unsigned int access,
		 struct vb_mr **created)
{
	return vb_mr_create_in(NULL, pd, memory, length, iova, access, created);
}

void vb_region_withdraw(struct ibv_context *context, const struct vb_region *region)
{
	struct vb_device *device = vb_device_of(context->device);

	if ((region->access & IBV_ACCESS_REMOTE_WRITE) && device->driver->revoke)
		device->driver->revoke(device);
}

int vb_mr_change(struct vb_mr *mr, int flags, struct ibv_pd *pd, void *memory, size_t length,
		 unsigned int access)
{
	struct vb_region changed = mr->region;

	if (!(flags & IBV_REREG_MR_CHANGE_PD))
		pd = mr->ibv.pd;
	if (mr->backing || pd->context != mr->ibv.context)
		return vb_refuse(EINVAL,
				 "the region is of device memory, or the PD of another context");
	if (mr->object.users)
		return vb_refuse(EBUSY, "%u windows are bound to the region", mr->object.users);
	changed.pd = vb_pd_of(pd)->protection;
	if (flags & IBV_REREG_MR_CHANGE_ACCESS)
		changed.access = access;
	if (flags & IBV_REREG_MR_CHANGE_TRANSLATION) {
		changed.memory = memory;
		changed.length = length;
	}
	if (changed.access & IBV_ACCESS_ZERO_BASED)
		changed.iova = 0;
	else if ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) ||
		 (mr->region.access & IBV_ACCESS_ZERO_BASED))
		changed.iova = (uintptr_t)changed.memory;
	int error = check_region(mr->ibv.context, &changed)
			    ?: vb_hook_ask(registering, &changed, &mr->region);

	if (error)
		return error;
	vb_region_withdraw(mr->ibv.context, &mr->region);
	vb_pd_of(mr->ibv.pd)->object.users--;
	vb_pd_of(pd)->object.users++;
	mr->region = changed;
	mr->ibv.pd = pd;
	mr->ibv.addr = changed.memory;
	mr->ibv.length = changed.length;
	return 0;
}

int vb_mr_locate_on_demand(const struct vb_pd *pd, struct vb_access access, bool must_be_mapped,
			   char **memory)
{
	static const int errors[] = {
		[VB_DENIED_KEY] = ENOENT,      [VB_DENIED_PD] = EPERM,
		[VB_DENIED_RIGHT] = EPERM,     [VB_DENIED_RANGE] = EFAULT,
		[VB_DENIED_UNMAPPED] = EFAULT,
	};
	const struct vb_region *region = vb_region_find(access.key);
	char cause[VB_CAUSE_MAX];

	if (region && !(region->access & IBV_ACCESS_ON_DEMAND))
		return vb_refuse(EINVAL, "key %#x lacks IBV_ACCESS_ON_DEMAND", access.key);
	*memory = vb_access_resolve(pd->protection, access);
	if (*memory && (!must_be_mapped || !access.length ||
			vb_guarded_probe(*memory, access.length, access.right)))
		return 0;
	enum vb_denial denial = vb_access_explain(pd->protection, access, cause);

	return vb_refuse(errors[denial], "%s", cause);
}

int vb_mr_destroy(struct vb_mr *mr)
{
	struct vb_context *context = vb_context_of(mr->ibv.context);
	int error = vb_object_remove(context, &mr->object);

	if (error)
		return error;
	vb_key_remove(&mr->region);
	vb_region_withdraw(mr->ibv.context, &mr->region);
	if (mr->backing)
		mr->backing->users--;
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
	case VB_ACCESS_FLUSH_GLOBAL:
		return "IBV_ACCESS_FLUSH_GLOBAL";
	case VB_ACCESS_FLUSH_PERSISTENT:
		return "IBV_ACCESS_FLUSH_PERSISTENT";
	default:
		return "IBV_ACCESS_REMOTE_ATOMIC";
	}
}

enum vb_denial vb_access_deny(struct vb_access access, enum vb_denial denial, const char *reason,
			      char cause[VB_CAUSE_MAX])
{
	(void)snprintf(cause, VB_CAUSE_MAX, "%" PRIu64 " bytes at %#" PRIx64 ": %ckey %#x %s",
		       access.length, access.address,
		       access.right > IBV_ACCESS_LOCAL_WRITE ? 'r' : 'l', access.key, reason);
	vb_hook(denied, &access, (int)denial, cause);
	return denial;
}

enum vb_denial vb_region_explain(const struct vb_region *region, bool same_pd,
				 struct vb_access access, char cause[VB_CAUSE_MAX])
{
	char reason[96];

	if (!same_pd)
		return vb_access_deny(access, VB_DENIED_PD,
				      "belongs to another protection domain (PD)", cause);
	if (access.right & ~region->access) {
		(void)snprintf(reason, sizeof(reason), "lacks %s", vb_right_name(access.right));
		return vb_access_deny(access, VB_DENIED_RIGHT, reason, cause);
	}
	if (!vb_region_allows(region, access)) {
		(void)snprintf(reason, sizeof(reason),
			       "covers only the range of %" PRIu64 " bytes at %#" PRIx64,
			       region->length, region->iova);
		return vb_access_deny(access, VB_DENIED_RANGE, reason, cause);
	}
	return vb_access_deny(
		access, VB_DENIED_UNMAPPED,
		region->access & IBV_ACCESS_ON_DEMAND
			? "is on demand, and the memory is unmapped or protected"
			: "names memory that was unmapped or protected while registered",
		cause);
}

enum vb_denial vb_access_explain(const struct vb_pd *pd, struct vb_access access,
				 char cause[VB_CAUSE_MAX])
{
	const struct vb_region *region = vb_region_find(access.key);

	if (!region)
		return vb_access_deny(access, VB_DENIED_KEY, "is not registered", cause);
	if (!region->pd)
		return vb_access_deny(access, VB_DENIED_KEY,
				      region->is_window ? "is a window's, which only a peer can use"
							: "was invalidated",
				      cause);
	return vb_region_explain(region, region->pd == pd, access, cause);
}

char *vb_region_resolve(const struct vb_region *region, struct vb_access access)
{
	if (!vb_region_allows(region, access))
		return NULL;
	char *memory = vb_region_at(region, access.address);

	vb_hook(accessing, &access, memory);
	return memory;
}

char *vb_access_resolve_slowly(const struct vb_pd *pd, uint64_t address, uint64_t length,
			       uint32_t key, unsigned int right)
{
	const struct vb_access access = { address, length, key, right };
	const struct vb_region *region = vb_region_find(key);

	return region && region->pd == pd ? vb_region_resolve(region, access) : NULL;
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
		const struct vb_region *region = vb_region_find(buffers.sge->lkey);

		if (!region || region->pd != buffers.pd ||
		    !vb_region_allows(region, vb_access_of(buffers.sge, right)))
			return buffers.sge;
		pieces[(*count)++] =
			(struct iovec){ vb_region_at(region, buffers.sge->addr) + offset, piece };
	}
	return NULL;
}
