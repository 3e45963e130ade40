#include "check/ranges.h"

#include <stddef.h>

static int compare(const struct vb_range *a, const struct vb_range *b)
{
	if (a->start != b->start)
		return a->start < b->start ? -1 : 1;
	if (a->end != b->end)
		return a->end < b->end ? -1 : 1;
	return (a > b) - (a < b);
}

RB_GENERATE_INTERNAL(vb_range_tree, vb_range, node, compare, __attribute__((unused)) static)

/* Its length is below 2 << order. */
static unsigned int order_of(const struct vb_range *range)
{
	return 63 - (unsigned int)__builtin_clzll(range->end - range->start);
}

void vb_ranges_add(struct vb_ranges *set, struct vb_range *range)
{
	RB_INSERT(vb_range_tree, &set->trees[order_of(range)], range);
	set->used |= UINT64_C(1) << order_of(range);
}

void vb_ranges_remove(struct vb_ranges *set, struct vb_range *range)
{
	struct vb_range_tree *tree = &set->trees[order_of(range)];

	RB_REMOVE(vb_range_tree, tree, range);
	if (RB_EMPTY(tree))
		set->used &= ~(UINT64_C(1) << order_of(range));
}

static struct vb_range *first_overlap(struct vb_range *range, uintptr_t start, uintptr_t end)
{
	for (; range && range->start < end; range = RB_NEXT(vb_range_tree, NULL, range))
		if (range->end > start)
			return range;
	return NULL;
}

struct vb_range *vb_ranges_next(struct vb_ranges *set, struct vb_range *after, uintptr_t start,
				uintptr_t end)
{
	struct vb_range *found =
		after ? first_overlap(RB_NEXT(vb_range_tree, NULL, after), start, end) : NULL;
	uint64_t orders = after ? set->used & ~UINT64_C(1) << order_of(after) : set->used;

	for (; !found && orders; orders &= orders - 1) {
		int order = __builtin_ctzll(orders);
		uintptr_t longest = ((uintptr_t)2 << order) - 1;
		struct vb_range from = { .start = start > longest ? start - longest : 0 };

		found = first_overlap(RB_NFIND(vb_range_tree, &set->trees[order], &from), start,
				      end);
	}
	return found;
}
