/* An MPI job that checks its data: messages of every protocol's size, collectives and windows. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST (1 << 20) /* ints */
#define ADDITIONS 20

static int rank, ranks;
static int sent[LONGEST], received[LONGEST];

static void require(int holds, const char *what)
{
	if (holds)
		return;
	(void)fprintf(stderr, "rank %d: wrong data in %s\n", rank, what);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static int pattern(int owner, int count, int at)
{
	return owner * 1000003 + count + at * 7;
}

static void fill(int count)
{
	for (int at = 0; at < count; at++)
		sent[at] = pattern(rank, count, at);
}

static void exchange(int count, int distance)
{
	int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;

	fill(count);
	MPI_Sendrecv(sent, count, MPI_INT, to, 0, received, count, MPI_INT, from, 0, MPI_COMM_WORLD,
		     MPI_STATUS_IGNORE);
	for (int at = 0; at < count; at++)
		require(received[at] == pattern(from, count, at), "a message");
}

static void collect(int each)
{
	fill(each * ranks);
	MPI_Alltoall(sent, each, MPI_INT, received, each, MPI_INT, MPI_COMM_WORLD);
	for (int at = 0; at < each * ranks; at++)
		require(received[at] == pattern(at / each, each * ranks, rank * each + at % each),
			"all-to-all");

	MPI_Allreduce(sent, received, each, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
	for (int at = 0; at < each; at++)
		require(received[at] == pattern(ranks - 1, each * ranks, at), "a reduction");
}

/* Each rank writes its neighbour's window and reads it back, and all add to the first word. */
static void use_windows(int count)
{
	int next = (rank + 1) % ranks, one = 1, before, *memory;
	MPI_Win window;

	MPI_Win_allocate((count + 1) * (MPI_Aint)sizeof(int), sizeof(int), MPI_INFO_NULL,
			 MPI_COMM_WORLD, &memory, &window);
	memory[0] = 0;
	fill(count);
	MPI_Win_fence(0, window);
	MPI_Put(sent, count, MPI_INT, next, 1, count, MPI_INT, window);
	MPI_Win_fence(0, window);
	MPI_Get(received, count, MPI_INT, next, 1, count, MPI_INT, window);
	for (int i = 0; i < ADDITIONS; i++)
		MPI_Fetch_and_op(&one, &before, MPI_INT, 0, 0, MPI_SUM, window);
	MPI_Win_fence(0, window);
	for (int at = 0; at < count; at++)
		require(received[at] == sent[at], "a window");
	require(memory[0] == (rank ? 0 : ADDITIONS * ranks), "a counter");
	MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
	char host[MPI_MAX_PROCESSOR_NAME];
	int length;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int count = 1; count <= LONGEST; count *= 4)
		for (int distance = 1; distance < ranks; distance++)
			exchange(count, distance);
	collect(3);
	collect(50000);
	use_windows(50000);
	MPI_Get_processor_name(host, &length);
	printf("rank %d of %d on %s is right\n", rank, ranks, host);
	return MPI_Finalize();
}
