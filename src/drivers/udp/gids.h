/* A device's GID table: the host's addresses, as they were when the device was opened. */
#pragma once

#include "cm/address.h"
#include "core/device.h"
#include "os/interfaces.h"

#define UDP_GIDS 32

/* Also sets the port's MTU. Returns false if the device's interface has no address. */
bool udp_gids_load(struct vb_device *device);
/* NULL for an empty entry. */
const struct vb_host_address *udp_gid_at(const struct vb_device *device, uint32_t index);
const struct vb_host_address *udp_gid_lookup(const struct vb_device *device,
					     const union ibv_gid *gid);
/* In the table of any device. */
bool udp_gid_is_ours(const union ibv_gid *gid);
void udp_gids_each(void (*visit)(const union ibv_gid *gid, void *context), void *context);
union ibv_gid udp_gid_of(const struct vb_host_address *address);
/* A link-local address is taken to be on the interface with this index. */
union vb_address udp_socket_address(const union ibv_gid *gid, uint16_t port,
				    unsigned int interface);
