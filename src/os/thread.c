#include "os/thread.h"

#include <errno.h>
#include <limits.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/process.h"

/* A short time slice lets a thread that wakes displace one that spins (Linux 6.12). */
void vb_thread_take_short_turns(bool short_turns)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime, deadline, period;
	} attr = { .size = sizeof(attr) };

	if (syscall(SYS_sched_getattr, 0, &attr, sizeof(attr), 0) || attr.policy != SCHED_OTHER)
		return;
	attr.runtime = short_turns ? 100 * VB_MICROSECOND : 0;
	syscall(SYS_sched_setattr, 0, &attr, 0);
}

void vb_thread_ask_for_prompt_wakeups(void)
{
	prctl(PR_SET_TIMERSLACK, 5 * VB_MICROSECOND);
	vb_thread_take_short_turns(true);
}

int vb_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
	sigset_t before;

	vb_signals_hold(&before);
	int error = pthread_create(thread, NULL, run, argument);

	vb_signals_release(&before, false);
	if (!error)
		pthread_setname_np(*thread, name);
	/* To the callers of verbs, EAGAIN would mean that nothing is wrong. */
	return error == EAGAIN ? -ENOMEM : -error;
}

int vb_thread_core(void)
{
	return sched_getcpu();
}

static int runnable_threads(void)
{
	FILE *file = fopen("/proc/loadavg", "re");
	char text[64];
	const char *slash = file && fgets(text, sizeof(text), file) ? strchr(text, '/') : NULL;

	if (file)
		(void)fclose(file);
	const char *space = slash ? memrchr(text, ' ', (size_t)(slash - text)) : NULL;

	return space ? (int)strtol(space, NULL, 10) : INT_MAX;
}

/* In a virtual machine, Linux wakes a thread beside its waker rather than on a halted core. */
bool vb_thread_leave_shared_core(void)
{
	cpu_set_t allowed, others;

	if (sched_getaffinity(0, sizeof(allowed), &allowed) || CPU_COUNT(&allowed) < 2 ||
	    runnable_threads() > get_nprocs())
		return false;
	others = allowed;
	CPU_CLR(sched_getcpu(), &others);
	return !sched_setaffinity(0, sizeof(others), &others) &&
	       !sched_setaffinity(0, sizeof(allowed), &allowed);
}

void vb_thread_nap(uint64_t duration)
{
	struct timespec span = vb_timespec(duration);

	syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &span, NULL);
}

bool vb_threads_can_fence(void)
{
	/* Valgrind runs one thread at a time, so there is nothing to gain. */
	return !vb_under_valgrind() &&
	       !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
}

void vb_threads_fence(void)
{
	/* Should a later seccomp filter forbid it, a running thread's stores drain during the nap.
	 */
	if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0))
		vb_thread_nap(VB_MILLISECOND);
}

void vb_signals_hold(sigset_t *before)
{
	sigset_t held;

	/* A fault whose signal is blocked kills the process; see guard.h. */
	sigfillset(&held);
	sigdelset(&held, SIGSEGV);
	sigdelset(&held, SIGBUS);
	pthread_sigmask(SIG_BLOCK, &held, before);
}

static bool interrupts(int number)
{
	struct sigaction action;

	return !sigaction(number, NULL, &action) && action.sa_handler != SIG_DFL &&
	       action.sa_handler != SIG_IGN && !(action.sa_flags & SA_RESTART);
}

bool vb_signals_release(const sigset_t *before, bool would_block)
{
	bool interrupted = false;
	sigset_t pending;

	sigemptyset(&pending);
	if (would_block && !sigpending(&pending))
		for (int number = 1; number < NSIG && !interrupted; number++)
			interrupted = sigismember(&pending, number) == 1 &&
				      !sigismember(before, number) && interrupts(number);
	pthread_sigmask(SIG_SETMASK, before, NULL);
	return interrupted;
}
