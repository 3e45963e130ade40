/* Programs that break the send ring's rules. Under --chaos, each must get what it deserves. */
#include "raw.h"

#define WORD 8
#define WORDS 14
#define MESSAGE (WORD * WORDS)
#define WIDE SETUP(.depth = 7, .sges = WORDS, .max_inline = 0, .cq_size = 64)

static void no_stamp_sends_the_last_lap_again(void **state)
{
	struct pair pair = pair_open(WIDE);
	struct raw a = raw_open(pair.a);
	unsigned int stale = 0;

	fill(pair.a->buf, 64 * MESSAGE, 1);
	for (; a.sends < 4 * a.qp.sq.wqe_cnt; a.sends++) {
		struct entry entry = entry_gather(pair.a, a.sends * MESSAGE, WORDS, WORD);
		const uint8_t *wanted = pair.a->buf + a.sends * MESSAGE;

		post_recv(pair.b, .length = MESSAGE);
		raw_write(&a, &entry);
		raw_give(&a, entry.opcode);
		raw_expect_sent(&a, a.sends, MLX4_OPCODE_SEND);
		expect_ok(pair.b->recv_cq, 0);
		for (size_t at = 0; at < MESSAGE; at += WORD) {
			if (!memcmp(pair.b->buf + at, wanted + at, WORD))
				continue;
			assert_true(at >= 3 * WORD && a.sends >= a.qp.sq.wqe_cnt);
			assert_memory_equal(pair.b->buf + at,
					    wanted + at - a.qp.sq.wqe_cnt * MESSAGE, WORD);
			stale++;
		}
	}
	assert_int_not_equal(stale, 0);
}

static void early_owner_sends_a_stale_first_piece(void **state)
{
	struct pair pair = pair_open(SETUP(.depth = 7, .sges = 1, .max_inline = 0));
	struct raw a = raw_open(pair.a);
	struct entry old = entry_gather(pair.a, 0, 1, WORD);
	struct entry new = entry_gather(pair.a, WORD, 1, WORD);

	fill(pair.a->buf, 2 * WORD, 1);
	post_recv(pair.b, .length = WORD);
	raw_write(&a, &old);
	raw_give(&a, new.opcode);
	expect_ok(pair.b->recv_cq, 0);
	raw_write(&a, &new);
	assert_filled(pair.b->buf, WORD, 1);
}

static void early_owner_meets_a_stamped_later_piece(void **state)
{
	struct pair pair = pair_open(WIDE);
	struct raw a = raw_open(pair.a);
	struct entry entry = entry_gather(pair.a, 0, WORDS, WORD);

	entry.size = PIECE;
	raw_post(&a, &entry);
	raw_expect_error(&a.send_cq, 0, MLX4_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

/* The first entry is given last, so the device has read none when the stamps come round. */
static void headroom_stamps_an_entry_that_waits(void **state)
{
	struct pair pair = pair_open(WIDE);
	struct raw a = raw_open(pair.a);
	struct entry entry = entry_gather(pair.a, 0, WORDS, WORD);

	raw_write(&a, &entry);
	for (a.sends = 1; a.sends <= a.qp.sq.wqe_cnt - raw_headroom(&a);)
		raw_post(&a, &entry);
	a.sends = 0;
	raw_give(&a, entry.opcode);
	raw_expect_error(&a.send_cq, 0, MLX4_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

RUN_TESTS(TEST(no_stamp_sends_the_last_lap_again), TEST(early_owner_sends_a_stale_first_piece),
	  TEST(early_owner_meets_a_stamped_later_piece), TEST(headroom_stamps_an_entry_that_waits))
