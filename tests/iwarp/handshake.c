/* MPA's set-up in both roles, with peers that ask for other things or do not speak it at all. */
#include <sys/resource.h>

#include "mock.h"

#define BOTH (VB_MPA_RTR_WRITE | VB_MPA_RTR_READ)
#define ANY VB_MPA_ANY_DEPTH

static void expect_send_to_flow(struct mock *mock)
{
	assert_int_equal(mock_read(mock).opcode, VB_RDMAP_SEND);
	expect_ok(mock->end->send_cq, 0);
}

static void assert_depths(struct mock *mock, unsigned int ird, unsigned int ord)
{
	assert_int_equal(attr_of(mock->end->qp).max_dest_rd_atomic, ird);
	assert_int_equal(attr_of(mock->end->qp).max_rd_atomic, ord);
}

/* The program accepts with depths of 4. */
static const struct answer {
	const char *name;
	struct vb_mpa_start request;
	unsigned int rtr;
	uint16_t ird, ord;
} answers[] = {
	{ "revision 1", { .revision = 1 }, 0, ANY, ANY },
	{ "revision 1, CRC", { .revision = 1, .crc = true }, 0, ANY, ANY },
	{ "revision 2, plain", { .revision = 2 }, 0, ANY, ANY },
	{ "client and server", { .revision = 2, .enhanced = true, .ird = 2, 9 }, 0, 4, 2 },
	{ "any depths", { .revision = 2, .enhanced = true, .ird = ANY, ANY }, 0, ANY, ANY },
	{ "either RTR", { .revision = 2, .enhanced = true, true, BOTH, 999, 1 }, BOTH, 4, 4 },
	{ "Read as RTR",
	  { .revision = 2, .crc = true, .enhanced = true, true, VB_MPA_RTR_READ, 4, 4 },
	  VB_MPA_RTR_READ,
	  4,
	  4 },
	{ "Send as RTR",
	  { .revision = 2, .enhanced = true, true, VB_MPA_RTR_SEND, 4, 4 },
	  VB_MPA_RTR_SEND,
	  4,
	  4 },
};

static void responder_agrees_and_lets_the_client_send_first(void **state)
{
	const struct answer *row = *state;
	struct rdma_cm_id *listener = new_listener();
	struct mock *mock = mock_dial(listener);
	uint8_t frame[VB_MPA_START_MAX];

	for (size_t i = 0, size = vb_mpa_start_put(frame, &row->request); i < size; i++)
		mock_write(mock, frame + i, 1);
	mock_be_accepted(mock, listener, DEFAULTS);
	assert_false(mock->heard.reject || mock->heard.markers);
	assert_int_equal(mock->heard.revision, row->request.revision);
	assert_int_equal(mock->heard.enhanced, row->request.enhanced);
	assert_int_equal(mock->heard.crc, row->request.crc);
	assert_int_equal(mock->heard.rtr, row->rtr);
	assert_int_equal(mock->heard.ird, row->ird);
	assert_int_equal(mock->heard.ord, row->ord);
	assert_depths(mock, 4, row->ord == ANY ? 4 : row->ord);

	post(mock->end, .op = IBV_WR_SEND);
	mock_expect_silence(mock);
	assert_int_equal(readable(mock->end->id->channel->fd, 0), !row->rtr);
	if (row->rtr == VB_MPA_RTR_READ)
		mock_add_read(mock, (struct vb_read_request){ 0 });
	else if (row->rtr == VB_MPA_RTR_SEND)
		mock_add(mock, SEGMENT(VB_RDMAP_SEND));
	else
		mock_add(mock, SEGMENT(VB_RDMAP_WRITE));
	mock_flush(mock);
	expect_cm(mock->end->id, ESTABLISHED);
	expect_send_to_flow(mock);
	if (row->rtr == VB_MPA_RTR_READ)
		assert_int_equal(mock_read(mock).opcode, VB_RDMAP_READ_RESPONSE);
}

static const uint8_t long_data[256];

static const struct refusal {
	const char *name;
	struct vb_mpa_start start;
} refusals[] = {
	{ "markers", { .revision = 1, .markers = true } },
	{ "revision", { .revision = 3 } },
	{ "neither 1 nor 2", { .revision = 0 } },
	{ "private data", { .revision = 1, .private_data = long_data, sizeof(long_data) } },
};

static void responder_rejects_what_it_cannot_do(void **state)
{
	const struct refusal *row = *state;
	struct rdma_cm_id *listener = new_listener();
	struct mock *mock = mock_dial(listener);

	capture_messages();
	mock_send_start(mock, &row->start);
	mock_read_start(mock, VB_MPA_REPLY);
	assert_true(mock->heard.reject && !mock->heard.markers);
	assert_in_range(mock->heard.revision, 1, 2);
	mock_expect_end(mock);
	expect_no_cm(listener);
	assert_int_equal(count_messages(row->name), 1);
}

static void initiator_gives_up_on_what_it_cannot_do(void **state)
{
	const struct refusal *row = *state;
	struct mock *mock = mock_be_called(USUAL);
	struct vb_mpa_start reply = row->start;

	capture_messages();
	reply.kind = VB_MPA_REPLY;
	mock_send_start(mock, &reply);
	assert_int_equal(expect_cm(mock->end->id, CONNECT_ERROR).event.status, -EPROTO);
	mock_expect_end(mock);
	assert_int_equal(count_messages(row->name), 1);
}

static void initiator_asks_for_peer_to_peer_mode(void **state)
{
	struct mock *mock = mock_be_called(
		PARAM(.private_data = "abc", 3, .responder_resources = 2, .initiator_depth = 8));
	const uint8_t request[] = "MPA ID Req Frame\x10\x02\x00\x07\xc0\x02\xc0\x08"
				  "abc";

	assert_memory_equal(mock->input, request, sizeof(request) - 1);
	/* The server may turn the CRC on, and send right behind its reply. */
	post_recv(mock->end, .length = 8);
	mock->crc = true;
	mock->size = vb_mpa_start_put(mock->output, START(.kind = VB_MPA_REPLY, .crc = true,
							  .ird = 3, 5, (const uint8_t *)"de", 2));
	mock_add(mock, SEGMENT(VB_RDMAP_SEND, .size = 8));
	mock_flush(mock);

	struct seen seen = expect_cm(mock->end->id, ESTABLISHED);
	struct vb_segment rtr = mock_read(mock);

	assert_int_equal(seen.event.param.conn.private_data_len, 2);
	assert_memory_equal(seen.data, "de", 2);
	assert_depths(mock, 5, 3);
	assert_true(rtr.opcode == VB_RDMAP_WRITE && rtr.size == 0 && rtr.last);
	expect_ok(mock->end->recv_cq, 0);
}

static void initiator_can_use_a_read_as_rtr(void **state)
{
	struct mock *mock = mock_be_called(USUAL);
	struct vb_segment segment;

	mock_send_start(mock, START(.kind = VB_MPA_REPLY, .rtr = VB_MPA_RTR_READ));
	expect_cm(mock->end->id, ESTABLISHED);
	post(mock->end, .op = IBV_WR_RDMA_READ);
	for (uint32_t msn = 1; msn <= 2; msn++) {
		do
			segment = mock_read(mock);
		while (segment.opcode == VB_RDMAP_WRITE);
		assert_true(segment.opcode == VB_RDMAP_READ_REQUEST && segment.msn == msn);
		expect_none(mock->end->send_cq);
		mock_add(mock, SEGMENT(VB_RDMAP_READ_RESPONSE));
		mock_flush(mock);
	}
	expect_ok(mock->end->send_cq, 0);
}

static void initiator_can_use_a_send_as_rtr(void **state)
{
	struct mock *mock = mock_be_called(USUAL);

	mock_send_start(mock, START(.kind = VB_MPA_REPLY, .rtr = VB_MPA_RTR_SEND));
	expect_cm(mock->end->id, ESTABLISHED);
	post(mock->end, .op = IBV_WR_SEND, .length = 8);
	assert_int_equal(mock_read(mock).size, 0);
	assert_int_equal(mock_read(mock).msn, 2);
}

static struct mock *accepted(const struct vb_mpa_start *request)
{
	struct rdma_cm_id *listener = new_listener();
	struct mock *mock = mock_dial(listener);

	mock_send_start(mock, request);
	mock_be_accepted(mock, listener, DEFAULTS);
	return mock;
}

static void only_the_first_empty_send_is_an_rtr(void **state)
{
	struct mock *mock = accepted(START());

	post_recv(mock->end, .id = 1);
	post_recv(mock->end, .id = 2);
	mock_add(mock, SEGMENT(VB_RDMAP_SEND));
	mock_add(mock, SEGMENT(VB_RDMAP_SEND));
	mock_flush(mock);
	expect_ok(mock->end->recv_cq, 1);
	expect_none(mock->end->recv_cq);
}

/* Only a lower bound, which no load can break. */
static void siw_has_time_to_complete_its_last_send(void **state)
{
	struct mock *mock = accepted(START(.peer_to_peer = false));
	struct wait grace = wait_begin(45);

	post_recv(mock->end, .length = 8);
	mock_add(mock, SEGMENT(VB_RDMAP_SEND, .size = 8));
	mock_flush(mock);
	expect_ok(mock->end->recv_cq, 0);
	assert_ok(rdma_disconnect(mock->end->id));
	mock_expect_end(mock);
	assert_false(wait_more(&grace));
}

static void initiator_takes_a_reply_of_revision_1(void **state)
{
	struct mock *mock = mock_be_called(USUAL);

	mock_send_start(mock, &(struct vb_mpa_start){ VB_MPA_REPLY, .revision = 1 });
	expect_cm(mock->end->id, ESTABLISHED);
	assert_depths(mock, 1, 1);
	mock_expect_silence(mock);
	post(mock->end, .op = IBV_WR_SEND);
	expect_send_to_flow(mock);
}

static void initiator_repeats_an_rtr_that_siw_may_have_overlooked(void **state)
{
	struct mock *mock = mock_be_called(USUAL);

	mock_send_start(mock, START(.kind = VB_MPA_REPLY, .rtr = VB_MPA_RTR_WRITE));
	for (int i = 0; i < 2; i++) {
		struct vb_segment segment = mock_read(mock);

		assert_true(segment.opcode == VB_RDMAP_WRITE && segment.size == 0);
	}
}

static const struct mismatch {
	const char *name;
	unsigned int rtr;
	uint16_t ord, code;
} mismatches[] = {
	{ "read depth", BOTH, 129, 0x2006 },
	{ "ready-to-receive", 0, 1, 0x2007 },
};

static void initiator_terminates_on_a_mismatch(void **state)
{
	const struct mismatch *row = *state;
	struct mock *mock = mock_be_called(USUAL);

	capture_messages();
	mock_send_start(mock, START(.kind = VB_MPA_REPLY, .rtr = row->rtr, .ord = row->ord));
	assert_int_equal(mock_read_terminate(mock).error, row->code);
	expect_cm(mock->end->id, CONNECT_ERROR);
	assert_int_equal(count_messages(row->name), 1);
}

static void server_of_another_protocol_is_named(void **state)
{
	struct mock *mock = mock_be_called(USUAL);

	capture_messages();
	mock_write(mock, "SSH-", 4);
	assert_int_equal(expect_cm(mock->end->id, CONNECT_ERROR).event.status, -EPROTO);
	assert_int_equal(count_messages("does not speak MPA"), 1);
}

static void client_that_leaves_before_its_rtr_is_an_error(void **state)
{
	struct mock *mock = accepted(START());

	shutdown(mock->socket, SHUT_WR);
	assert_int_equal(expect_cm(mock->end->id, CONNECT_ERROR).event.status, -ECONNRESET);
	assert_int_equal(qp_state(mock->end), IBV_QPS_ERR);
}

static void expect_listener_to_serve(struct rdma_cm_id *listener)
{
	struct ids ids = { listener, call(NULL, rdma_get_src_port(listener), USUAL) };

	ids.b = with_qp(next_request(listener).event.id);
	ids_accept(ids, USUAL);
	send_between(ids.b->qp, ids.a->qp);
}

/* Everything that takes seconds is in this one test. */
static void silent_peers_are_dropped_and_hold_up_nobody(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	struct mock *silent = mock_dial(listener), *slow = mock_dial(listener);
	struct mock *foreign = mock_dial(listener), *boastful = mock_dial(listener);
	struct mock *like_siw = accepted(START(.peer_to_peer = false));
	struct mock *plain = accepted(&(struct vb_mpa_start){ .revision = 1 });

	capture_messages();
	mock_write(slow, "MPA ID", 6);
	mock_write(foreign, "GET", 3);
	mock_write(boastful, "MPA ID Req Frame\x00\x01\x02\x01", 20);
	mock_expect_end(foreign);
	mock_expect_end(boastful);
	post(plain->end, .op = IBV_WR_SEND);
	post(like_siw->end, .op = IBV_WR_SEND);
	expect_listener_to_serve(listener);
	mock_expect_silence(silent);
	mock_expect_silence(slow);
	mock_expect_silence(like_siw);

	expect_send_to_flow(like_siw);
	mock_expect_silence(plain);
	assert_int_equal(count_messages("peer-to-peer"), 2);
	mock_expect_end(silent);
	mock_expect_end(slow);
	expect_no_cm(listener);
}

static void crowd_of_silent_peers_is_capped(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	struct mock *first = mock_dial(listener);

	for (int i = 0; i < 256; i++)
		mock_dial(listener);
	expect_listener_to_serve(listener);
	assert_true(readable(first->socket, 0));
	mock_expect_end(first);
}

static void listen_without_descriptors(struct peer *parent, const void *unused)
{
	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);
	struct rlimit limit, none;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	none = (struct rlimit){ 3, limit.rlim_max };
	assert_ok(setrlimit(RLIMIT_NOFILE, &none));
	tell(parent, &port, sizeof(port));
	meet(parent);
	expect_no_cm(listener);
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	next_request(listener);
}

static void listener_outlasts_a_lack_of_descriptors(void **state)
{
	struct peer *peer = peer_fork(listen_without_descriptors, NULL);
	in_port_t port;

	hear(peer, &port, sizeof(port));
	call(NULL, port, USUAL);
	peer_finish(peer);
}

static void wildcard_listen_without_descriptors_fails_cleanly(void **state)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rlimit limit;

	assert_ok(try_bind(id, "0.0.0.0", 0));
	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, limit.rlim_max }));
	/* Only a device that was given an interface needs a descriptor here. */
	int error = rdma_listen(id, 1) ? errno : 0;

	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	if (error) {
		assert_int_equal(error, EMFILE);
		assert_ok(rdma_listen(id, 1));
	}
	call(NULL, rdma_get_src_port(id), USUAL);
	next_request(id);
}

static void port_is_a_tcp_port(void **state)
{
	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);
	union address address = address_of(NULL, port);
	int other = socket(AF_INET, SOCK_STREAM, 0);

	assert_fails_errno(bind(other, &address.any, sizeof(address.v4)), EADDRINUSE);
	/* Its connections do not keep the port from the next listener. */
	expect_listener_to_serve(listener);
	release_now(listener);
	release_now(listen_at(RDMA_PS_TCP, NULL, port));

	assert_ok(setsockopt(other, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	assert_ok(bind(other, &address.any, sizeof(address.v4)));
	assert_ok(listen(other, 1));
	assert_fails_errno(try_bind(new_id(RDMA_PS_TCP), NULL, port), EADDRINUSE);
	close(other);
}

RUN_TESTS(TABLE(responder_agrees_and_lets_the_client_send_first, answers),
	  TABLE(responder_rejects_what_it_cannot_do, refusals),
	  TABLE(initiator_gives_up_on_what_it_cannot_do, refusals),
	  TEST(initiator_asks_for_peer_to_peer_mode), TEST(initiator_can_use_a_read_as_rtr),
	  TEST(initiator_can_use_a_send_as_rtr), TEST(only_the_first_empty_send_is_an_rtr),
	  TEST(siw_has_time_to_complete_its_last_send), TEST(initiator_takes_a_reply_of_revision_1),
	  TEST(initiator_repeats_an_rtr_that_siw_may_have_overlooked),
	  TABLE(initiator_terminates_on_a_mismatch, mismatches),
	  TEST(server_of_another_protocol_is_named),
	  TEST(client_that_leaves_before_its_rtr_is_an_error),
	  TEST(silent_peers_are_dropped_and_hold_up_nobody), TEST(crowd_of_silent_peers_is_capped),
	  TEST(listener_outlasts_a_lack_of_descriptors),
	  TEST(wildcard_listen_without_descriptors_fails_cleanly), TEST(port_is_a_tcp_port))
