/* The program's process stays its own: across fork, and for its signals. */
#include <signal.h>

#include "harness/harness.h"

static void fork_needs_no_preparation(void **state)
{
	end_open(DEFAULTS);
	assert_ok(ibv_fork_init());
	assert_int_equal(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
}

static void use_inherited_objects(struct peer *parent, const void *arg)
{
	struct end *end = (struct end *)arg;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };
	struct ibv_qp_init_attr init = qp_init_attr(end);
	struct ibv_wc wc;

	assert_int_not_equal(try_post(end, .op = IBV_WR_RDMA_WRITE, .length = 8), 0);
	assert_int_not_equal(try_post_recv(end, .length = 8), 0);
	assert_true(ibv_poll_cq(end->send_cq, 1, &wc) < 0);
	assert_int_not_equal(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE), 0);
	assert_null(ibv_reg_mr(end->pd, end->buf, 8, 0));
	assert_null(ibv_create_qp(end->pd, &init));

	/* Exit handlers do this. Whatever the calls answer, the parent must not notice. */
	ibv_destroy_qp(end->qp);
	ibv_destroy_cq(end->send_cq);
	ibv_destroy_cq(end->recv_cq);
	ibv_destroy_comp_channel(end->channel);
	ibv_dereg_mr(end->mr);
	ibv_dealloc_pd(end->pd);
	ibv_close_device(end->context);
}

static void inherited_objects_fail_and_the_parent_goes_on(void **state)
{
	struct end *end = peer_start(DEFAULTS, stay_passive);

	post(end, .op = IBV_WR_RDMA_READ, .id = 1, .length = 8);
	peer_join(peer_fork(use_inherited_objects, end));
	expect_ok(end->send_cq, 1);
	write_and_read_back(end);
	assert_int_equal(qp_state(end), IBV_QPS_RTS);
}

static void tell_descriptors(struct peer *parent, const void *unused)
{
	unsigned int count = count_descriptors();

	tell(parent, &count, sizeof(count));
}

static unsigned int descriptors_in_a_child(void)
{
	struct peer *child = peer_fork(tell_descriptors, NULL);
	unsigned int count;

	hear(child, &count, sizeof(count));
	peer_join(child);
	release_now(child);
	return count;
}

static void child_holds_none_of_our_descriptors(void **state)
{
	unsigned int before = descriptors_in_a_child();

	write_and_read_back(peer_start(DEFAULTS, stay_passive));
	/* The one more is the harness's socket to the peer. */
	assert_int_equal(descriptors_in_a_child(), before + 1);
}

static void child_opens_afresh_and_reaches_its_parent(void **state)
{
	struct pair earlier = pair_open(DEFAULTS);

	exchange(earlier.a, earlier.b);

	struct end *end = peer_start(DEFAULTS, stay_passive);

	write_and_read_back(end);
	peer_finish(end->peer);
	exchange(earlier.b, earlier.a);
}

static void check_snapshot(struct peer *parent, const void *buf)
{
	meet(parent);
	assert_filled(buf, KIB, 1);
	fill((void *)buf, KIB, 2);
}

static void registered_memory_is_copied_on_fork(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	fill(p.b->buf, KIB, 1);

	struct peer *child = peer_fork(check_snapshot, p.b->buf);

	write_and_read_back(p.a);
	peer_finish(child);
	assert_memory_equal(p.b->buf, p.a->buf, 64);
}

static void wait_for_own_signal(struct peer *parent, const void *unused)
{
	struct pair p = pair_open(DEFAULTS);
	sigset_t set;
	int signal;

	exchange(p.a, p.b);
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	assert_ok(sigprocmask(SIG_BLOCK, &set, NULL));
	/* A library thread that left it unblocked would take it, and end the process. */
	assert_ok(kill(getpid(), SIGTERM));
	sleep_ms(WATCH_MS);
	assert_ok(sigwait(&set, &signal));
}

static void library_threads_take_no_signals(void **state)
{
	peer_join(peer_fork(wait_for_own_signal, NULL));
}

RUN_TESTS(TEST(fork_needs_no_preparation), TEST(inherited_objects_fail_and_the_parent_goes_on),
	  TEST(child_holds_none_of_our_descriptors),
	  TEST(child_opens_afresh_and_reaches_its_parent),
	  TEST(registered_memory_is_copied_on_fork), TEST(library_threads_take_no_signals))
