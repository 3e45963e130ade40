/* Parts of the ABI that came after rdma-core 44, the oldest release whose headers we accept. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define VB_WR_FLUSH 14
#define VB_WC_FLUSH 8

/* ibv_placement_type and ibv_selectivity_level */
#define VB_FLUSH_GLOBAL 1U
#define VB_FLUSH_PERSISTENT 2U
#define VB_FLUSH_RANGE 0
#define VB_FLUSH_REGION 1

static inline bool vb_flush_is_valid(unsigned int placement, unsigned int level)
{
	return placement && placement <= (VB_FLUSH_GLOBAL | VB_FLUSH_PERSISTENT) &&
	       level <= VB_FLUSH_REGION;
}

#define VB_ACCESS_FLUSH_GLOBAL (1U << 8)
#define VB_ACCESS_FLUSH_PERSISTENT (1U << 9)
#define VB_ACCESS_FLUSH (VB_ACCESS_FLUSH_GLOBAL | VB_ACCESS_FLUSH_PERSISTENT)

#define VB_ODP_FLUSH (1U << 6)
#define VB_ODP_ATOMIC_WRITE (1U << 7)

#define VB_DEVICE_FLUSH (UINT64_C(3) << 38)
#define VB_DEVICE_ATOMIC_WRITE (UINT64_C(1) << 40)

/* The end of struct ibv_qp_ex. */
struct vb_qp_ex_tail {
	char earlier[offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(void *)];
	void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr, size_t len,
			 uint8_t type, uint8_t level);
};
