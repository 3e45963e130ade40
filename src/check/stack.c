#include "check/stack.h"

#include <execinfo.h>
#include <stdlib.h>
#include <string.h>

#include "core/lock.h"
#include "os/guard.h"
#include "os/process.h"
#include "util/number.h"

#define OWN_FRAMES 12
#define BUCKETS 4096
#define MOST_STACKS 32768
#define QUICK_DEPTH 6
#define SETS 64
#define WAYS 16
#define SMALLEST_PAGE 4096
#define WORDS_SEARCHED 8192

/* Where a stack's return addresses lay. While they still do, the thread has come the same way. */
struct sighting {
	const void *const *base;
	const struct vb_stack *stack;
	uint16_t slots[QUICK_DEPTH];
};

static struct vb_stack *buckets[BUCKETS];
static unsigned int stack_count;
static struct sighting sightings[SETS][WAYS];
static bool may_read_stack;

void vb_stacks_prepare(void)
{
	void *frame;

	/* The first call loads libgcc's unwinder. Without one, a stack is only its first frame. */
	backtrace(&frame, 1);
	may_read_stack = !vb_under_valgrind();
}

static const struct vb_stack *intern(const void *const *frames, unsigned int depth)
{
	size_t size = depth * sizeof(*frames);
	uint64_t hash = 0;

	vb_assert_locked();
	for (unsigned int i = 0; i < depth; i++)
		hash = vb_hash_mix(hash, (uintptr_t)frames[i]);

	struct vb_stack **bucket = &buckets[hash % BUCKETS], *stack;

	for (stack = *bucket; stack; stack = stack->next)
		if (stack->hash == hash && stack->depth == depth)
			return stack;
	stack = stack_count < MOST_STACKS ? malloc(sizeof(*stack) + size) : NULL;
	if (!stack)
		return NULL;
	*stack = (struct vb_stack){ *bucket, hash, depth };
	memcpy(stack->frames, frames, size);
	stack_count++;
	return *bucket = stack;
}

const struct vb_stack *vb_stack_take(const void *caller)
{
	void *frames[OWN_FRAMES + VB_STACK_DEPTH];
	int depth = backtrace(frames, vb_count_of(frames));

	for (int first = 0; first < depth; first++)
		if (frames[first] == caller)
			return intern((const void *const *)&frames[first],
				      (unsigned int)MIN(depth - first, VB_STACK_DEPTH));
	return intern(&caller, 1);
}

/* These two read other functions' frames, which sanitizers would object to. */
__attribute__((no_sanitize("address", "thread"), noinline)) static bool
still_there(const struct sighting *sighting)
{
	for (unsigned int i = 0; i < sighting->stack->depth; i++)
		if (sighting->base[sighting->slots[i]] != sighting->stack->frames[i])
			return false;
	return true;
}

/* Returns how many of the frames it has found. */
__attribute__((no_sanitize("address", "thread"), noinline)) static unsigned int
find_slots(struct sighting *sighting, const struct vb_stack *stack)
{
	unsigned int found = 0;

	for (uint16_t slot = 0; slot < WORDS_SEARCHED && found < MIN(stack->depth, QUICK_DEPTH);
	     slot++) {
		const void *const *word = &sighting->base[slot];

		if ((uintptr_t)word % SMALLEST_PAGE == 0 &&
		    !vb_guarded_probe((void *)(uintptr_t)word, 1, false))
			break;
		if (*word == stack->frames[found])
			sighting->slots[found++] = slot;
	}
	return found;
}

const struct vb_stack *vb_stack_take_quickly(const void *caller)
{
	struct sighting new = { .base = __builtin_frame_address(0) };
	struct sighting *set =
		sightings[vb_hash_mix((uintptr_t)caller, (uintptr_t) new.base) % SETS];

	for (int way = 0; way < WAYS && set[way].stack; way++)
		if (set[way].base == new.base &&
		    set[way].stack->frames[0] == caller &&still_there(&set[way]))
			return set[way].stack;

	const struct vb_stack *stack = vb_stack_take(caller);
	unsigned int found = stack && may_read_stack ? find_slots(&new, stack) : 0;

	new.stack = found ? intern(stack->frames, found) : NULL;
	if (!new.stack)
		return stack;
	memmove(set + 1, set, (WAYS - 1) * sizeof(*set));
	set[0] = new;
	return new.stack;
}
