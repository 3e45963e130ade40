/* One shape of traffic, carried in turn by the verbs and by the bare medium under them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "../pair.h"

#define WINDOW 128 /* messages in flight in a stream */
#define MOST_SGES 32
#define MOST_THREADS 8

struct shape {
	enum ibv_wr_opcode opcode;
	uint64_t size, offset, sges, qps, threads;
	uint64_t set; /* the bytes that the messages walk through */
	bool stream;  /* or one round trip at a time */
	bool extended, events;
};

extern struct shape shape;
extern bool leads;
extern char *memory;

/* Where the message with this number lies in either side's memory. */
uint64_t place_of(uint64_t message);
uint64_t memory_size(void);
void *map(uint64_t size, int sharing);

static inline bool is_two_sided(void)
{
	return shape.opcode == IBV_WR_SEND || shape.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* `prepare` runs before the fork. Both processes call the others, with the same counts. */
struct carrier {
	void (*prepare)(void);
	void (*carry)(uint64_t count);
};

extern const struct carrier by_verbs, by_ring, by_tcp;

void connect_verbs(struct rdma_cm_id *listener, struct sockaddr_in *address);
