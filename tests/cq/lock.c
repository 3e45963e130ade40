/* The biased lock excludes while its favourite is displaced again and again. */
#include "cq/lock.h"

#include <unistd.h>

#include "os/thread.h"
#include "rig.h"

#define VISITS 300

static struct vb_biased_lock lock;
static volatile unsigned long counter;
static atomic_bool visited;

static void *visit(void *unused)
{
	for (int i = 0; i < VISITS; i++) {
		usleep(100);
		vb_biased_lock(&lock);
		unsigned long before = counter;

		for (int spin = 0; spin < 100; spin++)
			vb_cpu_relax();
		counter = before + 1;
		vb_biased_unlock(&lock);
	}
	visited = true;
	return NULL;
}

static void no_update_is_lost(void **state)
{
	unsigned long turns = 0, favoured = 0;
	pthread_t visitor;

	vb_biased_init(&lock);
	assert_ok(pthread_create(&visitor, NULL, visit, NULL));
	for (; !visited || turns < 10000; turns++) {
		vb_biased_lock(&lock);
		favoured += !lock.ordinary;
		counter++;
		vb_biased_unlock(&lock);
	}
	pthread_join(visitor, NULL);
	assert_int_equal(counter, turns + VISITS);
	assert_int_equal(favoured > 0, vb_threads_can_fence());
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(no_update_is_lost) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
