/* Small programs, each with one bug, or with `fixed` without it. Both ends are in one process. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define POOL (16 * PAGE)
#define DEPTH 16
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#else
#define SANITIZED 0
#endif

struct bug {
	struct bug *next;
	const char *name, *devices, *expected;
	void (*run)(void);
};

void add_bug(struct bug *bug);

/* `expected` is a regular expression for the first line of the one finding that it must draw. */
#define BUG(name, devices, expected)                                                               \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void add_##name(void)                                  \
	{                                                                                          \
		static struct bug bug = { NULL, #name, devices, expected, name };                  \
		add_bug(&bug);                                                                     \
	}                                                                                          \
	static void name(void)

#define ANY "ib,roce,iwarp"
#define IBTA "ib,roce"

/* The finding must name this line. */
#define NAMED(call) (printf("line %s:%d\n", strrchr(__FILE__, '/'), __LINE__), (call))

#define MUST(condition) ((condition) ? (void)0 : broken(__FILE__, __LINE__, #condition))
_Noreturn void broken(const char *file, int line, const char *condition);

extern bool fixed;

/* What is still here when the program returns is destroyed in the right order. */
extern struct end {
	struct rdma_cm_id *id;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq, *recv_cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *pool;
} a, b;

extern struct rdma_event_channel *events;
extern struct rdma_cm_id *listener;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_srq *srq;

struct setup {
	int cqe;
	bool no_rnr_retry, with_srq, extended;
};

/* Connects `a` to `b` through rdma_cm. */
void connect_pair(struct setup setup);
#define CONNECT(...) connect_pair((struct setup){ __VA_ARGS__ })
/* Without rdma_cm. `b` has an MTU of 1024 and expects PSN 1000. */
void connect_by_hand(enum ibv_mtu mtu_of_a, uint32_t psn_of_a);
struct ibv_qp_init_attr qp_attr(struct ibv_cq *send_cq, struct ibv_cq *recv_cq);
struct rdma_cm_event *take_cm_event(enum rdma_cm_event_type type);
void move_to_error(struct end *end);

struct work {
	enum ibv_wr_opcode opcode;
	void *memory;
	uint32_t length;
	struct ibv_mr *mr, *remote;
	bool unsignaled;
};

/* By default 64 bytes at the start of its own pool, and of the other end's. */
int post(struct end *end, struct work work);
#define POST(end, ...) post(end, (struct work){ __VA_ARGS__ })
#define SEND(end, ...) POST(end, .opcode = IBV_WR_SEND, __VA_ARGS__)
#define WRITE(end, ...) POST(end, .opcode = IBV_WR_RDMA_WRITE, __VA_ARGS__)
#define READ(end, ...) POST(end, .opcode = IBV_WR_RDMA_READ, __VA_ARGS__)
int receive(struct end *end, struct ibv_mr *mr);
struct ibv_wc await(struct ibv_cq *cq);
/* Returns once the end's QP is in error. */
void await_error(struct end *end);
void *map_pages(void *at, size_t size);
