/* Regions and their keys: the only way to the program's memory. */
#pragma once

#include <sys/uio.h>

#include "core/domain.h"
#include "os/guard.h"
#include "util/number.h"

#define VB_REMOTE_CHANGE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define VB_REMOTE_ACCESS (VB_REMOTE_CHANGE | IBV_ACCESS_REMOTE_READ)

/* What a key opens. */
struct vb_region {
	uint32_t key;
	unsigned int access;
	const struct vb_pd *pd; /* NULL for a window, and once the key is invalidated */
	uint64_t iova, length;
	char *memory;
	bool is_window;
};

struct vb_mr {
	struct ibv_mr ibv;
	struct vb_region region;
	struct vb_object *backing; /* device memory, if that is what it covers */
	struct vb_object object;
};

/* One access by one key. */
struct vb_access {
	uint64_t address;
	uint64_t length;
	uint32_t key;
	unsigned int right; /* an ibv_access_flags bit; none to read locally */
};

/* Why an access is refused. */
enum vb_denial {
	VB_DENIED_KEY,
	VB_DENIED_PD,
	VB_DENIED_RIGHT,
	VB_DENIED_RANGE,
	VB_DENIED_UNMAPPED,
};

#define VB_CAUSE_MAX 200

/* A key is 24 random bits that pick its slot, then 8 more. Keys are drawn until a slot is free. */
extern struct vb_key_table {
	struct vb_region **slots;
	uint32_t mask;
} vb_keys __attribute__((visibility("hidden")));
/* The same, but empty in an observed process, so that every access takes the slow way. */
extern struct vb_key_table vb_unobserved_keys __attribute__((visibility("hidden")));

int vb_key_add(struct vb_region *region);
void vb_key_remove(const struct vb_region *region);
void vb_key_invalidate(uint32_t key);
void vb_keys_forget(void);

static inline struct vb_mr *vb_mr_of(struct ibv_mr *mr)
{
	return vb_container_of(mr, struct vb_mr, ibv);
}

VB_API int vb_mr_create(struct vb_pd *pd, void *memory, size_t length, uint64_t iova,
			unsigned int access, struct vb_mr **created);
/* The same for memory that is ours, and is `backing`'s. It may be empty. */
int vb_mr_create_in(struct vb_object *backing, struct vb_pd *pd, void *memory, size_t length,
		    uint64_t iova, unsigned int access, struct vb_mr **created);
/* Takes ibv_rereg_mr_flags, and keeps the key. Changes nothing unless it succeeds. */
VB_API int vb_mr_change(struct vb_mr *mr, int flags, struct ibv_pd *pd, void *memory, size_t length,
			unsigned int access);
VB_API int vb_mr_destroy(struct vb_mr *mr);
/* Finds the memory that ibv_advise_mr is asked about. */
VB_API int vb_mr_locate_on_demand(const struct vb_pd *pd, struct vb_access access,
				  bool must_be_mapped, char **memory);
/* The region no longer opens what it did. No peer's write lands there after this returns. */
void vb_region_withdraw(struct ibv_context *context, const struct vb_region *region);

VB_INLINE struct vb_region **vb_key_slot(uint32_t key)
{
	return &vb_keys.slots[(key >> 8) & vb_keys.mask];
}

VB_INLINE struct vb_region *vb_region_in(const struct vb_key_table *table, uint32_t key)
{
	struct vb_region *region = table->slots[(key >> 8) & table->mask];

	return region && region->key == key ? region : NULL;
}

VB_INLINE struct vb_region *vb_region_find(uint32_t key)
{
	return vb_region_in(&vb_keys, key);
}

VB_INLINE bool vb_region_allows(const struct vb_region *region, struct vb_access access)
{
	return !(access.right & ~region->access) &&
	       vb_range_holds(region->iova, region->length, access.address, access.length);
}

/* In integers, because the region of the whole address space starts at NULL. */
VB_INLINE char *vb_region_at(const struct vb_region *region, uint64_t address)
{
	return (char *)((uintptr_t)region->memory + (address - region->iova));
}

/* For an access whose key and PD are right. Returns as vb_access_resolve does. */
char *vb_region_resolve(const struct vb_region *region, struct vb_access access);
/* Takes the access in pieces, so that callers keep it in registers. */
VB_COLD char *vb_access_resolve_slowly(const struct vb_pd *pd, uint64_t address, uint64_t length,
				       uint32_t key, unsigned int right);

/* Returns the memory, or NULL if the access is refused. */
VB_INLINE char *vb_access_resolve(const struct vb_pd *pd, struct vb_access access)
{
	const struct vb_region *region = vb_region_in(&vb_unobserved_keys, access.key);

	if (vb_unlikely(!region || region->pd != pd || !vb_region_allows(region, access)))
		return vb_access_resolve_slowly(pd, access.address, access.length, access.key,
						access.right);
	return vb_region_at(region, access.address);
}

const char *vb_right_name(unsigned int right);
/* For an access that has just failed: says why, in words too. */
enum vb_denial vb_access_explain(const struct vb_pd *pd, struct vb_access access,
				 char cause[VB_CAUSE_MAX]);
/* The same, once the key's region is found, and once the reason is. */
enum vb_denial vb_region_explain(const struct vb_region *region, bool same_pd,
				 struct vb_access access, char cause[VB_CAUSE_MAX]);
enum vb_denial vb_access_deny(struct vb_access access, enum vb_denial denial, const char *reason,
			      char cause[VB_CAUSE_MAX]);

/* A work request's buffers, seen as one run of bytes. The caller keeps within its length. */
struct vb_buffers {
	const struct vb_pd *pd;
	const struct ibv_sge *sge;
};

VB_INLINE struct vb_access vb_access_of(const struct ibv_sge *sge, unsigned int right)
{
	return (struct vb_access){ sge->addr, sge->length, sge->lkey, right };
}

/* Copies out of one entry, or into it if `right` is one to write. */
VB_INLINE bool vb_sge_copy(const struct vb_pd *pd, const struct ibv_sge *sge, unsigned int right,
			   uint32_t offset, char *bytes, uint32_t size)
{
	char *memory = vb_access_resolve(pd, vb_access_of(sge, right));

	if (vb_unlikely(!memory))
		return false;
	return right ? vb_guarded_copy(memory + offset, bytes, size)
		     : vb_guarded_copy(bytes, memory + offset, size);
}

const struct ibv_sge *vb_buffers_copy_across(struct vb_buffers buffers, unsigned int right,
					     uint32_t offset, char *bytes, uint32_t size);

/* The same for a run of entries. Returns NULL, or the entry that failed. */
VB_INLINE const struct ibv_sge *vb_buffers_copy(struct vb_buffers buffers, unsigned int right,
						uint32_t offset, char *bytes, uint32_t size)
{
	if (vb_unlikely(!size || (uint64_t)offset + size > buffers.sge->length))
		return vb_buffers_copy_across(buffers, right, offset, bytes, size);
	return vb_likely(vb_sge_copy(buffers.pd, buffers.sge, right, offset, bytes, size))
		       ? NULL
		       : buffers.sge;
}

/*
 * Lists the memory for a system call to read, in at most VB_MAX_SGE pieces. Returns as above.
 * Observers do not hear of it.
 */
const struct ibv_sge *vb_buffers_list(struct vb_buffers buffers, unsigned int right,
				      uint32_t offset, uint32_t size, struct iovec *pieces,
				      size_t *count);
