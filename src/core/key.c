/* The table of keys, which all of a process's devices share. */
#include <errno.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/lock.h"
#include "core/memory.h"
#include "core/process.h"
#include "os/random.h"

#define HALF_BITS 12
#define HALF_MASK ((1U << HALF_BITS) - 1)
#define MOST_SLOTS (1U << (2 * HALF_BITS))
#define ROUNDS 4

static struct vb_region *no_slots[1];
struct vb_key_table vb_keys = { no_slots, 0 }, vb_unobserved_keys = { no_slots, 0 };

static uint32_t key_count, draws;
static uint64_t secret;

static uint32_t scramble(uint64_t value)
{
	value = (value ^ secret) * UINT64_C(0x9e3779b97f4a7c15);
	return (uint32_t)(((value ^ value >> 32) * UINT64_C(0xd6e8feb86659fd93)) >> 32);
}

/* A Feistel network permutes the count of draws, so no key returns within 2^24 of them. */
static uint32_t draw_key(void)
{
	uint32_t left = (draws >> HALF_BITS) & HALF_MASK, right = draws & HALF_MASK;

	for (uint32_t round = 1; round <= ROUNDS; round++) {
		uint32_t mixed = (left ^ scramble((uint64_t)round << 32 | right)) & HALF_MASK;

		left = right;
		right = mixed;
	}
	return (left << HALF_BITS | right) << 8 | (scramble(draws++) & 0xff);
}

/* Keys in different slots are still so in a larger table. */
static int grow(void)
{
	struct vb_key_table old = vb_keys;
	uint32_t size = MAX(2 * (old.mask + 1), 256);
	struct vb_region **slots = size <= MOST_SLOTS ? calloc(size, sizeof(void *)) : NULL;

	if (!slots)
		return -ENOMEM;
	vb_keys = (struct vb_key_table){ slots, size - 1 };
	if (!vb_observed())
		vb_unobserved_keys = vb_keys;
	for (uint32_t i = 0; i <= old.mask; i++)
		if (old.slots[i])
			*vb_key_slot(old.slots[i]->key) = old.slots[i];
	if (old.slots == no_slots)
		secret = vb_random();
	else
		free(old.slots);
	return 0;
}

int vb_key_add(struct vb_region *region)
{
	vb_assert_locked();
	if (key_count >= vb_keys.mask / 2 && grow())
		return -ENOMEM;
	/* Programs take small numbers for "no key". */
	do
		region->key = draw_key();
	while (region->key <= 0xff || *vb_key_slot(region->key));
	*vb_key_slot(region->key) = region;
	key_count++;
	return 0;
}

void vb_key_remove(const struct vb_region *region)
{
	vb_assert_locked();
	*vb_key_slot(region->key) = NULL;
	key_count--;
}

/* It keeps its slot until it is removed, so that its later uses can be explained. */
void vb_key_invalidate(uint32_t key)
{
	vb_assert_locked();
	(*vb_key_slot(key))->pd = NULL;
}

void vb_keys_forget(void)
{
	vb_process_abandon(vb_keys.slots);
	vb_unobserved_keys = vb_keys = (struct vb_key_table){ no_slots, 0 };
	key_count = 0;
}
