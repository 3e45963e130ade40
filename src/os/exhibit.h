/*
 * Memory that stands in for the heap, and that the same user's other processes can read through
 * /proc/PID/fd. They cannot write it, and it is no file.
 */
#pragma once

#include <stddef.h>

struct vb_exhibit {
	void *memory;
	size_t size;
	int fd;
	void *copy;
};

/* It lasts as long as the process. Returns a negative errno on failure. */
int vb_exhibit_open(struct vb_exhibit *exhibit, const char *label, size_t size);

/* For fork: a private copy of the first `used` bytes, which then takes its place or is dropped. */
void vb_exhibit_copy(struct vb_exhibit *exhibit, size_t used);
void vb_exhibit_become_copy(struct vb_exhibit *exhibit);
void vb_exhibit_drop_copy(struct vb_exhibit *exhibit);

/* Tell AddressSanitizer, if the program has it, which parts are in use. */
void vb_exhibit_allow(const void *start, size_t size);
void vb_exhibit_forbid(const void *start, size_t size);
