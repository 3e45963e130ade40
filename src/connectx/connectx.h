/*
 * Raw ConnectX queues: an adapter that gives the core's objects rings in the card's layout.
 * An object keeps its rings from the first of these calls until it is destroyed.
 */
#pragma once

#include <infiniband/mlx4dv.h>

#include "util/compiler.h"

VB_API int vb_connectx_open_qp(struct ibv_qp *ibv, struct mlx4dv_qp *out);
VB_API int vb_connectx_open_cq(struct ibv_cq *ibv, struct mlx4dv_cq *out);
VB_API int vb_connectx_open_srq(struct ibv_srq *ibv, struct mlx4dv_srq *out);
