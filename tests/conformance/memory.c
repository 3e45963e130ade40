/* Regions on every kind of memory, and their keys. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>

#include "harness/harness.h"

#define LENGTH 10000

/* Uses the memory as the target of a write and a read, then as the source of a send. */
static void use_as_region(uint8_t *memory, size_t length)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr *mr = region(p.b->pd, memory, length, FULL_ACCESS);

	assert_ptr_equal(mr->addr, memory);
	assert_int_equal(mr->length, length);
	fill(p.a->buf, length, 1);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = length, .remote = mr, .unsignaled = true);
	post(p.a, .op = IBV_WR_RDMA_READ, .length = length, .remote = mr, .offset = length);
	expect_ok(p.a->send_cq, 0);
	assert_filled(memory, length, 1);
	assert_filled(p.a->buf + length, length, 1);

	fill(memory, length, 2);
	post_recv(p.a, .length = length);
	post(p.b, .op = IBV_WR_SEND, .length = length, .local = mr);
	expect_ok(p.a->recv_cq, 0);
	expect_ok(p.b->send_cq, 0);
	assert_filled(p.a->buf, length, 2);
	release_now(mr);
}

static void heap(void **state)
{
	uint8_t *memory = malloc(LENGTH);

	defer(free, memory);
	use_as_region(memory, LENGTH);
}

static void stack(void **state)
{
	uint8_t memory[LENGTH] = { 0 };

	use_as_region(memory, LENGTH);
}

static void bss(void **state)
{
	static uint8_t memory[LENGTH];

	use_as_region(memory, LENGTH);
}

static void one_byte(void **state)
{
	uint8_t *memory = pages(PAGE);

	use_as_region(memory + 77, 1);
	assert_zero(memory, 77);
	assert_zero(memory + 78, PAGE - 78);
}

static void unaligned_across_pages(void **state)
{
	use_as_region(pages(2 * PAGE) + PAGE - 3, 7);
}

static const struct sharing {
	const char *name;
	int flags;
} sharings[] = { { "shared", MAP_SHARED }, { "private", MAP_PRIVATE } };

static void mapped_file(void **state)
{
	const struct sharing *row = *state;
	FILE *file = tmpfile();
	uint8_t stored[LENGTH];

	assert_non_null(file);
	assert_ok(ftruncate(fileno(file), LENGTH));

	uint8_t *memory = mmap(pages(LENGTH), LENGTH, PROT_READ | PROT_WRITE,
			       row->flags | MAP_FIXED, fileno(file), 0);

	use_as_region(memory, LENGTH);
	assert_int_equal(pread(fileno(file), stored, LENGTH, 0), LENGTH);
	if (row->flags == MAP_SHARED)
		assert_filled(stored, LENGTH, 2);
	else
		assert_zero(stored, LENGTH);
	fclose(file);
}

static void system_v_segment(void **state)
{
	int id = shmget(IPC_PRIVATE, LENGTH, 0600);
	uint8_t *memory = shmat(id, NULL, 0), *alias = shmat(id, NULL, 0);

	assert_ok(shmctl(id, IPC_RMID, NULL));
	use_as_region(memory, LENGTH);
	assert_filled(alias, LENGTH, 2);
	shmdt(alias);
	shmdt(memory);
}

static void read_only_memory_takes_only_read_rights(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	uint8_t *memory = pages(2 * PAGE);

	fill(memory, 2 * PAGE, 1);
	assert_ok(mprotect(memory + PAGE, PAGE, PROT_READ));
	assert_null_errno(ibv_reg_mr(p.b->pd, memory, 2 * PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	post(p.a, .op = IBV_WR_RDMA_READ, .length = PAGE + 100,
	     .remote = region(p.b->pd, memory, 2 * PAGE, IBV_ACCESS_REMOTE_READ));
	expect_ok(p.a->send_cq, 0);
	assert_filled(p.a->buf, PAGE + 100, 1);
}

static void missing_memory_is_refused(void **state)
{
	struct ibv_pd *pd = end_open(DEFAULTS)->pd;
	uint8_t *memory = pages(3 * PAGE);

	assert_null_errno(ibv_reg_mr(pd, NULL, PAGE, 0), EFAULT);
	assert_ok(mprotect(memory + PAGE, PAGE, PROT_NONE));
	assert_null_errno(ibv_reg_mr(pd, memory, 3 * PAGE, 0), EFAULT);
	assert_ok(munmap(memory + PAGE, PAGE));
	assert_null_errno(ibv_reg_mr(pd, memory, 3 * PAGE, 0), EFAULT);
	assert_null_errno(ibv_reg_mr(pd, memory, PAGE + 1, FULL_ACCESS), EFAULT);
	region(pd, memory, PAGE, FULL_ACCESS);
}

static void bad_arguments(void **state)
{
	struct end *end = end_open(DEFAULTS);

	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 8, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	assert_null_errno(ibv_reg_mr(end->pd, end->buf, 8, 1 << 19), EINVAL);
	assert_null_errno(ibv_reg_mr(end->pd, end->buf, SIZE_MAX, 0), EINVAL);
	region(end->pd, end->buf, 8, FULL_ACCESS | IBV_ACCESS_RELAXED_ORDERING);
}

static void register_with_no_allowance(struct peer *parent, const void *unused)
{
	assert_ok(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 0, 0 }));
	end_open(SETUP(.size = 32 * MIB));
}

static void locked_memory_limit_does_not_apply(void **state)
{
	peer_join(peer_fork(register_with_no_allowance, NULL));
}

static void region_with_its_own_base_address(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr *mr = ibv_reg_mr_iova(p.b->pd, p.b->buf, PAGE, 0x70000, FULL_ACCESS);
	struct ibv_mr remote = { .addr = (void *)0x70000, .rkey = mr->rkey };

	fill(p.b->buf + 9, 100, 1);
	post(p.a, .op = IBV_WR_RDMA_READ, .length = 100, .remote = &remote, .remote_offset = 9);
	expect_ok(p.a->send_cq, 0);
	assert_filled(p.a->buf, 100, 1);
	assert_ok(ibv_dereg_mr(mr));
}

static void overlapping_regions_are_independent(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	release_now(region(p.b->pd, p.b->buf, p.b->setup.size, FULL_ACCESS));
	write_and_read_back(p.a);
}

static int compare_keys(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(uint32_t));
}

static size_t count_distinct(uint32_t *keys, size_t count)
{
	size_t distinct = 1;

	qsort(keys, count, sizeof(*keys), compare_keys);
	for (size_t i = 1; i < count; i++)
		distinct += keys[i] != keys[i - 1];
	return distinct;
}

static void keys_are_random_and_not_soon_reused(void **state)
{
	struct end *end = end_open(DEFAULTS);
	uint32_t keys[1000], steps[COUNT(keys)];

	for (size_t i = 0; i < COUNT(keys); i++) {
		struct ibv_mr *mr = region(end->pd, end->buf, 1, FULL_ACCESS);

		keys[i] = mr->rkey;
		steps[i] = keys[i] - (i ? keys[i - 1] : 0);
		release_now(mr);
	}
	assert_int_equal(count_distinct(keys, COUNT(keys)), COUNT(keys));
	assert_true(count_distinct(steps, COUNT(steps)) > COUNT(steps) / 2);
}

static void tell_keys(struct peer *parent, const void *unused)
{
	uint32_t keys[] = { end_open(DEFAULTS)->mr->rkey, end_open(DEFAULTS)->mr->rkey,
			    end_open(DEFAULTS)->mr->rkey };

	tell(parent, keys, sizeof(keys));
}

static void identical_processes_get_different_keys(void **state)
{
	uint32_t keys[2][3];

	for (int i = 0; i < 2; i++) {
		struct peer *child = peer_fork(tell_keys, NULL);

		hear(child, keys[i], sizeof(keys[i]));
		peer_join(child);
	}
	assert_memory_not_equal(keys[0], keys[1], sizeof(keys[0]));
}

RUN_TESTS(TEST(heap), TEST(stack), TEST(bss), TEST(one_byte), TEST(unaligned_across_pages),
	  TABLE(mapped_file, sharings), TEST(system_v_segment),
	  TEST(read_only_memory_takes_only_read_rights), TEST(missing_memory_is_refused),
	  TEST(bad_arguments), TEST(locked_memory_limit_does_not_apply),
	  TEST(region_with_its_own_base_address), TEST(overlapping_regions_are_independent),
	  TEST(keys_are_random_and_not_soon_reused), TEST(identical_processes_get_different_keys))
