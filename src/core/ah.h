/* Addresses, and the handles by which datagrams name them. */
#pragma once

#include "core/memory.h"

struct vb_ah {
	struct ibv_ah ibv;
	struct ibv_ah_attr address;
	struct vb_object object;
};

static inline struct vb_ah *vb_ah_of(struct ibv_ah *ah)
{
	return vb_container_of(ah, struct vb_ah, ibv);
}

/* The first index in the device's table that has this GID, or -ENOENT. */
int vb_gid_find(const struct vb_device *device, const union ibv_gid *gid);
int vb_address_check(const struct vb_device *device, const struct ibv_ah_attr *address);
VB_API int vb_ah_create(struct vb_pd *pd, const struct ibv_ah_attr *address,
			struct vb_ah **created);
VB_API int vb_ah_destroy(struct vb_ah *ah);
/* The way back to whoever sent a datagram. */
VB_API int vb_address_of_sender(const struct vb_device *device, uint8_t port,
				const struct ibv_wc *wc, const struct ibv_grh *grh,
				struct ibv_ah_attr *address);
