/* A device's GID table: the host's addresses, as they were when the device was opened. */
#pragma once

#include "cm/address.h"
#include "core/device.h"
#include "os/interfaces.h"

#define IBTA_GIDS 32

/* These three are for a driver's table. The first and the last also set the port's MTU. */
void ibta_describe(struct vb_device *device);
int ibta_query_gid(const struct vb_device *device, uint32_t index, struct ibv_gid_entry *entry);
int ibta_open_with_gids(struct vb_device *device);

/* NULL for an empty entry. */
const struct vb_host_address *ibta_gid_at(const struct vb_device *device, uint32_t index);
const struct vb_host_address *ibta_gid_lookup(const struct vb_device *device,
					      const union ibv_gid *gid);
/* In the table of any device. */
bool ibta_gid_is_ours(const union ibv_gid *gid);
void ibta_gids_each(void (*visit)(const union ibv_gid *gid, void *context), void *context);
union ibv_gid ibta_gid_of(const struct vb_host_address *address);
