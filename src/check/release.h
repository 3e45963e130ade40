/* How the wrappers of free and munmap tell the checker of memory that the program gives back. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "util/compiler.h"

struct vb_release {
	const char *call;
	const void *caller;
	uintptr_t start, end;
	uint64_t serial; /* what is posted or registered later may be in memory that was reused */
};

/* Call these without the lock. The first two do not take it, and are quick. */
VB_API bool vb_release_is_watched(void);
/* Before the memory goes. Returns false if it surely holds no region. */
VB_API bool vb_release_begin(struct vb_release *release);
/* The program no longer owns the bytes. */
VB_API void vb_release_bytes(const struct vb_release *release);
/* The addresses no longer lead to the same pages. */
VB_API void vb_release_pages(const struct vb_release *release);
