/* What the kernel would show of the devices in /sys and /dev. Nothing of it is on disk. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "util/compiler.h"

struct vb_sysfs_file {
	mode_t mode;
	ino_t inode;
	char path[256]; /* canonical */
	size_t size;
	/* A folder holds its entries, each a DT_* byte and a name with its terminator. */
	char content[4096];
};

/*
 * Takes an absolute path, and the lock. Gives 1 for a file of ours, 0 for a path that is left to
 * the system, or a negative errno. It leaves errno alone.
 */
VB_API int vb_sysfs_look_up(const char *path, struct vb_sysfs_file *file);
/* Whether the program has looked for devices, and this thread is not in the library. No lock. */
VB_API bool vb_sysfs_is_wanted(void);
/* Returns a descriptor that belongs to the program, or -1 with errno. No lock. */
VB_API int vb_sysfs_open(const struct vb_sysfs_file *file, bool close_on_exec);
