/* The moderation rule, against simulated traffic. */
#include "cq/moderation.h"
#include "os/clock.h"
#include "rig.h"

#define SLEEPS 20000

struct traffic {
	struct vb_moderation state;
	uint64_t now, completions, delay;
};

/* One completion each `gap`, but no more than `window` before the poller answers. */
static double run(struct traffic *traffic, uint64_t gap, uint64_t window)
{
	uint64_t start = traffic->now, before = traffic->completions;

	for (int i = 0; i < SLEEPS; i++) {
		uint64_t slept = traffic->delay > gap ? traffic->delay : gap;

		traffic->now += slept;
		traffic->completions += slept / gap < window ? slept / gap : window;
		traffic->delay = vb_moderate(&traffic->state, traffic->completions, traffic->now);
		assert_in_range(traffic->delay, 0, 64 * VB_MICROSECOND);
	}
	/* The share of the offered rate that got through. */
	return (double)((traffic->completions - before) * gap) / (double)(traffic->now - start);
}

static void a_stream_is_batched_until_it_ends(void **state)
{
	struct traffic traffic = { 0 };

	assert_true(run(&traffic, 2 * VB_MICROSECOND, 1000) > 0.99);
	assert_true(traffic.completions > 16 * SLEEPS);
	assert_true(traffic.delay);
	assert_ok(vb_moderate(&traffic.state, traffic.completions, traffic.now + traffic.delay));
}

static void traffic_that_waits_for_answers_keeps_its_rate(void **state)
{
	for (uint64_t window = 1; window <= 16; window *= 2) {
		struct traffic traffic = { 0 };

		assert_true(run(&traffic, 2 * VB_MICROSECOND, window) > 0.9);
		run(&traffic, 2 * VB_MICROSECOND, 1000);
		assert_true(run(&traffic, 2 * VB_MICROSECOND, window) > 0.85);
	}
}

static void sparse_traffic_is_never_delayed(void **state)
{
	struct traffic traffic = { 0 };

	run(&traffic, VB_MILLISECOND, 1000);
	assert_int_equal(traffic.delay + traffic.state.next_pause, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_stream_is_batched_until_it_ends),
		cmocka_unit_test(traffic_that_waits_for_answers_keeps_its_rate),
		cmocka_unit_test(sparse_traffic_is_never_delayed),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
