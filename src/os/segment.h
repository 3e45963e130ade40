/* Memory that processes share by descriptor. It has no name, and a forked child does not get it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* An empty file that can be sealed, and may grow to `size`. Returns -1 with errno. */
int vb_memory_file(const char *label, size_t size, bool close_on_exec);
/* Returns a descriptor for zeroed memory whose size nobody can change, or a negative errno. */
int vb_segment_create(const char *label, size_t size);
/* A copy that cannot be changed. Returns -1 with errno, or a descriptor that fork keeps. */
int vb_segment_of_text(const char *text, size_t size, bool close_on_exec);
/* Returns NULL with errno, also if touching the memory could ever fault. */
void *vb_segment_map(int fd, size_t size, bool writable);
/* A private page at a random address, far from where any program keeps anything. */
void *vb_segment_map_landmark(void);
/* Does nothing to NULL. */
void vb_segment_unmap(const void *memory, size_t size);
