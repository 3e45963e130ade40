/*
 * A device that does only what a test tells it to, including what no device should. It takes the
 * place of libibverbs, and has one CQ, one QP and one SRQ.
 */
#pragma once

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <verbena/cq.h>

#define MOCK_MOST 256

enum late_post {
	FLUSHES_LATE_POST,
	REFUSES_LATE_POST,
	SWALLOWS_LATE_POST,
	FAILS_LATE_DOORBELL, /* queues it, and returns an error with no bad_wr */
};

struct mock_queue {
	uint64_t ids[MOCK_MOST];
	bool signaled[MOCK_MOST];
	unsigned int posted, done; /* what is done is not flushed */
};

struct mock {
	enum late_post late_post;
	bool withholds_flushes, reverses_flushes, dead;
	unsigned int refuses_from; /* if not zero, no queue takes more requests than this */
	void (*before_arming)(void);
	void (*while_destroying_qp)(void);

	struct ibv_device device;
	struct ibv_context context;
	struct ibv_pd pd;
	struct ibv_qp qp;
	bool qp_exists, signals_all;
	struct mock_queue sq, rq;
};

extern struct mock mock;

void mock_reset(void);
/* Adds an entry to the CQ. The opcode of a failure is rubbish. */
void mock_push(uint32_t qp_num, uint64_t wr_id, enum ibv_wc_status status);
/* The same for the request that was posted `index`-th. */
void mock_complete(struct mock_queue *queue, unsigned int index, enum ibv_wc_status status);
