/* bench-scale JOB N: does one job at the size N, and prints what each unit of it cost. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "crowd.h"
#include "os/clock.h"

#define SMALL 8
#define LONG (64U << 10)
#define MIB ((size_t)1 << 20)
#define CALLS_AT_ONCE 32
#define SPAN (200 * VB_MILLISECOND)
#define POSTS_PER_CLOCK 256
#define MESH_ROUNDS 10

static size_t n;
static bool pins = true;
static uint64_t lap_start;

/* Returns the microseconds since the last call. */
static double lap(void)
{
	uint64_t start = lap_start;

	lap_start = vb_now();
	return (double)(lap_start - start) / VB_MICROSECOND;
}

static void print_lap_per(size_t units)
{
	printf("%g ", lap() / (double)units);
}

/* Visits each of the n once, out of order, since a prime divides no smaller n. */
static size_t scattered(size_t i)
{
	return i * 2654435761U % n;
}

/* Left alone, the scheduler may keep both sides on one core. The engine's thread stays free. */
static void take_core(int nth)
{
	cpu_set_t cores;

	must(!sched_getaffinity(0, sizeof(cores), &cores));
	nth %= CPU_COUNT(&cores);
	for (int core = 0; core < CPU_SETSIZE; core++)
		if (CPU_ISSET(core, &cores) && nth--)
			CPU_CLR(core, &cores);
	must(!pins || !sched_setaffinity(0, sizeof(cores), &cores));
}

struct child {
	pid_t pid;
	int socket;
	in_port_t port;
};

static void tell(int socket, in_port_t word)
{
	must(write(socket, &word, sizeof(word)) == sizeof(word));
}

static in_port_t hear(int socket)
{
	in_port_t word;

	must(read(socket, &word, sizeof(word)) == sizeof(word));
	return word;
}

/* The child listens, runs `body` and lives as long as we do. */
static struct child start(void (*body)(struct crowd *, int parent), size_t most, void *buffer,
			  size_t size)
{
	int sockets[2];

	must(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	pid_t pid = fork();

	must(pid >= 0);
	close(sockets[!!pid]);
	if (pid)
		return (struct child){ pid, sockets[0], hear(sockets[0]) };
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	struct crowd crowd = crowd_open(most, buffer, size);

	tell(sockets[1], rdma_get_src_port(crowd.listener));
	body(&crowd, sockets[1]);
	for (;;)
		pause();
}

/* Only the first connection has receives. */
static void echo(struct crowd *crowd, int parent)
{
	take_core(1);
	crowd_serve(crowd, hear(parent));
	for (int i = 0; i < DEPTH; i++)
		post_receive(crowd, 0, SMALL);
	tell(parent, 0);
	for (;;) {
		if (next_completion(crowd).opcode != IBV_WC_RECV)
			continue;
		post_receive(crowd, 0, SMALL);
		post(crowd, 0, IBV_WR_SEND, SMALL);
	}
}

/* Starts a lap just before the first call. */
static struct crowd connect_to_echo(size_t count, size_t size, pid_t *peer)
{
	void *buffer = map_buffer(size);
	struct child child = start(echo, count, buffer, size);
	struct crowd crowd = crowd_open(count, buffer, size);

	take_core(0);
	must(count <= UINT16_MAX);
	tell(child.socket, (uint16_t)count);
	lap();
	for (size_t called = 0; called < count; called++) {
		crowd_call(&crowd, child.port);
		/* The first must be the first at both ends. */
		crowd_serve(&crowd, called > CALLS_AT_ONCE ? called - CALLS_AT_ONCE : 1);
	}
	crowd_serve(&crowd, count);
	hear(child.socket);
	if (peer)
		*peer = child.pid;
	return crowd;
}

static void list_objects(void)
{
	char *command[] = { (char[]){ "verbena" }, (char[]){ "ls" }, NULL };
	posix_spawn_file_actions_t actions;
	int status;
	pid_t pid;

	must(!posix_spawn_file_actions_init(&actions));
	must(!posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0));
	must(!posix_spawnp(&pid, *command, &actions, NULL, command, environ));
	must(waitpid(pid, &status, 0) == pid && !status);
}

/* Connecting, listing, hearing of the peer's death, and destroying with the flushes unpolled. */
static void lifetime(void)
{
	pid_t peer;
	struct crowd crowd = connect_to_echo(n, SMALL, &peer);

	print_lap_per(n);
	list_objects();
	print_lap_per(n);
	for (size_t i = 0; i < n * DEPTH; i++)
		post_receive(&crowd, i / DEPTH, SMALL);
	lap();
	kill(peer, SIGKILL);
	for (size_t left = n; left;)
		left -= crowd_step(&crowd).event == RDMA_CM_EVENT_DISCONNECTED;
	print_lap_per(n);
	for (size_t i = 0; i < n; i++)
		hang_up(crowd.ids[scattered(i)]);
	print_lap_per(n);
}

static void end_one(struct crowd *crowd)
{
	struct rdma_cm_event event;

	do
		event = crowd_step(crowd);
	while (event.event != RDMA_CM_EVENT_DISCONNECTED);
	hang_up(event.id);
}

static void end_all(struct crowd *crowd, int parent)
{
	take_core(1);
	for (size_t i = 0; i < n; i++)
		end_one(crowd);
}

static void cycles(void)
{
	void *buffer = map_buffer(SMALL);
	struct child child = start(end_all, n, buffer, SMALL);
	struct crowd crowd = crowd_open(n, buffer, SMALL);

	take_core(0);
	lap();
	for (size_t i = 0; i < n; i++) {
		crowd_call(&crowd, child.port);
		crowd_serve(&crowd, i + 1);
		must(!rdma_disconnect(crowd.ids[i]));
		end_one(&crowd);
	}
	print_lap_per(n);
}

/* On the first connection. Any other's Write is posted again as it completes. */
static void time_round_trips(const struct crowd *crowd)
{
	size_t trips = 0;

	for (lap(); vb_now() - lap_start < SPAN; trips++) {
		post_receive(crowd, 0, SMALL);
		post(crowd, 0, IBV_WR_SEND, SMALL);
		for (int left = 2; left;) {
			size_t index = next_completion(crowd).wr_id;

			if (index)
				post(crowd, index, IBV_WR_RDMA_WRITE, MIB);
			else
				left--;
		}
	}
	print_lap_per(trips);
}

static void beside_idle(void)
{
	struct crowd crowd = connect_to_echo(n + 1, SMALL, NULL);
	size_t writes = 0;

	time_round_trips(&crowd);
	for (; writes % POSTS_PER_CLOCK || vb_now() - lap_start < SPAN; writes++) {
		if (writes >= DEPTH)
			next_completion(&crowd);
		post(&crowd, 0, IBV_WR_RDMA_WRITE, SMALL);
	}
	print_lap_per(writes);
}

static void unpinned(void)
{
	pins = false;
	beside_idle();
}

static void beside_bulk(void)
{
	struct crowd crowd = connect_to_echo(n + 1, MIB, NULL);

	for (size_t i = 0; i < n * DEPTH; i++)
		post(&crowd, 1 + i % n, IBV_WR_RDMA_WRITE, MIB);
	time_round_trips(&crowd);
}

static void beside_stalled(void)
{
	struct crowd crowd = connect_to_echo(n + 1, LONG, NULL);

	for (size_t i = 0; i < n * DEPTH; i++)
		post(&crowd, 1 + i % n, IBV_WR_SEND, LONG);
	time_round_trips(&crowd);
}

static void message(void)
{
	struct crowd crowd = connect_to_echo(1, n * MIB, NULL);

	post_receive(&crowd, 0, SMALL);
	lap();
	post(&crowd, 0, IBV_WR_RDMA_WRITE, (uint32_t)(n * MIB));
	post(&crowd, 0, IBV_WR_SEND, SMALL);
	while (next_completion(&crowd).opcode != IBV_WC_RECV)
		continue;
	print_lap_per(n);
}

static void regions(void)
{
	char *memory = memset(map_buffer(n * SMALL), 1, n * SMALL);
	struct crowd crowd = crowd_open(1, memory, SMALL);
	struct ibv_mr **all = calloc(n, sizeof(struct ibv_mr *));

	must(all);
	lap();
	for (size_t i = 0; i < n; i++)
		must(all[i] = ibv_reg_mr(crowd.mr->pd, memory + i * SMALL, SMALL,
					 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	print_lap_per(n);
	for (size_t i = 0; i < n; i++)
		must(!ibv_dereg_mr(all[scattered(i)]));
	print_lap_per(n);
	free(all);
}

static void meet(int parent)
{
	tell(parent, 0);
	hear(parent);
}

static void join_mesh(struct crowd *crowd, int parent)
{
	for (in_port_t port; (port = hear(parent));)
		crowd_call(crowd, port);
	crowd_serve(crowd, n - 1);
	for (size_t i = 0; i < crowd->count * MESH_ROUNDS; i++)
		post_receive(crowd, i % crowd->count, SMALL);
	meet(parent);
	for (size_t i = 0; i < crowd->count * MESH_ROUNDS; i++)
		post(crowd, i % crowd->count, IBV_WR_SEND, SMALL);
	for (size_t i = 0; i < crowd->count * MESH_ROUNDS * 2; i++)
		next_completion(crowd);
	meet(parent);
}

static void mesh(void)
{
	struct child *ranks = calloc(n, sizeof(*ranks));
	void *buffer = map_buffer(SMALL);
	size_t pairs = n * (n - 1) / 2;

	must(ranks);
	for (size_t i = 0; i < n; i++)
		ranks[i] = start(join_mesh, n, buffer, SMALL);
	lap();
	for (size_t i = 0; i < n; i++)
		for (size_t lower = 0; lower <= i; lower++)
			tell(ranks[i].socket, lower < i ? ranks[lower].port : 0);
	for (int exchanging = 0; exchanging <= 1; exchanging++) {
		for (size_t i = 0; i < n; i++)
			hear(ranks[i].socket);
		print_lap_per(exchanging ? pairs * 2 * MESH_ROUNDS : pairs);
		for (size_t i = 0; i < n; i++)
			tell(ranks[i].socket, 0);
	}
	free(ranks);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} jobs[] = { { "lifetime", lifetime },	    { "cycles", cycles },
		     { "idle", beside_idle },	    { "bulk", beside_bulk },
		     { "stalled", beside_stalled }, { "message", message },
		     { "regions", regions },	    { "mesh", mesh },
		     { "unpinned", unpinned } };

	for (size_t i = 0; argc == 3 && i < sizeof(jobs) / sizeof(*jobs); i++) {
		if (strcmp(argv[1], jobs[i].name) != 0)
			continue;
		n = strtoul(argv[2], NULL, 10);
		jobs[i].run();
		putchar('\n');
		return 0;
	}
	errx(2, "usage: bench-scale JOB N");
}
