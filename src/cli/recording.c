/* Starts the files of --capture and --trace, so that a bad path is an error before anything runs.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "config/config.h"
#include "os/shared_file.h"
#include "trace/formats.h"

/* Out of the way of the descriptors that shell scripts choose. */
#define HIGH_DESCRIPTOR 60

static void start(const struct vb_format *format, const char *path, const char *variable)
{
	char header[VB_FILE_PAGE];

	if (!*path)
		return;
	int fd = vb_shared_open(path);
	int error = fd < 0 ? fd : vb_shared_join(fd, header, format->make_header(header), true);
	char *why = vb_format("cannot write %s: %s", path, vb_format_trouble(error));

	if (error == -ENOSPC || error == -EDQUOT || error == -EFBIG) {
		vb_make_printable(why);
		fprintf(stderr, "verbena: there will be no %s: %s\n", format->name, why);
		unsetenv(variable);
	} else if (error) {
		vb_die(VB_EXIT_USAGE, "--%s: %s", format->name, why);
	} else {
		/* While the program has this copy, another `verbena run` adds to the file. */
		fcntl(fd, F_DUPFD, HIGH_DESCRIPTOR);
		/* A child may start in another folder, so it gets the absolute path. */
		vb_set_variable(variable, path);
	}
	if (fd >= 0)
		close(fd);
	free(why);
}

void vb_start_recordings(void)
{
	const struct vb_config *config = vb_options_in_force();

	if (config->capture[0] && strcmp(config->capture, config->trace) == 0)
		vb_die(VB_EXIT_USAGE, "--capture and --trace need a file each");
	start(&vb_capture_format, config->capture, "VERBENA_CAPTURE");
	start(&vb_trace_format, config->trace, "VERBENA_TRACE");
}
