/*
 * The program that a target's peer talks to. It uses the public verbs, and checks that each of
 * its requests completes once and in order. There is no engine thread, so an input always takes
 * the same course.
 */
#pragma once

#include <rdma/rdma_cma.h>

#include "arena.h"

#define HOST_QPS 2
#define HOST_QKEY 0x1234
#define HOST_GROUP_LID 0xc001

extern struct host {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq, *xrc_srq;
	struct ibv_xrcd *xrcd;
	uint32_t srq_number;
	struct ibv_ah *ah;
	union ibv_gid group;
	struct host_qp {
		struct ibv_qp *qp;
		uint32_t peer_qpn;
		bool attached;
		uint64_t last_send, last_receive;
	} qps[HOST_QPS];
	size_t qp_count;
} host;

/* Once, with a value of --device. */
void host_start(const char *device);
/* For each input. Closing checks that nothing is left over. */
void host_open(void);
void host_close(void);

/* Gives the id a queue pair, which the caller destroys between host_stop and host_close. */
void host_add_cm_qp(struct input *in, struct rdma_cm_id *id);
/* Makes queue pairs of any type, and connects them to the numbers from `peer_qpn`. */
void host_connect(struct input *in, struct ibv_ah_attr path, uint32_t peer_qpn);
/* Moves them to the error state, and checks that every request has then completed. */
void host_stop(void);

/* Does the engine's work, polls, and checks the arena. */
void host_pump(void);
/* Lets every timeout pass. */
void host_settle(void);
/* Posts, waits, or changes something, as a program might at any moment. */
void host_act(struct input *in);
/* Mostly short, and sometimes of several packets. */
uint32_t take_length(struct input *in);

/* work.c */
void work_post_receive(struct input *in, struct host_qp *qp);
void work_post_send(struct input *in, struct host_qp *qp);
void work_poll(void);
/* Only a shared queue may still have receives. */
void work_finish(void);
