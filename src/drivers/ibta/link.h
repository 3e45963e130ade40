/*
 * The boundary between the InfiniBand transport and a link. The link moves packets, and may lose,
 * repeat or reorder them; the transport does the rest.
 */
#pragma once

#include "cm/driver.h"
#include "wire/roce.h"

#define IBTA_BATCH_PACKETS 64
#define IBTA_BATCH_BYTES 65000

/* A process has one block of QP numbers, and never uses the first in it. */
#define IBTA_INDEX_BITS 14
#define IBTA_QPS (1U << IBTA_INDEX_BITS)
#define IBTA_LAST_BLOCK 1022
/* Its connection managers' ids start with the number of that block. */
#define IBTA_ID_SHIFT 22

/* What a socket is sure to hold at Linux's default limits, in the units of ibta_cost. */
#define IBTA_DEFAULT_WINDOW (212992 * 2 * 3 / 4)

/* One packet, from its BTH to its ICRC. The link fills in the ICRC, and checks it. */
struct ibta_frame {
	uint8_t *bytes;
	uint32_t size;
};

struct ibta_reach {
	uint32_t largest_packet;
	uint32_t window; /* how much may be on its way to one process */
};

/* A channel is the link's state for one local address. Each `why` takes VB_CAUSE_MAX bytes. */
struct ibta_link {
	/* Returns a descriptor, still the link's, that is readable while packets wait. */
	int (*open)(const struct vb_device *device, const union ibv_gid *local, void **channel,
		    char *why);
	void (*close)(void *channel);
	/*
	 * Posting and polling reach these two, which must call no cancellation point. The frames
	 * that are sent lie end to end, and are at most a batch. Those received share a route and
	 * last until the next call, which returns how many there are, or -EAGAIN.
	 */
	void (*send)(void *channel, const struct vb_route *route, const struct ibta_frame *frames,
		     size_t count);
	int (*receive)(void *channel, struct vb_route *route,
		       struct ibta_frame frames[IBTA_BATCH_PACKETS]);

	/* The rest are optional. This one may correct the defaults in `reach`. */
	int (*measure)(void *channel, const union ibv_gid *remote, struct ibta_reach *reach);
	/* From now on a received route needs its traffic class and hop limit, for the GRH. */
	void (*expect_datagrams)(void *channel);
	/* For a link that processes share: returns a block that no other has, until `leave`. */
	int (*join)(char *why);
	void (*leave)(void);
	/* Asks for ibta_link_loses if the process that has this block there is seen to die. */
	void (*watch)(const union ibv_gid *host, uint32_t block);
	/* As in vb_driver. */
	void (*forget)(void);
};

struct ibta_driver {
	struct vb_driver verbs;
	struct vb_cm_driver cm;
	struct ibta_link link;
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
			const struct ibta_frame *frames, size_t count);
/* Its connections end, as its kernel would have ended them. Call it from a timer or a watch. */
void ibta_link_loses(const struct ibta_driver *driver, const union ibv_gid *host, uint32_t block);
/* Gives the channel for one of the device's addresses, which it opens if need be. */
int ibta_link_uses(const struct vb_device *device, const union ibv_gid *local, void **channel);
