/* Enhanced connection establishment, which is for the options of one vendor's cards. */
#include <rdma/rdma_cma.h>

#include "abi/unsupported.h"

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	return vb_unsupported_minus_one();
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	return vb_unsupported_minus_one();
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	return vb_unsupported_minus_one();
}
