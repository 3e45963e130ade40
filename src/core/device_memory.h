/* Memory that belongs to the device. Here it is heap that the program cannot address. */
#pragma once

#include "core/memory.h"

/* What one context can hold at a time. */
#define VB_DEVICE_MEMORY_SIZE (1U << 20)

struct vb_dm {
	struct ibv_dm ibv;
	char *memory;
	size_t length;
	struct vb_object object;
};

static inline struct vb_dm *vb_dm_of(struct ibv_dm *dm)
{
	return vb_container_of(dm, struct vb_dm, ibv);
}

VB_API int vb_dm_create(struct vb_context *context, const struct ibv_alloc_dm_attr *attr,
			struct vb_dm **created);
VB_API int vb_dm_destroy(struct vb_dm *dm);
VB_API int vb_dm_register(struct vb_pd *pd, struct vb_dm *dm, uint64_t offset, size_t length,
			  unsigned int access, struct vb_mr **created);
