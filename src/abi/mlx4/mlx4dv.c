/* The direct verbs of ConnectX-3. */
#include <infiniband/mlx4dv.h>

#include "abi/ibverbs/object.h"
#include "abi/unsupported.h"
#include "connectx/connectx.h"

int mlx4dv_init_obj(struct mlx4dv_obj *obj, uint64_t obj_type)
{
	int error = 0;

	/* No device has the work queues that ibv_create_wq makes. */
	if (obj_type & MLX4DV_OBJ_RWQ)
		return vb_unsupported_errno();
	if (obj_type & MLX4DV_OBJ_QP)
		error = VB_ON(obj->qp.in, vb_connectx_open_qp(obj->qp.in, obj->qp.out));
	if (!error && (obj_type & MLX4DV_OBJ_CQ))
		error = VB_ON(obj->cq.in, vb_connectx_open_cq(obj->cq.in, obj->cq.out));
	if (!error && (obj_type & MLX4DV_OBJ_SRQ))
		error = VB_ON(obj->srq.in, vb_connectx_open_srq(obj->srq.in, obj->srq.out));
	return vb_as_errno(error);
}

int mlx4dv_query_device(struct ibv_context *ctx_in, struct mlx4dv_context *attrs_out)
{
	*attrs_out = (struct mlx4dv_context){ .max_inl_recv_sz = 0 };
	return 0;
}

struct ibv_qp *mlx4dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr,
				struct mlx4dv_qp_init_attr *mlx4_qp_attr)
{
	uint64_t mask = mlx4_qp_attr ? mlx4_qp_attr->comp_mask : 0;

	if (mask >= MLX4DV_QP_INIT_ATTR_MASK_RESERVED)
		return vb_as_null(-EINVAL, NULL);
	if (mask && mlx4_qp_attr->inl_recv_sz)
		return vb_unsupported_null();
	return ibv_create_qp_ex(context, attr);
}

int mlx4dv_set_context_attr(struct ibv_context *context, enum mlx4dv_set_ctx_attr_type attr_type,
			    void *attr)
{
	return vb_unsupported_errno();
}
