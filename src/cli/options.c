/* Flags become environment variables, which is how they reach the library and child processes. */
#include "cli/cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "chaos/rule.h"
#include "config/config.h"

void vb_exit_with_help(void)
{
	puts("Run libibverbs and librdmacm programs with no RDMA card, kernel module or root.\n"
	     "\n"
	     "Usage:\n"
	     "  verbena run [OPTION]... [--] COMMAND [ARGUMENT]...   run a program\n"
	     "  verbena env [OPTION]...                              print exports for a shell\n"
	     "  verbena ls [--fabric NAME|DIR] [--all] [--json]      list programs' RDMA objects\n"
	     "  verbena top [--fabric NAME|DIR] [--all] [--interval SECONDS]\n"
	     "                                                       watch their traffic\n"
	     "  verbena --help | --version\n"
	     "\n"
	     "Options, and the variables that also set them:");
	for (const struct vb_option *option = vb_options; option->flag; option++) {
		char *usage =
			vb_format("%s %s", option->flag, option->argument ? option->argument : "");

		printf("  %-52s %s%s\n      %s\n", usage, option->variable,
		       option->argument ? "" : "=1", option->help);
		free(usage);
	}
	puts("\n"
	     "Examples:\n"
	     "  verbena run ib_write_bw &\n"
	     "  verbena run ib_write_bw localhost\n"
	     "  verbena run --device roce -- rping -c -a HOST\n"
	     "  verbena run --device link:./my_driver.so -- ibv_rc_pingpong -g 0\n"
	     "  verbena run --check --chaos 7 -- make test");
	exit(EXIT_SUCCESS);
}

static const struct vb_option *find_option(const char *word)
{
	size_t length = strcspn(word, "=");
	char *choices = NULL;

	for (const struct vb_option *option = vb_options; option->flag; option++)
		if (strlen(option->flag) == length && strncasecmp(word, option->flag, length) == 0)
			return option;

	for (const struct vb_option *option = vb_options; option->flag; option++)
		vb_append(&choices, ", ", option->flag);
	vb_die(VB_EXIT_USAGE, "unknown option '%.64s'; the choices are: %s, --help", word, choices);
}

/* Checks the value here, so that an error names the flag that was typed and not its variable. */
static void set_option(const struct vb_option *option, const char *value, bool is_repeat)
{
	struct vb_config scratch = { 0 };
	char why[VB_REASON_MAX];
	char *values = NULL;

	if (option->is_list && is_repeat)
		vb_append(&values, ",", getenv(option->variable));
	vb_append(&values, ",", value);
	if (!vb_option_apply(option, &scratch, values, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "%s: %s", option->flag, why);
	vb_set_variable(option->variable, values);
	free(values);

	if (option->overrides && getenv(option->overrides))
		vb_set_variable(option->overrides, "0");
}

static void check_rules(const struct vb_config *config)
{
	struct vb_fail_rules rules;
	char why[VB_REASON_MAX];

	if (vb_fail_rules_parse(&rules, config, why, sizeof(why)))
		return;
	vb_make_printable(why);
	fprintf(stderr, "verbena: --fail: %s. The forms are:\n", why);
	for (const char *const *form = vb_fail_forms; *form; form++)
		fprintf(stderr, "  %s\n", *form);
	exit(VB_EXIT_USAGE);
}

/* With every name, so that no "=" in a path is taken for one. */
static void export_devices(const struct vb_config *config)
{
	char *list = NULL, why[VB_REASON_MAX];
	struct vb_config again;
	bool has_paths = false;

	for (unsigned int i = 0; i < config->device_count; i++) {
		char text[VB_DEVICE_TEXT_MAX];

		has_paths |= config->devices[i].kind == VB_DEVICE_LINK;
		vb_device_format(&config->devices[i], text);
		vb_append(&list, ",", text);
	}
	if (has_paths)
		vb_set_variable("VERBENA_DEVICE", list);
	free(list);
	if (!vb_config_load(&again, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "with absolute paths, %s", why);
}

static void check_variables(void)
{
	const struct vb_config *config = vb_options_in_force();

	check_rules(config);
	/* A child may start in another folder, so it gets absolute paths. */
	export_devices(config);
	if (config->fabric[0] == '/')
		vb_set_variable("VERBENA_FABRIC", config->fabric);
}

char **vb_take_options(char **arguments)
{
	uint64_t seen = 0;

	while (*arguments && **arguments == '-') {
		const char *word = *arguments++;
		const char *value = strchr(word, '=');
		const struct vb_option *option;
		uint64_t bit;

		if (strcmp(word, "--") == 0)
			break;
		if (strcasecmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
			vb_exit_with_help();

		option = find_option(word);
		if (value)
			value++;
		else if (!option->argument)
			value = "1";
		else if (*arguments)
			value = *arguments++;
		else
			vb_die(VB_EXIT_USAGE, "%s needs a value: %s", option->flag,
			       option->argument);

		bit = UINT64_C(1) << (option - vb_options);
		set_option(option, value, seen & bit);
		seen |= bit;
	}
	check_variables();
	return arguments;
}
