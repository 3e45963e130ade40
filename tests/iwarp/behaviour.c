/* What a program that has only run on InfiniBand finds different. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "mock.h"

static void only_rdma_cm_connects(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_qp_attr attr;

	capture_messages();
	bring_up(end, IBV_QPS_INIT);
	for (enum ibv_qp_state to = IBV_QPS_RTR; to <= IBV_QPS_RTS; to++)
		assert_int_equal(ibv_modify_qp(end->qp, &attr, step_attr(end, to, &attr)), EINVAL);
	assert_int_equal(qp_state(end), IBV_QPS_INIT);
	assert_int_equal(count_messages("rdma_cm"), 2);
}

static void own_queue_pair_is_connected_by_its_number(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	struct ids ids = { listener, route_to(RDMA_PS_TCP, NULL, rdma_get_src_port(listener)) };
	struct end *end = end_open(DEFAULTS);

	assert_fails_errno(rdma_connect(ids.a, PARAM(.qp_num = end->qp->qp_num + 1)), EINVAL);
	assert_ok(rdma_connect(ids.a, PARAM(.qp_num = end->qp->qp_num)));
	ids.b = with_qp(next_request(listener).event.id);
	ids_accept(ids, USUAL);
	send_between(end->qp, ids.b->qp);
	send_between(ids.b->qp, end->qp);
}

static void what_the_protocol_lacks_is_refused(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_qp_init_attr init = qp_init_attr(p.a);
	struct ibv_sge sges[] = { sge_of(p.a->mr, 0, 8), sge_of(p.a->mr, 8, 8) };
	struct request request;

	init.qp_type = IBV_QPT_UD;
	assert_null_errno(ibv_create_qp(p.a->pd, &init), EOPNOTSUPP);
	assert_int_equal(try_post(p.a, .op = IBV_WR_SEND_WITH_IMM), EINVAL);
	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_WRITE_WITH_IMM), EINVAL);
	prepare(&request, p.a, WORK(.op = IBV_WR_RDMA_READ));
	request.wr.sg_list = sges;
	request.wr.num_sge = COUNT(sges);
	assert_int_equal(post_request(p.a, &request), EINVAL);
	assert_int_equal(device_limits(p.a->context).max_sge_rd, 1);
	exchange(p.a, p.b);
}

static void missing_receive_ends_the_connection(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	capture_messages();
	post_recv(p.a, .id = 1);
	post(p.a, .op = IBV_WR_SEND, .length = 8);
	expect_ok(p.a->send_cq, 0);
	expect(p.a->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	expect_event(p.a, IBV_EVENT_QP_FATAL, p.a->qp);
	expect_event(p.b, IBV_EVENT_QP_REQ_ERR, p.b->qp);
	expect_cm(p.a->id, DISCONNECTED);
	expect_cm(p.b->id, DISCONNECTED);
	assert_int_equal(count_messages("no receive posted"), 2);
}

static void read_needs_remote_write_access_to_its_sink(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr *sink = region(p.a->pd, p.a->buf, 8, IBV_ACCESS_LOCAL_WRITE);

	capture_messages();
	fill(p.b->buf, 8, 1);
	post(p.a, .op = IBV_WR_RDMA_READ, .length = 8, .local = sink);
	expect(p.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
	assert_zero(p.a->buf, 8);
	assert_int_equal(count_messages("lacks IBV_ACCESS_REMOTE_WRITE"), 1);
}

static void private_data_has_its_exact_length(void **state)
{
	uint8_t data[UINT8_MAX];
	struct rdma_cm_id *listener = new_listener();

	fill(data, sizeof(data), 1);

	struct rdma_cm_id *id =
		call(NULL, rdma_get_src_port(listener), PARAM(.private_data = data, sizeof(data)));
	struct seen request = next_request(listener);

	assert_int_equal(request.event.param.conn.private_data_len, sizeof(data));
	assert_filled(request.data, sizeof(data), 1);
	assert_ok(rdma_reject(request.event.id, data, 7));

	struct seen rejection = expect_cm(id, REJECTED);

	assert_int_equal(rejection.event.status, -ECONNREFUSED);
	assert_int_equal(rejection.event.param.conn.private_data_len, 7);
	assert_filled(rejection.data, 7, 1);
}

static void expect_quiet_end(struct end *end)
{
	assert_ok(expect_cm(end->id, DISCONNECTED).event.status);
	expect(end->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
	assert_int_equal(qp_state(end), IBV_QPS_ERR);
	expect_no_cm(end->id);
	assert_false(readable(end->context->async_fd, 0));
	assert_int_equal(count_messages(""), 0);
}

static const struct closing {
	const char *name;
	bool answers;
} closings[] = { { "the peer closes too", true }, { "the peer never does", false } };

static void disconnect_closes_through_sqd(void **state)
{
	struct mock *mock = mock_connect(false, DEFAULTS);
	struct end *end = mock->end;

	capture_messages();
	post_recv(end, .id = 1);
	for (int i = 0; i < 10; i++)
		post(end, .op = IBV_WR_SEND, .unsignaled = true);
	assert_ok(rdma_disconnect(end->id));
	assert_int_equal(qp_state(end), IBV_QPS_SQD);
	post(end, .op = IBV_WR_SEND, .id = 2);
	for (uint32_t msn = 1; msn <= 10; msn++)
		assert_int_equal(mock_read(mock).msn, msn);
	mock_expect_end(mock);
	if (((const struct closing *)*state)->answers)
		shutdown(mock->socket, SHUT_WR);
	expect_quiet_end(end);
	expect(end->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
}

static void disconnect_with_a_read_outstanding_aborts(void **state)
{
	struct end *end = mock_connect(false, DEFAULTS)->end;

	capture_messages();
	post_recv(end, .id = 1);
	post(end, .op = IBV_WR_RDMA_READ, .id = 2, .length = 8);
	assert_ok(rdma_disconnect(end->id));
	assert_int_equal(qp_state(end), IBV_QPS_ERR);
	expect(end->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
	expect_quiet_end(end);
}

static void peer_that_disconnects_flushes_us(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	capture_messages();
	post_recv(p.b, .id = 1);
	assert_ok(rdma_disconnect(p.a->id));
	expect_quiet_end(p.b);
	assert_ok(rdma_disconnect(p.b->id));
}

static void drain_works_while_the_peer_takes_nothing(void **state)
{
	struct end *end = mock_connect(false, SETUP(.size = 16 * MIB))->end;

	capture_messages();
	for (int id = 0; id < 8; id++) {
		if (id == 4)
			move_to(end, IBV_QPS_ERR);
		post(end, .op = IBV_WR_RDMA_WRITE, .id = id, .length = 16 * MIB,
		     .unsignaled = id % 2);
	}
	post_recv(end, .id = 1);
	for (int id = 0; id < 8; id++)
		expect(end->send_cq, id, IBV_WC_WR_FLUSH_ERR);
	expect_quiet_end(end);
}

/* More than the peer's socket holds, so that some is still in ours. */
#define PARTING (2 * MIB)

static void write_and_destroy(struct end *end)
{
	fill(end->buf, PARTING, 1);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = PARTING);
	expect_ok(end->send_cq, 0);
	release_all();
	exit(0);
}

/* Closing a socket that has unread bytes would reset it, and lose what is unsent. */
static void completed_bytes_survive_a_peer_that_keeps_writing(void **state)
{
	struct end *end = peer_start(SETUP(.size = PARTING + 8), write_and_destroy);
	struct ibv_wc wc;

	do {
		post(end, .op = IBV_WR_RDMA_WRITE, .length = 8, .offset = PARTING,
		     .remote_offset = PARTING);
		wc = next_completion(end->send_cq);
	} while (wc.status == IBV_WC_SUCCESS);
	assert_filled(end->buf, PARTING, 1);
	peer_join(end->peer);
}

/* What is still in the socket would be lost if the process were killed and the peer sent more. */
static void request_completes_only_when_it_has_left_this_host(void **state)
{
	struct mock *mock = mock_connect(false, SETUP(.size = MIB));
	struct end *end = mock->end;

	/* A fixed size, far below the message's. */
	assert_ok(setsockopt(mock->socket, SOL_SOCKET, SO_RCVBUF, &(int){ 1 << 17 }, sizeof(int)));
	post(end, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	post(end, .op = IBV_WR_RDMA_WRITE, .id = 2, .length = MIB);
	post(end, .op = IBV_WR_RDMA_WRITE, .id = 3, .length = MIB);
	expect_ok(end->send_cq, 1);
	assert_true(mock_read(mock).last);
	for (int id = 2; id <= 3; id++) {
		expect_none(end->send_cq);
		while (!mock_read(mock).last)
			continue;
		expect_ok(end->send_cq, id);
	}
}

static void send_without_kernel_memory(struct peer *parent, const void *arg)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendto, 2, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendmsg, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOMEM),
	};
	struct sock_fprog filter = { COUNT(rules), rules };
	struct pair p = pair_open(DEFAULTS);

	assert_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	assert_ok(
		syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter));
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8);
	expect_event(p.a, IBV_EVENT_QP_FATAL, p.a->qp);
	expect(p.a->send_cq, 0, IBV_WC_WR_FLUSH_ERR);
}

static void failure_to_send_ends_the_connection(void **state)
{
	capture_messages();
	peer_join(peer_fork(send_without_kernel_memory, NULL));
	assert_int_equal(count_messages(strerror(ENOMEM)), 1);
}

RUN_TESTS(TEST(failure_to_send_ends_the_connection), TEST(only_rdma_cm_connects),
	  TEST(own_queue_pair_is_connected_by_its_number), TEST(what_the_protocol_lacks_is_refused),
	  TEST(missing_receive_ends_the_connection),
	  TEST(read_needs_remote_write_access_to_its_sink), TEST(private_data_has_its_exact_length),
	  TABLE(disconnect_closes_through_sqd, closings),
	  TEST(disconnect_with_a_read_outstanding_aborts), TEST(peer_that_disconnects_flushes_us),
	  TEST(drain_works_while_the_peer_takes_nothing),
	  TEST(completed_bytes_survive_a_peer_that_keeps_writing),
	  TEST(request_completes_only_when_it_has_left_this_host))
