/* Verbs for what no device of ours offers. Each gives EOPNOTSUPP in the way of its manual page. */
#include "abi/unsupported.h"
#include "abi/ibverbs/undeclared.h"

/* Objects shared with another process through the kernel's descriptor */

struct ibv_context *ibv_import_device(int cmd_fd)
{
	return vb_unsupported_null();
}

struct ibv_pd *ibv_import_pd(struct ibv_context *context, uint32_t pd_handle)
{
	return vb_unsupported_null();
}

struct ibv_mr *ibv_import_mr(struct ibv_pd *pd, uint32_t mr_handle)
{
	return vb_unsupported_null();
}

struct ibv_dm *ibv_import_dm(struct ibv_context *context, uint32_t dm_handle)
{
	return vb_unsupported_null();
}

void ibv_unimport_pd(struct ibv_pd *pd)
{
}

void ibv_unimport_mr(struct ibv_mr *mr)
{
}

void ibv_unimport_dm(struct ibv_dm *dm)
{
}

/* Other ways to register memory */

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
				 int fd, int access)
{
	return vb_unsupported_null();
}

/* Ethernet addresses */

int ibv_resolve_eth_l2_from_gid(struct ibv_context *context, struct ibv_ah_attr *attr,
				uint8_t eth_mac[ETHERNET_LL_SIZE], uint16_t *vid)
{
	return -vb_unsupported_errno();
}

/* Enhanced connection establishment */

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return vb_unsupported_errno();
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return vb_unsupported_errno();
}

/* DMA handles, and device memory as a DMA-buf */

struct ibv_dmah *ibv_alloc_dmah(struct ibv_context *context, struct ibv_dmah_init_attr *attr)
{
	return vb_unsupported_null();
}

int ibv_dealloc_dmah(struct ibv_dmah *dmah)
{
	return vb_unsupported_errno();
}

int ibv_dm_export_dmabuf_fd(struct ibv_dm *dm)
{
	return vb_unsupported_minus_one();
}

/* Completion counters */

int _ibv_query_comp_cntr_caps(struct ibv_context *context, struct ibv_comp_cntr_caps *caps,
			      size_t caps_size)
{
	return vb_unsupported_errno();
}

struct ibv_comp_cntr *ibv_create_comp_cntr(struct ibv_context *context,
					   struct ibv_comp_cntr_init_attr *cc_attr)
{
	return vb_unsupported_null();
}

int ibv_destroy_comp_cntr(struct ibv_comp_cntr *comp_cntr)
{
	return vb_unsupported_errno();
}

int ibv_set_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t value)
{
	return vb_unsupported_errno();
}

int ibv_set_err_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t value)
{
	return vb_unsupported_errno();
}

int ibv_inc_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t amount)
{
	return vb_unsupported_errno();
}

int ibv_inc_err_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t amount)
{
	return vb_unsupported_errno();
}

int ibv_read_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t *value)
{
	return vb_unsupported_errno();
}

int ibv_read_err_comp_cntr(struct ibv_comp_cntr *comp_cntr, uint64_t *value)
{
	return vb_unsupported_errno();
}

int ibv_qp_attach_comp_cntr(struct ibv_qp *qp, struct ibv_comp_cntr *comp_cntr,
			    struct ibv_qp_attach_comp_cntr_attr *attr)
{
	return vb_unsupported_errno();
}
