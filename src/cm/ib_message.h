/*
 * The InfiniBand connection protocol, as the drivers that carry it see it. The protocol keeps all
 * the state, and repeats, times out and recognises duplicates. A driver encodes and decodes.
 */
#pragma once

#include "cm/driver.h"

/* How much private data each message has for the program. */
#define VB_IB_REQ_DATA 56
#define VB_IB_REP_DATA 196
#define VB_IB_REJ_DATA 148
#define VB_IB_SIDR_REQ_DATA 180
#define VB_IB_SIDR_REP_DATA 136
#define VB_IB_DATA_MAX VB_IB_REP_DATA

/* The attribute ids of the management datagrams. */
enum vb_ib_kind {
	VB_IB_REQ = 0x10,
	VB_IB_MRA,
	VB_IB_REJ,
	VB_IB_REP,
	VB_IB_RTU,
	VB_IB_DREQ,
	VB_IB_DREP,
	VB_IB_SIDR_REQ,
	VB_IB_SIDR_REP,
};

/* Which message an MRA or a REJ answers. */
enum vb_ib_subject {
	VB_IB_ABOUT_REQ,
	VB_IB_ABOUT_REP,
	VB_IB_ABOUT_OTHER,
};

/* Numbers are in host order, and as on the wire: from the sender's side. Unused ones are zero. */
struct vb_ib_message {
	uint64_t transaction;
	uint64_t guid;	      /* REQ, REP; the additional information of a REJ for a timeout */
	uint32_t sender_id;   /* the local communication id; the request id of a SIDR_REQ */
	uint32_t receiver_id; /* the remote one; the request id of a SIDR_REP */
	uint32_t qpn;	      /* REQ, REP, SIDR_REP: the sender's. DREQ: the receiver's */
	uint32_t psn;	      /* REQ, REP: the first that the sender expects to receive */
	uint32_t qkey;	      /* SIDR_REP */
	uint32_t flow_label;  /* REQ */
	uint16_t kind;	      /* a vb_ib_kind */
	uint16_t status;      /* the reason of a REJ; the status of a SIDR_REP */
	/* REQ, SIDR_REQ, SIDR_REP: the service id is port_space << 16 | the destination's port. */
	uint16_t port_space;
	union vb_address source, destination; /* REQ, SIDR_REQ: rdma_cm's header, with both ports */
	uint8_t subject;		      /* MRA, REJ */
	uint8_t cm_timeout;		      /* REQ: both of them. MRA: the service timeout */
	uint8_t cm_retries;		      /* REQ */
	uint8_t unreliable;		      /* REQ: the transport is UC */
	uint8_t retry_count, mtu, traffic_class, hop_limit, ack_timeout;	     /* REQ */
	uint8_t responder_resources, initiator_depth, rnr_retry_count, flow_control; /* REQ, REP */
	uint8_t srq;								     /* REQ, REP */
	/* The program's private data, after rdma_cm's header, padded with zeros. */
	uint8_t data[VB_IB_DATA_MAX];
};

/* The way to a peer. The protocol keeps a copy with each connection. */
struct vb_ib_path {
	struct vb_device *device;
	union vb_address local, remote;
	/* From here on it is the driver's to fill in: all but traffic class and flow label. */
	struct ibv_ah_attr address;
	union ibv_gid local_gid;
	enum ibv_mtu mtu;
	uint64_t route; /* whatever else `send` needs; zero at first, and `send` may change it */
};

extern const struct vb_cm_protocol vb_ib_protocol;

/*
 * Acts on a message, whose fields may hold anything, and which came by this complete path. Only
 * the path's ports may be missing. It may call `send`, and moves no QP.
 */
void vb_ib_receive(const struct vb_ib_path *path, const struct vb_ib_message *message);
/* Sends again the request that had this `sender_id`, if it still matters, or else refuses it. */
void vb_ib_resume(uint32_t sender_id, bool refused);
/* For a driver that is not lossy: ends the connections on this route, whose peer is dead. */
void vb_ib_route_lost(const struct vb_cm_driver *driver, uint64_t route);
/* For one that is: ends those whose peer at this host has an id in this range, and is dead. */
void vb_ib_ids_lost(const struct vb_cm_driver *driver, const union ibv_gid *host, uint32_t first,
		    uint32_t count);
