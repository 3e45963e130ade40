/* Known traffic, which `run` looks for in captures, in traces and in `top`. */
#include "harness/harness.h"

#define LONG 40001

static void take_two(struct end *end)
{
	post_recv(end, .length = LONG, .id = 0xb1);
	post_recv(end, .length = LONG, .id = 0xb2);
	meet(end->peer);
	expect_ok(end->recv_cq, 0xb1);
	expect_ok(end->recv_cq, 0xb2);
	meet(end->peer);
}

static void perform(struct end *end, const struct work *work)
{
	assert_ok(post_work(end, work));
	expect_ok(end->send_cq, work->id);
}

/* Two processes, of which the second is a forked child. */
static void known_operations(void **state)
{
	struct end *end = peer_start(DEFAULTS, take_two);

	fill(end->buf, LONG, 1);
	meet(end->peer);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = LONG, .id = 0xa1, .unsignaled = true);
	perform(end, WORK(.op = IBV_WR_RDMA_READ, .length = LONG, .id = 0xa2));
	perform(end, WORK(.op = IBV_WR_SEND, .length = LONG, .id = 0xa3));
	perform(end, WORK(.op = IBV_WR_SEND, .length = 64, .id = 0xa4));
	if (has(MANUAL_CONNECT))
		perform(end,
			WORK(.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 77));
	peer_finish(end->peer);
}

static void known_refusal(void **state)
{
	struct pair pair = pair_open(DEFAULTS);
	struct ibv_mr wrong = *pair.b->mr;

	capture_messages();
	wrong.rkey ^= 1;
	post(pair.a, .op = IBV_WR_RDMA_READ, .length = 8, .remote = &wrong);
	expect_refused(pair, IBV_WC_REM_ACCESS_ERR);
}

static void known_datagram(void **state)
{
	if (!has(MANUAL_CONNECT))
		return;
	struct pair pair = pair_open(SETUP(.type = IBV_QPT_UD));
	struct ibv_ah_attr path = path_to(&pair.a->remote);
	struct ibv_ah *ah = ibv_create_ah(pair.a->pd, &path);

	fill(pair.a->buf, 100, 2);
	post_recv(pair.b, .length = 200);
	perform(pair.a, WORK(.op = IBV_WR_SEND, .length = 100, .ah = ah, .qkey = QKEY));
	expect_ok(pair.b->recv_cq, 0);
	assert_ok(ibv_destroy_ah(ah));
}

/* Too short for Wireshark's guess at RPC over RDMA, which reads 16 bytes unchecked. */
static void short_sends(void **state)
{
	struct pair pair = pair_open(DEFAULTS);

	for (uint32_t length = 1; length < 16; length++) {
		post_recv(pair.b, .length = 16);
		perform(pair.a, WORK(.op = IBV_WR_SEND, .length = length));
		expect_ok(pair.b->recv_cq, 0);
	}
}

/* Until it is killed, unless ROUNDS limits it. */
static void stream(void **state)
{
	const char *limit = getenv("ROUNDS");
	struct pair pair = pair_open(DEFAULTS);

	fill(pair.a->buf, LONG, 3);
	for (long left = limit ? strtol(limit, NULL, 10) : -1; left; left--)
		perform(pair.a, WORK(.op = IBV_WR_RDMA_WRITE, .length = LONG));
}

RUN_TESTS(TEST(known_operations), TEST(known_refusal), TEST(known_datagram), TEST(short_sends),
	  TEST(stream))
