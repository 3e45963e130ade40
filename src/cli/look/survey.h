/* What `ls` and `top` share: a look at the rosters of running programs, as JSON. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

#include "cli/json/text.h"
#include "core/roster.h"

struct vb_survey_options {
	char fabric[VB_FABRIC_MAX];
	bool all, json, skips_regions;
	double interval;
};

#define VB_MOST_VOLUMES 16

/* Copies of one process's roster. Their sizes are checked, but they may hold any bytes. */
struct vb_volumes {
	struct vb_roster_volume *copies[VB_MOST_VOLUMES];
	size_t count;
	bool foreign; /* another build's */
};

/* survey.c */

/* Takes the options of `ls`, or those of `top`. */
void vb_survey_take_options(struct vb_survey_options *options, char **arguments, bool for_top);
/* docs/observing.md describes the result. */
json_t *vb_survey(const struct vb_survey_options *options);

/* Copies what the descriptor holds, if that is a roster, and closes it. */
void vb_volumes_add(struct vb_volumes *volumes, int fd);
/* Lists the process, and frees its copies. */
void vb_survey_add(json_t *survey, const struct vb_survey_options *options, json_t *process,
		   struct vb_volumes *volumes);
/* The words are `size` bytes and then a zero. */
json_t *vb_describe_process(long pid, const char *name, const char *words, size_t size);

/* containers.c */

/* Adds the processes of a fabric's folder whose rosters' names are not among the keys of `seen`. */
void vb_survey_containers(json_t *survey, const struct vb_survey_options *options,
			  const json_t *seen);

/* ls.c and top.c */

void vb_ls(const struct vb_survey_options *options);
void vb_top(const struct vb_survey_options *options);

/* describe.c */

/* Adds the lists of objects to `process`. Returns false if it has no device open. */
bool vb_describe_objects(json_t *process, const struct vb_volumes *volumes, bool skips_regions);
/* Gives each connected queue pair's peer its process, if that is among these. */
void vb_describe_peers(json_t *processes);
/* The PID, with its container's host name, and the peer in a few words. The caller frees both. */
char *vb_pid_text(const json_t *process);
char *vb_peer_text(const json_t *qp);

static inline const char *vb_text_at(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key)) ?: "-";
}

static inline long long vb_number_at(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

/* Declares `item`. */
#define vb_json_each(item, array)                                                                  \
	for (size_t item##_at = 0; item##_at < json_array_size(array); item##_at++)                \
		for (json_t *item = json_array_get(array, item##_at); item; item = NULL)
