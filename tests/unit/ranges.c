/* A search of a set of ranges finds exactly what looking at each one finds. */
#include "check/ranges.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#define COUNT 200

static struct vb_range random_range(void)
{
	uintptr_t start = (uintptr_t)random() % 5000;

	return (struct vb_range){ .start = start,
				  .end = start + 1 + random() % (1 << random() % 13) };
}

static void searches_agree_with_a_scan(void **state)
{
	static struct vb_range ranges[COUNT];
	struct vb_ranges set = { 0 };

	srandom(1);
	for (int round = 0; round < 5000; round++) {
		struct vb_range *changed = &ranges[random() % COUNT], query = random_range();
		int found[COUNT] = { 0 };

		if (changed->end)
			vb_ranges_remove(&set, changed);
		*changed = random() % 4 ? random_range() : (struct vb_range){ 0 };
		if (changed->end)
			vb_ranges_add(&set, changed);
		vb_ranges_each(range, &set, query.start, query.end)
			found[range - ranges]++;
		for (int i = 0; i < COUNT; i++)
			assert_int_equal(found[i],
					 vb_range_overlaps(&ranges[i], query.start, query.end));
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(searches_agree_with_a_scan) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
