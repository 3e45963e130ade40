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

/* survey.c */

/* Takes the options of `ls`, or those of `top`. */
void vb_survey_take_options(struct vb_survey_options *options, char **arguments, bool for_top);
/* docs/observing.md describes the result. */
json_t *vb_survey(const struct vb_survey_options *options);

/* ls.c and top.c */

void vb_ls(const struct vb_survey_options *options);
void vb_top(const struct vb_survey_options *options);

/* describe.c */

#define VB_MOST_VOLUMES 16

/* Copies of one process's roster. Their sizes are checked, but they may hold any bytes. */
struct vb_volumes {
	struct vb_roster_volume *copies[VB_MOST_VOLUMES];
	size_t count;
};

/* Adds the lists of objects to `process`. Returns false if it has no device open. */
bool vb_describe_objects(json_t *process, const struct vb_volumes *volumes, bool skips_regions);
/* Gives each connected queue pair's peer its process, if that is among these. */
void vb_describe_peers(json_t *processes);
/* The peer in a few words. The caller frees the result. */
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
