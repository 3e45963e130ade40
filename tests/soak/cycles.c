/*
 * SIZE cycles of connecting, transferring and disconnecting, with no failure and no growth. In
 * containers there are a tenth as many.
 */
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>

#include "workers.h"

#define CORES 2
#define WARM_UP 4

static const struct way {
	const char *name;
	bool by_hand, contained;
} ways[] = {
	{ "through rdma_cm" },
	{ "by hand, opening the device each time", .by_hand = true },
	{ "in containers, through rdma_cm", .contained = true },
	{ "in containers, by hand", .by_hand = true, .contained = true },
};

static void spin(struct peer *test, const void *unused)
{
	for (;;)
		continue;
}

/* Confines this process and its children to two cores, and keeps those busy. */
static void occupy_cores(void)
{
	cpu_set_t cores;

	assert_ok(sched_getaffinity(0, sizeof(cores), &cores));
	for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > CORES; core--)
		CPU_CLR(core, &cores);
	assert_ok(sched_setaffinity(0, sizeof(cores), &cores));
	for (int i = 0; i < CORES; i++)
		peer_fork(spin, NULL);
}

/* The devices that use the network keep it. The other is reached only through its folder. */
static void move_into_container(void)
{
	assert_ok(unshare(CLONE_NEWNS | CLONE_NEWIPC | (has(LIDS) ? CLONE_NEWNET : 0)));
	assert_ok(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	assert_ok(mount("proc", "/proc", "proc", 0, NULL));
}

/* Each is process 1 in a namespace of its own. */
static struct peer *start_contained(void)
{
	int own = open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);

	/* Only a process that may come back to its own namespace can make more than one. */
	if (SANITIZED || setns(own, CLONE_NEWPID) || unshare(CLONE_NEWPID)) {
		close(own);
		skip();
	}
	struct peer *worker = worker_start(move_into_container);

	assert_ok(setns(own, CLONE_NEWPID));
	close(own);
	return worker;
}

/* The two take turns to be the server. */
static void repeat(struct conversation *conversation, struct peer *workers[2], bool by_hand,
		   unsigned int first, unsigned int end)
{
	for (unsigned int cycle = first; cycle < end; cycle++) {
		conversation_reset(conversation, cycle, by_hand);
		hold(conversation, workers[cycle % 2], workers[!(cycle % 2)]);
	}
}

static void cycles_succeed_and_leave_nothing(void **state)
{
	const struct way *way = *state;

	if (way->by_hand)
		require(MANUAL_CONNECT);
	if (way->contained && has(LIDS) && !fabric_folder())
		skip();

	struct conversation *conversation = conversation_new();
	unsigned long cycles = way->contained ? soak_size / 10 : soak_size;
	struct peer *workers[2];
	struct census before[2];

	for (int i = 0; i < 2; i++)
		workers[i] = way->contained ? start_contained() : worker_start(NULL);
	occupy_cores();
	repeat(conversation, workers, way->by_hand, 0, WARM_UP);
	for (int i = 0; i < 2; i++)
		before[i] = worker_census(workers[i]);
	repeat(conversation, workers, way->by_hand, WARM_UP, WARM_UP + cycles);
	for (int i = 0; i < 2; i++)
		print_growth(i ? "second" : "first", before[i],
			     assert_no_growth(workers[i], before[i]));
	for (int i = 0; i < 2; i++)
		worker_dismiss(workers[i]);
	assert_fabric_is_empty();
}

RUN_SOAK(TABLE(cycles_succeed_and_leave_nothing, ways))
