/* SIZE is the number of send requests. See walk/walk.h. */
#include "walk/walk.h"

#define THREADS 4

struct world world;

static struct link links[LINKS];
static _Thread_local const struct link *visited;

static void describe(const struct side *side)
{
	fprintf(stderr,
		"  QP %#x: state %d, events %#x; sends %u of %u, messages %u of %u, receives %u of "
		"%u%s%s%s\n",
		side->end.self.qpn, side->end.qp ? (int)qp_state(&side->end) : -1, side->events,
		side->completed, side->posted, side->messages_arrived, side->messages_sent,
		side->receives_completed, side->receives_posted,
		side->shares_receives ? ", SRQ" : "", side->extended ? ", extended" : "",
		side->doomed ? ", doomed" : "");
}

void walk_fail(const char *file, int line, const char *claim)
{
	fprintf(stderr, "%s:%d: not true after %lu requests: %s\n", file, line, world.operations,
		claim);
	if (visited) {
		fprintf(stderr, "link %td, of QP type %d%s\n", visited - links, visited->type,
			visited->breaking ? ", is being broken" : "");
		describe(&visited->sides[0]);
		describe(&visited->sides[1]);
	}
	abort();
}

static void *wander(void *stream)
{
	struct dice dice = dice_for((uintptr_t)stream);

	while (world.operations < soak_size) {
		struct link *link = &links[roll(&dice, LINKS)];

		if (pthread_mutex_trylock(&link->lock))
			continue;
		visited = link;
		for (uint32_t steps = roll_scale(&dice, 16); steps; steps--)
			link_step(link);
		pthread_mutex_unlock(&link->lock);
	}
	return NULL;
}

static void world_open(struct ibv_context *context)
{
	struct dice dice = dice_for(LINKS);

	world.context = context;
	world.pd = ibv_alloc_pd(context);
	check(world.pd);
	set_nonblocking(context->async_fd);
	for (size_t i = 0; i < sizeof(world.noise); i++)
		world.noise[i] = roll(&dice, 256);
	for (size_t i = 0; i < COUNT(world.queues); i++)
		queue_open(&world.queues[i], i, NULL);
	shared_receives_open();
	for (unsigned int i = 0; i < LINKS; i++)
		link_init(&links[i], i);
}

static void world_close(void)
{
	for (unsigned int i = 0; i < LINKS; i++) {
		visited = &links[i];
		link_finish(&links[i]);
		link_free(&links[i]);
	}
	visited = NULL;
	shared_receives_close();
	for (size_t i = 0; i < COUNT(world.queues); i++)
		queue_close(&world.queues[i]);
	check(!ibv_dealloc_pd(world.pd));
}

static void every_request_completes_once_in_order_with_the_right_bytes(void **state)
{
	const unsigned int everywhere = BIT(IBV_WR_SEND) | BIT(IBV_WR_RDMA_WRITE) |
					BIT(IBV_WR_RDMA_READ) | BIT(IBV_WR_ATOMIC_CMP_AND_SWP) |
					BIT(IBV_WR_ATOMIC_FETCH_AND_ADD) | BIT(IBV_WR_BIND_MW);
	pthread_t threads[THREADS];

	require(MARKERS_FLUSH);

	struct ibv_context **contexts = rdma_get_devices(NULL);

	/* The harness's own assertions, in other threads. */
	setenv("CMOCKA_TEST_ABORT", "1", true);
	world_open(contexts[0]);
	for (uintptr_t i = 0; i < THREADS; i++)
		assert_ok(pthread_create(&threads[i], NULL, wander, (void *)(LINKS + 1 + i)));
	for (size_t i = 0; i < THREADS; i++)
		assert_ok(pthread_join(threads[i], NULL));
	world_close();
	rdma_free_devices(contexts);
	printf("%lu requests on %lu connections, %lu of them broken; %lu of %lu unreliable messages "
	       "lost\n",
	       world.operations, world.connections, world.faults, world.lost, world.unreliable);
	assert_int_equal(world.opcodes & everywhere, everywhere);
	assert_true(world.lost <= world.unreliable / 10);
}

RUN_SOAK(TEST(every_request_completes_once_in_order_with_the_right_bytes))
