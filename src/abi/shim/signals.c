/* Keeps the fault guard in front of handlers that the program sets later. */
#include <dlfcn.h>
#include <signal.h>

#include "os/guard.h"

typedef int sigaction_fn(int, const struct sigaction *, struct sigaction *);
typedef sighandler_t signal_fn(int, sighandler_t);

static sigaction_fn *next_sigaction;
static signal_fn *next_signal, *next_sysv_signal;

/* Done at load because handlers call these too, and dlsym is not safe in a handler. */
__attribute__((constructor, no_sanitize("address", "thread"))) static void find_next(void)
{
	if (next_sigaction)
		return;
	*(void **)&next_signal = dlsym(RTLD_NEXT, "signal");
	*(void **)&next_sysv_signal = dlsym(RTLD_NEXT, "__sysv_signal");
	*(void **)&next_sigaction = dlsym(RTLD_NEXT, "sigaction");
}

static sighandler_t set_guarded_handler(int number, sighandler_t handler, unsigned int flags)
{
	struct sigaction action = { .sa_handler = handler, .sa_flags = (int)flags }, old;

	vb_guard_set_action(number, &action, &old);
	return old.sa_handler;
}

VB_API __attribute__((no_sanitize("address", "thread"))) int
sigaction(int sig, const struct sigaction *restrict act, struct sigaction *restrict oact)
{
	if (vb_guard_holds(sig)) {
		vb_guard_set_action(sig, act, oact);
		return 0;
	}
	find_next();
	return next_sigaction(sig, act, oact);
}

VB_API sighandler_t signal(int sig, sighandler_t handler)
{
	if (vb_guard_holds(sig))
		return set_guarded_handler(sig, handler, SA_RESTART);
	find_next();
	return next_signal(sig, handler);
}

/* What `signal` means in a program compiled as strict ISO C. */
VB_API sighandler_t __sysv_signal(int sig, sighandler_t handler)
{
	if (vb_guard_holds(sig))
		return set_guarded_handler(sig, handler, SA_RESETHAND | SA_NODEFER);
	find_next();
	return next_sysv_signal(sig, handler);
}
