/* A process's many connections, which share one CQ and one buffer. */
#pragma once

#include <stdint.h>

#include "../pair.h"

#define DEPTH 16

struct crowd {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *listener, **ids; /* in the order in which they were established */
	size_t count;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	uint32_t peer_key;
};

/* Memory that children inherit, so that a peer's buffer has the same address. */
void *map_buffer(size_t size);
struct crowd crowd_open(size_t most, void *buffer, size_t size);
void crowd_call(struct crowd *crowd, in_port_t port);
/* Handles one event, and returns its type and its id. */
struct rdma_cm_event crowd_step(struct crowd *crowd);
void crowd_serve(struct crowd *crowd, size_t count);
void hang_up(struct rdma_cm_id *id);

/* A request's wr_id is its connection's index. */
void post(const struct crowd *crowd, size_t index, enum ibv_wr_opcode opcode, uint32_t length);
void post_receive(const struct crowd *crowd, size_t index, uint32_t length);
/* Spins. */
struct ibv_wc next_completion(const struct crowd *crowd);
