/* The reliable transport, packet by packet. */
#include <linux/sock_diag.h>

#include "cm/ib_mad.h"
#include "harness/cm.h"
#include "mock.h"

#define ACK VB_IB_ACK_WITHOUT_CREDITS

/* On a slow machine, probes of an earlier packet may come first. */
static struct vb_ib_packet await_psn(struct mock *mock, uint32_t psn)
{
	struct vb_ib_packet packet;

	do
		packet = mock_next(mock);
	while (packet.psn < psn);
	assert_int_equal(packet.psn, psn);
	return packet;
}

/* It comes first, because a process that has seen loss also probes between its retries. */
static void a_silent_peer_gets_each_retry_once(void **state)
{
	struct mock *mock = mock_connect(SETUP(.timeout = SHORT_TIMEOUT, .retry_cnt = 2));

	capture_messages();
	post(mock->end, .op = IBV_WR_SEND, .length = 8);
	expect(mock->end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
	for (int tries = 0; tries < 3; tries++)
		assert_true(mock_expect(mock, VB_IB_SEND_ONLY, 0).ack_request);
	mock_expect_nothing(mock);
	assert_int_equal(count_messages("127.0.0.9"), 1);
}

/* So does this, for the same reason. */
static void an_unheard_sender_does_not_keep_the_window(void **state)
{
	struct mock *mock = mock_connect(SETUP(.size = 4 * MIB, .timeout = 0));
	struct end *other = end_open(DEFAULTS);

	other->remote = mock->end->remote;
	other->remote.qpn++;
	bring_up(other, IBV_QPS_RTS);
	post(mock->end, .op = IBV_WR_RDMA_WRITE, .length = 4 * MIB);
	post(other, .op = IBV_WR_SEND, .length = 8);
	await(mock_next(mock).qpn == other->remote.qpn);
}

static void a_message_is_cut_and_resent_from_the_gap(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	post(mock->end, .op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = 3 * MTU + 1, .imm = 7);
	assert_int_equal(mock_expect(mock, VB_IB_WRITE_FIRST, 0).length, 3 * MTU + 1);
	mock_expect(mock, VB_IB_WRITE_MIDDLE, 1);
	mock_expect(mock, VB_IB_WRITE_MIDDLE, 2);
	assert_int_equal(mock_expect(mock, VB_IB_WRITE_LAST_IMMEDIATE, 3).size, 1);
	mock_ack(mock, 2, VB_IB_NAK_SEQUENCE);
	mock_expect(mock, VB_IB_WRITE_MIDDLE, 2);
	assert_true(await_psn(mock, 3).ack_request);
	expect_none(mock->end->send_cq);
	mock_ack(mock, 3, ACK);
	expect_ok(mock->end->send_cq, 0);
}

static void an_rnr_nak_is_obeyed(void **state)
{
	const uint8_t wait_123_ms = 27;
	struct mock *mock = mock_connect(DEFAULTS);

	post(mock->end, .op = IBV_WR_SEND);
	mock_expect(mock, VB_IB_SEND_ONLY, 0);

	struct wait pause = wait_begin(120);

	mock_ack(mock, 0, VB_IB_RNR_NAK | wait_123_ms);
	assert_int_equal(qp_state(mock->end), IBV_QPS_RTS);
	while (readable(mock->socket, 0))
		mock_next(mock);
	mock_expect(mock, VB_IB_SEND_ONLY, 0);
	assert_false(wait_more(&pause));
}

static void a_missing_receive_gets_an_rnr_nak(void **state)
{
	struct mock *mock = mock_connect(SETUP(.min_rnr_timer = 9));
	const struct vb_ib_packet send = PACKET(VB_IB_SEND_ONLY, .ack_request = true, .size = 8);

	mock_send(mock, send);
	mock_expect_ack(mock, 0, VB_IB_RNR_NAK | 9);
	post_recv(mock->end, .length = 8);
	post_recv(mock->end, .length = 8);
	for (int copies = 0; copies < 2; copies++) {
		mock_send(mock, send);
		mock_expect_ack(mock, 0, ACK);
	}
	expect_ok(mock->end->recv_cq, 0);
	expect_none(mock->end->recv_cq);
}

static void a_repeated_atomic_is_answered_and_not_done_again(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);
	struct vb_ib_packet add = write_of(mock, 0, 0);
	static const uint32_t psns[] = { 0, 1, 2, 0, 2, 1, 3 };

	add.opcode = VB_IB_FETCH_ADD;
	add.swap_add = 10;
	for (size_t i = 0; i < COUNT(psns); i++) {
		add.psn = psns[i];
		mock_send(mock, add);
		assert_int_equal(mock_expect(mock, VB_IB_ATOMIC_ACKNOWLEDGE, add.psn).original,
				 10 * add.psn);
	}
}

static void a_read_is_repeated_in_part_until_its_key_goes(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);
	uint8_t *buf = mock->end->buf;
	struct ibv_mr *mr = region(mock->end->pd, buf, 4 * MTU, FULL_ACCESS);
	struct vb_ib_packet read = PACKET(VB_IB_READ_REQUEST, .key = mr->rkey,
					  .address = (uintptr_t)buf, .length = 3 * MTU);

	fill(buf + MTU, MTU, 5);
	mock_send(mock, read);
	mock_expect(mock, VB_IB_READ_RESPONSE_FIRST, 0);
	mock_expect(mock, VB_IB_READ_RESPONSE_MIDDLE, 1);
	mock_expect(mock, VB_IB_READ_RESPONSE_LAST, 2);
	read.psn = 1;
	read.address += MTU;
	/* More than the original had left. */
	mock_send(mock, read);
	read.length = MTU;
	mock_send(mock, read);
	assert_filled(mock_expect(mock, VB_IB_READ_RESPONSE_ONLY, 1).payload, MTU, 5);
	release_now(mr);
	mock_send(mock, read);
	mock_expect_nothing(mock);
	assert_int_equal(qp_state(mock->end), IBV_QPS_RTS);
}

static void a_lost_response_is_asked_for_again(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	post(mock->end, .op = IBV_WR_RDMA_READ, .length = 3 * MTU);
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_FIRST, .size = MTU));
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_LAST, .psn = 2, .size = MTU));

	struct vb_ib_packet again = await_psn(mock, 1);

	assert_int_equal(again.address, MTU);
	assert_int_equal(again.length, 2 * MTU);
	/* rxe resumes with no first packet. */
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_MIDDLE, .psn = 1, .size = MTU));
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_LAST, .psn = 2, .size = MTU));
	expect_ok(mock->end->send_cq, 0);
	for (unsigned int psn = 0; psn < 3; psn++)
		assert_filled(mock->end->buf + psn * MTU, MTU, psn);
}

/* rxe would not go back to an earlier part. */
static void a_read_is_repeated_one_part_at_a_time(void **state)
{
	struct mock *mock = mock_connect(DEFAULTS);

	post(mock->end, .op = IBV_WR_RDMA_READ, .length = 40 * MTU);
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_FIRST, .size = MTU));
	mock_send(mock, PACKET(VB_IB_READ_RESPONSE_MIDDLE, .psn = 2, .size = MTU));
	assert_int_equal(await_psn(mock, 1).length, 7 * MTU);
	while (readable(mock->socket, WATCH_MS))
		mock_expect(mock, VB_IB_READ_REQUEST, 1);
}

static void a_sender_does_not_overflow_a_default_socket(void **state)
{
	struct mock *mock = mock_connect(SETUP(.size = 4 * MIB));
	uint32_t memory[SK_MEMINFO_VARS];
	socklen_t size = sizeof(memory);

	post(mock->end, .op = IBV_WR_RDMA_WRITE, .length = 4 * MIB);
	expect_none(mock->end->send_cq);
	for (uint32_t psn = 0; psn < 4 * MIB / MTU; psn++)
		if (await_psn(mock, psn).ack_request)
			mock_ack(mock, psn, ACK);
	expect_ok(mock->end->send_cq, 0);
	assert_ok(getsockopt(mock->socket, SOL_SOCKET, SO_MEMINFO, memory, &size));
	assert_int_equal(memory[SK_MEMINFO_DROPS], 0);
}

static void a_long_read_asks_for_no_more_than_a_socket_holds(void **state)
{
	struct mock *mock = mock_connect(SETUP(.size = 4 * MIB));
	uint32_t asked = 0;

	post(mock->end, .op = IBV_WR_RDMA_READ, .length = 4 * MIB);
	while (readable(mock->socket, asked ? WATCH_MS : DEADLINE_MS)) {
		struct vb_ib_packet request = mock_next(mock);

		asked += request.psn * MTU == asked ? request.length : 0;
	}
	assert_in_range(asked, MTU, 128 * KIB);
}

static void a_peer_without_a_core_outlasts_the_timeout(void **state)
{
	struct end *end = peer_start(SETUP(.timeout = 1, .retry_cnt = 0), stay_passive);

	peer_stop(end->peer);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = 8);
	sleep_ms(100);
	peer_continue(end->peer);
	expect_ok(end->send_cq, 0);
	peer_finish(end->peer);
}

static void send_message(struct mock *mock, const struct vb_ib_message *message)
{
	mock_build(mock, PACKET(VB_IB_UD | VB_IB_SEND_ONLY, .qpn = VB_MAD_QPN, .qkey = VB_MAD_QKEY,
				.size = VB_MAD_SIZE));
	vb_ib_mad_encode(mock->bytes + VB_BTH_SIZE + VB_DETH_SIZE, message, &mock->route);
	mock_seal(mock);
	mock_emit(mock);
}

static void a_refusal_that_a_reply_has_overtaken_is_ignored(void **state)
{
	struct mock *mock = mock_open("127.0.0.9");
	struct rdma_cm_id *id = call("127.0.0.9", htons(1), USUAL);
	struct vb_ib_packet packet = mock_next(mock);
	struct vb_ib_message request;

	assert_true(vb_ib_mad_decode(packet.payload, packet.size, &request));
	struct vb_ib_message reply = { request.transaction, .receiver_id = request.sender_id },
			     refusal = reply;

	reply.kind = VB_IB_REP;
	reply.sender_id = reply.qpn = MOCK_QPN;
	send_message(mock, &reply);
	expect_cm(id, ESTABLISHED);
	refusal.kind = VB_IB_REJ;
	refusal.status = NO_LISTENER;
	send_message(mock, &refusal);
	expect_no_cm(id);
}

RUN_TESTS(TEST(a_silent_peer_gets_each_retry_once),
	  TEST(an_unheard_sender_does_not_keep_the_window),
	  TEST(a_message_is_cut_and_resent_from_the_gap), TEST(an_rnr_nak_is_obeyed),
	  TEST(a_missing_receive_gets_an_rnr_nak),
	  TEST(a_repeated_atomic_is_answered_and_not_done_again),
	  TEST(a_read_is_repeated_in_part_until_its_key_goes),
	  TEST(a_lost_response_is_asked_for_again), TEST(a_read_is_repeated_one_part_at_a_time),
	  TEST(a_sender_does_not_overflow_a_default_socket),
	  TEST(a_long_read_asks_for_no_more_than_a_socket_holds),
	  TEST(a_peer_without_a_core_outlasts_the_timeout),
	  TEST(a_refusal_that_a_reply_has_overtaken_is_ignored))
