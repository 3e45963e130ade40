/* SIZE regions in one process, each reached by its own key. */
#include <malloc.h>

#include "scale.h"

#define MOST_BYTES_A_REGION 512
#define LENGTH 24
#define BATCH 64

static struct ibv_mr **regions;

static void deregister_all(void *unused)
{
	for (size_t i = 0; i < soak_size; i++)
		if (regions[i])
			assert_ok(ibv_dereg_mr(regions[i]));
	free(regions);
}

static void write_to_each(struct pair pair, const uint32_t *order, size_t count, unsigned int seed)
{
	for (size_t first = 0; first < count; first += BATCH) {
		size_t batch = count - first < BATCH ? count - first : BATCH;

		for (size_t i = 0; i < batch; i++) {
			fill(pair.a->buf + i * LENGTH, LENGTH, order[first + i] + seed);
			post(pair.a, .op = IBV_WR_RDMA_WRITE, .offset = i * LENGTH,
			     .length = LENGTH, .remote = regions[order[first + i]]);
		}
		for (size_t i = 0; i < batch; i++)
			expect_ok(pair.a->send_cq, 0);
	}
	exchange(pair.a, pair.b);
	for (size_t i = 0; i < count; i++)
		assert_filled(regions[order[i]]->addr, LENGTH, order[i] + seed);
}

static void each_key_reaches_its_region_while_others_go(void **state)
{
	struct pair pair = pair_open(SETUP(.depth = BATCH));
	const uint32_t *order = shuffled(soak_size, 0);
	uint8_t *memory = memset(pages(soak_size * LENGTH), 0, soak_size * LENGTH);
	size_t kept = soak_size / 2;

	regions = calloc(soak_size, sizeof(struct ibv_mr *));
	defer(deregister_all, regions);
	malloc_trim(0);
	size_t before = resident_bytes();

	for (size_t i = 0; i < soak_size; i++) {
		regions[i] = ibv_reg_mr(pair.b->pd, memory + i * LENGTH, LENGTH, FULL_ACCESS);
		assert_non_null(regions[i]);
	}
	assert_grew_less(before, soak_size, MOST_BYTES_A_REGION);
	write_to_each(pair, order, soak_size, 0);

	struct ibv_mr gone = *regions[order[kept]];

	for (size_t i = kept; i < soak_size; i++) {
		assert_ok(ibv_dereg_mr(regions[order[i]]));
		regions[order[i]] = NULL;
	}
	write_to_each(pair, order, kept, 1);
	post(pair.a, .op = IBV_WR_RDMA_WRITE, .length = LENGTH, .remote = &gone);
	expect_refused(pair, IBV_WC_REM_ACCESS_ERR);
	assert_filled(gone.addr, LENGTH, order[kept]);
}

RUN_SOAK(TEST(each_key_reaches_its_region_while_others_go))
