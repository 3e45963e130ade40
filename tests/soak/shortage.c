/*
 * One side of a conversation runs short of something, at each point in turn. It must get a clean
 * error or wait for relief, and work afterwards. SIZE in a thousand points are tried.
 */
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "workers.h"

/* After this long the shortage ends, since a peer may be waiting for it to. */
#define RELIEF_MS 60
#define MEMORY_UNIT (256 * KIB)
#define NO_LIMIT RLIMIT_NLIMITS

/* Shared with the test, which can end the shortage. */
static struct plight {
	atomic_bool begun, felt;
	atomic_long allocations_left, refusals_left;
} * plight;
static bool is_starved;

#if !SANITIZED
static bool refuses(void)
{
	if (!is_starved || plight->allocations_left-- > 0 || plight->refusals_left-- <= 0)
		return false;
	plight->felt = true;
	errno = ENOMEM;
	return true;
}

#define ALLOCATOR(name, libc_name, parameters, arguments)                                          \
	void *own_##name parameters __asm__(libc_name);                                            \
	__attribute__((visibility("default"))) void *name parameters                               \
	{                                                                                          \
		return refuses() ? NULL : own_##name arguments;                                    \
	}

ALLOCATOR(malloc, "__libc_malloc", (size_t size), (size))
ALLOCATOR(calloc, "__libc_calloc", (size_t count, size_t size), (count, size))
ALLOCATOR(realloc, "__libc_realloc", (void *old, size_t size), (old, size))
ALLOCATOR(aligned_alloc, "__libc_memalign", (size_t alignment, size_t size), (alignment, size))
#endif

static void refuse_allocations(unsigned int after, long count)
{
	plight->allocations_left = after;
	plight->refusals_left = count;
	is_starved = true;
	plight->begun = true;
}

static void refuse_one_allocation(unsigned int after)
{
	refuse_allocations(after, 1);
}

static void refuse_all_allocations(unsigned int after)
{
	refuse_allocations(after, LONG_MAX);
}

static void limit(int resource, rlim_t most)
{
	struct rlimit limits;

	assert_ok(getrlimit(resource, &limits));
	limits.rlim_cur = most;
	assert_ok(setrlimit(resource, &limits));
	plight->begun = true;
}

static void limit_descriptors(unsigned int spare)
{
	int fd = 0;

	while (fcntl(fd, F_GETFD) >= 0 || spare--)
		fd++;
	limit(RLIMIT_NOFILE, fd);
}

static void limit_address_space(unsigned int spare)
{
	FILE *usage = fopen("/proc/self/statm", "r");
	char pages[32];

	assert_non_null(usage);
	assert_non_null(fgets(pages, sizeof(pages), usage));
	fclose(usage);
	limit(RLIMIT_AS, strtoul(pages, NULL, 10) * PAGE + spare * MEMORY_UNIT);
}

static void limit_file_size(unsigned int units)
{
	/* Or a message would raise SIGXFSZ, as any write to a long log file would. */
	assert_non_null(freopen("/dev/null", "w", stderr));
	limit(RLIMIT_FSIZE, units * MEMORY_UNIT);
}

static const struct shortage {
	const char *name;
	void (*impose)(unsigned int level);
	int resource, error;
	unsigned int levels;
	enum step last_start;
	struct {
		enum step start;
		unsigned int level;
	} always; /* tried whatever the size, because it has gone wrong before */
	bool suits_sanitizers;
} shortages[] = {
	{ "descriptors",
	  limit_descriptors,
	  RLIMIT_NOFILE,
	  EMFILE,
	  24,
	  DESTROYING,
	  { OPENING, 4 },
	  true },
	{ "address space", limit_address_space, RLIMIT_AS, ENOMEM, 96, CONNECTING },
	{ "file size", limit_file_size, RLIMIT_FSIZE, EFBIG, 8, CONNECTING, { OPENING }, true },
	{ "one allocation", refuse_one_allocation, NO_LIMIT, ENOMEM, 120, OPENING },
	{ "all allocations",
	  refuse_all_allocations,
	  NO_LIMIT,
	  ENOMEM,
	  120,
	  OPENING,
	  { DISCONNECTING } },
};

struct sweep {
	const struct shortage *shortage;
	struct conversation *conversation;
	struct peer *healthy;
	struct dice dice;
	enum role role; /* of the side that runs short */
	bool by_hand;
	struct census usual; /* of a process that never did */
	unsigned int number, tried, failed, waited;
};

static void relieve(const struct shortage *shortage, struct peer *worker)
{
	struct rlimit ours;

	plight->refusals_left = 0;
	if (shortage->resource == NO_LIMIT)
		return;
	assert_ok(getrlimit(shortage->resource, &ours));
	assert_ok(prlimit(worker->pid, shortage->resource, &ours, NULL));
}

static void hold_with(struct sweep *sweep, struct peer *worker)
{
	conversation_reset(sweep->conversation, sweep->number++, sweep->by_hand);
	if (sweep->role == CLIENT)
		hold(sweep->conversation, worker, sweep->healthy);
	else
		hold(sweep->conversation, sweep->healthy, worker);
}

/* Returns whether the shortage made any difference. */
static bool try_point(struct sweep *sweep, enum step start, unsigned int level)
{
	const struct shortage *shortage = sweep->shortage;
	struct conversation *conversation = sweep->conversation;
	struct side *side = &conversation->sides[sweep->role];
	struct peer *worker = worker_start(NULL);

	memset(plight, 0, sizeof(*plight));
	conversation_reset(conversation, sweep->number++, sweep->by_hand);
	side->trap = shortage->impose;
	side->trap_step = start;
	side->trap_argument = level;
	worker_begin(sweep->healthy, conversation, !sweep->role);
	worker_begin(worker, conversation, sweep->role);
	await(plight->begun);

	bool waited = !readable(worker->socket, RELIEF_MS);

	relieve(shortage, worker);
	worker_await(worker);
	worker_await(sweep->healthy);
	if (side->error && side->error != shortage->error)
		fail_msg("from step %d at level %u, %s gave errno %d", start, level, side->failure,
			 side->error);

	bool failed = *side->failure;

	sweep->tried++;
	sweep->failed += failed;
	sweep->waited += waited && !failed;
	hold_with(sweep, worker);
	assert_no_growth(worker, sweep->usual);
	worker_dismiss(worker);
	return plight->felt || failed || waited;
}

static void sweep_one_side(struct sweep *sweep)
{
	struct peer *worker = worker_start(NULL);

	hold_with(sweep, worker);
	sweep->usual = worker_census(worker);
	worker_dismiss(worker);
	try_point(sweep, sweep->shortage->always.start, sweep->shortage->always.level);
	for (enum step start = OPENING; start <= sweep->shortage->last_start; start++)
		for (unsigned int level = 0; level < sweep->shortage->levels; level++)
			if (roll(&sweep->dice, 1000) < soak_size && !try_point(sweep, start, level))
				break;
}

static void unmap_plight(void *unused)
{
	munmap(plight, sizeof(*plight));
}

static void stack_survives_a_shortage_of(void **state)
{
	struct sweep sweep = { .shortage = *state };

	if (SANITIZED && !sweep.shortage->suits_sanitizers)
		skip();
	sweep.dice = dice_for(UINT64_MAX - (sweep.shortage - shortages));
	plight = mmap(NULL, sizeof(*plight), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	assert_ptr_not_equal(plight, MAP_FAILED);
	defer(unmap_plight, plight);
	sweep.conversation = conversation_new();
	for (int by_hand = 0; by_hand <= has(MANUAL_CONNECT); by_hand++) {
		sweep.by_hand = by_hand;
		sweep.healthy = worker_start(NULL);
		/* By hand, the two sides are alike. */
		for (sweep.role = by_hand; sweep.role <= SERVER; sweep.role++)
			sweep_one_side(&sweep);
		worker_dismiss(sweep.healthy);
	}
	printf("%u points: %u errors, %u waits for relief\n", sweep.tried, sweep.failed,
	       sweep.waited);
	assert_fabric_is_empty();
}

RUN_SOAK(TABLE(stack_survives_a_shortage_of, shortages))
