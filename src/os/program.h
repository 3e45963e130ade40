/* What the system knows of programs. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/xattr.h>

/* A link to this process's executable. */
#define VB_OWN_EXECUTABLE "/proc/self/exe"

static inline const char *vb_program_name(void)
{
	return program_invocation_short_name;
}

static inline bool vb_file_grants_capabilities(const char *path)
{
	return getxattr(path, "security.capability", NULL, 0) > 0;
}
