/* A mark on a file that others can see while it lasts, and that changes nothing in the file. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/*
 * Returns a new descriptor, whose closing takes the mark away, or a negative errno.
 * `shared` says whether anyone else has the same mark there.
 */
int vb_file_mark(int fd, uint32_t mark, bool *shared);
