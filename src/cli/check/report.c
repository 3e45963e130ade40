/* The report, as our own JSON or as SARIF 2.1.0. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/check/supervisor.h"

#define UNRESERVED "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~/"

/* Relative to the current folder where it can be, which is how code hosts find the file. */
static json_t *uri_of(const char *path)
{
	char *folder = getcwd(NULL, 0);
	size_t skip = folder ? strlen(folder) : 0;
	bool inside = skip && !strncmp(path, folder, skip) && path[skip] == '/';
	char *uri = vb_format("%s", !inside && path[0] == '/' ? "file://" : "");

	for (path += inside ? skip + 1 : 0; *path; path++) {
		char piece[4];

		snprintf(piece, sizeof(piece), strchr(UNRESERVED, *path) ? "%c" : "%%%02X",
			 (unsigned char)*path);
		vb_append(&uri, "", piece);
	}
	json_t *string = json_string(uri);

	free(folder);
	free(uri);
	return string;
}

static json_t *message_of(const char *text)
{
	return json_pack("{ss}", "text", text);
}

static json_t *location_of(const json_t *frame)
{
	const char *file = vb_json_get(frame, "file"), *function = vb_json_get(frame, "function");

	return json_pack(
		"{s{s{so}so*}so*}", "physicalLocation", "artifactLocation", "uri",
		uri_of(file ?: vb_json_get(frame, "module")), "region",
		file ? json_pack("{sO}", "startLine", json_object_get(frame, "line")) : NULL,
		"logicalLocations",
		function ? json_pack("[{ssss}]", "name", function, "kind", "function") : NULL);
}

/* A code host can mark only the project's own lines, not those of a template or a library. */
static const json_t *frame_to_show(const json_t *frames)
{
	json_t *frame;
	size_t i;

	json_array_foreach(frames, i, frame) {
		const char *file = vb_json_get(frame, "file");

		if (file && file[0] == '/' && fnmatch("/usr/*include/*", file, 0) != 0)
			return frame;
	}
	return json_array_get(frames, 0);
}

static json_t *result_of(const json_t *finding)
{
	json_t *locations = json_array(), *related = json_array(), *stacks = json_array();
	json_t *place, *frame;
	size_t i, j;

	json_array_foreach(json_object_get(finding, "places"), i, place) {
		json_t *frames = json_object_get(place, "frames"), *stack = json_array();

		json_array_foreach(frames, j, frame) {
			json_array_append_new(stack,
					      json_pack("{soss}", "location", location_of(frame),
							"module", vb_json_get(frame, "module")));
		}
		json_array_append_new(stacks, json_pack("{soso}", "message",
							message_of(vb_json_get(place, "what")),
							"frames", stack));
		if (!json_array_size(frames))
			continue;
		json_t *location = location_of(frame_to_show(frames));

		json_object_set_new(location, "id", json_integer((json_int_t)i));
		json_object_set_new(location, "message", message_of(vb_json_get(place, "what")));
		json_array_append_new(json_array_size(locations) ? related : locations, location);
	}
	return json_pack("{sssssosOsososo}", "ruleId", vb_json_get(finding, "rule"), "level",
			 vb_json_get(finding, "level"), "message",
			 message_of(vb_json_get(finding, "message")), "occurrenceCount",
			 json_object_get(finding, "count"), "locations", locations,
			 "relatedLocations", related, "stacks", stacks);
}

static json_t *sarif_of(const json_t *findings)
{
	json_t *rules = json_array(), *results = json_array(), *finding;
	size_t i;

	for (const struct vb_rule_text *rule = vb_rules; rule < vb_rules + VB_RULES; rule++)
		json_array_append_new(
			rules, json_pack("{sssoso}", "id", rule->name, "shortDescription",
					 message_of(rule->summary), "help", message_of(rule->fix)));
	json_array_foreach(findings, i, finding) {
		json_array_append_new(results, result_of(finding));
	}
	return json_pack("{sssss[{s{s{ssssso}}so}]}", "$schema",
			 "https://json.schemastore.org/sarif-2.1.0.json", "version", "2.1.0",
			 "runs", "tool", "driver", "name", "Verbena", "version", VB_VERSION,
			 "rules", rules, "results", results);
}

bool vb_report_write(FILE *file, const char *name, json_t *findings, long suppressed)
{
	bool sarif = !fnmatch("*.sarif", name, FNM_CASEFOLD) ||
		     !fnmatch("*.sarif.json", name, FNM_CASEFOLD);
	json_t *report = sarif ? sarif_of(findings)
			       : json_pack("{sssOsI}", "verbena", VB_VERSION, "findings", findings,
					   "suppressed", (json_int_t)suppressed);
	bool written = !json_dumpf(report, file, JSON_INDENT(2)) && fputc('\n', file) != EOF;

	json_decref(report);
	return !fclose(file) && written;
}
