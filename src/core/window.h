/* Memory windows: remote keys for part of a region, which work requests bind and invalidate. */
#pragma once

#include "core/memory.h"

struct vb_qp;

struct vb_mw {
	struct ibv_mw ibv;
	/* Its `pd` stays NULL, so that every access fails the quick check and comes here. */
	struct vb_region region;
	struct vb_mr *mr;   /* NULL while it is not bound */
	uint32_t qp_handle; /* of the only queue pair that a type 2 window serves */
	struct vb_object object;
};

/* It names objects by their keys, because they may be gone when its turn comes. */
struct vb_bind {
	uint64_t address, length;
	uint32_t window_key, region_key;
	unsigned int access;
	uint8_t tag; /* the new key's low byte */
};

VB_API int vb_mw_create(struct vb_pd *pd, enum ibv_mw_type type, struct vb_mw **created);
VB_API int vb_mw_destroy(struct vb_mw *mw);
/* The program calls this directly, without the lock. */
int vb_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *request);

/* Needs no lock. */
int vb_bind_describe(struct vb_bind *bind, const struct ibv_mw *mw, uint32_t key,
		     const struct ibv_mw_bind_info *info);
/* These two return NULL, or why they are refused. */
const char *vb_window_bind(const struct vb_qp *qp, const struct vb_bind *bind);
const char *vb_invalidate(const struct vb_qp *qp, uint32_t key);

/* Returns the memory, or NULL unless the key is a window's and allows the access. */
char *vb_window_resolve(const struct vb_qp *qp, uint64_t address, uint64_t length, uint32_t key,
			unsigned int right);
/* vb_access_explain for a peer's access, whose key may be a window's. */
enum vb_denial vb_remote_access_explain(const struct vb_qp *qp, struct vb_access access,
					char cause[VB_CAUSE_MAX]);
