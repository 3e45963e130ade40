/* Sets of address ranges, which may overlap. One that is all zeros is empty. */
#pragma once

#include <bsd/sys/tree.h>
#include <stdbool.h>
#include <stdint.h>

struct vb_range {
	RB_ENTRY(vb_range) node;
	uintptr_t start, end;
};

/* A tree for each power of two in length, so a search knows how far back a range may start. */
struct vb_ranges {
	RB_HEAD(vb_range_tree, vb_range) trees[64];
	uint64_t used;
};

static inline bool vb_range_overlaps(const struct vb_range *range, uintptr_t start, uintptr_t end)
{
	return range->start < end && start < range->end;
}

/* The range must not be empty. */
void vb_ranges_add(struct vb_ranges *set, struct vb_range *range);
void vb_ranges_remove(struct vb_ranges *set, struct vb_range *range);
/* The next range that overlaps, or with NULL the first. */
struct vb_range *vb_ranges_next(struct vb_ranges *set, struct vb_range *after, uintptr_t start,
				uintptr_t end);

/* Declares `range`. The body may remove it, but no other. */
#define vb_ranges_each(range, set, start, end)                                                     \
	for (struct vb_range * range, *next_ = vb_ranges_next(set, NULL, start, end);              \
	     (range = next_) && (next_ = vb_ranges_next(set, range, start, end), true);)
