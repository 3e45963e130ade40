#include "cli/cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/config.h"

void vb_die(enum vb_exit_status status, const char *format, ...)
{
	char message[VB_FABRIC_MAX + VB_REASON_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	vb_make_printable(message);
	fprintf(stderr, "verbena: %s\n", message);
	exit(status);
}

char *vb_format(const char *format, ...)
{
	va_list arguments;
	char *text;
	int length;

	va_start(arguments, format);
	length = vasprintf(&text, format, arguments);
	va_end(arguments);
	if (length < 0)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	return text;
}

void vb_set_variable(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		vb_die(VB_EXIT_FAILURE, "cannot set %s: %s", name, strerror(errno));
}

const struct vb_config *vb_options_in_force(void)
{
	static struct vb_config config;
	char why[VB_REASON_MAX];

	if (!vb_config_load(&config, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "%s", why);
	return &config;
}

static bool is_supervised(const char *variable)
{
	const char *address = getenv(variable);

	return address && strchr(address, ' ');
}

struct vb_duties vb_duties_open(const struct vb_config *config)
{
	return (struct vb_duties){
		.check = config->check && !is_supervised(VB_SUPERVISOR_VARIABLE),
		.chaos = config->chaos && !is_supervised(VB_CHAOS_SUPERVISOR_VARIABLE),
		.fail = config->fail[0] && !is_supervised(VB_FAIL_SUPERVISOR_VARIABLE),
	};
}

void vb_append(char **list, const char *separator, const char *item)
{
	char *longer = *list ? vb_format("%s%s%s", *list, separator, item) : vb_format("%s", item);

	free(*list);
	*list = longer;
}

int vb_finish_output(void)
{
	if (fflush(stdout) || ferror(stdout))
		vb_die(VB_EXIT_FAILURE, "cannot write the output: %s", strerror(errno));
	return EXIT_SUCCESS;
}
