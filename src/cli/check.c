/* The way from `verbena run` to the supervisor in check/. */
#include "cli/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/config.h"
#include "os/program.h"

static const struct vb_config *options(void)
{
	static struct vb_config config;
	char why[VB_REASON_MAX];

	if (!vb_config_load(&config, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "%s", why);
	return &config;
}

bool vb_is_checking(void)
{
	return options()->check;
}

void vb_supervise(char **command)
{
	struct vb_duties duties = vb_duties_open(options());
	size_t count = 0;

	if (!duties.check && !duties.chaos && !duties.fail)
		return;
	while (command[count])
		count++;

	char **words = calloc(count + 3, sizeof(*words));

	if (!words)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	words[0] = vb_format("%s/verbena-check", vb_library_folder());
	words[1] = realpath(VB_OWN_EXECUTABLE, NULL);
	memcpy(words + 2, command, count * sizeof(*words));
	execv(words[0], words);
	vb_die(VB_EXIT_FAILURE, "cannot run %s: %s", words[0], strerror(errno));
}
