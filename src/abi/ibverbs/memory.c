/* Memory regions, windows and device memory. */
#include "core/memory.h"

#include "abi/ibverbs/object.h"
#include "abi/ibverbs/undeclared.h"
#include "core/device_memory.h"
#include "core/window.h"
#include "os/pages.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned int access)
{
	struct vb_mr *mr = NULL;
	int error = VB_NAMED("ibv_reg_mr", pd, pd->context,
			     vb_mr_create(vb_pd_of(pd), addr, length, iova, access, &mr));

	return vb_as_null(error, mr);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
			       int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, iova, (unsigned int)access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, (unsigned int)access);
}

struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *mr_init_attr)
{
	const struct vb_mr_init_attr *attr = (const void *)mr_init_attr;

	if (attr->comp_mask & ~(uint64_t)(VB_MR_HAS_IOVA | VB_MR_HAS_ADDR))
		return vb_as_null(-EOPNOTSUPP, NULL);
	if (!(attr->comp_mask & VB_MR_HAS_ADDR))
		return vb_as_null(-EINVAL, NULL);
	return ibv_reg_mr_iova2(pd, attr->addr, attr->length,
				attr->comp_mask & VB_MR_HAS_IOVA ? attr->iova
								 : (uintptr_t)attr->addr,
				(unsigned int)attr->access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return vb_as_errno(VB_ON(mr, vb_mr_destroy(vb_mr_of(mr))));
}

/* Whichever error it returns, the region is still as it was. */
int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr, size_t length,
		 int access)
{
	if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) ||
	    ((flags & IBV_REREG_MR_CHANGE_TRANSLATION) && (!addr || !length)) ||
	    ((flags & IBV_REREG_MR_CHANGE_PD) && !pd) ||
	    (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))) {
		errno = EINVAL;
		return IBV_REREG_MR_ERR_INPUT;
	}
	int error = VB_ON(
		mr, vb_mr_change(vb_mr_of(mr), flags, pd, addr, length, (unsigned int)access));

	return vb_as_errno(error) ? IBV_REREG_MR_ERR_CMD : 0;
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
		     struct ibv_sge *list, uint32_t count)
{
	bool to_write = advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	bool faults = advice != IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT;
	char *memory = NULL;

	if (faults && !to_write && advice != IBV_ADVISE_MR_ADVICE_PREFETCH)
		return vb_as_errno(-EOPNOTSUPP);
	if (flags & ~(uint32_t)IBV_ADVISE_MR_FLAG_FLUSH)
		return vb_as_errno(-EINVAL);
	for (uint32_t i = 0; i < count; i++) {
		struct vb_access access =
			vb_access_of(&list[i], to_write ? IBV_ACCESS_LOCAL_WRITE : 0);
		int error = VB_NAMED("ibv_advise_mr", pd, pd->context,
				     vb_mr_locate_on_demand(vb_pd_of(pd), access, faults, &memory));

		if (error)
			return vb_as_errno(error);
		/* Without the lock, because it may take long. */
		if (faults)
			vb_pages_populate(memory, list[i].length, to_write);
	}
	return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct vb_mw *mw = NULL;
	int error =
		VB_NAMED("ibv_alloc_mw", pd, pd->context, vb_mw_create(vb_pd_of(pd), type, &mw));

	return vb_as_null(error, mw);
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return vb_as_errno(VB_NAMED("ibv_dealloc_mw", mw, mw->context,
				    vb_mw_destroy(vb_container_of(mw, struct vb_mw, ibv))));
}

/* Device memory involves no driver, so a forked child can have some of its own. */
static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	struct vb_dm *dm = NULL;
	int error =
		VB_VERB("ibv_alloc_dm", context, vb_dm_create(vb_context_of(context), attr, &dm));

	return vb_as_null(error, dm);
}

static int free_dm(struct ibv_dm *dm)
{
	return vb_as_errno(VB_VERB("ibv_free_dm", dm, vb_dm_destroy(vb_dm_of(dm))));
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
				size_t length, unsigned int access)
{
	struct vb_mr *mr = NULL;
	int error =
		VB_NAMED("ibv_reg_dm_mr", pd, pd->context,
			 vb_dm_register(vb_pd_of(pd), vb_dm_of(dm), offset, length, access, &mr));

	return vb_as_null(error, mr);
}

void vb_offer_memory_verbs(struct verbs_context *verbs)
{
	verbs->advise_mr = advise_mr;
	verbs->alloc_dm = alloc_dm;
	verbs->free_dm = free_dm;
	verbs->reg_dm_mr = reg_dm_mr;
	verbs->context.ops.alloc_mw = alloc_mw;
	verbs->context.ops.dealloc_mw = dealloc_mw;
}
