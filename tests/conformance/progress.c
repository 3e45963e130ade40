/* One-sided means one-sided: work finishes whatever the programs at either end are doing. */
#include <sched.h>
#include <time.h>

#include "harness/harness.h"

#define LARGE (3 * MIB + 1)

static void passive_target(void **state)
{
	struct end *end = peer_start(SETUP(.size = 2 * LARGE), stay_passive);

	fill(end->buf, LARGE, 1);
	post(end, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = LARGE, .remote_offset = 8);
	post(end, .op = IBV_WR_RDMA_READ, .id = 2, .length = LARGE, .offset = LARGE,
	     .remote_offset = 8);
	expect_ok(end->send_cq, 1);
	expect_ok(end->send_cq, 2);
	assert_filled(end->buf + LARGE, LARGE, 1);

	for (uint64_t sum = 0; has(ATOMICS) && sum < 30; sum += 3) {
		post(end, .op = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 3);
		expect_ok(end->send_cq, 0);
		assert_int_equal(*(uint64_t *)end->buf, sum);
	}
	peer_finish(end->peer);
}

static const size_t spin_lengths[] = { 1, 8, 61, 4097, 100001, MIB + 3 };
#define SPIN_ROUNDS (8 * COUNT(spin_lengths))

/* Spins on the last byte, then counts back how many bytes had arrived by then. */
DEVICE_MEMORY static size_t await_last_byte(const uint8_t *data, size_t length, uint8_t value)
{
	time_t deadline = time(NULL) + DEADLINE_MS / 1000;
	size_t arrived = 0;

	/* Acquire, so that the loads below cannot be made before this one. */
	while (__atomic_load_n(&data[length - 1], __ATOMIC_ACQUIRE) != value &&
	       time(NULL) < deadline)
		sched_yield();
	while (arrived < length && data[length - 1 - arrived] == value)
		arrived++;
	return arrived;
}

/* Neither side polls until it has heard from the other, as in ib_write_lat. */
static void answer_writes(struct end *end)
{
	bool serves = end->peer->pid;

	for (size_t round = 1; round <= SPIN_ROUNDS; round++) {
		size_t length = spin_lengths[round % COUNT(spin_lengths)];

		if (!serves)
			assert_int_equal(await_last_byte(end->buf, length, round), length);
		memset(end->buf + 2 * MIB, round, length);
		post(end, .op = IBV_WR_RDMA_WRITE, .offset = 2 * MIB, .length = length);
		if (serves)
			assert_int_equal(await_last_byte(end->buf, length, round), length);
		expect_ok(end->send_cq, 0);
	}
	meet(end->peer);
}

static void last_byte_lands_last(void **state)
{
	struct end *end = peer_start(SETUP(.size = 4 * MIB), answer_writes);

	answer_writes(end);
	peer_join(end->peer);
}

static void poll_then_stop(struct end *end)
{
	for (int round = 0; round < 20; round++) {
		post_recv(end, .id = round);
		meet(end->peer);
		expect_ok(end->recv_cq, round);
		meet(end->peer);
	}
}

static void target_stops_polling(void **state)
{
	struct end *end = peer_start(DEFAULTS, poll_then_stop);

	for (int round = 0; round < 20; round++) {
		meet(end->peer);
		post(end, .op = IBV_WR_SEND, .id = round);
		expect_ok(end->send_cq, round);
		write_and_read_back(end);
		meet(end->peer);
	}
	peer_join(end->peer);
}

static void receive_large(struct end *end)
{
	post_recv(end, .length = LARGE);
	meet(end->peer);
	expect_ok(end->recv_cq, 0);
	assert_filled(end->buf, LARGE, 1);
}

static void sender_posts_and_never_polls(void **state)
{
	struct end *end = peer_start(SETUP(.size = LARGE), receive_large);

	fill(end->buf, LARGE, 1);
	meet(end->peer);
	expect_none(end->send_cq);
	post(end, .op = IBV_WR_SEND, .length = LARGE);
	peer_join(end->peer);
	expect_ok(end->send_cq, 0);
}

static void check_memory_when_told(struct end *end)
{
	for (unsigned int length = 1; length < LARGE; length *= 5) {
		meet(end->peer);
		assert_filled(end->buf, length, length);
		meet(end->peer);
	}
}

static void completion_means_placed(void **state)
{
	require(ACKS);

	struct end *end = peer_start(SETUP(.size = LARGE), check_memory_when_told);

	for (unsigned int length = 1; length < LARGE; length *= 5) {
		fill(end->buf, length, length);
		post(end, .op = IBV_WR_RDMA_WRITE, .length = length);
		expect_ok(end->send_cq, 0);
		meet(end->peer);
		meet(end->peer);
	}
	peer_join(end->peer);
}

static void receive_one(struct end *end)
{
	post_recv(end, .length = 8);
	meet(end->peer);
	expect_ok(end->recv_cq, 0);
}

static void receive_one_and_exit(struct end *end)
{
	receive_one(end);
	_exit(0);
}

static const struct departure {
	const char *name;
	void (*body)(struct end *);
} departures[] = { { "destroys", receive_one }, { "calls _exit", receive_one_and_exit } };

static void send_succeeds_though_the_receiver_at_once(void **state)
{
	const struct departure *row = *state;

	for (int round = 0; round < 10; round++) {
		struct end *end = peer_start(DEFAULTS, row->body);

		meet(end->peer);
		post(end, .op = IBV_WR_SEND, .length = 8);
		if (round % 2)
			peer_join(end->peer);
		expect_ok(end->send_cq, 0);
		release_all();
	}
}

static void idle_connection_uses_no_processor(void **state)
{
	struct end *end = peer_start(DEFAULTS, stay_passive);

	write_and_read_back(end);
	sleep_ms(WATCH_MS);

	clock_t before = clock();

	/* Far above the true cost: this only tells a thread that sleeps from one that spins. */
	sleep_ms(100);
	assert_in_range(clock() - before, 0, CLOCKS_PER_SEC / 50);
	write_and_read_back(end);
}

RUN_TESTS(TEST(passive_target), TEST(last_byte_lands_last), TEST(target_stops_polling),
	  TEST(sender_posts_and_never_polls), TEST(completion_means_placed),
	  TABLE(send_succeeds_though_the_receiver_at_once, departures),

	  TEST(idle_connection_uses_no_processor))
