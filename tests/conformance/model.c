/*
 * Random work on several connections at once, against a model that does each request at its post.
 * Every request has local memory of its own, while the remote ranges overlap freely, so the result
 * is right only if the target does them in order.
 */
#include <endian.h>

#include "harness/harness.h"

#define CONNECTIONS 4
#define BATCHES 25
#define BATCH 16
#define SLOT (80 * KIB)
#define SHARED (BATCH * SLOT) /* offset of the range that one-sided work aims at */
#define SIZE (SHARED + SLOT)

struct connection {
	struct end *from, *to;
	uint8_t *from_model, *to_model;
	struct work batch[BATCH];
	int posted, receives_due;
};

static unsigned int seed;

static size_t below(size_t limit)
{
	return rand_r(&seed) % limit;
}

static enum ibv_wr_opcode random_opcode(void)
{
	for (;;) {
		enum ibv_wr_opcode op = below(IBV_WR_ATOMIC_FETCH_AND_ADD + 1);
		bool imm = op == IBV_WR_SEND_WITH_IMM || op == IBV_WR_RDMA_WRITE_WITH_IMM;

		if ((!imm || has(IMMEDIATES)) && (!is_atomic(op) || has(ATOMICS)))
			return op;
	}
}

static struct work random_work(const struct connection *c, int slot)
{
	static const size_t scales[] = { 4, 70, 3000, SLOT - 8 };
	struct work work = { .op = random_opcode(), .id = slot, .offset = slot * SLOT };
	bool fetches = is_atomic(work.op) || work.op == IBV_WR_RDMA_READ;

	work.length = is_atomic(work.op) ? 8 : below(scales[below(COUNT(scales))]);
	work.remote_offset = SHARED + below(SLOT - work.length) / (below(2) ? 1 : KIB);
	work.unsignaled = slot < BATCH - 1 && below(2);
	work.imm = below(RAND_MAX);
	if (is_atomic(work.op)) {
		work.remote_offset &= ~7;
		work.swap = below(RAND_MAX);
		work.compare_add = below(2) ? *(uint64_t *)(c->to_model + work.remote_offset) : 77;
	} else {
		work.offset += below(8);
	}
	if (!fetches && work.length <= c->from->setup.max_inline && below(2))
		work.flags |= IBV_SEND_INLINE;

	/* Without a fence, a read may see what a later request writes. */
	for (int i = 0; i < slot; i++)
		if (c->batch[i].op == IBV_WR_RDMA_READ && work.op != IBV_WR_RDMA_READ &&
		    c->batch[i].remote_offset < work.remote_offset + work.length &&
		    work.remote_offset < c->batch[i].remote_offset + c->batch[i].length)
			work.flags |= IBV_SEND_FENCE;
	return work;
}

static void apply_to_model(struct connection *c, const struct work *work)
{
	uint8_t *local = c->from_model + work->offset, *remote = c->to_model + work->remote_offset;

	if (work->op == IBV_WR_RDMA_READ || is_atomic(work->op)) {
		memcpy(local, remote, work->length);
		if (work->op == IBV_WR_ATOMIC_FETCH_AND_ADD)
			*(uint64_t *)remote += work->compare_add;
		else if (is_atomic(work->op) && *(uint64_t *)remote == work->compare_add)
			*(uint64_t *)remote = work->swap;
	} else if (work->op == IBV_WR_SEND || work->op == IBV_WR_SEND_WITH_IMM) {
		memcpy(c->to_model + work->id * SLOT, local, work->length);
	} else {
		memcpy(remote, local, work->length);
	}
}

static void post_receives(struct connection *c)
{
	for (; c->receives_due < c->posted; c->receives_due++)
		if (takes_receive(c->batch[c->receives_due].op))
			post_recv(c->to, .id = c->receives_due, .offset = c->receives_due * SLOT,
				  .length = SLOT);
}

static void post_some(struct connection *c)
{
	int first = c->posted, count = 1 + below(4);

	for (; c->posted < first + count && c->posted < BATCH; c->posted++) {
		c->batch[c->posted] = random_work(c, c->posted);
		apply_to_model(c, &c->batch[c->posted]);
	}
	if (!has(RNR_RETRY) || below(4))
		post_receives(c);
	if (c->posted > first)
		post_list(c->from, &c->batch[first], c->posted - first);
}

static void check_batch(struct connection *c)
{
	post_receives(c);
	for (const struct work *work = c->batch; work < c->batch + BATCH; work++) {
		if (!work->unsignaled)
			expect_ok(c->from->send_cq, work->id);
		if (!takes_receive(work->op))
			continue;

		struct ibv_wc wc = expect_ok(c->to->recv_cq, work->id);

		assert_int_equal(wc.byte_len, work->length);
		if (work->op != IBV_WR_SEND)
			assert_int_equal(be32toh(wc.imm_data), work->imm);
	}
	if (!has(ACKS)) {
		post(c->from, .op = IBV_WR_RDMA_READ);
		expect_ok(c->from->send_cq, 0);
	}
	assert_ok(memcmp(c->from->buf, c->from_model, SIZE));
	assert_ok(memcmp(c->to->buf, c->to_model, SIZE));
	c->posted = c->receives_due = 0;
}

static uint8_t *model_of(struct end *end)
{
	fill(end->buf, SIZE, below(RAND_MAX));
	return memcpy(pages(SIZE), end->buf, SIZE);
}

static const struct run {
	const char *name;
	unsigned int seed;
} runs[] = { { "seed 1", 1 }, { "seed 2", 2 }, { "seed 3", 3 } };

static void random_work_matches_the_model(void **state)
{
	struct connection connections[CONNECTIONS];

	seed = ((const struct run *)*state)->seed;
	for (int i = 0; i < CONNECTIONS; i++) {
		struct pair p = pair_open(SETUP(.size = SIZE, .depth = BATCH, .max_inline = 256));

		connections[i] = (struct connection){ p.a, p.b, model_of(p.a) };
		connections[i].to_model = model_of(p.b);
	}
	for (int checked = 0; checked < CONNECTIONS * BATCHES;) {
		struct connection *c = &connections[below(CONNECTIONS)];

		if (c->posted < BATCH) {
			post_some(c);
		} else {
			check_batch(c);
			checked++;
		}
	}
}

RUN_TESTS(TABLE(random_work_matches_the_model, runs))
