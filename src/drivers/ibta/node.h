/* This process on one link: its queue pairs, its addresses, its peers and its outgoing packets. */
#pragma once

#include "core/traffic.h"
#include "drivers/ibta/link.h"
#include "wire/ib.h"

struct ibta_qp;

struct ibta_channel {
	struct vb_list entry;
	struct ibta_node *node;
	union ibv_gid local;
	void *state;	     /* the link's */
	unsigned int groups; /* of devices, if its address is a multicast one */
	struct vb_traffic traffic;
};

struct ibta_path {
	struct ibta_channel *channel;
	struct vb_route route;
};

/* A remote process, as far as its address and QP numbers tell. Its QPs share one window. */
struct ibta_peer {
	struct vb_list entry;
	union ibv_gid address;
	uint32_t block;
	unsigned int users;
	uint32_t window, charged;
	struct vb_list waiting; /* queue pairs, which take turns */
};

/* Packets for one path. It is empty whenever the lock is free. */
struct ibta_batch {
	struct ibta_path path;
	uint32_t count, used;
	struct vb_frame frames[IBTA_BATCH_PACKETS];
	uint8_t bytes[IBTA_BATCH_BYTES];
};

struct ibta_node {
	struct vb_list entry;
	const struct ibta_driver *driver;
	struct vb_device *device; /* the first that was opened; it names the node in messages */
	unsigned int open_devices;
	uint32_t block;
	struct vb_list channels, peers;
	/* Queue pairs with work to do before the lock is released, and in the next pass. */
	struct vb_list due, later;
	uint64_t drops[IBTA_DROPS];

	struct vb_list mail; /* for the connection manager */
	unsigned int mail_count;
	struct vb_timer mail_timer;
	uint32_t mad_psn;

	uint32_t qp_count, last_index;
	struct ibta_qp *qps[IBTA_QPS];
	struct ibta_batch batch;
};

/* What a packet with this payload may take of a socket's buffer. Buffers come in powers of two. */
static inline uint32_t ibta_cost(uint32_t payload_size)
{
	return 2 * payload_size + 1024;
}

static inline struct ibta_qp *ibta_qp_find(const struct ibta_node *node, uint32_t qpn)
{
	return qpn >> IBTA_INDEX_BITS == node->block ? node->qps[qpn % IBTA_QPS] : NULL;
}

/* node.c */
int ibta_open(struct vb_device *device);
void ibta_close(struct vb_device *device);
void ibta_exit(struct vb_device *device);
void ibta_forget(void);
int ibta_create_qp(struct vb_qp *qp);
void ibta_destroy_qp(struct vb_qp *qp);
uint32_t ibta_first_srq_number(const struct vb_device *device);
/* NULL unless one of the driver's devices is open. */
struct ibta_node *ibta_node_of(const struct vb_driver *driver);
VB_COLD void ibta_drop(struct ibta_node *node, enum ibta_drop why);

/* path.c */
int ibta_check_address(const struct vb_device *device, const struct ibv_ah_attr *address);
/* For an address that has passed that check. */
struct ibta_path ibta_path_to(const struct vb_device *device, const struct ibv_ah_attr *address);
/* Says why if there is no way there. */
int ibta_path_measure(const struct ibta_path *path, struct vb_reach *reach);
/* The largest that fits in a packet of this size; zero if none does. */
enum ibv_mtu ibta_mtu_within(uint32_t largest_packet);
/* Opens as many of the device's addresses as it can, and fails only for the first. */
int ibta_channels_expect_datagrams(const struct vb_device *device);
struct ibta_channel *ibta_channel_find(const struct ibta_node *node, const union ibv_gid *local);
void ibta_channel_close(struct ibta_channel *channel);
void ibta_channels_close(struct ibta_node *node);
struct ibta_peer *ibta_peer_get(const struct ibta_path *path, uint32_t qpn, uint32_t window);
void ibta_peer_put(struct ibta_peer *peer);

/* input.c */
vb_traffic_handler ibta_channel_ready;
void ibta_take_late_packet(struct vb_qp *core, const void *bytes, uint32_t size);

/* cm.c */
void ibta_mad_arrives(struct ibta_node *node, const struct vb_route *route,
		      const struct vb_ib_packet *packet);
void ibta_mail_discard(struct ibta_node *node);

/* multicast.c */
int ibta_group_join(struct vb_device *device, struct vb_group *group);
void ibta_group_leave(struct vb_device *device, struct vb_group *group);
void ibta_multicast_arrives(struct ibta_node *node, const struct vb_route *route,
			    const struct vb_ib_packet *packet);

/* batch.c */
void ibta_batch_flush(struct ibta_node *node);
bool ibta_batch_fits(const struct ibta_batch *batch, const struct vb_ib_packet *packet);
/* Writes a packet's headers, and returns where its payload goes. It may flush first. */
uint8_t *ibta_packet_begin(const struct ibta_path *path, const struct vb_ib_packet *packet);
/* Adds the packet that was just begun, and returns it. One that is not added is forgotten. */
uint8_t *ibta_packet_add(struct ibta_batch *batch);
