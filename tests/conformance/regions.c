/* Regions beyond the plain one: changed, zero-based, on demand, and of device memory. */
#include <sys/mman.h>

#include "harness/harness.h"

#define LENGTH 256
#define ON_DEMAND (FULL_ACCESS | IBV_ACCESS_ON_DEMAND)

static void read_from(struct end *end, const struct ibv_mr *remote, size_t offset,
		      unsigned int seed)
{
	post(end, .op = IBV_WR_RDMA_READ, .length = LENGTH, .remote = remote,
	     .remote_offset = offset);
	expect_ok(end->send_cq, 0);
	assert_filled(end->buf, LENGTH, seed);
}

static void expect_unreadable(struct pair p, const struct ibv_mr *remote, const char *why)
{
	capture_messages();
	post(p.a, .op = IBV_WR_RDMA_READ, .length = LENGTH, .remote = remote);
	expect_refused(p, IBV_WC_REM_ACCESS_ERR);
	assert_true(count_messages(why) > 0);
}

static void reregistration_moves_a_region(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr *mr = region(p.b->pd, p.b->buf, PAGE, 0), old = *mr;

	fill(p.b->buf + PAGE, LENGTH, 1);
	assert_ok(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS,
			       NULL, p.b->buf + PAGE, LENGTH, IBV_ACCESS_REMOTE_READ));
	assert_ptr_equal(mr->addr, p.b->buf + PAGE);
	read_from(p.a, mr, 0, 1);
	expect_unreadable(p, &old, "covers only");
}

static void reregistration_changes_the_domain(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_pd *other = ibv_alloc_pd(p.b->context);

	assert_ok(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
	assert_int_equal(ibv_dealloc_pd(other), EBUSY);
	expect_unreadable(p, p.b->mr, "another protection domain");
	assert_ok(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_PD, p.b->pd, NULL, 0, 0));
	assert_ok(ibv_dealloc_pd(other));
}

static void a_refused_reregistration_changes_nothing(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	assert_int_equal(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 0, 0),
			 IBV_REREG_MR_ERR_INPUT);
	assert_int_equal(ibv_rereg_mr(p.b->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
				      IBV_ACCESS_REMOTE_WRITE),
			 IBV_REREG_MR_ERR_CMD);
	write_and_read_back(p.a);
}

static void a_zero_based_region_is_named_by_offsets(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr view =
		*region(p.b->pd, p.b->buf + 5, PAGE, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);

	view.addr = NULL;
	fill(p.b->buf + 15, LENGTH, 1);
	read_from(p.a, &view, 10, 1);
	assert_null_errno(ibv_reg_mr_iova(p.b->pd, p.b->buf, PAGE, 1, 0), EINVAL);
}

static void map_at(uint8_t *address, int protection)
{
	assert_ptr_equal(
		mmap(address, PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
		address);
}

static void on_demand_follows_the_mapping(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	uint8_t *page = pages(PAGE);

	map_at(page, PROT_NONE);
	struct ibv_mr *mr = region(p.b->pd, page, PAGE, ON_DEMAND);

	for (unsigned int seed = 1; seed <= 2; seed++) {
		map_at(page, PROT_READ | PROT_WRITE);
		fill(page, LENGTH, seed);
		read_from(p.a, mr, 0, seed);
	}
	map_at(page, PROT_NONE);
	expect_unreadable(p, mr, "is on demand");
}

static const struct wild {
	const char *name;
	uintptr_t address;
} wild_addresses[] = {
	{ "null", 0 },
	{ "low", 64 },
	{ "beyond any mapping", UINT64_C(1) << 62 },
};

static void an_implicit_region_covers_whatever_is_mapped(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	uint8_t *page = pages(PAGE);
	struct ibv_mr view = *region(p.b->pd, NULL, SIZE_MAX, ON_DEMAND);

	fill(page, LENGTH, 1);
	read_from(p.a, &view, (uintptr_t)page, 1);
	view.addr = (void *)((struct wild *)*state)->address;
	expect_unreadable(p, &view, "is on demand");
}

static int advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, struct ibv_sge sge)
{
	return ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
}

static bool is_resident(uint8_t *page)
{
	unsigned char state = 0;

	assert_ok(mincore(page, PAGE, &state));
	return state & 1;
}

static void advice_brings_pages_in(void **state)
{
	const enum ibv_advise_mr_advice write = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	struct end *end = end_open(DEFAULTS);
	uint8_t *memory = pages(4 * PAGE);
	struct ibv_mr *mr = region(end->pd, memory, 4 * PAGE, ON_DEMAND);
	struct ibv_mr *read_only = region(end->pd, memory, PAGE, IBV_ACCESS_ON_DEMAND);

	assert_ok(advise(end->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, sge_of(mr, 0, 3 * PAGE)));
	assert_false(is_resident(memory + PAGE));
	assert_ok(advise(end->pd, write, sge_of(mr, 0, 3 * PAGE)));
	assert_true(is_resident(memory + PAGE));

	assert_int_equal(advise(end->pd, write, sge_of(mr, 1, 4 * PAGE)), EFAULT);
	assert_int_equal(advise(end->pd, write, sge_of(read_only, 0, 1)), EPERM);
	assert_int_equal(advise(end->pd, write, sge_of(end->mr, 0, 1)), EINVAL);
	assert_int_equal(advise(end->pd, write, (struct ibv_sge){ 0 }), ENOENT);
	map_at(memory, PROT_NONE);
	assert_int_equal(advise(end->pd, write, sge_of(mr, 0, 1)), EFAULT);
}

static void device_memory_is_reached_by_copies_and_keys(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_dm *dm =
		ibv_alloc_dm(p.b->context, &(struct ibv_alloc_dm_attr){ .length = KIB });

	assert_non_null(dm);
	assert_null_errno(ibv_reg_dm_mr(p.b->pd, dm, 0, KIB, FULL_ACCESS), EINVAL);
	assert_null_errno(ibv_reg_dm_mr(p.b->pd, dm, 4, KIB, IBV_ACCESS_ZERO_BASED), EINVAL);
	assert_int_equal(ibv_memcpy_to_dm(dm, 4, p.b->buf, KIB), EFAULT);
	assert_int_equal(ibv_memcpy_from_dm(p.b->buf, dm, 1, 4), EINVAL);
	struct ibv_mr *mr =
		ibv_reg_dm_mr(p.b->pd, dm, 64, 2 * LENGTH, FULL_ACCESS | IBV_ACCESS_ZERO_BASED);

	fill(p.b->buf, LENGTH, 1);
	assert_ok(ibv_memcpy_to_dm(dm, 64, p.b->buf, LENGTH));
	read_from(p.a, mr, 0, 1);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = LENGTH, .remote = mr, .remote_offset = LENGTH);
	expect_ok(p.a->send_cq, 0);
	read_from(p.a, mr, LENGTH, 1);
	assert_ok(ibv_memcpy_from_dm(p.b->buf + PAGE, dm, 64 + LENGTH, LENGTH));
	assert_filled(p.b->buf + PAGE, LENGTH, 1);

	assert_int_equal(ibv_free_dm(dm), EBUSY);
	assert_ok(ibv_dereg_mr(mr));
	assert_ok(ibv_free_dm(dm));
}

static void device_memory_runs_out(void **state)
{
	struct ibv_context *context = open_device(0);
	struct ibv_device_attr_ex limits;

	assert_ok(ibv_query_device_ex(context, NULL, &limits));
	struct ibv_alloc_dm_attr all = { .length = limits.max_dm_size };
	struct ibv_dm *dm = ibv_alloc_dm(context, &all);

	assert_null_errno(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 4 }),
			  ENOMEM);
	assert_ok(ibv_free_dm(dm));
	assert_non_null(ibv_alloc_dm(context, &all));
}

RUN_TESTS(TEST(reregistration_moves_a_region), TEST(reregistration_changes_the_domain),
	  TEST(a_refused_reregistration_changes_nothing),
	  TEST(a_zero_based_region_is_named_by_offsets), TEST(on_demand_follows_the_mapping),
	  TABLE(an_implicit_region_covers_whatever_is_mapped, wild_addresses),
	  TEST(advice_brings_pages_in), TEST(device_memory_is_reached_by_copies_and_keys),
	  TEST(device_memory_runs_out))
