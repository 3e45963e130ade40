/* The connection manager's ports, which this host's processes hold as the names of local sockets.
 */
#pragma once

#include "drivers/ibta/link.h"

struct ibta_binding {
	struct vb_cm_binding cm;
	int sign;
	size_t count;
	struct ibta_hold {
		const struct vb_device *device;
		union ibv_gid local;
		int claim, service; /* sockets that hold names, or negative */
		void *channel;
	} * holds;
};

struct ibta_name {
	char text[108];
};

/* A name under verbena/USER/SCOPE/. A scope that starts with a slash is common to all users. */
VB_PRINTF(2) struct ibta_name ibta_name(const char *scope, const char *format, ...);

bool ibta_reaches(const struct vb_device *device, const union vb_address *local,
		  const union vb_address *remote);
/* A loopback address that no interface has stands for 127.0.0.1, unless `is_in_use` says so. */
int ibta_find_path(struct vb_ib_path *path, bool (*is_in_use)(union vb_address address));
int ibta_bind(struct vb_cm_binding *binding);
int ibta_block_hold(const struct vb_cm_driver *cm, uint32_t number, void *hold);
void ibta_block_release(void *hold);
int ibta_listen(struct vb_cm_binding *binding);
void ibta_unbind(struct vb_cm_binding *binding);
