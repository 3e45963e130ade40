/* A QP on the mock device, and a diary of its callbacks and messages. */
#pragma once

#include "mock.h"

#define DEPTH 16
#define TIMEOUT_MS 10000
#define OK IBV_WC_SUCCESS
#define FLUSHED IBV_WC_WR_FLUSH_ERR
#define assert_ok(call) assert_int_equal(call, 0)

struct call {
	unsigned int request;
	struct ibv_wc wc;
};

struct rig {
	struct vbcq *cq;
	struct vbcq_srq *srq;
	struct vbcq_qp *qp;
	void (*in_callback)(void);
	unsigned int requests; /* numbered in the order of their making */
	struct call calls[MOCK_MOST];
	atomic_uint call_count;
	unsigned int errors, debugs;
	char last_error[256];
};

extern struct rig rig;

/* The grace period is 1 ms unless given. */
void rig_open(struct vbcq_attr attr, bool srq);
#define OPEN(...) rig_open((struct vbcq_attr){ .entries = 2 * DEPTH, __VA_ARGS__ }, false)
void rig_create_qp(void);
int rig_close(void **state);
#define TEST(function) cmocka_unit_test_teardown(function, rig_close)

/* Its callback frees it, so that AddressSanitizer sees any later use. */
struct vbcq_cqe *new_request(void);
void discard_request(struct vbcq_cqe *cqe);
int try_send(bool signaled);
int try_receive(void);
/* One request for each letter: s for signaled, u for unsignaled, r for a receive. */
void post(const char *kinds);
void process(void);
struct vbcq_stats stats(void);

/* The callbacks so far, in posting order: o for success, f for a flush, e for another status. */
const char *outcomes(void);
#define assert_outcomes(expected) assert_string_equal(outcomes(), expected)
