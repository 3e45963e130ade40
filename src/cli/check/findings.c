/* Findings as they arrive: folded, suppressed and printed. */
#include <libgen.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "cli/check/supervisor.h"
#include "config/config.h"

/* Of each level. Further ones are only counted. */
#define MOST_KEPT 1000
#define MOST_NOTES_PRINTED 50

static json_t *by_key, *by_source, *kept;
static long counts[VB_LEVELS], untold[VB_LEVELS];
static char *rule_pages;

void vb_findings_start(const char *command)
{
	char *copy = vb_format("%s", command);

	rule_pages = vb_format("%s/../share/doc/verbena/docs/rules", dirname(copy));
	free(copy);
	kept = json_array();
	by_key = json_object();
	by_source = json_object();
}

static long number(const json_t *object, const char *key)
{
	return (long)json_integer_value(json_object_get(object, key));
}

static void print_frame(FILE *out, size_t index, const json_t *frame)
{
	fprintf(out, "    #%zu %s ", index, vb_json_get(frame, "function") ?: "??");
	if (vb_json_get(frame, "file"))
		fprintf(out, "%s:%ld\n", vb_json_get(frame, "file"), number(frame, "line"));
	else
		fprintf(out, "(%s+%s)\n", vb_json_get(frame, "module"),
			vb_json_get(frame, "offset"));
}

/* A copy of Verbena may have come without its manual. */
static void print_rule_page(FILE *out, const char *rule)
{
	char *page = vb_format("%s/%s.md", rule_pages, rule), *path = realpath(page, NULL);

	if (path) {
		vb_make_printable(path);
		fprintf(out, "  see: %s\n", path);
	}
	free(path);
	free(page);
}

/* In one write, so that the program's own output does not come in between. */
static void print(const json_t *finding, enum vb_level level)
{
	json_t *place, *frame;
	size_t i, j, size;
	char *text = NULL;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	fprintf(out, "verbena: %s: %s: %s (%s, pid %ld)\n", vb_level_names[level],
		vb_json_get(finding, "rule"), vb_json_get(finding, "message"),
		vb_json_get(finding, "program"), number(finding, "pid"));
	json_array_foreach(json_object_get(finding, "places"), i, place) {
		fprintf(out, "  %s at:\n", vb_json_get(place, "what"));
		json_array_foreach(json_object_get(place, "frames"), j, frame) {
			if (level == VB_LEVEL_ERROR || j < 3)
				print_frame(out, j, frame);
		}
	}
	if (level != VB_LEVEL_NOTE) {
		fprintf(out, "  fix: %s\n", vb_json_get(finding, "fix"));
		print_rule_page(out, vb_json_get(finding, "rule"));
		fputc('\n', out);
	}
	fclose(out);
	fputs(text, stderr);
	free(text);
}

static const char *find_field(const char *message, size_t size, enum vb_field tag)
{
	for (const char *field = message; field < message + size; field += strlen(field) + 1)
		if (*field == (char)tag)
			return field + 1;
	return "";
}

static json_t *read_places(const char *message, size_t size)
{
	json_t *places = json_array(), *frames = NULL;

	for (const char *field = message; field < message + size; field += strlen(field) + 1) {
		char *module;

		if (*field == VB_FIELD_PLACE) {
			frames = json_array();
			json_array_append_new(places,
					      json_pack("{soso}", "what", vb_json_text(field + 1),
							"frames", frames));
		} else if (*field == VB_FIELD_FRAME && frames) {
			uintptr_t offset = strtoull(field + 1, &module, 16);

			vb_frames_append(frames, module + (*module == ' '), offset);
		}
	}
	return places;
}

/* What makes two findings one to a reader, though the compiler may have copied the code. */
static char *source_key(const json_t *finding, enum vb_level level)
{
	char *key = vb_format("%s %d", vb_json_get(finding, "rule"), level);
	json_t *place, *frame;
	size_t i, j;

	json_array_foreach(json_object_get(finding, "places"), i, place) {
		json_array_foreach(json_object_get(place, "frames"), j, frame) {
			const char *file = vb_json_get(frame, "file");
			char *at = file ? vb_format("%s:%ld", file, number(frame, "line"))
					: vb_format("%s+%s", vb_json_get(frame, "module"),
						    vb_json_get(frame, "offset"));

			vb_append(&key, j ? " " : "|", at);
			free(at);
		}
	}
	return key;
}

/* Returns the entry that holds the finding, and how to treat it. */
static json_t *admit(const char *message, size_t size, pid_t sender, enum vb_rule rule,
		     enum vb_level level, unsigned int flags)
{
	json_t *finding = json_pack(
		"{sssssosssosisiso}", "rule", vb_rules[rule].name, "level", vb_level_names[level],
		"message", vb_json_text(find_field(message, size, VB_FIELD_TEXT)), "fix",
		vb_rules[rule].fix, "program",
		vb_json_text(find_field(message, size, VB_FIELD_PROGRAM)), "pid", (int)sender,
		"count", 0, "places", read_places(message, size));
	char *key = source_key(finding, level);
	json_t *entry = json_object_get(by_source, key);
	bool suppressed = vb_is_suppressed(finding);

	if (!entry && counts[level] == MOST_KEPT) {
		/* What cannot be taken back later is not counted. */
		untold[level] += !suppressed && !(flags & ~VB_FINDING_FATAL);
		entry = suppressed ? json_true() : NULL;
	} else if (!entry) {
		entry = json_pack("{sOsisisb}", "finding", finding, "level", level, "flags", flags,
				  "suppressed", suppressed);
		counts[level]++;
		json_object_set(by_source, key, entry);
		json_array_append_new(kept, entry);
		if (!suppressed && !(flags & ~VB_FINDING_FATAL) &&
		    (level != VB_LEVEL_NOTE || counts[level] <= MOST_NOTES_PRINTED))
			print(finding, level);
	}
	free(key);
	json_decref(finding);
	return entry;
}

static bool is_suppressed(const json_t *entry)
{
	return json_is_true(entry) || json_is_true(json_object_get(entry, "suppressed"));
}

void vb_findings_receive(const char *message, size_t size, pid_t sender)
{
	const char *key = find_field(message, size, VB_FIELD_KEY);
	json_t *entry = json_object_get(by_key, key);
	unsigned int rule, level, flags;

	if (sscanf(find_field(message, size, VB_FIELD_RULE), "%u %u %u", &rule, &level, &flags) ==
		    3 &&
	    rule < VB_RULES && level < VB_LEVELS) {
		entry = entry ?: admit(message, size, sender, rule, level, flags);
		if (json_is_object(entry) && json_object_size(by_key) < 16 * MOST_KEPT)
			json_object_set(by_key, key, entry);
		if ((flags & VB_FINDING_FATAL) && !is_suppressed(entry) && sender > 0) {
			fprintf(stderr, "verbena: ending process %d, which would wait for ever\n",
				sender);
			kill(sender, SIGKILL);
		}
	}
	json_t *finding = json_object_get(entry, "finding");

	json_integer_set(json_object_get(finding, "count"),
			 number(finding, "count") +
				 strtol(find_field(message, size, VB_FIELD_COUNT), NULL, 10));
}

static void print_summary(const json_t *findings, const long totals[VB_LEVELS], long suppressed)
{
	json_t *finding;
	size_t i;

	if (!totals[VB_LEVEL_ERROR] && !totals[VB_LEVEL_WARNING])
		return;
	fprintf(stderr, "verbena: %ld error%s and %ld warning%s", totals[VB_LEVEL_ERROR],
		totals[VB_LEVEL_ERROR] == 1 ? "" : "s", totals[VB_LEVEL_WARNING],
		totals[VB_LEVEL_WARNING] == 1 ? "" : "s");
	if (suppressed)
		fprintf(stderr, ", besides %ld suppressed", suppressed);
	if (untold[VB_LEVEL_ERROR] + untold[VB_LEVEL_WARNING])
		fprintf(stderr, "; only the first %d of each were shown", MOST_KEPT);
	fputc('\n', stderr);
	json_array_foreach(findings, i, finding) {
		if (number(finding, "count") > 1)
			fprintf(stderr, "  %ld times: %s: %s\n", number(finding, "count"),
				vb_json_get(finding, "rule"), vb_json_get(finding, "message"));
	}
}

json_t *vb_findings_conclude(bool command_failed, long *errors, long *suppressed)
{
	json_t *findings = json_array(), *entry;
	long totals[VB_LEVELS];
	size_t i;

	memcpy(totals, untold, sizeof(totals));
	*suppressed = 0;
	json_array_foreach(kept, i, entry) {
		json_t *finding = json_object_get(entry, "finding");
		enum vb_level level = (enum vb_level)number(entry, "level");
		long flags = number(entry, "flags");

		if (number(finding, "count") <= 0 ||
		    ((flags & VB_FINDING_IF_FAILED) && !command_failed))
			continue;
		if (is_suppressed(entry)) {
			++*suppressed;
			continue;
		}
		if (flags & ~VB_FINDING_FATAL)
			print(finding, level);
		totals[level]++;
		json_array_append(findings, finding);
	}
	print_summary(findings, totals, *suppressed);
	*errors = totals[VB_LEVEL_ERROR];
	return findings;
}
