#include "cli/cli.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "config/config.h"

/* The program takes over this process, so its signals and exit status need no relaying. */
static void run(char **arguments)
{
	char **command = vb_take_options(arguments);

	if (!*command)
		vb_die(VB_EXIT_USAGE, "run needs a command, as in: verbena run ibv_devices");
	vb_try_link_drivers();
	vb_warn_if_out_of_reach(command[0]);
	vb_supervise(command);
	vb_start_recordings();
	vb_set_preload();
	execvp(command[0], command);
	if (errno == ENOENT)
		vb_die(VB_EXIT_NOT_FOUND, "%s: command not found", command[0]);
	vb_die(VB_EXIT_CANNOT_RUN, "%s: %s", command[0], strerror(errno));
}

static void print_export(const char *variable)
{
	const char *value = getenv(variable);

	if (!value)
		return;
	printf("export %s='", variable);
	for (; *value; value++) {
		if (*value == '\'')
			fputs("'\\''", stdout);
		else
			putchar(*value);
	}
	puts("'");
}

static void print_environment(char **arguments)
{
	char **rest = vb_take_options(arguments);

	if (*rest)
		vb_die(VB_EXIT_USAGE, "env takes only options, not '%.64s'", *rest);
	vb_try_link_drivers();
	vb_start_recordings();
	vb_set_preload();
	for (const char *const *variable = vb_preload_variables; *variable; variable++)
		print_export(*variable);
	for (const struct vb_option *option = vb_options; option->flag; option++)
		print_export(option->variable);
}

/* The two words before the arguments are ours to replace. */
static void look(char **arguments, char *command)
{
	arguments[-2] = vb_format("%s/verbena-look", vb_library_folder());
	arguments[-1] = command;
	execv(arguments[-2], arguments - 2);
	vb_die(VB_EXIT_FAILURE, "cannot run %s: %s", arguments[-2], strerror(errno));
}

static void list(char **arguments)
{
	look(arguments, (char[]){ "ls" });
}

static void watch(char **arguments)
{
	look(arguments, (char[]){ "top" });
}

static void print_help(char **arguments)
{
	vb_exit_with_help();
}

static void print_version(char **arguments)
{
	puts("verbena " VB_VERSION);
}

static const struct command {
	const char *name;
	const char *alias;
	void (*perform)(char **arguments);
} commands[] = {
	{ "run", NULL, run },
	{ "env", NULL, print_environment },
	{ "ls", NULL, list },
	{ "top", NULL, watch },
	{ "--help", "-h", print_help },
	{ "--version", "-V", print_version },
	{ 0 },
};

static const struct command *find_command(const char *word)
{
	char *choices = NULL;

	for (const struct command *command = commands; word && command->name; command++)
		if (strcasecmp(word, command->name) == 0 ||
		    (command->alias && strcmp(word, command->alias) == 0))
			return command;

	for (const struct command *command = commands; command->name; command++)
		vb_append(&choices, ", ", command->name);
	if (!word)
		vb_die(VB_EXIT_USAGE, "no command given; the choices are: %s", choices);
	vb_die(VB_EXIT_USAGE, "unknown command '%.64s'; the choices are: %s", word, choices);
}

int main(int argc, char **argv)
{
	find_command(argc > 1 ? argv[1] : NULL)->perform(argv + 2);
	return vb_finish_output();
}
