/*
 * Devices on loadable link drivers. The transport is given a table of ours, which does what the
 * UDP link does for itself and passes the frames to the loaded one.
 */
#pragma once

#include "drivers/ibta/link.h"

/* One for each file. */
struct link_driver {
	struct ibta_driver ibta;
	struct vb_link loaded;
	const void *original;
};

static inline const struct link_driver *link_driver_of(const struct vb_device *device)
{
	return vb_container_of(device->driver, const struct link_driver, ibta.verbs);
}

/* device.c */
/* Loads the driver if need be. If it cannot, it says why and returns NULL. */
const struct vb_driver *vb_link_driver(const struct vb_device_config *config);
/* Ends the connections, on every link, of the dead process at this station of this host. */
void link_station_lost(uint32_t station);

/* cable.c */
extern const struct vb_link link_cable;
int link_send_message(struct vb_ib_path *path, const struct vb_ib_message *message);

/* station.c */
const char *link_scope(void);
int link_join(char why[VB_LINK_WHY]);
void link_leave(void);
void link_forget(void);
void link_watch(const union ibv_gid *host, uint32_t station);
bool link_station_is_live(uint32_t station);
int link_publish(void *channel, const union ibv_gid *local, uint32_t service);
/* The station that listens there, or VB_LINK_EVERYONE if none on this host does. */
uint32_t link_listener(const union ibv_gid *local, uint32_t service);
