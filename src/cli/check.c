/* The way from `verbena run` to the supervisor in check/. */
#include "cli/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "os/program.h"

void vb_supervise(char **command)
{
	struct vb_duties duties = vb_duties_open(vb_options_in_force());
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
