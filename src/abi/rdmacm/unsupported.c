/* The parts of librdmacm that Verbena does not offer, apart from rsockets. */
#include <rdma/rdma_cma.h>

#include "abi/unsupported.h"

/* Older headers lack these. */
int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints);
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);
int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg);

/* Multicast */

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *addr, void *context)
{
	return vb_unsupported_minus_one();
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *mc_join_attr,
			   void *context)
{
	return vb_unsupported_minus_one();
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *addr)
{
	return vb_unsupported_minus_one();
}

/* Enhanced connection establishment */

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

/* Asynchronous name resolution, and events that the program makes itself */

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints)
{
	return vb_unsupported_minus_one();
}

int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info)
{
	return vb_unsupported_minus_one();
}

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg)
{
	return vb_unsupported_minus_one();
}
