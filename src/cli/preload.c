/*
 * Our libraries carry the real sonames, so once they are preloaded the loader takes them for any
 * later request of those names, whatever search path the program was built with.
 */
#include "cli/cli.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/config.h"
#include "os/program.h"

#define LIBRARY_FOLDER "/lib/verbena"
/* Each library has a link with this prefix, for preloading by name; see src/CMakeLists.txt. */
#define LINK_PREFIX "verbena-"

const char *const vb_preload_variables[] = { "LD_PRELOAD", "LD_LIBRARY_PATH", "ASAN_OPTIONS",
					     NULL };

static const char *const libraries[] = {
	"libverbena-shim.so",
	"libibverbs.so.1",
	"librdmacm.so.1",
	"libibverbs.so",
	"librdmacm.so",
	"libmlx4.so.1",
	NULL,
};

char *vb_library_folder(void)
{
	char command[PATH_MAX];
	const char *prefix;

	if (!realpath(VB_OWN_EXECUTABLE, command))
		vb_die(VB_EXIT_FAILURE, "cannot find my own path through %s: %s", VB_OWN_EXECUTABLE,
		       strerror(errno));
	prefix = dirname(dirname(command));
	return vb_format("%s" LIBRARY_FOLDER, strcmp(prefix, "/") == 0 ? "" : prefix);
}

/* The loader has no way to quote its separators, or the words that it expands. */
static void check_loader_can_name(const char *folder, bool by_search)
{
	static const char *const special[] = { ":", "$ORIGIN", "$LIB", "$PLATFORM", "${" };
	const char *found = by_search && strchr(folder, ';') ? ";" : NULL;

	for (size_t i = 0; i < sizeof(special) / sizeof(special[0]); i++)
		if (strstr(folder, special[i]))
			found = special[i];
	if (found)
		vb_die(VB_EXIT_FAILURE,
		       "the dynamic loader cannot use the path %s, because it holds '%s'; move Verbena to another folder",
		       folder, found);
}

/* The loader would only warn, and the program would run on the system's libraries. */
static void check_readable(const char *folder, const char *prefix, const char *library)
{
	char *path = vb_format("%s/%s%s", folder, prefix, library);

	if (access(path, R_OK))
		vb_die(VB_EXIT_FAILURE, "cannot read %s: %s", path, strerror(errno));
	free(path);
}

static bool is_our_library(const char *entry)
{
#ifdef VB_SANITIZER_RUNTIME
	if (strcmp(entry, VB_SANITIZER_RUNTIME) == 0)
		return true;
#endif
	return strstr(entry, LIBRARY_FOLDER "/lib") || strstr(entry, LINK_PREFIX "lib") == entry;
}

/* The user's own entries. Those of an outer `verbena run`, perhaps of another build, go. */
static char *inherited_preloads(void)
{
	const char *inherited = getenv("LD_PRELOAD");
	char *entries = vb_format("%s", inherited ? inherited : "");
	char *kept = NULL;

	for (char *rest = entries, *entry; (entry = strsep(&rest, ": "));)
		if (*entry && !is_our_library(entry))
			vb_append(&kept, ":", entry);
	free(entries);
	return kept;
}

static void put_first(const char *variable, const char *item)
{
	const char *old = getenv(variable);
	char *list = NULL;

	if (old && strstr(old, item) == old && strcspn(old, ":") == strlen(item))
		return;
	vb_append(&list, ":", item);
	if (old && *old)
		vb_append(&list, ":", old);
	vb_set_variable(variable, list);
	free(list);
}

static void add_library(char **preloads, const char *folder, bool by_search, const char *library)
{
	char *entry = by_search ? vb_format(LINK_PREFIX "%s", library)
				: vb_format("%s/%s", folder, library);

	check_readable(folder, by_search ? LINK_PREFIX : "", library);
	vb_append(preloads, ":", entry);
	free(entry);
}

void vb_set_preload(void)
{
	char *folder = vb_library_folder();
	/* LD_PRELOAD splits at spaces; LD_LIBRARY_PATH does not. */
	bool by_search = strchr(folder, ' ');
	char *preloads = NULL, *inherited = inherited_preloads();

	check_loader_can_name(folder, by_search);
	check_readable(folder, "", "libverbena.so");
	/* It must see each free, also if the user preloads an allocator. */
	if (vb_options_in_force()->check)
		add_library(&preloads, folder, by_search, "libverbena-check.so");
	/* The user's come before the rest, so that they can wrap our functions. */
	if (inherited)
		vb_append(&preloads, ":", inherited);
	free(inherited);
	for (const char *const *library = libraries; *library; library++)
		add_library(&preloads, folder, by_search, *library);
#ifdef VB_SANITIZER_RUNTIME
	/* It has to come before libc, even in a program that was built without it. */
	vb_append(&preloads, ":", VB_SANITIZER_RUNTIME);
#endif
	vb_set_variable("LD_PRELOAD", preloads);
	if (by_search)
		put_first("LD_LIBRARY_PATH", folder);
	/* Without this, a program built with AddressSanitizer refuses to start under any preload.
	 */
	put_first("ASAN_OPTIONS", "verify_asan_link_order=0");
	free(preloads);
	free(folder);
}
