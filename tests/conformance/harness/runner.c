/* Runs a program's tests, and releases what each one made. */
#include <time.h>

#include "harness.h"

#define SPIN_ROUNDS 200

struct deferred {
	void (*release)(void *);
	void *object;
	struct deferred *earlier;
};

static struct deferred *latest;
/* What a forked child leaves to its parent. Leak checkers must still find it. */
static struct deferred *inherited __attribute__((used));

void defer(void (*release)(void *), void *object)
{
	struct deferred *entry = malloc(sizeof(*entry));

	assert_non_null(entry);
	*entry = (struct deferred){ release, object, latest };
	latest = entry;
}

void release_now(void *object)
{
	struct deferred **link = &latest;

	while (*link && (*link)->object != object)
		link = &(*link)->earlier;
	assert_non_null(*link);

	struct deferred entry = **link;

	free(*link);
	*link = entry.earlier;
	entry.release(object);
}

void release_all(void)
{
	while (latest)
		release_now(latest->object);
}

void forget_deferred(void)
{
	inherited = latest;
	latest = NULL;
}

bool has(unsigned int features)
{
	return (profile.features & features) == features;
}

void require(unsigned int features)
{
	if (!has(features))
		skip();
}

void require_opcode(enum ibv_wr_opcode opcode)
{
	if (is_atomic(opcode))
		require(ATOMICS);
	if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		require(IMMEDIATES);
}

static int64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

struct wait wait_begin(int ms)
{
	return (struct wait){ .end_ms = now_ms() + ms };
}

bool wait_more(struct wait *wait)
{
	if (wait->rounds++ > SPIN_ROUNDS)
		usleep(50);
	return now_ms() <= wait->end_ms;
}

void sleep_ms(int ms)
{
	usleep(ms * 1000);
}

static int load_profile(void **state)
{
	profile_load(open_device(0));
	release_all();
	return 0;
}

static int end_test(void **state)
{
	release_all();
	return 0;
}

static struct CMUnitTest make_case(const struct test *test, size_t index)
{
	struct CMUnitTest unit = { .test_func = test->run, .teardown_func = end_test };
	char *name;

	if (test->rows) {
		unit.initial_state = (char *)test->rows + index * test->row_size;
		if (asprintf(&name, "%s: %s", test->name, *(const char **)unit.initial_state) < 0)
			abort();
	} else {
		name = strdup(test->name);
	}
	unit.name = name;
	return unit;
}

int run_suite(const struct test *tests, size_t count, const char *pattern)
{
	size_t total = 0;

	for (size_t i = 0; i < count; i++)
		total += tests[i].row_count;
	if (total == 0)
		return 1;

	struct CMUnitTest *units = calloc(total, sizeof(*units)), *next = units;

	for (size_t i = 0; i < count; i++)
		for (size_t row = 0; row < tests[i].row_count; row++)
			*next++ = make_case(&tests[i], row);

	/* A child must not inherit unwritten output. */
	setvbuf(stdout, NULL, _IOLBF, 0);
	if (pattern)
		cmocka_set_test_filter(pattern);

	int failed = _cmocka_run_group_tests(program_invocation_short_name, units, total,
					     load_profile, NULL);

	for (size_t i = 0; i < total; i++)
		free((char *)units[i].name);
	free(units);
	return failed != 0;
}
