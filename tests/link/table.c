/* What the stack does with the optional operations, and with a link that goes wrong. */
#include <dlfcn.h>

#include "full.h"
#include "harness/harness.h"

static void reset(void *controls)
{
	memset(controls, 0, sizeof(struct controls));
}

static struct controls *driver(void)
{
	struct controls *controls = dlsym(dlopen(DRIVER, RTLD_NOW | RTLD_NOLOAD), "controls");

	assert_non_null(controls);
	reset(controls);
	defer(reset, controls);
	return controls;
}

static void write_and_compare(struct pair p)
{
	fill(p.a->buf, 64 * KIB, 7);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = 64 * KIB);
	expect_ok(p.a->send_cq, 1);
	assert_filled(p.b->buf, 64 * KIB, 7);
}

static void a_link_is_opened_once_for_all_contexts_and_addresses(void **state)
{
	struct controls *controls = driver();
	struct pair p = pair_open(SETUP(.type = IBV_QPT_UD));

	release_now(p.a);
	assert_int_equal(controls->opens, 1);
	assert_int_equal(controls->closes, 0);
	release_now(p.b);
	assert_int_equal(controls->closes, 1);
}

static void a_failure_to_open_gives_the_drivers_reason(void **state)
{
	struct controls *controls = driver();
	struct ibv_device **devices = ibv_get_device_list(NULL);
	unsigned int descriptors = count_descriptors();

	capture_messages();
	controls->open_result = -ENXIO;
	assert_null_errno(ibv_open_device(devices[0]), ENXIO);
	assert_int_equal(count_messages("vb_link0: the link does not open: the cable is out"), 1);
	assert_int_equal(controls->closes, 0);
	release_all();
	assert_true(count_descriptors() <= descriptors);
	ibv_free_device_list(devices);
	write_and_compare(pair_open(DEFAULTS));
}

static void damaged_frames_are_sent_again(void **state)
{
	struct controls *controls = driver();

	controls->damage_one_in = 20;
	while (controls->damaged < 5)
		write_and_compare(pair_open(DEFAULTS));
}

static void the_smallest_window_still_lets_frames_through(void **state)
{
	driver()->window = 1;
	write_and_compare(pair_open(DEFAULTS));
}

static void the_mtu_follows_the_table_and_the_measure(void **state)
{
	struct controls *controls = driver();
	struct pair p = pair_unconnected(DEFAULTS);
	struct ibv_port_attr port;
	struct ibv_qp_attr attr;

	assert_ok(ibv_query_port(p.a->context, PORT, &port));
	assert_int_equal(port.active_mtu, IBV_MTU_2048);
	bring_up(p.a, IBV_QPS_INIT);
	int mask = step_attr(p.a, IBV_QPS_RTR, &attr);

	controls->largest_frame = 600;
	attr.path_mtu = IBV_MTU_1024;
	assert_int_equal(ibv_modify_qp(p.a->qp, &attr, mask), EINVAL);
	attr.path_mtu = IBV_MTU_512;
	assert_ok(ibv_modify_qp(p.a->qp, &attr, mask));
}

static void a_failed_link_is_named_and_left_alone(void **state)
{
	struct controls *controls = driver();
	struct pair p = pair_open(SETUP(.timeout = SHORT_TIMEOUT));

	capture_messages();
	controls->receive_error = -ECONNRESET;
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	await(count_messages("the link has failed"));
	controls->receives = 0;
	expect(p.a->send_cq, 1, IBV_WC_RETRY_EXC_ERR);
	assert_int_equal(controls->receives, 0);
	assert_int_equal(count_messages("Connection reset by peer"), 1);
}

static void check_forgotten(struct peer *parent, const void *arg)
{
	const struct controls *controls = arg;

	assert_int_equal(controls->forgets, 1);
	assert_int_equal(controls->closes, 0);
}

static void a_forked_child_forgets_and_does_not_close(void **state)
{
	struct controls *controls = driver();
	struct pair p = pair_open(DEFAULTS);

	peer_join(peer_fork(check_forgotten, controls));
	assert_int_equal(controls->forgets, 0);
	write_and_compare(p);
}

RUN_TESTS(TEST(a_link_is_opened_once_for_all_contexts_and_addresses),
	  TEST(a_failure_to_open_gives_the_drivers_reason), TEST(damaged_frames_are_sent_again),
	  TEST(the_smallest_window_still_lets_frames_through),
	  TEST(the_mtu_follows_the_table_and_the_measure),
	  TEST(a_failed_link_is_named_and_left_alone),
	  TEST(a_forked_child_forgets_and_does_not_close))
