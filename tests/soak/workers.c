#include "workers.h"

#include <dirent.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

/* For tables that have grown once. One block a cycle far exceeds it in a long run.
 */
#define SPARE_BYTES (16 * (long)KIB)
#define SPARE_MAPPINGS 4
/* A driver may keep two buffers for the next connection. They are counted apart from the heap. */
#define SPARE_LARGE_BLOCKS 2
#define LARGE_BLOCK (256 * KIB)

struct order {
	enum {
		CONVERSE,
		COUNT_UP,
		LEAVE
	} kind;
	struct conversation *conversation;
	enum role role;
};

static void unmap_conversation(void *conversation)
{
	munmap(conversation, sizeof(struct conversation));
}

struct conversation *conversation_new(void)
{
	void *shared = mmap(NULL, sizeof(struct conversation), PROT_READ | PROT_WRITE,
			    MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	assert_ptr_not_equal(shared, MAP_FAILED);
	defer(unmap_conversation, shared);
	return shared;
}

void conversation_reset(struct conversation *conversation, unsigned int number, bool by_hand)
{
	conversation->number = number;
	conversation->by_hand = by_hand;
	memset(conversation->sides, 0, sizeof(conversation->sides));
}

void assert_succeeded(const struct conversation *conversation)
{
	const struct side *client = &conversation->sides[CLIENT];
	const struct side *server = &conversation->sides[SERVER];

	if (*client->failure || *server->failure)
		fail_msg("conversation %u failed. Client: %s (errno %d). Server: %s (errno %d)",
			 conversation->number, client->failure, client->error, server->failure,
			 server->error);
}

/* A thread that cannot have an arena of its own would take a mapping for each block. */
__attribute__((constructor)) static void steady_the_allocator(void)
{
	mallopt(M_ARENA_MAX, 1);
	mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK);
}

static long count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	long count = 0;

	assert_non_null(maps);
	for (int c; (c = getc_unlocked(maps)) != EOF;)
		count += c == '\n';
	fclose(maps);
	return count;
}

static long weigh_memory_files(void)
{
	DIR *fds = opendir("/proc/self/fd");
	long bytes = 0;

	assert_non_null(fds);
	for (struct dirent *entry; (entry = readdir(fds));) {
		char target[sizeof("/memfd:")] = "";
		struct stat status;

		if (readlinkat(dirfd(fds), entry->d_name, target, sizeof(target) - 1) > 0 &&
		    !strcmp(target, "/memfd:") && !fstatat(dirfd(fds), entry->d_name, &status, 0))
			bytes += status.st_blocks * 512;
	}
	closedir(fds);
	return bytes;
}

static struct census take_census(void)
{
	struct census census = { .descriptors = count_descriptors(),
				 .threads = count_threads(),
				 .memory_files = weigh_memory_files() };

	/* A sanitizer has an allocator of its own, which holds on to what is freed. */
	if (!SANITIZED) {
		struct mallinfo2 heap = mallinfo2();

		census.heap = (long)heap.uordblks;
		census.large_blocks = (long)heap.hblks;
		census.mappings = count_mappings();
	}
	return census;
}

static void obey(struct peer *test, const void *arg)
{
	void (*const *settle)(void) = arg;
	struct order order;

	if (*settle)
		(*settle)();
	while (recv(test->socket, &order, sizeof(order), MSG_WAITALL) == sizeof(order)) {
		struct census census = { 0 };

		if (order.kind == LEAVE)
			exit(0);
		if (order.kind == CONVERSE)
			converse(order.conversation, order.role);
		else
			census = take_census();
		tell(test, &census, sizeof(census));
	}
}

struct peer *worker_start(void (*settle)(void))
{
	return peer_fork(obey, &settle);
}

static void command(struct peer *worker, struct order order)
{
	tell(worker, &order, sizeof(order));
}

void worker_begin(struct peer *worker, struct conversation *conversation, enum role role)
{
	command(worker, (struct order){ CONVERSE, conversation, role });
}

void worker_await(struct peer *worker)
{
	struct census unused;

	hear(worker, &unused, sizeof(unused));
}

void worker_dismiss(struct peer *worker)
{
	command(worker, (struct order){ LEAVE });
	peer_join(worker);
	release_now(worker);
}

void hold(struct conversation *conversation, struct peer *client, struct peer *server)
{
	worker_begin(server, conversation, SERVER);
	worker_begin(client, conversation, CLIENT);
	worker_await(server);
	worker_await(client);
	assert_succeeded(conversation);
}

struct census worker_census(struct peer *worker)
{
	struct census census;

	command(worker, (struct order){ COUNT_UP });
	hear(worker, &census, sizeof(census));
	return census;
}

static bool has_grown(struct census before, struct census now)
{
	return now.descriptors > before.descriptors || now.threads > before.threads ||
	       now.mappings > before.mappings + SPARE_MAPPINGS ||
	       now.large_blocks > before.large_blocks + SPARE_LARGE_BLOCKS ||
	       now.heap > before.heap + SPARE_BYTES ||
	       now.memory_files > before.memory_files + SPARE_BYTES;
}

struct census assert_no_growth(struct peer *worker, struct census before)
{
	struct wait wait = wait_begin(DEADLINE_MS);
	struct census now;

	while (has_grown(before, now = worker_census(worker))) {
		sleep_ms(1);
		if (!wait_more(&wait)) {
			print_growth("a worker", before, now);
			fail_msg("it has grown");
		}
	}
	return now;
}

void print_growth(const char *who, struct census before, struct census after)
{
	printf("%s: descriptors %ld to %ld, threads %ld to %ld, mappings %ld to %ld, "
	       "large blocks %ld to %ld, heap %ld to %ld, memory files %ld to %ld\n",
	       who, before.descriptors, after.descriptors, before.threads, after.threads,
	       before.mappings, after.mappings, before.large_blocks, after.large_blocks,
	       before.heap, after.heap, before.memory_files, after.memory_files);
}

const char *fabric_folder(void)
{
	const char *fabric = getenv("VERBENA_FABRIC");

	return fabric && strchr(fabric, '/') ? fabric : NULL;
}

void assert_fabric_is_empty(void)
{
	if (fabric_folder())
		assert_int_equal(count_entries(fabric_folder()), 0);
}
