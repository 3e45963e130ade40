/* Telling, in a few instructions, the paths that may be in core/sysfs.h from all others. */
#pragma once

#include <stdbool.h>

#include "abi/shim/next.h"
#include "core/sysfs.h"

/* Not strncmp, which a sanitizer that has yet to start would intercept. */
VB_UNCHECKED static inline bool vb_starts_with(const char *text, const char *prefix)
{
	while (*prefix && *text == *prefix)
		text++, prefix++;
	return !*prefix;
}

VB_UNCHECKED static inline bool vb_path_may_be_ours(const char *path)
{
	/* libc's headers promise the compiler that no path is null, but some callers pass one. */
	__asm__("" : "+r"(path));
	return vb_unlikely(path && (vb_starts_with(path, "/sys/class/infiniband") ||
				    vb_starts_with(path, "/dev/infiniband")));
}
