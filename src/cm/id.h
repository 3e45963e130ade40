/* What the files of the connection manager share. */
#pragma once

#include "cm/cm.h"

#define VB_CM_DEFAULT_ACK_TIMEOUT 14

/* Counts forks, to tell what a child has inherited from what it has made. */
extern unsigned int vb_cm_life;

static inline const struct vb_cm_driver *vb_cm_driver_of(const struct vb_cm_id *id)
{
	return id->device->driver->cm;
}

static inline bool vb_cm_is_datagram(const struct vb_cm_id *id)
{
	return id->rdma.qp_type == IBV_QPT_UD;
}

static inline void vb_cm_set_local(struct vb_cm_id *id, const union vb_address *address)
{
	*(union vb_address *)&id->rdma.route.addr.src_storage = *address;
}

static inline void vb_cm_set_remote(struct vb_cm_id *id, const union vb_address *address)
{
	*(union vb_address *)&id->rdma.route.addr.dst_storage = *address;
}

/* Whether the device is open, and has connections of this id's type. */
bool vb_cm_device_suits(const struct vb_device *device, const struct vb_cm_id *id);
void vb_cm_attach_device(struct vb_cm_id *id, struct vb_device *device);
/* Shows the program the GIDs of a path, and its record. */
void vb_cm_show_path(struct vb_cm_id *id, const struct vb_ib_path *path);
int vb_cm_find_path(const struct vb_cm_id *id, struct vb_ib_path *path);

/* Returns an event with a copy of the private data, for the caller to fill in and post. */
struct vb_cm_event *vb_cm_event_make(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
				     const struct rdma_conn_param *param);
/* Does nothing with NULL. */
void vb_cm_event_post(struct vb_cm_id *owner, struct vb_cm_event *event);
void vb_cm_raise(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
		 const struct rdma_conn_param *param);
/* Drops an unread event, and with a request, the id that it would have brought. */
void vb_cm_event_drop(struct vb_cm_event *event);
/* What librdmacm does to the QP as it hands an event to the program. */
void vb_cm_event_act(struct vb_cm_event *event);
void vb_cm_leave_channel(struct vb_cm_id *id);
/* Before an id is destroyed. May drop the lock for a while. */
void vb_cm_let_reader_finish(struct vb_cm_id *id);
void vb_cm_channels_forget(void);

/* Takes the id's local address, with the drivers of its device or of all. Port zero is any. */
int vb_cm_port_take(struct vb_cm_id *id);
int vb_cm_port_listen(struct vb_cm_id *id);
/* Keeps the port with the driver of the id's device alone. */
void vb_cm_port_narrow(struct vb_cm_id *id);
void vb_cm_port_release(struct vb_cm_id *id);
bool vb_cm_is_bound_with(const struct vb_cm_id *id, const struct vb_cm_driver *driver);
void vb_cm_ports_forget(void);

/* port_block.c */

/* For an ephemeral port. It may lessen the binding's duty. */
int vb_cm_block_join(struct vb_cm_binding *binding);
void vb_cm_block_leave(struct vb_cm_binding *binding);
void vb_cm_blocks_forget(void);

void vb_cm_leave_all(struct vb_cm_id *id);

/* Notes that a listener has accepted this id. */
void vb_cm_listener_seen(const struct vb_cm_id *id);

/* With NULL, lets go of the QP. */
void vb_cm_keep_qp(struct vb_cm_id *id, struct vb_qp *qp);
/* Moves the id's own QP, if it has one, with the protocol's attributes. */
int vb_cm_move_qp(struct vb_cm_id *id, enum ibv_qp_state state);
