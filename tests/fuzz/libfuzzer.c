/* Hands a target to libFuzzer, for as much CPU time as FUZZ_SECONDS says. */
#include <signal.h>
#include <time.h>

#include "fuzz.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static const struct fuzz_target *target;

/* libFuzzer's own limit is on the wall clock, which a busy machine would eat up. */
static void stop_after(time_t seconds)
{
	struct sigevent stop = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1 };
	timer_t timer;

	check(!timer_create(CLOCK_PROCESS_CPUTIME_ID, &stop, &timer));
	check(!timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_sec = seconds }, NULL));
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	const char *seconds = getenv("FUZZ_SECONDS");

	target = fuzz_start();
	if (seconds)
		stop_after(strtol(seconds, NULL, 10));
	return 0;
}

static void restart_calls_after(int number)
{
	struct sigaction action;

	check(!sigaction(number, NULL, &action));
	action.sa_flags |= SA_RESTART;
	check(!sigaction(number, &action, NULL));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
	static bool begun;

	/* libFuzzer sets its handlers late, and they would fail a target's blocking calls. */
	if (!begun) {
		restart_calls_after(SIGALRM);
		restart_calls_after(SIGUSR1);
	}
	begun = true;
	target->run(&(struct input){ bytes, size });
	return 0;
}
