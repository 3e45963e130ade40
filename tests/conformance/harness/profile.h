/* Every way in which the devices may differ. No test looks at a device's name or kind. */
#pragma once

#include <infiniband/verbs.h>

enum feature {
	MANUAL_CONNECT = 1 << 0, /* ibv_modify_qp() alone connects, through the InfiniBand states */
	LIDS = 1 << 1,		 /* a LID is an address; otherwise a GRH is required */
	IMMEDIATES = 1 << 2,	 /* sends and writes with immediate data */
	ATOMICS = 1 << 3,	 /* compare-and-swap and fetch-and-add */
	RNR_RETRY = 1 << 4,	 /* a send may wait for its receive */
	ACKS = 1 << 5,		 /* a send's or write's completion tells what the target did */
	UNRELIABLE = 1 << 6,	 /* UC and UD queue pairs */
	WAITS_FOR_STOPPED = 1 << 7, /* work to a stopped process does not time out */
	MULTICAST = 1 << 8,
	IB_CM = 1 << 9,	     /* rdma_cm speaks InfiniBand's protocol, with its sizes and statuses */
	PLACEMENT = 1 << 10, /* atomic write and flush */
	REMOTE_INVALIDATION = 1 << 11,
	XRC = 1 << 12,
	XRC_ACROSS_PROCESSES = 1 << 13, /* a receive QP serves the SRQs of other processes */
	/* A connection is a stream: both ends fail together, and a peer's death just ends it. */
	STREAMS = 1 << 14,
	/* Hardware promises neither of these, and --chaos takes them away. */
	PROMPT_ERRORS = 1 << 24, /* the error state shows first, and flushes take no time */
	MARKERS_FLUSH = 1 << 25, /* work posted after moving to ERR; not so on all iWARP cards */
	/* No packet is lost, so what nobody is left to repeat still arrives. */
	LOSSLESS = 1 << 27,
};

struct profile {
	enum ibv_transport_type transport;
	uint8_t link_layer;
	unsigned int features;
	uint32_t max_inline;
	int gid_index;
};

/* The profile of the device under test, set before the first test runs. */
extern struct profile profile;

void profile_load(struct ibv_context *context);
