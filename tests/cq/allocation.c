/* Nothing is allocated between the creation of the queues and their destruction. */
#include <stdlib.h>

#include "rig.h"

void *libc_malloc(size_t size) __asm__("__libc_malloc");
void *libc_calloc(size_t count, size_t size) __asm__("__libc_calloc");

static unsigned int allocations;

void *malloc(size_t size)
{
	allocations++;
	return libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return libc_calloc(count, size);
}

static void only_the_tests_own_requests_are_allocated(void **state)
{
	for (int srq = 0; srq < 2; srq++) {
		allocations = 0;
		rig_open((struct vbcq_attr){ .entries = 2 * DEPTH }, srq);
		assert_true(allocations > 0);
		allocations = 0;
		for (unsigned int i = 0; i < 4 * DEPTH; i++) {
			post("usr");
			mock_complete(&mock.sq, 2 * i + 1, OK);
			mock_complete(&mock.rq, i, OK);
			process();
		}
		post("ur");
		assert_ok(vbcq_drain_qp(rig.qp, TIMEOUT_MS));
		assert_int_equal(allocations, rig.requests);
		rig_close(state);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { TEST(only_the_tests_own_requests_are_allocated) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
