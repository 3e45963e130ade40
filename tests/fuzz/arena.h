/* The memory that a peer aims at: regions between guard zones, and which bytes may change. */
#pragma once

#include <infiniband/verbs.h>

#include "fuzz.h"

enum zone {
	ZONE_OPEN, /* with every right */
	ZONE_WINDOW,
	ZONE_READ_ONLY,
	ZONE_FOREIGN, /* of another protection domain */
	ZONE_STALE,   /* deregistered */
	ZONE_LOCAL,   /* for receives and Reads, and with no remote right */
	ZONE_BULK,    /* large, and in pages that cannot be written */
	ZONES,
};

struct aim {
	uint64_t address;
	uint32_t key, length;
};

void arena_open(struct ibv_pd *pd);
void arena_close(void);

/* The whole of a zone. That of the window is the middle of its region. */
struct aim arena_zone(enum zone zone);
/* Mostly within ZONE_OPEN, and often at an edge. */
struct aim arena_aim(struct input *in, uint32_t length);

/* Bytes may change only between these two. */
void arena_lend(uint64_t address, uint32_t length);
void arena_reclaim(uint64_t address);
void arena_bind_window(struct ibv_send_wr *wr);
void arena_deregister_open_zone(void);
/* Fails if any other byte has changed. */
void arena_check(void);
