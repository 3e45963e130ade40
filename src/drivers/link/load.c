#include "drivers/link/load.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "util/compiler.h"
#include "util/number.h"
#include "wire/ib.h"

#define SMALLEST_TABLE offsetof(struct vb_link, largest_frame)
#define LARGEST_TABLE 1024 /* that any version will have */
#define SMALLEST_FRAME (256 + VB_IB_OVERHEAD)

_Static_assert(VB_LINK_DEFAULT_FRAME == 1024 + VB_IB_OVERHEAD &&
		       VB_LINK_LARGEST_FRAME == 4096 + VB_IB_OVERHEAD,
	       "the public sizes are an MTU and the most that a packet adds to it");

VB_PRINTF(2) static void *refuse(char *why, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(why, VB_LINK_REFUSAL_MAX, format, arguments);
	va_end(arguments);
	return NULL;
}

static const char *loader_reason(const char *path)
{
	const char *reason = dlerror();
	size_t length = strlen(path);

	return !strncmp(reason, path, length) && reason[length] == ':' ? reason + length + 2
								       : reason;
}

static const void *find_table(const char *path, char *why)
{
	struct stat status;

	if (stat(path, &status))
		return refuse(why, "cannot be read: %s", strerror(errno));
	/* The loader would wait for ever on a pipe. */
	if (!S_ISREG(status.st_mode))
		return refuse(why, "is not a link driver: it is not a regular file");
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);

	if (!library)
		return refuse(why, "cannot be loaded as a link driver: %s", loader_reason(path));
	return dlsym(library, "verbena_link")
		       ?: refuse(why, "is not a link driver: it does not export 'verbena_link'");
}

static const char *missing_operation(const struct vb_link *table)
{
	return !table->open	 ? "open"
	       : !table->close	 ? "close"
	       : !table->send	 ? "send"
	       : !table->receive ? "receive"
				 : NULL;
}

const void *vb_link_load(const char *path, struct vb_link *table, char why[VB_LINK_REFUSAL_MAX])
{
	const char *original = find_table(path, why);
	size_t size;

	if (!original)
		return NULL;
	memcpy(&size, original, sizeof(size));
	if (size < SMALLEST_TABLE || size > LARGEST_TABLE || size % sizeof(void *))
		return refuse(why,
			      "gives %zu as its table's size; set .size = sizeof(struct vb_link)",
			      size);
	for (size_t at = sizeof(*table); at < size; at++)
		if (original[at])
			return refuse(
				why,
				"needs a newer Verbena: it sets byte %zu of its table, and version " VB_VERSION
				" knows only the first %zu",
				at, sizeof(*table));

	*table = (struct vb_link){ 0 };
	memcpy(table, original, MIN(size, sizeof(*table)));
	if (missing_operation(table))
		return refuse(why, "lacks the required operation '%s'", missing_operation(table));
	table->largest_frame =
		MIN(table->largest_frame ?: VB_LINK_DEFAULT_FRAME, VB_LINK_LARGEST_FRAME);
	if (table->largest_frame < SMALLEST_FRAME)
		return refuse(why, "has a largest_frame of %zu, but the smallest MTU needs %d",
			      table->largest_frame, SMALLEST_FRAME);
	return original;
}
