/* Memory regions. */
#include "core/memory.h"

#include "abi/ibverbs/object.h"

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

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return vb_as_errno(VB_ON(mr, vb_mr_destroy(vb_container_of(mr, struct vb_mr, ibv))));
}
