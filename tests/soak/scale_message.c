/* One message of SIZE MiB, by each verb that can carry it. */
#include "scale.h"

/* Rings, socket buffers and code that had not run yet. */
#define MOST_EXTRA_BYTES (8 * MIB)
#define PATIENCE_MS (10 * DEADLINE_MS)

static const struct verb {
	const char *name;
	enum ibv_wr_opcode op;
} verbs[] = { { "Send", IBV_WR_SEND },
	      { "Write", IBV_WR_RDMA_WRITE },
	      { "Read", IBV_WR_RDMA_READ } };

/* Whole words, since fill() would take longer than the transfer. */
DEVICE_MEMORY static void number(uint64_t *words, size_t count)
{
	for (size_t i = 0; i < count; i++)
		words[i] = ~i * (2 * soak_seed + 1);
}

DEVICE_MEMORY static size_t numbered_prefix(const uint64_t *words, size_t count)
{
	size_t i = 0;

	while (i < count && words[i] == ~i * (2 * soak_seed + 1))
		i++;
	return i;
}

static struct ibv_wc await_success(struct ibv_cq *cq)
{
	struct wait wait = wait_begin(PATIENCE_MS);
	struct ibv_wc wc;

	while (!ibv_poll_cq(cq, 1, &wc))
		assert_true(wait_more(&wait));
	assert_int_equal(wc.status, IBV_WC_SUCCESS);
	return wc;
}

static void arrives_whole_without_a_copy_being_kept(void **state)
{
	enum ibv_wr_opcode op = ((const struct verb *)*state)->op;
	size_t length = soak_size * MIB, words = length / sizeof(uint64_t);
	struct pair pair = pair_open(SETUP(.size = length));
	void *from = op == IBV_WR_RDMA_READ ? pair.b->buf : pair.a->buf;
	void *to = op == IBV_WR_RDMA_READ ? pair.a->buf : pair.b->buf;

	number(from, words);
	size_t before = resident_bytes() + length;

	if (op == IBV_WR_SEND)
		post_recv(pair.b, .length = length);
	post(pair.a, .op = op, .length = length);
	await_success(pair.a->send_cq);
	/* A Write may complete before it has landed, but not after a later Send has. */
	if (op != IBV_WR_SEND) {
		post_empty_receive(pair.b->qp);
		post_empty_send(pair.a->qp);
	}
	assert_int_equal(await_success(pair.b->recv_cq).byte_len, op == IBV_WR_SEND ? length : 0);
	assert_int_equal(numbered_prefix(to, words), words);
	assert_grew_less(before, 1, MOST_EXTRA_BYTES);
}

RUN_SOAK(TABLE(arrives_whole_without_a_copy_being_kept, verbs))
