/*
 * The boundary between the rules of the verbs and the moving of bytes.
 *
 * A driver takes requests from send.h, and hands what arrives to receive.h and responder.h. Those
 * check keys, touch the program's memory, complete, flush and explain errors. Any of them may
 * move the queue pair to the error state, and so call `moved` before it returns.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "config/config.h"

struct vb_cm_driver;
struct vb_device;
struct vb_group;
struct vb_qp;

#define VB_BIT(number) (1U << (number))
/* The core carries these out itself, on every device. A driver never sees them. */
#define VB_LOCAL_OPCODES (VB_BIT(IBV_WR_BIND_MW) | VB_BIT(IBV_WR_LOCAL_INV))

struct vb_driver {
	enum ibv_node_type node_type;
	enum ibv_transport_type transport;
	unsigned int qp_types; /* a VB_BIT for each ibv_qp_type */
	unsigned int opcodes;  /* a VB_BIT for each ibv_wr_opcode */
	/* Those of them that the verbs allow on UC, and the driver's protocol does not. */
	unsigned int reliable_only;
	/* What a Read's buffer needs besides local write access. */
	unsigned int read_sink_access;
	size_t qp_size; /* of the driver's structure, which starts with a vb_qp */
	const struct vb_cm_driver *cm;

	/* Adjusts the core's defaults in the device's `attr` and `port`. Opens nothing. */
	void (*describe)(struct vb_device *device);
	/* Gives -ENODATA for an empty entry. The index is within the table. */
	int (*query_gid)(const struct vb_device *device, uint32_t index,
			 struct ibv_gid_entry *entry);

	/* Around the time in which the device has any context. */
	int (*open)(struct vb_device *device);
	void (*close)(struct vb_device *device);
	/* Optional: the process exits with the device open. */
	void (*exit)(struct vb_device *device);
	/* In a forked child, whose descriptors are closed already: drop all state, touch none. */
	void (*forget)(void);

	/* Sets the queue pair's number. It is back in RESET before it is destroyed. */
	int (*create_qp)(struct vb_qp *qp);
	void (*destroy_qp)(struct vb_qp *qp);
	/* Optional: may refuse an address that the core's checks allow. */
	int (*check_address)(const struct vb_device *device, const struct ibv_ah_attr *address);
	/* Optional: the last step of a change by request that can fail. */
	int (*prepare)(struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask);
	/* The state or attributes have changed, by request or by a fault. Nothing is flushed yet.
	 */
	void (*moved)(struct vb_qp *qp, enum ibv_qp_state from);
	/* vb_send_next may have something new. */
	void (*transmit)(struct vb_qp *qp);
	/* Optional: `cut_off` has been set, so the queue pair must take no request. */
	void (*cut_off)(struct vb_qp *qp);
	/* For a driver that calls the hook `intercepts`. It is called from a timer. */
	void (*take_late_packet)(struct vb_qp *qp, const void *bytes, uint32_t size);
	/* Optional: a key is gone. Nothing may reach its memory after this returns. */
	void (*revoke)(struct vb_device *device);

	/* Optional: around the time in which any queue pair is attached to a multicast group. */
	int (*join_group)(struct vb_device *device, struct vb_group *group);
	void (*leave_group)(struct vb_device *device, struct vb_group *group);
	/* Optional: comes before each attachment, and may drop the lock. */
	int (*prepare_groups)(struct vb_device *device);

	/* With XRC: the bits of an SRQ's number above VB_XRC_SRQ_BITS. */
	uint32_t (*first_srq_number)(const struct vb_device *device);
	/* Optional: creates a target here for one of another process's. May drop the lock. */
	void (*seek_target)(uint32_t number);
	/* Optional: the program has opened or closed a handle to this target. */
	void (*handles_changed)(struct vb_qp *target);
};

/* What a queue pair of this type can post. */
unsigned int vb_driver_opcodes(const struct vb_driver *driver, enum ibv_qp_type type);

/* If there is none, it says why and returns NULL. */
const struct vb_driver *vb_driver_for(const struct vb_device_config *config);
