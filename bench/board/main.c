/*
 * bench-board ring|tcp OPERATION [WORD]...: prints the microseconds that one message takes by the
 * verbs, then by the bare medium, then the ratio. The two take turns, and all three are medians.
 *
 * OPERATION is send, write, write_imm, read or atomic. The words are stream (otherwise a message is
 * a round trip), extended, events, and size=, offset=, sges=, qps=, threads= and set= with a
 * number.
 */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "board.h"
#include "os/clock.h"
#include "util/compiler.h"
#include "util/number.h"

#define TURNS 5
#define TURN (8 * VB_MILLISECOND)

struct shape shape = { .size = 8, .sges = 1, .qps = 1, .threads = 1 };
bool leads;
char *memory;

static uint64_t stride, place_mask;
static int control[2];

uint64_t place_of(uint64_t message)
{
	return (message & place_mask) * stride + shape.offset;
}

uint64_t memory_size(void)
{
	return (place_mask + 1) * stride;
}

void *map(uint64_t size, int sharing)
{
	void *start = mmap(NULL, size, PROT_READ | PROT_WRITE,
			   sharing | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	must(start != MAP_FAILED);
	return start;
}

static void read_word(const char *word)
{
	static const char *const operations[] = { [IBV_WR_SEND] = "send",
						  [IBV_WR_RDMA_WRITE] = "write",
						  [IBV_WR_RDMA_WRITE_WITH_IMM] = "write_imm",
						  [IBV_WR_RDMA_READ] = "read",
						  [IBV_WR_ATOMIC_FETCH_AND_ADD] = "atomic" };
	static const struct {
		const char *name;
		uint64_t *number;
		bool *flag;
	} words[] = { { "size=", &shape.size, NULL },	    { "offset=", &shape.offset, NULL },
		      { "sges=", &shape.sges, NULL },	    { "qps=", &shape.qps, NULL },
		      { "threads=", &shape.threads, NULL }, { "set=", &shape.set, NULL },
		      { "stream", NULL, &shape.stream },    { "events", NULL, &shape.events },
		      { "extended", NULL, &shape.extended } };

	for (size_t i = 0; i < vb_count_of(operations); i++) {
		if (operations[i] && !strcmp(word, operations[i])) {
			shape.opcode = i;
			return;
		}
	}
	for (size_t i = 0; i < vb_count_of(words); i++) {
		if (strncmp(word, words[i].name, strlen(words[i].name)) != 0)
			continue;
		if (words[i].flag)
			*words[i].flag = true;
		else
			*words[i].number = strtoull(word + strlen(words[i].name), NULL, 10);
		return;
	}
	errx(2, "unknown word: %s", word);
}

static void read_shape(char **words)
{
	while (*words)
		read_word(*words++);
	shape.qps = MAX(shape.qps, shape.threads);
	if (!shape.sges || shape.sges > MIN(MOST_SGES, shape.size) || !shape.threads ||
	    shape.threads > MOST_THREADS)
		errx(2, "sges= goes from 1 to %d and to size=, and threads= from 1 to %d",
		     MOST_SGES, MOST_THREADS);
	stride = roundup(shape.size + shape.offset, VB_CACHE_LINE);
	while (2 * memory_size() <= shape.set)
		place_mask = 2 * place_mask + 1;
}

/* Being woken tends to leave a process on its waker's core, for longer than a turn lasts. */
static void move_to_own_core(void)
{
	cpu_set_t allowed, one;
	int core = -1;

	must(!sched_getaffinity(0, sizeof(allowed), &allowed));
	for (int i = 0; i < CPU_SETSIZE; i++)
		if (CPU_ISSET(i, &allowed) && (core < 0 || leads))
			core = i;
	CPU_ZERO(&one);
	CPU_SET(core, &one);
	must(!sched_setaffinity(0, sizeof(one), &one) &&
	     !sched_setaffinity(0, sizeof(allowed), &allowed));
}

/* The leader gives the order, and waits until the other has carried it out. */
struct order {
	const struct carrier *carrier;
	uint64_t count;
};

static void follow(void)
{
	struct order order;

	while (read(control[0], &order, sizeof(order)) == sizeof(order)) {
		move_to_own_core();
		must(write(control[0], "", 1) == 1);
		order.carrier->carry(order.count);
		must(write(control[0], "", 1) == 1);
	}
}

static double lead(struct order order)
{
	char byte;

	must(write(control[1], &order, sizeof(order)) > 0 && read(control[1], &byte, 1) == 1);
	move_to_own_core();
	uint64_t start = vb_now();

	order.carrier->carry(order.count);
	must(read(control[1], &byte, 1) == 1);
	return (double)(vb_now() - start);
}

static struct order fill_a_turn(const struct carrier *carrier)
{
	struct order order = { carrier, shape.threads };

	/* Twice running, so that neither a first touch nor a lost time slice ends it early. */
	for (int filled = 0; filled < 2;) {
		filled = lead(order) < TURN ? 0 : filled + 1;
		order.count *= filled ? 1 : 2;
	}
	return order;
}

static void compare(const struct carrier *bare)
{
	const struct order orders[] = { fill_a_turn(&by_verbs), fill_a_turn(bare) };
	double times[2][TURNS], ratios[TURNS];

	for (int turn = 0; turn < TURNS; turn++) {
		for (int i = 0; i < 2; i++)
			times[i][turn] = lead(orders[i]) / VB_MICROSECOND / (double)orders[i].count;
		ratios[turn] = times[0][turn] / times[1][turn];
	}
	printf("%g %g %g\n", median(times[0], TURNS), median(times[1], TURNS),
	       median(ratios, TURNS));
}

int main(int argc, char **argv)
{
	struct sockaddr_in address;
	struct rdma_cm_id *listener = NULL;
	int status;

	if (argc < 3)
		errx(2, "usage: bench-board ring|tcp OPERATION [WORD]...");
	const struct carrier *bare = strcmp(argv[1], "ring") ? &by_tcp : &by_ring;

	read_shape(argv + 2);
	must(!socketpair(AF_UNIX, SOCK_STREAM, 0, control));
	by_verbs.prepare();
	bare->prepare();
	leads = split(&listener, &address);
	close(control[!leads]);
	memory = memset(map(memory_size(), MAP_PRIVATE), 1, memory_size());
	connect_verbs(listener, &address);
	if (!leads) {
		follow();
		return 0;
	}
	compare(bare);
	close(control[1]);
	must(wait(&status) > 0 && !status);
	return 0;
}
