/* Finds the processes that have a roster, and copies it. The kernel decides who may. */
#include "cli/look/survey.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "build_id.h"
#include "cli/cli.h"
#include "util/number.h"

#define ROSTER_LINK "/memfd:" VB_ROSTER_LABEL " (deleted)"
#define SHORTEST_INTERVAL 0.05
#define LONGEST_INTERVAL 30

static bool is_flag(const char *word, const char *flag)
{
	return strcspn(word, "=") == strlen(flag) && strncasecmp(word, flag, strlen(flag)) == 0;
}

/* Moves on if the value is a word of its own. */
static char *value_of(char ***arguments)
{
	char *word = **arguments, *value = strchr(word, '=');

	if (!value && !*++*arguments)
		vb_die(VB_EXIT_USAGE, "%s needs a value", word);
	return value ? value + 1 : **arguments;
}

static double parse_interval(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (end[strspn(end, " \t\r\n")] ||
	    !(seconds >= SHORTEST_INTERVAL && seconds <= LONGEST_INTERVAL))
		vb_die(VB_EXIT_USAGE, "--interval: '%.64s' is not %g to %d seconds", text,
		       SHORTEST_INTERVAL, LONGEST_INTERVAL);
	return seconds;
}

void vb_survey_take_options(struct vb_survey_options *options, char **arguments, bool for_top)
{
	struct vb_config config;
	char why[VB_REASON_MAX];

	*options = (struct vb_survey_options){ .interval = 1, .skips_regions = for_top };
	for (; *arguments; arguments++) {
		const char *word = *arguments;

		if (is_flag(word, "--fabric"))
			vb_take_options(
				(char *[]){ (char[]){ "--fabric" }, value_of(&arguments), NULL });
		else if (strcasecmp(word, "--all") == 0)
			options->all = true;
		else if (!for_top && strcasecmp(word, "--json") == 0)
			options->json = true;
		else if (for_top && is_flag(word, "--interval"))
			options->interval = parse_interval(value_of(&arguments));
		else if (strcasecmp(word, "--help") == 0 || strcmp(word, "-h") == 0)
			vb_exit_with_help();
		else
			vb_die(VB_EXIT_USAGE,
			       "unknown option '%.64s'; the choices are: --fabric, --all, %s, --help",
			       word, for_top ? "--interval" : "--json");
	}
	if (!vb_config_load(&config, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "%s", why);
	memcpy(options->fabric, config.fabric, sizeof(options->fabric));
}

/* Returns NULL unless it is a roster; sets `foreign` if that is another build's. */
static struct vb_roster_volume *copy_volume(int fd, bool *foreign)
{
	struct vb_roster_volume header;
	struct stat status;

	if (fcntl(fd, F_GET_SEALS) < 0 || fstat(fd, &status) ||
	    pread(fd, &header, sizeof(header), 0) != sizeof(header) || !header.build[0])
		return NULL;
	if (strncmp(header.build, VB_BUILD_ID, sizeof(header.build)) != 0) {
		*foreign = true;
		return NULL;
	}
	if (header.used < VB_ROSTER_FIRST_ENTRY || header.used > (size_t)status.st_size)
		return NULL;
	char *copy = aligned_alloc(VB_CACHE_LINE, roundup(header.used, VB_CACHE_LINE));

	if (!copy)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	if (pread(fd, copy, header.used, 0) != (ssize_t)header.used) {
		free(copy);
		return NULL;
	}
	header.fabric[sizeof(header.fabric) - 1] = '\0';
	return memcpy(copy, &header, sizeof(header));
}

static void copy_volumes(int process, struct vb_volumes *volumes, bool *foreign)
{
	int folder = openat(process, "fd", O_RDONLY | O_DIRECTORY);
	DIR *descriptors = folder < 0 ? NULL : fdopendir(folder);

	if (!descriptors)
		return;
	for (struct dirent *file;
	     (file = readdir(descriptors)) && volumes->count < VB_MOST_VOLUMES;) {
		char link[sizeof(ROSTER_LINK) + 1] = "";

		if (readlinkat(folder, file->d_name, link, sizeof(link) - 1) < 0 ||
		    strcmp(link, ROSTER_LINK) != 0)
			continue;
		int fd = openat(folder, file->d_name, O_RDONLY | O_NONBLOCK | O_NOCTTY);

		if (fd < 0)
			continue;
		volumes->copies[volumes->count] = copy_volume(fd, foreign);
		volumes->count += volumes->copies[volumes->count] != NULL;
		close(fd);
	}
	closedir(descriptors);
}

/* Returns the length. The text ends with a zero. */
static size_t read_text(int process, const char *file, char *text, size_t size)
{
	int fd = openat(process, file, O_RDONLY);
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	if (fd >= 0)
		close(fd);
	text[MAX(length, 0)] = '\0';
	return (size_t)MAX(length, 0);
}

static json_t *describe_process(int process, long pid)
{
	json_t *command = json_array();
	char text[4096];

	for (size_t at = 0, size = read_text(process, "cmdline", text, sizeof(text)); at < size;
	     at += strlen(text + at) + 1)
		json_array_append_new(command, vb_json_text(text + at));

	/* PID (NAME) STATE, where the name may hold anything. */
	read_text(process, "stat", text, sizeof(text));
	char *name = strchr(text, '('), *end = strrchr(text, ')');
	bool known = name && end > name && end[1];

	if (known)
		*end = '\0';
	return json_pack("{sI so so sb}", "pid", (json_int_t)pid, "name",
			 vb_json_text(known ? name + 1 : ""), "command", command, "stopped",
			 known && (end[2] == 'T' || end[2] == 't'));
}

/* A process in a container may know the folder by another path. */
static bool is_on_fabric(int process, const char *theirs, const char *ours)
{
	struct stat own, other;

	if (fstat(process, &other) || other.st_uid != geteuid())
		return false;
	if (theirs[0] != '/' || ours[0] != '/')
		return strcmp(theirs, ours) == 0;
	char *path = vb_format("root%s", theirs);
	bool same = fstatat(process, path, &other, 0) || stat(ours, &own)
			    ? strcmp(theirs, ours) == 0
			    : own.st_dev == other.st_dev && own.st_ino == other.st_ino;

	free(path);
	return same;
}

static void visit(json_t *survey, const struct vb_survey_options *options, int folder, long pid)
{
	struct vb_volumes volumes = { 0 };
	bool foreign = false;

	copy_volumes(folder, &volumes, &foreign);
	if (foreign) {
		json_array_append_new(json_object_get(survey, "other_builds"), json_integer(pid));
	} else if (volumes.count) {
		const char *fabric = volumes.copies[0]->fabric;
		bool wanted = options->all || is_on_fabric(folder, fabric, options->fabric);
		json_t *process = describe_process(folder, pid);

		json_object_set_new(process, "fabric", vb_json_text(fabric));
		if (!wanted)
			json_array_append_new(json_object_get(survey, "elsewhere"),
					      json_integer(pid));
		else if (vb_describe_objects(process, &volumes, options->skips_regions))
			json_array_append(json_object_get(survey, "processes"), process);
		json_decref(process);
	}
	while (volumes.count)
		free(volumes.copies[--volumes.count]);
}

json_t *vb_survey(const struct vb_survey_options *options)
{
	json_t *survey = json_pack("{so s[] s[] s[]}", "fabric",
				   options->all ? json_null() : vb_json_text(options->fabric),
				   "processes", "elsewhere", "other_builds");
	DIR *processes = opendir("/proc");

	if (!processes)
		vb_die(VB_EXIT_FAILURE, "cannot read /proc: %s", strerror(errno));
	for (struct dirent *file; (file = readdir(processes));) {
		long pid = strtol(file->d_name, NULL, 10);
		int folder = pid > 0 ? openat(dirfd(processes), file->d_name, O_DIRECTORY) : -1;

		if (folder < 0)
			continue;
		visit(survey, options, folder, pid);
		close(folder);
	}
	closedir(processes);
	vb_describe_peers(json_object_get(survey, "processes"));
	return survey;
}
