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
	memcpy(options->fabric, vb_options_in_force()->fabric, sizeof(options->fabric));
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
	header.name.text[sizeof(header.name.text) - 1] = '\0';
	return memcpy(copy, &header, sizeof(header));
}

void vb_volumes_add(struct vb_volumes *volumes, int fd)
{
	if (fd < 0)
		return;
	if (volumes->count < VB_MOST_VOLUMES &&
	    (volumes->copies[volumes->count] = copy_volume(fd, &volumes->foreign)))
		volumes->count++;
	close(fd);
}

static void free_volumes(struct vb_volumes *volumes)
{
	while (volumes->count)
		free(volumes->copies[--volumes->count]);
}

static void copy_volumes(int process, struct vb_volumes *volumes)
{
	int folder = openat(process, "fd", O_RDONLY | O_DIRECTORY);
	DIR *descriptors = folder < 0 ? NULL : fdopendir(folder);

	if (!descriptors)
		return;
	for (struct dirent *file; (file = readdir(descriptors));) {
		char link[sizeof(ROSTER_LINK) + 1] = "";

		if (readlinkat(folder, file->d_name, link, sizeof(link) - 1) > 0 &&
		    strcmp(link, ROSTER_LINK) == 0)
			vb_volumes_add(volumes, openat(folder, file->d_name,
						       O_RDONLY | O_NONBLOCK | O_NOCTTY));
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

json_t *vb_describe_process(long pid, const char *name, const char *words, size_t size)
{
	json_t *command = json_array();

	for (size_t at = 0; at < size; at += strlen(words + at) + 1)
		json_array_append_new(command, vb_json_text(words + at));
	return json_pack("{sI sn so so sb}", "pid", (json_int_t)pid, "container", "name",
			 vb_json_text(name), "command", command, "stopped", false);
}

static json_t *read_process(int folder, long pid)
{
	char words[4096], status[256];
	size_t size = read_text(folder, "cmdline", words, sizeof(words));

	/* PID (NAME) STATE, where the name may hold anything. */
	read_text(folder, "stat", status, sizeof(status));
	char *name = strchr(status, '('), *end = strrchr(status, ')');
	bool known = name && end > name && end[1];

	if (known)
		*end = '\0';
	json_t *process = vb_describe_process(pid, known ? name + 1 : "", words, size);

	json_object_set_new(process, "stopped",
			    json_boolean(known && (end[2] == 'T' || end[2] == 't')));
	return process;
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

void vb_survey_add(json_t *survey, const struct vb_survey_options *options, json_t *process,
		   struct vb_volumes *volumes)
{
	if (volumes->foreign) {
		json_array_append(json_object_get(survey, "other_builds"),
				  json_object_get(process, "pid"));
	} else if (volumes->count) {
		json_object_set_new(process, "fabric", vb_json_text(volumes->copies[0]->fabric));
		if (vb_describe_objects(process, volumes, options->skips_regions))
			json_array_append(json_object_get(survey, "processes"), process);
	}
	json_decref(process);
	free_volumes(volumes);
}

static void visit(json_t *survey, const struct vb_survey_options *options, json_t *seen, int folder,
		  long pid)
{
	struct vb_volumes volumes = { 0 };

	copy_volumes(folder, &volumes);
	if (volumes.count)
		json_object_set_new(seen, volumes.copies[0]->name.text, json_true());
	if (volumes.count && !options->all &&
	    !is_on_fabric(folder, volumes.copies[0]->fabric, options->fabric)) {
		json_array_append_new(json_object_get(survey, "elsewhere"), json_integer(pid));
		free_volumes(&volumes);
	} else if (volumes.count || volumes.foreign) {
		vb_survey_add(survey, options, read_process(folder, pid), &volumes);
	}
}

json_t *vb_survey(const struct vb_survey_options *options)
{
	json_t *survey = json_pack("{so s[] s[] s[] si}", "fabric",
				   options->all ? json_null() : vb_json_text(options->fabric),
				   "processes", "elsewhere", "other_builds", "silent", 0);
	json_t *seen = json_object();
	DIR *processes = opendir("/proc");

	if (!processes)
		vb_die(VB_EXIT_FAILURE, "cannot read /proc: %s", strerror(errno));
	for (struct dirent *file; (file = readdir(processes));) {
		long pid = strtol(file->d_name, NULL, 10);
		int folder = pid > 0 ? openat(dirfd(processes), file->d_name, O_DIRECTORY) : -1;

		if (folder < 0)
			continue;
		visit(survey, options, seen, folder, pid);
		close(folder);
	}
	closedir(processes);
	if (options->fabric[0] == '/')
		vb_survey_containers(survey, options, seen);
	json_decref(seen);
	vb_describe_peers(json_object_get(survey, "processes"));
	return survey;
}
