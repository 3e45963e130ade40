/* mpi_pair BYTES ROUNDS WINDOW: prints the microseconds that a message takes between two ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW_MAX 64

static char buffer[1 << 20];

/* A window of messages one way, then an answer, which is as long only if the window is one. */
static void run(int rank, int bytes, int rounds, int window)
{
	MPI_Request requests[WINDOW_MAX];
	int answer = window == 1 ? bytes : 0;

	while (rounds--) {
		for (int i = 0; i < window; i++) {
			if (rank)
				MPI_Irecv(buffer, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD,
					  &requests[i]);
			else
				MPI_Isend(buffer, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD,
					  &requests[i]);
		}
		// NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it cannot follow the loop
		MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
		if (rank)
			MPI_Send(buffer, answer, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(buffer, answer, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	}
}

int main(int argc, char **argv)
{
	int numbers[3] = { 0 }, rank;

	for (int i = 1; i < argc && i <= 3; i++)
		numbers[i - 1] = (int)strtol(argv[i], NULL, 10);
	int bytes = numbers[0], rounds = numbers[1], window = numbers[2];

	if ((size_t)bytes > sizeof(buffer) || rounds < 1 || window < 1 || window > WINDOW_MAX)
		return 2;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	memset(buffer, 1, sizeof(buffer));
	run(rank, bytes, rounds / 10 + 1, window);
	double start = MPI_Wtime();

	run(rank, bytes, rounds, window);
	if (!rank)
		printf("%f\n", (MPI_Wtime() - start) * 1e6 / rounds / (window == 1 ? 2 : window));
	return MPI_Finalize();
}
