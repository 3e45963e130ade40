/* rdma_cm: making, refusing and ending connections. */
#include "harness/cm.h"

#define GRH_SIZE 40

static uint8_t pattern[UINT8_MAX];

static struct rdma_conn_param *carrying(struct rdma_conn_param *param, uint8_t size)
{
	fill(pattern, sizeof(pattern), 1);
	param->private_data = pattern;
	param->private_data_len = size;
	return param;
}

/* InfiniBand shows all the room that its message has; iWARP, what was sent. */
static void assert_carried(struct seen seen, uint8_t sent, uint8_t room)
{
	assert_int_equal(seen.event.param.conn.private_data_len, has(IB_CM) ? room : sent);
	assert_filled(seen.data, sent, 1);
	assert_zero(seen.data + sent, sizeof(seen.data) - sent);
}

static const struct sizes {
	const char *name;
	uint8_t request, reply, rejection;
} sizes[] = {
	{ "none", 0, 0, 0 },
	{ "a little", 1, 7, 3 },
	{ "InfiniBand's most", 56, 196, 148 },
};

static void private_data_arrives(void **state)
{
	const struct sizes *size = *state;
	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);
	struct rdma_cm_id *id = call(NULL, port, carrying(USUAL, size->request));
	struct seen request = next_request(listener);

	assert_carried(request, size->request, 56);
	assert_ok(rdma_accept(with_qp(request.event.id), carrying(USUAL, size->reply)));
	assert_carried(expect_cm(id, ESTABLISHED), size->reply, 196);
	assert_int_equal(expect_cm(request.event.id, ESTABLISHED).event.param.conn.private_data_len,
			 0);

	id = call(NULL, port, USUAL);
	assert_ok(rdma_reject(next_request(listener).event.id, pattern, size->rejection));

	struct seen rejection = expect_cm(id, REJECTED);

	assert_int_equal(rejection.event.status, has(IB_CM) ? BY_CONSUMER : -ECONNREFUSED);
	assert_carried(rejection, size->rejection, 148);
	assert_int_equal(attr_of(id->qp).qp_state, IBV_QPS_ERR);
}

static void too_much_private_data_is_refused(void **state)
{
	require(IB_CM);

	struct ids ids = ids_requested(USUAL);
	struct rdma_cm_id *id = with_qp(route_to(RDMA_PS_TCP, NULL, htons(1)));

	assert_fails_errno(rdma_connect(id, carrying(USUAL, 57)), EINVAL);
	assert_fails_errno(rdma_reject(ids.b, pattern, 149), EINVAL);
	assert_fails_errno(rdma_accept(ids.b, carrying(USUAL, 197)), EINVAL);
}

static void a_port_without_a_listener_rejects(void **state)
{
	struct rdma_cm_id *bound = new_id(RDMA_PS_TCP);

	assert_ok(try_bind(bound, NULL, 0));

	in_port_t port = rdma_get_src_port(bound);

	expect_no_listener(call(NULL, port, USUAL));
	release_now(bound);
	expect_no_listener(call(NULL, port, USUAL));
}

static void depths_are_negotiated(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	struct rdma_cm_id *a = call(NULL, rdma_get_src_port(listener),
				    PARAM(.responder_resources = 4, .initiator_depth = 8));
	struct seen seen = next_request(listener);
	struct rdma_cm_id *b = with_qp(seen.event.id);

	assert_int_equal(seen.event.param.conn.responder_resources, 8);
	assert_int_equal(seen.event.param.conn.initiator_depth, 4);
	assert_ok(rdma_accept(
		b, PARAM(.responder_resources = 2, .initiator_depth = RDMA_MAX_INIT_DEPTH)));
	seen = expect_cm(a, ESTABLISHED);
	assert_int_equal(seen.event.param.conn.responder_resources, 4);
	assert_int_equal(seen.event.param.conn.initiator_depth, 2);
	assert_int_equal(attr_of(a->qp).max_rd_atomic, 2);
	assert_int_equal(attr_of(a->qp).max_dest_rd_atomic, 4);
	assert_int_equal(attr_of(b->qp).max_rd_atomic, 4);
	assert_int_equal(attr_of(b->qp).max_dest_rd_atomic, 2);
}

static void no_responder_resources_means_no_reads(void **state)
{
	require(IB_CM);

	struct ids ids = ids_requested(PARAM(.initiator_depth = 0));

	ids_accept(ids, NULL);
	assert_int_equal(attr_of(ids.b->qp).qp_access_flags, IBV_ACCESS_REMOTE_WRITE);
	assert_int_equal(attr_of(ids.a->qp).qp_access_flags & REMOTE_ACCESS, REMOTE_ACCESS);
}

static void rnr_retries_are_the_peers(void **state)
{
	require(IB_CM);

	struct ids ids = ids_requested(PARAM(.retry_count = 3, .rnr_retry_count = 200));

	ids_accept(ids, PARAM(.retry_count = 5, .rnr_retry_count = 0));
	assert_int_equal(attr_of(ids.b->qp).rnr_retry, 7);
	assert_int_equal(attr_of(ids.b->qp).retry_cnt, 3);
	assert_int_equal(attr_of(ids.a->qp).retry_cnt, 3);
	capture_messages();
	post_empty_send(ids.a->qp);
	expect(ids.a->send_cq, 0, IBV_WC_RNR_RETRY_EXC_ERR);
}

static void options_reach_the_qp(void **state)
{
	require(IB_CM);

	struct rdma_cm_id *listener = new_listener(), *id = new_id(RDMA_PS_TCP);
	uint8_t timeout = 19, tos = 32;

	assert_ok(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	assert_ok(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, 1));
	assert_ok(try_resolve(id, NULL, rdma_get_src_port(listener)));
	expect_cm(id, ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(id, DEADLINE_MS));
	expect_cm(id, ROUTE_RESOLVED);
	assert_ok(rdma_connect(with_qp(id), NULL));
	ids_accept((struct ids){ listener, id, with_qp(next_request(listener).event.id) }, NULL);
	assert_int_equal(attr_of(id->qp).timeout, timeout);
	assert_int_equal(attr_of(id->qp).ah_attr.grh.traffic_class, tos);
}

static void the_qp_moves_when_the_response_is_taken(void **state)
{
	require(IB_CM);

	struct ids ids = ids_requested(USUAL);

	assert_int_equal(attr_of(ids.b->qp).qp_state, IBV_QPS_INIT);
	assert_ok(rdma_accept(ids.b, USUAL));
	assert_int_equal(attr_of(ids.b->qp).qp_state, IBV_QPS_RTS);
	assert_true(readable(ids.a->channel->fd, DEADLINE_MS));
	expect_no_cm(ids.b);
	assert_int_equal(attr_of(ids.a->qp).qp_state, IBV_QPS_INIT);
	assert_int_equal(expect_cm(ids.a, ESTABLISHED).event.param.conn.qp_num, ids.b->qp->qp_num);
	assert_int_equal(attr_of(ids.a->qp).qp_state, IBV_QPS_RTS);
	expect_cm(ids.b, ESTABLISHED);
	send_between(ids.a->qp, ids.b->qp);
	send_between(ids.b->qp, ids.a->qp);
}

static void step(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state last)
{
	for (enum ibv_qp_state to = IBV_QPS_INIT; to <= last; to++) {
		struct ibv_qp_attr attr = { .qp_state = to };
		int mask;

		assert_ok(rdma_init_qp_attr(id, &attr, &mask));
		assert_ok(ibv_modify_qp(qp, &attr, mask));
	}
}

/* Leaves `a` without a QP in its id, and with the peer's response. */
static struct ids answered(struct end *end)
{
	struct ids ids = { .listener = new_listener() };

	ids.a = route_to(RDMA_PS_TCP, NULL, rdma_get_src_port(ids.listener));
	assert_ok(rdma_connect(ids.a, PARAM(.qp_num = end->qp->qp_num)));
	ids.b = with_qp(next_request(ids.listener).event.id);
	assert_ok(rdma_accept(ids.b, USUAL));
	expect_cm(ids.a, CONNECT_RESPONSE);
	return ids;
}

static void a_program_manages_its_own_qp(void **state)
{
	require(IB_CM);

	struct end *end = end_open(DEFAULTS);
	struct ids ids = answered(end);

	step(ids.a, end->qp, IBV_QPS_RTS);
	expect_no_cm(ids.b);
	assert_ok(rdma_establish(ids.a));
	expect_cm(ids.b, ESTABLISHED);
	expect_no_cm(ids.a);
	send_between(end->qp, ids.b->qp);
	assert_ok(rdma_disconnect(ids.a));
	assert_int_equal(qp_state(end), IBV_QPS_RTS);
}

static void notify_stands_for_the_confirmation(void **state)
{
	require(IB_CM);

	struct ids ids = answered(end_open(DEFAULTS));

	assert_ok(rdma_notify(ids.b, IBV_EVENT_COMM_EST));
	expect_cm(ids.b, ESTABLISHED);
	assert_fails_errno(rdma_notify(ids.b, IBV_EVENT_COMM_EST), EISCONN);
	assert_ok(rdma_establish(ids.a));
	expect_no_cm(ids.b);
}

static void a_response_can_be_rejected(void **state)
{
	require(IB_CM);

	struct ids ids = answered(end_open(DEFAULTS));

	assert_ok(rdma_reject(ids.a, NULL, 0));
	assert_int_equal(expect_cm(ids.b, REJECTED).event.status, BY_CONSUMER);
}

static void a_withdrawn_request_cannot_be_accepted(void **state)
{
	/* The withdrawal is one REJ, which nothing acknowledges and a later request may overtake.
	 */
	require(IB_CM | LOSSLESS);

	struct ids ids = ids_requested(USUAL);

	release_now(ids.a);
	/* A later request arrives after the withdrawal. */
	call(NULL, rdma_get_src_port(ids.listener), USUAL);
	next_request(ids.listener);
	assert_fails_errno(rdma_accept(ids.b, USUAL), EINVAL);
	expect_no_cm(ids.b);
}

static void disconnecting_flushes_and_tells_both(void **state)
{
	struct ids ids = ids_connected();

	send_between(ids.a->qp, ids.b->qp);
	post_empty_receive(ids.a->qp);
	post_empty_receive(ids.b->qp);
	assert_ok(rdma_disconnect(ids.a));
	expect(ids.a->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	assert_ok(expect_cm(ids.b, DISCONNECTED).event.status);
	if (has(IB_CM)) {
		expect_none(ids.b->recv_cq);
		assert_ok(rdma_disconnect(ids.b));
	}
	expect(ids.b->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	assert_ok(expect_cm(ids.a, DISCONNECTED).event.status);
	if (has(IB_CM)) {
		expect_cm(ids.a, TIMEWAIT_EXIT);
		expect_cm(ids.b, TIMEWAIT_EXIT);
		assert_ok(rdma_disconnect(ids.a));
	}
	expect_no_cm(ids.a);
}

static void both_disconnect_at_once(void **state)
{
	struct ids ids = ids_connected();

	assert_ok(rdma_disconnect(ids.a));
	rdma_disconnect(ids.b);
	expect_cm(ids.a, DISCONNECTED);
	expect_cm(ids.b, DISCONNECTED);
}

static void a_disconnect_ends_without_the_peers_help(void **state)
{
	struct ids ids = ids_connected();

	assert_ok(rdma_disconnect(ids.b));
	expect_cm(ids.b, DISCONNECTED);
}

static void a_disconnect_may_follow_accept_at_once(void **state)
{
	require(IB_CM);

	struct ids ids = ids_requested(USUAL);

	assert_ok(rdma_accept(ids.b, USUAL));
	assert_ok(rdma_disconnect(ids.b));
	expect_cm(ids.a, ESTABLISHED);
	expect_cm(ids.a, DISCONNECTED);
	assert_ok(rdma_disconnect(ids.a));
	expect_cm(ids.b, DISCONNECTED);
}

static void a_listener_may_return_a_moment_late(void **state)
{
	struct ids ids = ids_connected();
	in_port_t port = rdma_get_src_port(ids.listener);

	release_now(ids.listener);

	struct rdma_cm_id *id = call(NULL, port, USUAL);

	sleep_ms(1);

	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, NULL, port);

	ids_accept((struct ids){ listener, id, with_qp(next_request(listener).event.id) }, USUAL);
}

static struct rdma_cm_id *ask_for_datagrams(in_port_t port)
{
	struct rdma_cm_id *id = with_qp(route_to(RDMA_PS_UDP, NULL, port));

	assert_ok(rdma_connect(id, carrying(USUAL, 180)));
	return id;
}

static void a_datagram_id_learns_where_to_send(void **state)
{
	require(IB_CM);

	struct rdma_cm_id *listener = listen_at(RDMA_PS_UDP, NULL, 0);
	struct rdma_cm_id *a = ask_for_datagrams(rdma_get_src_port(listener));
	struct seen seen = next_request(listener);
	struct rdma_cm_id *b = with_qp(seen.event.id);
	struct ibv_sge room = sge_of(region(b->pd, pages(PAGE), PAGE, FULL_ACCESS), 0, GRH_SIZE);
	struct ibv_recv_wr receive = { .sg_list = &room, .num_sge = 1 }, *bad_receive;

	assert_carried(seen, 180, 180);
	assert_ok(ibv_post_recv(b->qp, &receive, &bad_receive));
	assert_ok(rdma_accept(b, carrying(USUAL, 9)));
	seen = expect_cm(a, ESTABLISHED);
	assert_carried(seen, 9, 136);
	expect_no_cm(b);

	struct rdma_ud_param *to = &seen.event.param.ud;
	struct ibv_ah *ah = ibv_create_ah(a->pd, &to->ah_attr);
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .wr.ud = { ah, to->qp_num, to->qkey } };
	struct ibv_send_wr *bad_send;

	assert_non_null(ah);
	assert_int_equal(to->qkey, RDMA_UDP_QKEY);
	assert_ok(ibv_post_send(a->qp, &send, &bad_send));
	assert_int_equal(expect_ok(b->recv_cq, 0).src_qp, a->qp->qp_num);
	assert_ok(ibv_destroy_ah(ah));
}

static void a_refused_datagram_id_is_unreachable(void **state)
{
	require(IB_CM);

	struct rdma_cm_id *listener = listen_at(RDMA_PS_UDP, NULL, 0);
	in_port_t port = rdma_get_src_port(listener);
	struct rdma_cm_id *id = ask_for_datagrams(port);

	assert_ok(rdma_reject(next_request(listener).event.id, pattern, 5));

	struct seen seen = expect_cm(id, UNREACHABLE);

	assert_int_equal(seen.event.status, 2);
	assert_carried(seen, 5, 136);
	release_now(listener);
	assert_int_equal(expect_cm(ask_for_datagrams(port), UNREACHABLE).event.status, 1);
}

RUN_TESTS(TABLE(private_data_arrives, sizes), TEST(too_much_private_data_is_refused),
	  TEST(a_port_without_a_listener_rejects), TEST(depths_are_negotiated),
	  TEST(no_responder_resources_means_no_reads), TEST(rnr_retries_are_the_peers),
	  TEST(options_reach_the_qp), TEST(the_qp_moves_when_the_response_is_taken),
	  TEST(a_program_manages_its_own_qp), TEST(notify_stands_for_the_confirmation),
	  TEST(a_response_can_be_rejected), TEST(a_withdrawn_request_cannot_be_accepted),
	  TEST(disconnecting_flushes_and_tells_both), TEST(both_disconnect_at_once),
	  TEST(a_disconnect_ends_without_the_peers_help),
	  TEST(a_disconnect_may_follow_accept_at_once), TEST(a_listener_may_return_a_moment_late),
	  TEST(a_datagram_id_learns_where_to_send), TEST(a_refused_datagram_id_is_unreachable))
