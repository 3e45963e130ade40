/* What the InfiniBand transport needs of a link besides the public table, and what it offers. */
#pragma once

#include <verbena/link.h>

#include "cm/driver.h"
#include "wire/roce.h"

#define IBTA_BATCH_PACKETS VB_LINK_BATCH
#define IBTA_BATCH_BYTES 65000

/* A process has one block of QP numbers, and never uses the first in it. */
#define IBTA_INDEX_BITS 14
#define IBTA_QPS (1U << IBTA_INDEX_BITS)
#define IBTA_LAST_BLOCK 1022
/* Its connection managers' ids start with the number of that block. */
#define IBTA_ID_SHIFT 22

/* What a socket is sure to hold at Linux's default limits, in the units of ibta_cost. */
#define IBTA_DEFAULT_WINDOW (212992 * 2 * 3 / 4)

struct ibta_driver {
	struct vb_driver verbs;
	struct vb_cm_driver cm;
	/*
	 * It is opened for each local address, as a channel, and must call no cancellation point
	 * in `send` and `receive`. It fills in and checks the ICRC, and finds each frame's station.
	 */
	struct vb_link link;
	bool one_channel; /* but if this is set, the first channel serves all addresses */

	/* Returns a block, which is its station, that no other process has until `leave`. */
	int (*join)(char why[VB_LINK_WHY]);
	void (*leave)(void);
	/* Asks for ibta_link_loses if the process that has this block there is seen to die. */
	void (*watch)(const union ibv_gid *host, uint32_t block);
	/* Processes share the connection manager's ports if this word is the same for them. */
	const char *(*scope)(void);
	/* Returns a descriptor. While that is open, requests for the service must come to us. */
	int (*publish)(void *channel, const union ibv_gid *local, uint32_t service);
	/* Optional: such a descriptor has been opened or closed. */
	int (*services_changed)(void *channel);
	/*
	 * Optional, for queue pairs whose peer is watched: a copy of the latest ack, which can be
	 * read even when the ack was lost and its sender has gone.
	 */
	void (*write_receipt)(uint32_t qpn, uint32_t peer_qpn, uint32_t psn);
	bool (*read_receipt)(const union ibv_gid *host, uint32_t peer_qpn, uint32_t qpn,
			     uint32_t *psn);
	/* Optional: from now on a received route needs its traffic class and hop limit. */
	void (*expect_datagrams)(void *channel);
};

enum ibta_drop {
	IBTA_DROP_MALFORMED,
	IBTA_DROP_CORRUPT,
	IBTA_DROP_PKEY,
	IBTA_DROP_QKEY,
	IBTA_DROP_NO_QP,
	IBTA_DROP_STRANGER,
	IBTA_DROP_STATE,
	IBTA_DROP_SEQUENCE,
	IBTA_DROP_NO_RECEIVE,
	IBTA_DROP_REFUSED,
	IBTA_DROP_OVERLOAD,
	IBTA_DROPS,
};

/* A link may call these while any of its devices is open. */
VB_COLD void ibta_link_drops(const struct ibta_driver *driver, enum ibta_drop why);
/* Takes packets that came some other way than by `receive`. Call it from a timer or a watch. */
void ibta_link_delivers(const struct ibta_driver *driver, const struct vb_route *route,
			const struct vb_frame *frames, size_t count);
/* Its connections end, as its kernel would have ended them. Call it from a timer or a watch. */
void ibta_link_loses(const struct ibta_driver *driver, const union ibv_gid *host, uint32_t block);
/* Gives the channel for one of the device's addresses, which it opens if need be. */
int ibta_link_uses(const struct vb_device *device, const union ibv_gid *local, void **channel);
