/* Multicast groups: which of a device's datagram queue pairs each one reaches. */
#pragma once

#include "core/qp.h"

#define VB_MULTICAST_QPN 0xffffffU
#define VB_FIRST_MULTICAST_LID 0xc000U
#define VB_PERMISSIVE_LID 0xffffU

struct vb_group {
	struct vb_list node;
	union ibv_gid gid;
	uint16_t lid; /* zero on Ethernet */
	struct vb_list members;
	int member_count;
	void *membership; /* the driver's */
};

struct vb_member {
	struct vb_list node;
	struct vb_qp *qp;
};

/* Attaching twice is the same as once. It may drop the lock before it changes anything. */
VB_API int vb_group_attach(struct vb_qp *qp, const union ibv_gid *gid, uint16_t lid);
VB_API int vb_group_detach(struct vb_qp *qp, const union ibv_gid *gid, uint16_t lid);
void vb_groups_detach(struct vb_qp *qp);

/* A walk over the queue pairs that hear a datagram, on all of a driver's devices. */
struct vb_listeners {
	const struct vb_driver *driver;
	const union ibv_gid *gid;
	uint16_t lid;
	uint32_t sender;  /* its QP number, if that may be one of ours */
	int devices_seen; /* the rest start as zeros */
	struct vb_list *at, *end;
};

struct vb_qp *vb_listeners_next(struct vb_listeners *listeners);

static inline bool vb_is_multicast_lid(uint16_t lid)
{
	return lid >= VB_FIRST_MULTICAST_LID && lid != VB_PERMISSIVE_LID;
}

/* On Ethernet, a GID that maps an IPv4 group counts too. */
bool vb_is_multicast_gid(const struct vb_device *device, const union ibv_gid *gid);
