/* Call stacks, as return addresses. Equal ones are the same object, and last for ever. */
#pragma once

#include <stdint.h>

#define VB_STACK_DEPTH 16

struct vb_stack {
	struct vb_stack *next;
	uint64_t hash;
	unsigned int depth;
	const void *frames[];
};

static inline uint64_t vb_hash_mix(uint64_t hash, uint64_t value)
{
	hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
	return hash ^ hash >> 29;
}

void vb_stacks_prepare(void);
/* This thread's, from the frame that `caller` returns to. NULL once too many are known. */
const struct vb_stack *vb_stack_take(const void *caller);
/* Its first few frames, mostly without unwinding. */
const struct vb_stack *vb_stack_take_quickly(const void *caller);
