/* Protection domains, and the parent and thread domains that wrap them. */
#pragma once

#include "core/device.h"

struct vb_pd {
	struct ibv_pd ibv;
	struct vb_pd *protection; /* itself, unless it is a parent domain */
	struct ibv_parent_domain_init_attr parent;
	struct vb_object object;
};

/* One lock serves all threads, so a thread domain is only a promise that we do not need. */
struct vb_td {
	struct ibv_td ibv;
	struct vb_object object;
};

static inline struct vb_pd *vb_pd_of(struct ibv_pd *pd)
{
	return vb_container_of(pd, struct vb_pd, ibv);
}

static inline struct vb_td *vb_td_of(struct ibv_td *td)
{
	return vb_container_of(td, struct vb_td, ibv);
}

VB_API int vb_pd_create(struct vb_context *context, struct vb_pd **created);
VB_API int vb_parent_domain_create(struct vb_context *context,
				   const struct ibv_parent_domain_init_attr *attr,
				   struct vb_pd **created);
VB_API int vb_pd_destroy(struct vb_pd *pd);
VB_API int vb_td_create(struct vb_context *context, const struct ibv_td_init_attr *attr,
			struct vb_td **created);
VB_API int vb_td_destroy(struct vb_td *td);

/* A queue's memory, which comes from the program if its parent domain has allocators. */
struct vb_storage {
	void *memory;
	struct vb_pd *lender;
};

/* Returns the memory, aligned to a cache line, or NULL. So may `pd` be. */
void *vb_storage_get(struct vb_storage *storage, struct vb_pd *pd, size_t size);
void vb_storage_put(const struct vb_storage *storage);
