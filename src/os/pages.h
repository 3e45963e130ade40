/* Asking the kernel to act on the pages that hold a range. None is a cancellation point. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "util/compiler.h"

/* Only a hint: faults them in, so that their first use need not. */
VB_API void vb_pages_populate(void *start, size_t size, bool to_write);
/* Gives up the contents and the memory of those that lie wholly within it. */
void vb_pages_discard(void *start, size_t size);
/* Writes those that belong to a file to its storage. */
bool vb_pages_persist(void *start, size_t size);
