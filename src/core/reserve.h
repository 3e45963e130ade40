/*
 * Memory for events. No call is there to fail when one cannot be made, and a program that misses
 * it waits for ever, so a few hundred are kept in reserve. These need no lock.
 */
#pragma once

#include <stddef.h>

#define VB_RESERVE_LARGEST 512

/* Zeroed. NULL once both the heap and the reserve are used up. */
void *vb_reserve_allocate(size_t size);
void vb_reserve_free(void *memory);
