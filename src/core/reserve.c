#include "core/reserve.h"

#include <assert.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define SLOTS 256

static _Alignas(max_align_t) char slots[SLOTS][VB_RESERVE_LARGEST];
static atomic_bool taken[SLOTS];

void *vb_reserve_allocate(size_t size)
{
	void *memory = calloc(1, size);

	assert(size <= VB_RESERVE_LARGEST);
	for (size_t slot = 0; !memory && slot < SLOTS; slot++)
		if (!atomic_exchange(&taken[slot], true))
			memory = memset(slots[slot], 0, size);
	return memory;
}

void vb_reserve_free(void *memory)
{
	size_t slot = ((uintptr_t)memory - (uintptr_t)slots) / VB_RESERVE_LARGEST;

	if (slot < SLOTS)
		taken[slot] = false;
	else
		free(memory);
}
