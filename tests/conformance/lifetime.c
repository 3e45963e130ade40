/* Objects outlive their children, and leave nothing behind. */
#include "harness/harness.h"

static void parents_in_use_are_busy_and_stay_usable(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	assert_int_equal(ibv_dealloc_pd(p.a->pd), EBUSY);
	assert_int_equal(ibv_destroy_cq(p.a->send_cq), EBUSY);
	assert_int_equal(ibv_destroy_cq(p.a->recv_cq), EBUSY);
	assert_int_equal(ibv_destroy_comp_channel(p.a->channel), EBUSY);
	exchange(p.a, p.b);
	exchange(p.b, p.a);
}

static void a_region_alone_holds_its_pd(void **state)
{
	struct end *end = end_open(DEFAULTS);

	destroy_qp(end);
	assert_int_equal(ibv_dealloc_pd(end->pd), EBUSY);
}

static void a_queue_pair_alone_holds_its_pd(void **state)
{
	struct end *end = end_open(DEFAULTS);

	assert_ok(ibv_dereg_mr(end->mr));
	end->mr = NULL;
	assert_int_equal(ibv_dealloc_pd(end->pd), EBUSY);
}

static void queue_pairs_are_destroyed_in_mid_transfer(void **state)
{
	static const enum ibv_wr_opcode ops[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						  IBV_WR_RDMA_READ };

	for (int round = 0; round < 12; round++) {
		struct pair p = pair_open(SETUP(.size = 2 * MIB));

		for (int i = 0; i < 4; i++) {
			post_recv(p.b, .length = 2 * MIB);
			post(p.a, .op = ops[round % 3], .length = 2 * MIB);
		}
		/* Closing an end unmaps its buffer, so any later access would show. */
		release_now(round % 2 ? p.a : p.b);
		release_all();
	}

	struct pair p = pair_open(DEFAULTS);

	exchange(p.a, p.b);
}

static void connect_and_close(void)
{
	struct end *end = peer_start(DEFAULTS, stay_passive);
	struct pair p = pair_open(DEFAULTS);

	write_and_read_back(end);
	exchange(p.a, p.b);
	peer_finish(end->peer);
	release_all();
}

static void descriptors_and_threads_do_not_pile_up(void **state)
{
	connect_and_close();

	unsigned int descriptors = count_descriptors(), threads = count_threads();

	for (int round = 0; round < 20; round++)
		connect_and_close();
	await(count_descriptors() <= descriptors);
	await(count_threads() <= threads);
}

static void peers_that_left_hold_no_descriptors(void **state)
{
	struct pair lasting = pair_open(DEFAULTS);

	exchange(lasting.a, lasting.b);

	unsigned int descriptors = count_descriptors();

	for (int round = 0; round < 10; round++) {
		struct end *end = peer_start(DEFAULTS, stay_passive);
		struct peer *peer = end->peer;

		write_and_read_back(end);
		(round % 2 ? peer_kill : peer_finish)(peer);
		release_now(end);
		release_now(peer);
	}
	await(count_descriptors() <= descriptors);
}

static void destroy_many(void *object)
{
	for (struct ibv_qp **qp = object; *qp; qp++)
		assert_ok(ibv_destroy_qp(*qp));
}

static void thousands_of_queue_pairs(void **state)
{
	const size_t count = 2000;
	struct end a = *pair_unconnected(SETUP(.depth = 2)).a, b = a;
	struct ibv_qp **qps = (void *)pages((count + 1) * sizeof(void *));
	struct ibv_qp_init_attr init = qp_init_attr(&a);

	defer(destroy_many, qps);
	a.remote = b.remote = a.self;
	for (size_t i = 0; i < count; i += 2) {
		a.qp = qps[i] = ibv_create_qp(a.pd, &init);
		b.qp = qps[i + 1] = ibv_create_qp(a.pd, &init);
		assert_true(a.qp && b.qp);
		a.remote.qpn = b.qp->qp_num;
		b.remote.qpn = a.qp->qp_num;
		bring_up(&a, IBV_QPS_RTS);
		bring_up(&b, IBV_QPS_RTS);
	}
	for (size_t i = 0; i < count; i++) {
		a.qp = qps[i];
		b.qp = qps[i ^ 1];
		post_recv(&b, .id = i);
		post(&a, .op = IBV_WR_SEND, .id = i);
		assert_int_equal(expect_ok(b.recv_cq, i).qp_num, b.qp->qp_num);
		assert_int_equal(expect_ok(a.send_cq, i).qp_num, a.qp->qp_num);
	}
}

RUN_TESTS(TEST(parents_in_use_are_busy_and_stay_usable), TEST(a_region_alone_holds_its_pd),
	  TEST(a_queue_pair_alone_holds_its_pd), TEST(queue_pairs_are_destroyed_in_mid_transfer),
	  TEST(descriptors_and_threads_do_not_pile_up), TEST(peers_that_left_hold_no_descriptors),
	  TEST(thousands_of_queue_pairs))
