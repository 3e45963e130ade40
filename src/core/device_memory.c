#include "core/device_memory.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/log.h"

/* Cards copy in words of this size. */
#define WORD 4
#define LARGEST_LOG_ALIGNMENT 20

static int check_copy(const struct vb_dm *dm, uint64_t offset, size_t length)
{
	if (!vb_range_holds(0, dm->length, offset, length))
		return vb_refuse(EFAULT, "%zu bytes at %" PRIu64 " are outside the device memory",
				 length, offset);
	if ((offset | length) % WORD)
		return vb_refuse(EINVAL, "device memory is copied in aligned words of %d bytes",
				 WORD);
	return 0;
}

/* The program calls these two directly, without the lock. */
static int copy_to(struct ibv_dm *ibv, uint64_t offset, const void *from, size_t length)
{
	int error = check_copy(vb_dm_of(ibv), offset, length);

	if (!error && length)
		memcpy(vb_dm_of(ibv)->memory + offset, from, length);
	return -error;
}

static int copy_from(void *to, struct ibv_dm *ibv, uint64_t offset, size_t length)
{
	int error = check_copy(vb_dm_of(ibv), offset, length);

	if (!error && length)
		memcpy(to, vb_dm_of(ibv)->memory + offset, length);
	return -error;
}

static void discard_dm(struct vb_object *object)
{
	vb_dm_destroy(vb_container_of(object, struct vb_dm, object));
}

int vb_dm_create(struct vb_context *context, const struct ibv_alloc_dm_attr *attr,
		 struct vb_dm **created)
{
	size_t left = VB_DEVICE_MEMORY_SIZE - context->device_memory_used;
	void *memory;

	if (attr->comp_mask || attr->log_align_req > LARGEST_LOG_ALIGNMENT || !attr->length ||
	    attr->length > VB_DEVICE_MEMORY_SIZE)
		return vb_refuse(EINVAL,
				 "the device memory's comp_mask, alignment or length is invalid");
	if (attr->length > left)
		return vb_refuse(ENOMEM, "only %zu bytes of device memory are left", left);
	struct vb_dm *dm = malloc(sizeof(*dm));

	if (!dm || posix_memalign(&memory, MAX((size_t)1 << attr->log_align_req, VB_CACHE_LINE),
				  attr->length)) {
		free(dm);
		return -ENOMEM;
	}
	dm->memory = memset(memory, 0, attr->length);
	dm->length = attr->length;
	dm->ibv = (struct ibv_dm){
		.context = &context->verbs.context,
		.memcpy_to_dm = copy_to,
		.memcpy_from_dm = copy_from,
		.comp_mask = IBV_DM_MASK_HANDLE,
		.handle = vb_object_add(context, &dm->object, VB_DM, discard_dm),
	};
	context->device_memory_used += dm->length;
	vb_object_announce(&dm->object, dm);
	*created = dm;
	return 0;
}

int vb_dm_destroy(struct vb_dm *dm)
{
	struct vb_context *context = vb_context_of(dm->ibv.context);
	int error = vb_object_remove(context, &dm->object);

	if (error)
		return error;
	context->device_memory_used -= dm->length;
	free(dm->memory);
	vb_handle_free(dm);
	return 0;
}

int vb_dm_register(struct vb_pd *pd, struct vb_dm *dm, uint64_t offset, size_t length,
		   unsigned int access, struct vb_mr **created)
{
	if (dm->ibv.context != pd->ibv.context || !vb_range_holds(0, dm->length, offset, length))
		return vb_refuse(EINVAL, "the range is not in device memory of the PD's context");
	if (!(access & IBV_ACCESS_ZERO_BASED) || (access & IBV_ACCESS_ON_DEMAND))
		return vb_refuse(EINVAL,
				 "a region of device memory is zero-based and not on demand");
	char *memory = dm->memory + offset;

	return vb_mr_create_in(&dm->object, pd, memory, length, (uintptr_t)memory, access, created);
}
