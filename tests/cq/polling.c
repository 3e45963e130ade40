/* Budgets, wake-ups, threads and misuse, at moments that only a mock device can arrange. */
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "rig.h"

static bool readable(int timeout_ms)
{
	return poll(&(struct pollfd){ vbcq_fd(rig.cq), POLLIN, 0 }, 1, timeout_ms) == 1;
}

static void complete_next(void)
{
	mock_complete(&mock.sq, mock.sq.done, OK);
}

static void a_spent_budget_brings_a_new_edge(void **state)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };
	int loop = epoll_create1(0);

	OPEN(.poll = VBCQ_POLL_FD);
	assert_ok(epoll_ctl(loop, EPOLL_CTL_ADD, vbcq_fd(rig.cq), &event));
	assert_false(readable(0));
	post("sssssss");
	while (mock.sq.done < 7)
		complete_next();
	for (unsigned int left = 7; left < 8; left -= 2) {
		assert_int_equal(epoll_wait(loop, &event, 1, TIMEOUT_MS), 1);
		assert_int_equal(vbcq_process(rig.cq, 2), left < 2 ? left : 2);
	}
	assert_false(readable(2));
	close(loop);
}

static void complete_two_once(void)
{
	mock.before_arming = NULL;
	complete_next();
	complete_next();
}

static void what_comes_just_before_the_arming_is_not_lost(void **state)
{
	OPEN(.poll = VBCQ_POLL_FD);
	post("sss");
	mock.before_arming = complete_two_once;
	assert_int_equal(vbcq_process(rig.cq, 1), 1);
	assert_true(readable(TIMEOUT_MS));
	assert_int_equal(vbcq_process(rig.cq, 8), 1);
	assert_false(readable(0));
	complete_next();
	assert_true(readable(0));
}

static void try_to_wait_for_callbacks(void)
{
	assert_int_equal(vbcq_process(rig.cq, 1), -EDEADLK);
	assert_int_equal(vbcq_drain_sq(rig.qp, -1), -EDEADLK);
	assert_int_equal(vbcq_drain_rq(rig.qp, -1), -EDEADLK);
	assert_int_equal(vbcq_drain_qp(rig.qp, -1), -EDEADLK);
	assert_int_equal(vbcq_close(rig.qp, NULL, -1), -EDEADLK);
	assert_int_equal(vbcq_qp_destroy(rig.qp, -1), -EDEADLK);
	assert_int_equal(vbcq_free(rig.cq), -EDEADLK);
	assert_ok(try_send(true));
}

static void a_callback_may_post_to_a_full_queue_but_not_wait(void **state)
{
	OPEN();
	post("ssssssssssssssss");
	rig.in_callback = try_to_wait_for_callbacks;
	complete_next();
	process();
	assert_outcomes("o");
	assert_int_equal(mock.qp.state, IBV_QPS_RTS);
}

static sem_t entered, may_leave;

static void linger(void)
{
	sem_post(&entered);
	sem_wait(&may_leave);
}

static void *release_soon(void *unused)
{
	usleep(10000);
	return sem_post(&may_leave) ? unused : NULL;
}

static void drain_and_free_wait_for_a_callback_in_progress(void **state)
{
	pthread_t thread;

	for (int freeing = 0; freeing < 2; freeing++) {
		OPEN(.poll = VBCQ_POLL_THREAD);
		rig.in_callback = linger;
		post("s");
		complete_next();
		sem_wait(&entered);
		assert_int_equal(vbcq_process(rig.cq, 1), 0);
		assert_int_equal(vbcq_drain_sq(rig.qp, 5), -ETIMEDOUT);
		assert_ok(pthread_create(&thread, NULL, release_soon, NULL));
		if (freeing)
			assert_int_equal(vbcq_free(rig.cq), -EBUSY);
		else
			assert_ok(vbcq_drain_sq(rig.qp, -1));
		assert_outcomes("o");
		pthread_join(thread, NULL);
		rig_close(state);
	}
}

static void drain_before_acknowledging(void)
{
	assert_int_equal(vbcq_drain_qp(rig.qp, TIMEOUT_MS), mock.dead ? -EIO : 0);
}

/* ibv_destroy_qp waits for whoever holds an asynchronous event of the QP. */
static void an_event_handler_may_drain_while_a_close_waits_for_it(void **state)
{
	for (int dead = 0; dead < 2; dead++) {
		OPEN();
		post("sur");
		mock.dead = dead;
		mock.while_destroying_qp = drain_before_acknowledging;
		assert_ok(vbcq_close(rig.qp, NULL, TIMEOUT_MS));
		assert_outcomes("fff");
		rig_close(state);
	}
}

static void a_request_may_be_scribbled_on_after_its_post(void **state)
{
	OPEN();
	struct vbcq_cqe *cqe = new_request();

	assert_ok(vbcq_post_recv(rig.qp, &(struct ibv_recv_wr){ 0 }, cqe));
	cqe->done = NULL;
	mock_complete(&mock.rq, 0, OK);
	process();
	assert_outcomes("o");
}

#define assert_refused(call, error) assert_int_equal((call) ? 0 : errno, error)

static void misuse_is_refused(void **state)
{
	struct ibv_send_wr sends[2] = { { .next = &sends[1] } }, *bad;
	struct vbcq_cqe blank = { 0 }, *none[DEPTH + 1] = { 0 };
	struct ibv_pd foreign = { 0 };

	OPEN();
	struct vbcq_qp_attr attr = { .send_cq = rig.cq, .cap = { 1, 0 } };

	assert_refused(vbcq_alloc(&mock.context, &(struct vbcq_attr){ 0 }), EINVAL);
	assert_refused(vbcq_alloc(&mock.context, &(struct vbcq_attr){ 1, .poll = 9 }), EINVAL);
	assert_refused(vbcq_alloc(&mock.context, &(struct vbcq_attr){ 1, .moderate = 1 }), EINVAL);
	assert_refused(vbcq_pool_create(&mock.context, &(struct vbcq_attr){ 0 }), EINVAL);
	assert_refused(vbcq_qp_create(&mock.pd, &(struct vbcq_qp_attr){ 0 }), EINVAL);
	assert_refused(vbcq_qp_create(&foreign, &attr), EINVAL);
	assert_refused(vbcq_qp_create(&mock.pd, &attr), ENOSPC);
	assert_int_equal(vbcq_fd(rig.cq), -EINVAL);
	assert_int_equal(vbcq_process(rig.cq, 0), -EINVAL);
	assert_int_equal(vbcq_post_send(rig.qp, &sends[0], NULL), -EINVAL);
	assert_int_equal(vbcq_post_send(rig.qp, &sends[1], &blank), -EINVAL);
	for (unsigned int count = 0; count <= DEPTH + 1; count++)
		if (count != 2)
			assert_int_equal(vbcq_post_send_list(rig.qp, sends, none, count, &bad),
					 -EINVAL);
	assert_int_equal(mock.sq.posted, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(a_spent_budget_brings_a_new_edge),
		TEST(what_comes_just_before_the_arming_is_not_lost),
		TEST(a_callback_may_post_to_a_full_queue_but_not_wait),
		TEST(drain_and_free_wait_for_a_callback_in_progress),
		TEST(an_event_handler_may_drain_while_a_close_waits_for_it),
		TEST(a_request_may_be_scribbled_on_after_its_post),
		TEST(misuse_is_refused),
	};

	sem_init(&entered, 0, 0);
	sem_init(&may_leave, 0, 0);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
