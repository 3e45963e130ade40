/* What each rule of --fail does. CMakeLists.txt runs every test with its own rule. */
#include <pthread.h>

#include "harness/cm.h"

#define SEND IBV_WR_SEND
#define WRITE IBV_WR_RDMA_WRITE

static void third_registration(void **state)
{
	struct end *end = end_open(DEFAULTS);

	region(end->pd, end->buf, 8, 0);
	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 8, 0), ENOMEM);
	region(end->pd, end->buf, 8, 0);
}

static void each_way_to_report_failure(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_device_attr attr;
	struct rdma_cm_id *id;
	struct ibv_wc wc;

	assert_int_equal(ibv_query_device(p.a->context, &attr), EIO);
	assert_int_equal(try_post(p.a, .op = WRITE), ENOMEM);
	assert_int_equal(ibv_poll_cq(p.a->send_cq, 1, &wc), -EIO);
	expect_none(p.a->send_cq);
	assert_ok(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	assert_fails_errno(rdma_destroy_id(id), EBUSY);
	assert_ok(rdma_destroy_id(id));
	exchange(p.a, p.b);
}

static void every_call_from_the_second(void **state)
{
	struct end *end = end_open(DEFAULTS);

	for (int i = 0; i < 3; i++)
		assert_null_errno(ibv_alloc_pd(end->context), ENOMEM);
}

static void third_send(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	post_recv(p.a, .id = 9);
	fill(p.a->buf, 32, 1);
	for (size_t id = 1; id <= 4; id++)
		post(p.a, .op = WRITE, .id = id, .offset = 8 * (id - 1),
		     .remote_offset = 8 * (id - 1), .length = 8, .unsignaled = id > 2);
	expect_ok(p.a->send_cq, 1);
	expect_ok(p.a->send_cq, 2);
	expect(p.a->send_cq, 3, IBV_WC_GENERAL_ERR);
	expect(p.a->send_cq, 4, IBV_WC_WR_FLUSH_ERR);
	expect(p.a->recv_cq, 9, IBV_WC_WR_FLUSH_ERR);
	expect_in_error(p.a);
	await(filled_prefix(p.b->buf, 16, 1) == 16);
	assert_zero(p.b->buf + 16, 16);
}

static void send_of_one_qp(void **state)
{
	struct pair first = pair_open(DEFAULTS), second = pair_open(DEFAULTS);

	exchange(first.a, first.b);
	post(second.a, .op = WRITE);
	expect(second.a->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	exchange(first.a, first.b);
}

static void fail_second_receive(enum ibv_wr_opcode op, bool srq)
{
	require_opcode(op);

	struct pair p = pair_open(SETUP(.srq = srq));

	exchange(p.a, p.b);
	post_recv(p.b, .id = 2, .length = 8);
	post_recv(p.b, .id = 3, .length = 8);
	post(p.a, .op = op);
	expect(p.b->recv_cq, 2, IBV_WC_LOC_QP_OP_ERR);
	if (!srq)
		expect(p.b->recv_cq, 3, IBV_WC_WR_FLUSH_ERR);
	expect_refused(p, IBV_WC_REM_OP_ERR);
}

static void second_receive(void **state)
{
	fail_second_receive(SEND, false);
}

static void second_shared_receive(void **state)
{
	fail_second_receive(has(IMMEDIATES) ? IBV_WR_RDMA_WRITE_WITH_IMM : SEND, true);
}

static enum ibv_port_state port_state(struct ibv_context *context)
{
	struct ibv_port_attr port;

	assert_ok(ibv_query_port(context, PORT, &port));
	return port.state;
}

static void expect_device_event(struct ibv_context *context, enum ibv_event_type type)
{
	struct ibv_async_event event;

	do {
		assert_true(readable(context->async_fd, DEADLINE_MS));
		assert_ok(ibv_get_async_event(context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	assert_int_equal(event.element.port_num, PORT);
}

static void port_down_and_up(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	exchange(p.a, p.b);
	assert_int_equal(port_state(p.a->context), IBV_PORT_ACTIVE);
	fill(p.a->buf, 8, 1);
	post(p.a, .op = WRITE, .length = 8, .remote_offset = KIB);
	expect_device_event(p.a->context, IBV_EVENT_PORT_ERR);
	expect_device_event(p.a->context, IBV_EVENT_PORT_ACTIVE);
	assert_int_equal(port_state(p.a->context), IBV_PORT_ACTIVE);
	if (has(ACKS)) {
		expect_ok(p.a->send_cq, 0);
		assert_filled(p.b->buf + KIB, 8, 1);
	} else {
		expect(p.a->send_cq, 0, IBV_WC_WR_FLUSH_ERR);
		p = pair_open(DEFAULTS);
	}
	exchange(p.a, p.b);
}

static void port_down_from_the_start(void **state)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htobe32(INADDR_LOOPBACK) };
	struct rdma_cm_id *id;

	assert_int_equal(port_state(open_device(0)), IBV_PORT_DOWN);
	assert_ok(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	assert_ok(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, DEADLINE_MS));
	assert_fails_errno(rdma_resolve_route(id, DEADLINE_MS), ENETUNREACH);
	assert_ok(rdma_destroy_id(id));
}

static void expect_unreachable(struct end *end)
{
	fill(end->buf, 8, 1);
	post(end, .op = WRITE, .length = 8, .remote_offset = KIB);
	expect(end->send_cq, 0, has(ACKS) ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR);
	expect_in_error(end);
}

static void link_cut_of_one_qp(void **state)
{
	struct pair p = pair_open(SETUP(.timeout = 13, .retry_cnt = 1));

	exchange(p.a, p.b);
	exchange(p.b, p.a);
	expect_unreachable(p.a);
	assert_zero(p.b->buf + KIB, 8);
	assert_int_equal(port_state(p.a->context), IBV_PORT_ACTIVE);
	struct pair other = pair_open(DEFAULTS);

	exchange(other.a, other.b);
}

/* The end that is cut off stays in RTS, so only the cut can keep its peer's write out. */
static void link_cut_keeps_the_peer_out(void **state)
{
	require(ACKS);

	struct pair p = pair_open_each(DEFAULTS, SETUP(.timeout = 13, .retry_cnt = 1));

	exchange(p.b, p.a);
	post(p.a, .op = WRITE);
	expect_unreachable(p.b);
	assert_int_equal(qp_state(p.a), IBV_QPS_RTS);
	assert_zero(p.a->buf + KIB, 8);
}

static void link_cut_loses_unreliable_work(void **state)
{
	struct pair p = pair_open(SETUP(.type = IBV_QPT_UC));

	exchange(p.a, p.b);
	post_recv(p.b, .length = 8);
	post(p.a, .op = SEND, .length = 8);
	expect_ok(p.a->send_cq, 0);
	expect_none(p.b->recv_cq);
}

/* Load can only lengthen the wait, so a lower bound is safe to test. */
static void link_delay(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	for (int round = 0; round < 2; round++) {
		struct wait delay = wait_begin(28);

		exchange(p.a, p.b);
		assert_false(wait_more(&delay));
	}
}

static void removal(void **state)
{
	profile.features &= ~MANUAL_CONNECT;

	struct pair p = pair_open(DEFAULTS);
	struct rdma_cm_event *event;
	int count = -1;

	exchange(p.a, p.b);
	post_recv(p.b, .id = 1);
	post(p.a, .op = WRITE, .id = 2);
	expect(p.a->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	expect(p.b->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	expect_device_event(p.a->context, IBV_EVENT_DEVICE_FATAL);
	assert_ok(rdma_get_cm_event(p.b->cm_channel, &event));
	assert_int_equal(event->event, RDMA_CM_EVENT_DEVICE_REMOVAL);
	assert_ok(rdma_ack_cm_event(event));
	assert_null_errno(ibv_alloc_pd(p.a->context), EIO);
	assert_null_errno(ibv_open_device(p.a->context->device), ENODEV);
	ibv_free_device_list(ibv_get_device_list(&count));
	assert_int_equal(count, 0);
}

static void *post_once_waiting(void *end)
{
	await(is_asleep(getpid()));
	post(end, .op = WRITE);
	return NULL;
}

static void removal_is_no_request(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct rdma_cm_id *listener, *id;
	pthread_t poster;

	assert_ok(rdma_create_id(NULL, &listener, NULL, RDMA_PS_TCP));
	assert_ok(try_bind(own_id(listener), NULL, 0));
	assert_ok(rdma_listen(listener, 1));
	assert_ok(pthread_create(&poster, NULL, post_once_waiting, p.a));
	int result = rdma_get_request(listener, &id), error = errno;

	assert_ok(pthread_join(poster, NULL));
	assert_int_equal(result, -1);
	/* If it was asleep on something else, the device was gone before the call began. */
	assert_int_equal(error, listener->event ? EINVAL : EIO);
}

static void second_device_alone(void **state)
{
	struct ibv_context *first = open_device(0), *second = open_device(1);

	expect_device_event(second, IBV_EVENT_PORT_ERR);
	assert_int_equal(port_state(second), IBV_PORT_DOWN);
	assert_int_equal(port_state(first), IBV_PORT_ACTIVE);
}

static void locked_memory(void **state)
{
	struct end *end = end_open(SETUP(.size = MIB - 2 * PAGE));
	struct ibv_mr *straddles = region(end->pd, end->buf + PAGE - 1, 2, 0);

	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 1, 0), ENOMEM);
	release_now(straddles);
	struct ibv_mr *mr = region(end->pd, end->buf, PAGE, 0);

	assert_ok(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, end->buf, 2 * PAGE, 0));
	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 1, 0), ENOMEM);
}

static void fail_second_pd(struct peer *parent, const void *arg)
{
	every_call_from_the_second(NULL);
}

/* The parent allocates nothing, so only the child's word can tell that the rule fired. */
static void in_a_child(void **state)
{
	peer_join(peer_fork(fail_second_pd, NULL));
}

RUN_TESTS(TEST(third_registration), TEST(each_way_to_report_failure),
	  TEST(every_call_from_the_second), TEST(third_send), TEST(send_of_one_qp),
	  TEST(second_receive), TEST(second_shared_receive), TEST(port_down_and_up),
	  TEST(port_down_from_the_start), TEST(link_cut_of_one_qp),
	  TEST(link_cut_keeps_the_peer_out), TEST(link_cut_loses_unreliable_work), TEST(link_delay),
	  TEST(removal), TEST(removal_is_no_request), TEST(second_device_alone),
	  TEST(locked_memory), TEST(in_a_child))
