/* Every verb may be called from several threads at once. */
#include <pthread.h>
#include <stdatomic.h>

#include "harness/harness.h"

#define THREADS 4
#define ROUNDS 500

struct job {
	void (*body)(struct pair, int index);
	struct pair pair;
	int index;
};

static void *run_job(void *arg)
{
	struct job *job = arg;

	job->body(job->pair, job->index);
	return NULL;
}

/* Thread i works on pairs[i % count]. */
static void in_threads(void (*body)(struct pair, int), const struct pair *pairs, int count)
{
	pthread_t threads[THREADS];
	struct job jobs[THREADS];

	/* cmocka cannot leave a test from another thread, but it can print and abort. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	for (int i = 0; i < THREADS; i++) {
		jobs[i] = (struct job){ body, pairs[i % count], i };
		assert_ok(pthread_create(&threads[i], NULL, run_job, &jobs[i]));
	}
	for (int i = 0; i < THREADS; i++)
		assert_ok(pthread_join(threads[i], NULL));
	unsetenv("CMOCKA_TEST_ABORT");
}

static void talk(struct pair p, int index)
{
	for (int round = 0; round < ROUNDS / 5; round++) {
		exchange(p.a, p.b);
		write_and_read_back(p.b);
	}
}

static void a_connection_each(void **state)
{
	struct pair pairs[THREADS];

	for (int i = 0; i < THREADS; i++)
		pairs[i] = pair_open(DEFAULTS);
	in_threads(talk, pairs, THREADS);
}

static atomic_uchar sent[THREADS * ROUNDS], received[THREADS * ROUNDS];

static void tally(struct ibv_cq *cq, atomic_uchar *seen)
{
	struct ibv_wc wc = next_completion(cq);

	assert_int_equal(wc.status, IBV_WC_SUCCESS);
	assert_int_equal(seen[wc.wr_id]++, 0);
}

static void post_and_poll(struct pair p, int index)
{
	for (int id = index * ROUNDS; id < (index + 1) * ROUNDS; id++) {
		post_recv(p.b, .id = id);
		post(p.a, .op = IBV_WR_SEND, .id = id);
		tally(p.a->send_cq, sent);
		tally(p.b->recv_cq, received);
	}
}

static void one_connection_completes_each_request_once(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	in_threads(post_and_poll, &p, 1);
	expect_none(p.a->send_cq);
	expect_none(p.b->recv_cq);
}

static uint64_t *counter;
static struct ibv_mr *counter_regions[THREADS];

static void count_up(struct pair p, int index)
{
	for (int round = 0; round < ROUNDS; round++) {
		post(p.a, .op = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .compare_add = 1,
		     .remote = counter_regions[index]);
		expect_ok(p.a->send_cq, 0);
	}
}

static void atomics_from_several_connections_lose_nothing(void **state)
{
	struct pair pairs[THREADS];

	require(ATOMICS);
	counter = (uint64_t *)pages(sizeof(*counter));
	for (int i = 0; i < THREADS; i++) {
		pairs[i] = pair_open(DEFAULTS);
		counter_regions[i] = region(pairs[i].b->pd, counter, sizeof(*counter), FULL_ACCESS);
	}
	in_threads(count_up, pairs, THREADS);
	assert_int_equal(*counter, THREADS * ROUNDS);
}

static void churn_or_talk(struct pair p, int index)
{
	if (index == 0) {
		talk(p, index);
		return;
	}
	for (int round = 0; round < ROUNDS / 5; round++) {
		struct ibv_qp_init_attr init = qp_init_attr(p.b);
		struct ibv_context *context = ibv_open_device(p.b->context->device);
		struct ibv_mr *mr = ibv_reg_mr(p.b->pd, p.b->buf, PAGE, FULL_ACCESS);
		struct ibv_qp *qp = ibv_create_qp(p.b->pd, &init);

		assert_true(context && mr && qp);
		assert_ok(ibv_resize_cq(p.b->recv_cq, 16 + round));
		assert_ok(ibv_destroy_qp(qp));
		assert_ok(ibv_dereg_mr(mr));
		assert_ok(ibv_close_device(context));
	}
}

static void objects_come_and_go_beside_traffic(void **state)
{
	struct pair p = pair_open(DEFAULTS);

	in_threads(churn_or_talk, &p, 1);
}

static void post_through_an_error(struct pair p, int index)
{
	for (int round = 0; round < ROUNDS; round++) {
		if (index == 0 && round == ROUNDS / 2)
			move_to(p.a, IBV_QPS_ERR);
		post(p.a, .op = IBV_WR_RDMA_WRITE, .id = index * ROUNDS + round, .length = 8);
	}
}

static void error_state_races_with_posts(void **state)
{
	require(MARKERS_FLUSH);

	struct pair p = pair_open(SETUP(.depth = THREADS * ROUNDS));
	unsigned int next[THREADS] = { 0 };
	bool flushing = false;

	in_threads(post_through_an_error, &p, 1);
	for (int i = 0; i < THREADS * ROUNDS; i++) {
		struct ibv_wc wc = next_completion(p.a->send_cq);

		flushing |= wc.status != IBV_WC_SUCCESS;
		assert_int_equal(wc.status, flushing ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS);
		assert_int_equal(wc.wr_id % ROUNDS, next[wc.wr_id / ROUNDS]++);
	}
	expect_none(p.a->send_cq);
}

RUN_TESTS(TEST(a_connection_each), TEST(one_connection_completes_each_request_once),
	  TEST(atomics_from_several_connections_lose_nothing),
	  TEST(objects_come_and_go_beside_traffic), TEST(error_state_races_with_posts))
