/*
 * One end of an InfiniBand connection. ib_connection.c finds connections and delivers their
 * messages; ib_protocol.c acts for the program, and ib_receive.c for the peer.
 */
#pragma once

#include "cm/ib_message.h"
#include "cm/id.h"

#define VB_IB_CM_TIMEOUT 20 /* 4.3 s; this and the next two are Linux's */
#define VB_IB_CM_RETRIES 15
#define VB_IB_SERVICE_TIMEOUT 24
#define VB_IB_24_BITS 0xffffffU

enum vb_ib_reason {
	VB_IB_NO_RESOURCES = 3,
	VB_IB_TIMED_OUT = 4,
	VB_IB_INVALID_ID = 6,
	VB_IB_NO_LISTENER = 8,
	VB_IB_INVALID_TRANSPORT = 9,
	VB_IB_STALE = 10,
	VB_IB_INVALID_MTU = 26,
	VB_IB_BY_CONSUMER = 28,
};

enum vb_ib_sidr_status {
	VB_IB_SIDR_VALID,
	VB_IB_SIDR_NO_LISTENER,
	VB_IB_SIDR_REJECTED,
};

/* A datagram id's request goes from either of the first two straight to CLOSED. */
enum vb_ib_state {
	VB_IB_REQ_SENT,
	VB_IB_REQ_RECEIVED,
	VB_IB_REP_SENT,
	VB_IB_REP_RECEIVED,
	VB_IB_ESTABLISHED,
	VB_IB_DREQ_SENT,
	VB_IB_DREQ_RECEIVED,
	VB_IB_TIMEWAIT,
	VB_IB_CLOSED,
};

/* Who is at the other end of a path. It has no padding, so that it compares as bytes. */
struct vb_ib_peer {
	const struct vb_cm_driver *driver;
	uint64_t route;
	union ibv_gid host;
};

struct vb_ib_connection {
	struct vb_cm_id *id;
	enum vb_ib_state state;
	uint32_t number, peer_number; /* the communication ids */
	bool passive;
	bool filed; /* under its peer, which a driver may take a while to find */
	struct vb_ib_peer peer;
	struct vb_ib_path path;
	RB_ENTRY(vb_ib_connection) by_number, by_peer;

	uint32_t qpn, peer_qpn, psn, peer_psn;
	uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count;

	uint64_t transaction;
	struct vb_ib_message last; /* that we sent, to repeat it */
	struct vb_timer timer;
	uint64_t repeat_after, give_up_at;
};

static inline uint64_t vb_ib_duration(uint8_t code)
{
	return UINT64_C(4096) << code % 32;
}

struct vb_ib_connection *vb_ib_create(const struct vb_ib_path *path);
void vb_ib_destroy(struct vb_ib_connection *connection);
/* Lets the connection be found by its peer. A passive one must have its `peer_number`. */
void vb_ib_file(struct vb_ib_connection *connection);
/* These find only a connection whose peer is at the end of this path. */
struct vb_ib_connection *vb_ib_find(const struct vb_ib_path *path, uint32_t number);
struct vb_ib_connection *vb_ib_find_passive(const struct vb_ib_path *path, uint32_t peer_number);

/* Starts the connection's next message, in `last`. */
struct vb_ib_message *vb_ib_compose(struct vb_ib_connection *connection, enum vb_ib_kind kind,
				    const void *data, uint8_t size);
int vb_ib_send(struct vb_ib_connection *connection);
/* Sends, enters `state`, and on a lossy path repeats the message for as long as that lasts. */
int vb_ib_ask(struct vb_ib_connection *connection, enum vb_ib_state state);
int vb_ib_request(struct vb_ib_connection *connection);
void vb_ib_found_no_listener(struct vb_ib_connection *connection);
void vb_ib_enter(struct vb_ib_connection *connection, enum vb_ib_state state);

void vb_ib_agree_to_disconnect(struct vb_ib_connection *connection);
/* Tells the peer that the connection ends, as suits its state, and expects no answer. */
void vb_ib_abandon(struct vb_ib_connection *connection, const void *data, uint8_t size);
/* Ends the connection in any state, and tells the program: with `event` if it was being set up. */
void vb_ib_end(struct vb_ib_connection *connection, enum rdma_cm_event_type event, int status,
	       const void *data, uint8_t size);
/* The passive side learns that its reply has arrived. */
void vb_ib_confirmed(struct vb_ib_connection *connection);

void vb_ib_exit(void);
void vb_ib_forget(void);
