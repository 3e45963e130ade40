/* A suppressions file: lines of RULE:PATTERN. */
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/check/supervisor.h"

#define LARGEST_FILE (1 << 20)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SPACES " \t"

static struct suppression {
	struct suppression *next;
	const char *rule; /* NULL for any */
	const char *pattern;
} * suppressions;

static char *trim(char *word)
{
	word += strspn(word, SPACES);
	for (size_t length = strlen(word); length && strchr(SPACES, word[length - 1]);)
		word[--length] = '\0';
	return word;
}

static const char *find_rule(char *word)
{
	for (char *gap = word; (gap = strchr(gap, '_'));)
		*gap = '-';
	for (int rule = 0; rule < VB_RULES; rule++)
		if (!strcasecmp(word, vb_rules[rule].name))
			return vb_rules[rule].name;
	return NULL;
}

static char *complain_of_rule(const char *word, int line)
{
	char *choices = NULL;

	for (int rule = 0; rule < VB_RULES; rule++)
		vb_append(&choices, ", ", vb_rules[rule].name);
	char *complaint = vb_format(
		":%d: unknown rule '%.64s'; write RULE:PATTERN, where RULE is * or one of: %s",
		line, word, choices);

	free(choices);
	return complaint;
}

static char *add_line(char *line, int number)
{
	/* A comment starts a line or follows a space, because C++ names can hold a '#'. */
	for (char *mark = line; (mark = strchr(mark, '#')); mark++)
		if (mark == line || strchr(SPACES, mark[-1]))
			mark[0] = mark[1] = '\0';
	if (!*trim(line))
		return NULL;
	char *word = trim(strsep(&line, ":"));
	const char *rule = find_rule(word), *pattern = line ? trim(line) : "*";

	if (!rule && strcmp(word, "*") != 0)
		return complain_of_rule(word, number);
	if (!*pattern)
		return vb_format(":%d: the pattern is empty; * matches everything", number);
	struct suppression *entry = malloc(sizeof(*entry));

	if (!entry)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	*entry = (struct suppression){ suppressions, rule, pattern };
	suppressions = entry;
	return NULL;
}

char *vb_suppressions_parse(char *text, size_t size)
{
	char *line = text + (strncmp(text, BYTE_ORDER_MARK, 3) ? 0 : 3), *complaint = NULL;

	for (struct suppression *old; (old = suppressions); free(old))
		suppressions = old->next;
	if (strlen(text) != size)
		return vb_format(" is not UTF-8 text; if it is UTF-16, save it as UTF-8");
	for (int number = 1; *line && !complaint; number++) {
		char *end = line + strcspn(line, "\r\n");
		char *next = end + (!strncmp(end, "\r\n", 2) ? 2 : *end != '\0');

		*end = '\0';
		complaint = add_line(line, number);
		line = next;
	}
	return complaint;
}

void vb_suppressions_load(const char *path)
{
	static char text[LARGEST_FILE + 1];
	FILE *file = fopen(path, "re");
	size_t size = file ? fread(text, 1, sizeof(text), file) : 0;

	if (!file || ferror(file))
		vb_die(VB_EXIT_USAGE, "cannot read %s: %s", path, strerror(errno));
	fclose(file);
	if (size > LARGEST_FILE)
		vb_die(VB_EXIT_USAGE, "%s is larger than %d bytes", path, LARGEST_FILE);
	char *complaint = vb_suppressions_parse(text, size);

	if (complaint)
		vb_die(VB_EXIT_USAGE, "%s%s", path, complaint);
}

/* A path also matches by any of its endings, so that "src/pool.c" needs no star. */
static bool matches(const char *pattern, const char *name)
{
	for (; name; name = strchr(name, '/') ? strchr(name, '/') + 1 : NULL)
		if (!fnmatch(pattern, name, 0))
			return true;
	return false;
}

static bool matches_frame(const char *pattern, const json_t *frame)
{
	const char *function = vb_json_get(frame, "function"), *file = vb_json_get(frame, "file");
	char *bare = vb_format("%.*s", function ? (int)strcspn(function, "(") : 0, function ?: "");
	char *line = vb_format("%s:%lld", file ?: "",
			       json_integer_value(json_object_get(frame, "line")));
	bool found = matches(pattern, function) || matches(pattern, bare) ||
		     matches(pattern, file) || matches(pattern, line) ||
		     matches(pattern, vb_json_get(frame, "module"));

	free(bare);
	free(line);
	return found;
}

static bool matches_finding(const char *pattern, const json_t *finding)
{
	json_t *place, *frame;
	size_t i, j;

	json_array_foreach(json_object_get(finding, "places"), i, place) {
		json_array_foreach(json_object_get(place, "frames"), j, frame) {
			if (matches_frame(pattern, frame))
				return true;
		}
	}
	return matches(pattern, vb_json_get(finding, "program"));
}

bool vb_is_suppressed(const json_t *finding)
{
	for (const struct suppression *entry = suppressions; entry; entry = entry->next)
		if ((!entry->rule || !strcmp(entry->rule, vb_json_get(finding, "rule"))) &&
		    matches_finding(entry->pattern, finding))
			return true;
	return false;
}
