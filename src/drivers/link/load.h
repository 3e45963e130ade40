/* Loading a link driver. The command does it too, to refuse a bad one before the program starts. */
#pragma once

#include <verbena/link.h>

#define VB_LINK_REFUSAL_MAX 1400 /* the loader's own reasons hold the path */

/*
 * Copies the driver's table, with the defaults for what it lacks. Returns the original, which is
 * never unloaded, or NULL. `why` is a predicate for the file, such as "is not a link driver".
 */
const void *vb_link_load(const char *path, struct vb_link *table, char why[VB_LINK_REFUSAL_MAX]);
