/* Refuses a file that is no link driver before the program starts. */
#include "cli/cli.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/config.h"
#include "drivers/link/load.h"

/* Loading runs the driver's code, whose threads and descriptors must not reach the program. */
static void try_in_child(const struct vb_device_config *device)
{
	char why[VB_LINK_REFUSAL_MAX] = "";
	struct vb_link table;
	int ends[2], status = 0;
	pid_t child = pipe(ends) ? -1 : fork();

	if (child < 0)
		vb_die(VB_EXIT_FAILURE, "cannot try %s: %s", device->driver, strerror(errno));
	if (!child) {
		/* `verbena env` prints for a shell to obey. */
		dup2(STDERR_FILENO, STDOUT_FILENO);
		/* A file that is cut short faults, which a sanitizer would turn into an exit. */
		(void)signal(SIGBUS, SIG_DFL);
		(void)signal(SIGSEGV, SIG_DFL);
		vb_link_load(device->driver, &table, why);
		_exit(write(ends[1], why, strlen(why) + 1) < 0);
	}
	close(ends[1]);
	if (read(ends[0], why, sizeof(why) - 1) < 0)
		*why = '\0';
	close(ends[0]);
	waitpid(child, &status, 0);
	if (WIFSIGNALED(status))
		(void)snprintf(why, sizeof(why), "crashes as it is loaded: %s",
			       strsignal(WTERMSIG(status)));
	if (*why)
		vb_die(VB_EXIT_USAGE, "%s: %s %s", device->name, device->driver, why);
}

void vb_try_link_drivers(void)
{
	const struct vb_config *config = vb_options_in_force();

	for (unsigned int i = 0; i < config->device_count; i++)
		if (config->devices[i].kind == VB_DEVICE_LINK)
			try_in_child(&config->devices[i]);
}
