/* For a parent that outlives all its descendants, and passes signals on. Failures give -1. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

struct vb_signal {
	int number;
	pid_t sender;
	bool from_kernel; /* as a terminal's are */
};

static inline int vb_adopt_orphans(void)
{
	return prctl(PR_SET_CHILD_SUBREAPER, 1);
}

static inline int vb_die_with_parent(void)
{
	return prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* A descriptor that is readable while one of these signals, which must be blocked, waits. */
static inline int vb_signal_queue_open(const sigset_t *signals)
{
	return signalfd(-1, signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

static inline bool vb_signal_queue_take(int queue, struct vb_signal *signal)
{
	struct signalfd_siginfo info;

	if (read(queue, &info, sizeof(info)) <= 0)
		return false;
	*signal = (struct vb_signal){ (int)info.ssi_signo, (pid_t)info.ssi_pid,
				      info.ssi_code == SI_KERNEL };
	return true;
}
