/* A driver for ConnectX rings, written from <infiniband/mlx4dv.h> alone. */
#pragma once

#include <infiniband/mlx4dv.h>

#include "harness/harness.h"

#define PIECE 64
#define SEGMENT 16

struct raw_cq {
	struct mlx4dv_cq dv;
	uint32_t consumed;
};

struct raw {
	struct end *end;
	struct mlx4dv_qp qp;
	struct raw_cq send_cq, recv_cq;
	uint32_t sends, receives; /* posted */
};

/* A send entry, built aside. */
struct entry {
	union {
		struct mlx4_wqe_ctrl_seg control;
		uint8_t bytes[512];
	};
	uint32_t opcode, size;
};

/* These open the rings of the queue pair alone, and of both its CQs too. */
struct raw raw_open_qp(struct end *end);
struct raw raw_open(struct end *end);
struct raw_cq raw_open_cq(struct ibv_cq *cq);

struct entry entry_begin(uint32_t opcode, uint32_t flags);
/* Returns a zeroed segment. */
void *entry_add(struct entry *entry, size_t size);
void entry_add_remote(struct entry *entry, uint64_t address, uint32_t rkey);
void entry_add_pointer(struct entry *entry, const struct end *end, size_t offset, size_t length);
void entry_add_inline(struct entry *entry, const void *data, size_t length);
/* A signaled send of `count` segments of `length` bytes each, which follow each other. */
struct entry entry_gather(const struct end *end, size_t offset, unsigned int count, size_t length);

void publish(void *word, uint32_t value);
uint8_t *raw_slot(const struct raw *raw, uint32_t index);
uint32_t raw_headroom(const struct raw *raw);
/* The steps of raw_post(), which alone goes on to the next slot. */
void raw_write(struct raw *raw, const struct entry *entry);
void raw_give(struct raw *raw, uint32_t opcode);
void raw_stamp(struct raw *raw, uint32_t index);
void raw_post(struct raw *raw, const struct entry *entry);
void raw_post_recv(struct raw *raw, size_t offset, size_t length);

bool raw_is_ready(const struct raw_cq *cq);
/* Waits for the next entry, and consumes it. */
struct mlx4_cqe raw_next(struct raw_cq *cq);
/* The same, and checks its index, and its opcode with the flag of a send. */
struct mlx4_cqe raw_expect(struct raw_cq *cq, uint32_t index, uint8_t opcode);
#define raw_expect_sent(raw, index, opcode)                                                        \
	raw_expect(&(raw)->send_cq, index, MLX4_CQE_IS_SEND_MASK | (opcode))
void raw_expect_error(struct raw_cq *cq, uint32_t index, uint8_t syndrome);
