/* The way from `verbena run --check` to the supervisor in check/. */
#include "cli/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/config.h"

bool vb_is_checking(void)
{
	static struct vb_config config;
	char why[VB_REASON_MAX];

	return vb_config_load(&config, why, sizeof(why)) && config.check;
}

void vb_supervise(char **command)
{
	const char *supervisor = getenv(VB_SUPERVISOR_VARIABLE);
	size_t count = 0;

	if (!vb_is_checking() || (supervisor && strchr(supervisor, ' ')))
		return;
	while (command[count])
		count++;

	char **words = calloc(count + 3, sizeof(*words));

	if (!words)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	words[0] = vb_format("%s/verbena-check", vb_library_folder());
	words[1] = realpath("/proc/self/exe", NULL);
	memcpy(words + 2, command, count * sizeof(*words));
	execv(words[0], words);
	vb_die(VB_EXIT_FAILURE, "cannot run %s: %s", words[0], strerror(errno));
}
