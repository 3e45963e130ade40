/* A faulty request: its status on each side, the event, the message, the error state, the flush. */
#include "harness/harness.h"

#define SEND IBV_WR_SEND
#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ
#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD
#define SWAP IBV_WR_ATOMIC_CMP_AND_SWP

/* The faulty request aims at a small region in the middle of the buffer. */
#define START (8 * KIB)
#define LENGTH (4 * KIB)
#define EARLIER (16 * KIB)

enum {
	BEFORE = 1,
	FAULTY,
	AFTER,
	LATE
};

enum flaw {
	WRONG_KEY,
	STALE_KEY,
	OTHER_PD,
	BELOW,
	BEYOND,
	WRAPPING,
	NO_RIGHT,
	MISALIGNED
};

struct fault {
	const char *name;
	enum ibv_wr_opcode op;
	enum flaw flaw;
	const char *cause;  /* part of the message */
	unsigned int right; /* which the region lacks */
};

static size_t length_of(const struct fault *row)
{
	return is_atomic(row->op) ? 8 : LENGTH;
}

static void free_pd(void *pd)
{
	assert_ok(ibv_dealloc_pd(pd));
}

/* Returns the address and keys that a request with this flaw would carry. */
static struct ibv_mr flawed_region(struct end *end, const struct fault *row)
{
	struct ibv_pd *pd = end->pd;

	if (row->flaw == OTHER_PD) {
		pd = ibv_alloc_pd(end->context);
		defer(free_pd, pd);
	}

	struct ibv_mr *real = region(pd, end->buf + START, LENGTH, FULL_ACCESS & ~row->right);
	struct ibv_mr mr = *real;

	if (row->flaw == WRONG_KEY)
		mr.lkey = mr.rkey ^= 0x5a5a5a5a;
	else if (row->flaw == STALE_KEY)
		release_now(real);
	else if (row->flaw == BELOW)
		mr.addr = end->buf + START - 8;
	else if (row->flaw == BEYOND)
		mr.addr = end->buf + START + (is_atomic(row->op) ? LENGTH : 1);
	else if (row->flaw == WRAPPING)
		mr.addr = (void *)(UINTPTR_MAX - 7);
	else if (row->flaw == MISALIGNED)
		mr.addr = end->buf + START + 4;
	return mr;
}

static void expect_error_state(struct end *end)
{
	expect_in_error(end);
	expect(end->recv_cq, AFTER, IBV_WC_WR_FLUSH_ERR);
	post(end, .op = SEND, .id = LATE, .unsignaled = true);
	struct ibv_wc wc = next_completion(end->send_cq);

	/* Without ACKS, the request behind the faulty one may or may not have left in time. */
	if (!has(ACKS) && wc.wr_id == AFTER && wc.status == IBV_WC_WR_FLUSH_ERR)
		wc = next_completion(end->send_cq);
	assert_int_equal(wc.wr_id, LATE);
	assert_int_equal(wc.status, IBV_WC_WR_FLUSH_ERR);
}

/* Without ACKS, sends and writes succeed as they leave, whatever becomes of them. */
static void expect_outcome(struct end *end, enum ibv_wr_opcode op, enum ibv_wc_status status)
{
	if (has(ACKS) || status == IBV_WC_LOC_PROT_ERR || op == READ || is_atomic(op)) {
		assert_int_equal(expect(end->send_cq, FAULTY, status).qp_num, end->qp->qp_num);
		expect(end->send_cq, AFTER, IBV_WC_WR_FLUSH_ERR);
	} else {
		expect_event(end, IBV_EVENT_QP_FATAL, end->qp);
	}
}

/* Posts the request, unsignaled, between one that must succeed and one that must not land. */
static void provoke(struct pair p, struct work faulty, enum ibv_wc_status status)
{
	faulty.id = FAULTY;
	faulty.unsignaled = true;

	/* A card checks the local buffer of a read or an atomic only when the answer comes. */
	bool late_check =
		status == IBV_WC_LOC_PROT_ERR && (faulty.op == READ || is_atomic(faulty.op));
	const struct work list[] = {
		{ WRITE, BEFORE, 100, EARLIER, EARLIER },
		faulty,
		{ WRITE, AFTER, 100, EARLIER, 0, .unsignaled = true,
		  .flags = late_check ? IBV_SEND_FENCE : 0 },
	};

	fill(p.a->buf + EARLIER, LENGTH, 1);
	post_recv(p.a, .id = AFTER);
	post_list(p.a, list, COUNT(list));
	expect_ok(p.a->send_cq, BEFORE);
	expect_outcome(p.a, faulty.op, status);
	expect_error_state(p.a);
	if (has(STREAMS))
		await(qp_state(p.b) == IBV_QPS_ERR);
	assert_filled(p.b->buf + EARLIER, 100, 1);
	assert_zero(p.a->buf, EARLIER);
}

static void assert_message_names(const char *cause, uint32_t key)
{
	char hex[16];

	snprintf(hex, sizeof(hex), "%x", key);
	assert_true(count_messages(hex) >= 1);
	assert_true(count_messages(cause) >= 1);
}

static const struct fault local_faults[] = {
	{ "send, wrong key", SEND, WRONG_KEY, "key" },
	{ "send, stale key", SEND, STALE_KEY, "key" },
	{ "send, other PD", SEND, OTHER_PD, "protection domain" },
	{ "send, below", SEND, BELOW, "range" },
	{ "send, beyond", SEND, BEYOND, "range" },
	{ "write, wrong key", WRITE, WRONG_KEY, "key" },
	{ "write, beyond", WRITE, BEYOND, "range" },
	{ "write, wrapping", WRITE, WRAPPING, "range" },
	{ "read, wrong key", READ, WRONG_KEY, "key" },
	{ "read, other PD", READ, OTHER_PD, "protection domain" },
	{ "read, beyond", READ, BEYOND, "range" },
	{ "read, no right", READ, NO_RIGHT, "_WRITE", FULL_ACCESS },
	{ "add, wrong key", ADD, WRONG_KEY, "key" },
	{ "swap, no right", SWAP, NO_RIGHT, "LOCAL_WRITE", FULL_ACCESS },
};

static void local_fault(void **state)
{
	const struct fault *row = *state;

	require_opcode(row->op);
	capture_messages();

	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr mr = flawed_region(p.a, row);

	fill(p.b->buf + 2 * EARLIER, LENGTH, 2);
	post_recv(p.b, .length = LENGTH);
	provoke(p,
		(struct work){ row->op, .length = length_of(row), .local = &mr,
			       .remote_offset = 2 * EARLIER },
		IBV_WC_LOC_PROT_ERR);
	assert_zero(p.b->buf, EARLIER);
	assert_filled(p.b->buf + 2 * EARLIER, LENGTH, 2);
	assert_int_equal(qp_state(p.b), has(STREAMS) ? IBV_QPS_ERR : IBV_QPS_RTS);
	assert_int_equal(count_messages(""), 1 + has(STREAMS));
	assert_message_names(row->cause, mr.lkey);
}

static const struct fault remote_faults[] = {
	{ "write, wrong key", WRITE, WRONG_KEY, "key" },
	{ "write, stale key", WRITE, STALE_KEY, "key" },
	{ "write, other PD", WRITE, OTHER_PD, "protection domain" },
	{ "write, below", WRITE, BELOW, "range" },
	{ "write, beyond", WRITE, BEYOND, "range" },
	{ "write, wrapping", WRITE, WRAPPING, "range" },
	{ "write, no right", WRITE, NO_RIGHT, "REMOTE_WRITE", IBV_ACCESS_REMOTE_WRITE },
	{ "read, wrong key", READ, WRONG_KEY, "key" },
	{ "read, stale key", READ, STALE_KEY, "key" },
	{ "read, other PD", READ, OTHER_PD, "protection domain" },
	{ "read, below", READ, BELOW, "range" },
	{ "read, beyond", READ, BEYOND, "range" },
	{ "read, no right", READ, NO_RIGHT, "REMOTE_READ", IBV_ACCESS_REMOTE_READ },
	{ "add, wrong key", ADD, WRONG_KEY, "key" },
	{ "add, beyond", ADD, BEYOND, "range" },
	{ "swap, other PD", SWAP, OTHER_PD, "protection domain" },
	{ "swap, no right", SWAP, NO_RIGHT, "REMOTE_ATOMIC", IBV_ACCESS_REMOTE_ATOMIC },
};

static void expect_responder_failed(struct pair p)
{
	expect_error_state(p.b);
	assert_zero(p.b->buf, EARLIER);
	assert_in_range(count_messages(""), 1, 2);
}

static void remote_fault(void **state)
{
	const struct fault *row = *state;

	require_opcode(row->op);
	capture_messages();

	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr mr = flawed_region(p.b, row);

	post_recv(p.b, .id = AFTER);
	provoke(p,
		(struct work){ row->op, .length = length_of(row), .offset = EARLIER, .remote = &mr,
			       .compare_add = row->op == ADD, .swap = 1 },
		IBV_WC_REM_ACCESS_ERR);
	expect_event(p.b, IBV_EVENT_QP_ACCESS_ERR, p.b->qp);
	expect_responder_failed(p);
	assert_message_names(row->cause, mr.rkey);
}

/* Here it is the queue pair that lacks the right. */
static const struct fault invalid_requests[] = {
	{ "write, no right", WRITE, NO_RIGHT, "REMOTE_WRITE", IBV_ACCESS_REMOTE_WRITE },
	{ "read, no right", READ, NO_RIGHT, "REMOTE_READ", IBV_ACCESS_REMOTE_READ },
	{ "add, no right", ADD, NO_RIGHT, "REMOTE_ATOMIC", IBV_ACCESS_REMOTE_ATOMIC },
	{ "add, misaligned", ADD, MISALIGNED, "align" },
	{ "swap, misaligned", SWAP, MISALIGNED, "align" },
};

static void invalid_request(void **state)
{
	const struct fault *row = *state;

	require(MANUAL_CONNECT);
	capture_messages();

	struct pair p = pair_open(SETUP(.qp_access = REMOTE_ACCESS & ~row->right));

	post_recv(p.b, .id = AFTER);
	fill(p.a->buf, 8, 1);
	post(p.a, .op = row->op, .length = 8, .remote_offset = row->flaw == MISALIGNED ? 4 : 0,
	     .compare_add = row->op == ADD, .swap = 1);
	expect(p.a->send_cq, 0, IBV_WC_REM_INV_REQ_ERR);
	expect_in_error(p.a);
	expect_event(p.b, IBV_EVENT_QP_REQ_ERR, p.b->qp);
	expect_responder_failed(p);
	assert_true(count_messages(row->cause) >= 1);
}

static const struct fault receive_faults[] = {
	{ "wrong key", SEND, WRONG_KEY, "key" },
	{ "stale key", SEND, STALE_KEY, "key" },
	{ "other PD", SEND, OTHER_PD, "protection domain" },
	{ "below", SEND, BELOW, "range" },
	{ "no right", SEND, NO_RIGHT, "LOCAL_WRITE", FULL_ACCESS },
};

static void receive_fault(void **state)
{
	const struct fault *row = *state;

	capture_messages();

	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr mr = flawed_region(p.b, row);

	post_recv(p.b, .id = FAULTY, .length = LENGTH, .local = &mr);
	post_recv(p.b, .id = AFTER);
	provoke(p, (struct work){ SEND, .length = LENGTH, .offset = EARLIER }, IBV_WC_REM_OP_ERR);
	expect(p.b->recv_cq, FAULTY, IBV_WC_LOC_PROT_ERR);
	expect_responder_failed(p);
	assert_message_names(row->cause, mr.lkey);
}

static void receive_too_short(void **state)
{
	capture_messages();

	struct pair p = pair_open(DEFAULTS);

	post_recv(p.b, .id = FAULTY, .offset = 2 * EARLIER, .length = 2999);
	post_recv(p.b, .id = AFTER);
	provoke(p, (struct work){ SEND, .length = 3000, .offset = EARLIER },
		IBV_WC_REM_INV_REQ_ERR);
	expect(p.b->recv_cq, FAULTY, IBV_WC_LOC_LEN_ERR);
	expect_responder_failed(p);
	assert_zero(p.b->buf + 2 * EARLIER + 2999, KIB);
	assert_true(count_messages("2999") >= 1);
}

static void message_longer_than_the_port_allows(void **state)
{
	struct pair p = pair_open(SETUP(.sges = 16));
	struct ibv_sge sges[16];
	struct ibv_port_attr port;
	struct request request;

	assert_ok(ibv_query_port(p.a->context, PORT, &port));

	size_t piece = port.max_msg_sz / COUNT(sges) + 1;
	struct ibv_mr *mr = region(p.a->pd, pages(piece), piece, 0);

	for (size_t i = 0; i < COUNT(sges); i++)
		sges[i] = sge_of(mr, 0, piece);
	prepare(&request, p.a, WORK(.op = WRITE));
	request.wr.sg_list = sges;
	request.wr.num_sge = COUNT(sges);
	assert_ok(post_request(p.a, &request));
	expect(p.a->send_cq, 0, IBV_WC_LOC_LEN_ERR);
}

static void every_piece_is_checked(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_sge sges[] = { sge_of(p.a->mr, 0, 8), sge_of(p.a->mr, p.a->setup.size - 7, 8) };
	struct request request;

	prepare(&request, p.a, WORK(.op = WRITE));
	request.wr.sg_list = sges;
	request.wr.num_sge = COUNT(sges);
	assert_ok(post_request(p.a, &request));
	expect(p.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
}

static const struct culprit {
	const char *name;
	enum ibv_wc_status status;
} culprits[] = { { "local", IBV_WC_LOC_PROT_ERR }, { "remote", IBV_WC_REM_ACCESS_ERR } };

static void large_read_before_a_fault_succeeds(void **state)
{
	const struct culprit *row = *state;
	const size_t size = 4 * MIB;
	bool local = row->status == IBV_WC_LOC_PROT_ERR;

	/* A responder that is in error does not repeat the lost part of an earlier answer. */
	require(local ? 0 : LOSSLESS);

	struct pair p = pair_open(SETUP(.size = size));
	const struct work list[] = {
		{ READ, BEFORE, size },
		{ READ, FAULTY, 8, local ? size : 0, local ? 0 : size },
		{ READ, AFTER, 8 },
	};

	fill(p.b->buf, size, 1);
	post_list(p.a, list, COUNT(list));
	expect_ok(p.a->send_cq, BEFORE);
	expect(p.a->send_cq, FAULTY, row->status);
	expect(p.a->send_cq, AFTER, IBV_WC_WR_FLUSH_ERR);
	assert_filled(p.a->buf, size, 1);
}

static void flush_is_silent_in_order_and_exactly_once(void **state)
{
	require(RNR_RETRY);
	capture_messages();

	struct pair p = pair_open(DEFAULTS);

	/* The first send waits for a receive, and so holds back the rest. */
	for (int id = 0; id < 12; id++) {
		if (id == 8)
			move_to(p.a, IBV_QPS_ERR);
		post(p.a, .op = id % 3 ? WRITE : SEND, .id = id, .length = 8, .unsignaled = id % 2);
		post_recv(p.a, .id = id);
	}
	post_list(p.a, (struct work[]){ { READ, 12 }, { SEND, 13, .unsignaled = true } }, 2);
	move_to(p.a, IBV_QPS_ERR);

	for (int id = 0; id < 14; id++)
		assert_int_equal(expect(p.a->send_cq, id, IBV_WC_WR_FLUSH_ERR).qp_num,
				 p.a->qp->qp_num);
	for (int id = 0; id < 12; id++)
		expect(p.a->recv_cq, id, IBV_WC_WR_FLUSH_ERR);
	expect_none(p.a->send_cq);
	expect_none(p.a->recv_cq);
	assert_false(readable(p.a->context->async_fd, 0));
	assert_int_equal(count_messages(""), 0);
}

static void finished_unsignaled_work_is_not_flushed(void **state)
{
	require(MARKERS_FLUSH);

	struct pair p = pair_open(DEFAULTS);

	post(p.a, .op = WRITE, .id = 1, .length = 8, .unsignaled = true);
	post(p.a, .op = READ, .id = 2, .length = 8);
	expect_ok(p.a->send_cq, 2);
	move_to(p.a, IBV_QPS_ERR);
	post(p.a, .op = WRITE, .id = 3);
	expect(p.a->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
}

static void receives_flush_before_the_connection_is_made(void **state)
{
	struct end *end = pair_unconnected(DEFAULTS).a;

	bring_up(end, IBV_QPS_INIT);
	post_recv(end, .id = AFTER);
	move_to(end, IBV_QPS_ERR);
	expect_error_state(end);
}

/* The library reads its options once, so this takes a new process. */
static void run_a_fault_quietly(struct peer *parent, const void *unused)
{
	setenv("VERBENA_QUIET", "1", 1);
	assert_non_null(freopen("/dev/null", "w", stdout));
	execl("/proc/self/exe", "faults", "large_read_before_a_fault_succeeds*", NULL);
	fail();
}

static void quiet_silences_the_library(void **state)
{
	capture_messages();
	peer_join(peer_fork(run_a_fault_quietly, NULL));
	assert_int_equal(count_messages(""), 0);
}

RUN_TESTS(TABLE(local_fault, local_faults), TABLE(remote_fault, remote_faults),
	  TABLE(invalid_request, invalid_requests), TABLE(receive_fault, receive_faults),
	  TEST(receive_too_short), TEST(message_longer_than_the_port_allows),
	  TEST(every_piece_is_checked), TABLE(large_read_before_a_fault_succeeds, culprits),
	  TEST(flush_is_silent_in_order_and_exactly_once),
	  TEST(finished_unsignaled_work_is_not_flushed),
	  TEST(receives_flush_before_the_connection_is_made), TEST(quiet_silences_the_library))
