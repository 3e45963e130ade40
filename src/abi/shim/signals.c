/* Keeps the fault guard in front of handlers that the program sets later. */
#include <signal.h>

#include "abi/shim/next.h"
#include "os/guard.h"

VB_DEFINE_NEXT(sigaction);
VB_DEFINE_NEXT(signal);
VB_DEFINE_NEXT(__sysv_signal);

static sighandler_t set_guarded_handler(int number, sighandler_t handler, unsigned int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = (int)flags }, old;

	vb_guard_set_action(number, &action, &old);
	return old.sa_handler;
}

VB_API VB_UNCHECKED int sigaction(int sig, const struct sigaction *restrict act,
				  struct sigaction *restrict oact)
{
	if (vb_guard_holds(sig)) {
		vb_guard_set_action(sig, act, oact);
		return 0;
	}
	return next_sigaction()(sig, act, oact);
}

VB_API sighandler_t signal(int sig, sighandler_t handler)
{
	if (vb_guard_holds(sig))
		return set_guarded_handler(sig, handler, SA_RESTART);
	return next_signal()(sig, handler);
}

/* What `signal` means in a program compiled as strict ISO C. */
VB_API sighandler_t __sysv_signal(int sig, sighandler_t handler)
{
	if (vb_guard_holds(sig))
		return set_guarded_handler(sig, handler, SA_RESETHAND | SA_NODEFER);
	return next___sysv_signal()(sig, handler);
}
