/* Devices that refuse, swallow, reorder, repeat and invent completions. */
#include <stdlib.h>
#include <string.h>

#include "rig.h"

static void unsignaled_sends_complete_with_a_later_one(void **state)
{
	OPEN();
	post("uusu");
	mock_complete(&mock.sq, 2, OK);
	assert_int_equal(vbcq_process(rig.cq, 8), 1);
	assert_outcomes("ooo");
	assert_int_equal(rig.calls[0].wc.opcode, IBV_WC_RDMA_READ);
}

static void on_iwarp_a_send_does_not_vouch_for_an_earlier_read(void **state)
{
	OPEN();
	assert_ok(vbcq_qp_destroy(rig.qp, 0));
	mock.device.transport_type = IBV_TRANSPORT_IWARP;
	rig_create_qp();
	assert_true(mock.signals_all);
	post("us");
	mock_complete(&mock.sq, 1, OK);
	process();
	assert_outcomes("");
	mock_complete(&mock.sq, 0, FLUSHED);
	process();
	assert_outcomes("fo");
}

static void drain_survives_every_answer_to_its_marker(void **state)
{
	for (enum late_post late = FLUSHES_LATE_POST; late <= FAILS_LATE_DOORBELL; late++) {
		OPEN(.grace_ms = late == FLUSHES_LATE_POST ? 10 * TIMEOUT_MS : 1);
		mock.late_post = late;
		post("uuu");
		mock.sq.done = 3; /* they succeeded in silence */
		assert_ok(vbcq_drain_sq(rig.qp, TIMEOUT_MS));
		assert_outcomes("fff");
		assert_int_equal(try_send(true), -ESHUTDOWN);
		assert_int_equal(rig.errors, 0);
		rig_close(state);
	}
}

static void a_post_in_the_error_state_has_a_callback_only_if_taken(void **state)
{
	for (enum late_post late = FLUSHES_LATE_POST; late <= FAILS_LATE_DOORBELL; late++) {
		int expected = late == REFUSES_LATE_POST ? -EINVAL : 0;

		OPEN();
		mock.late_post = late;
		mock.qp.state = IBV_QPS_ERR;
		assert_int_equal(try_send(true), expected);
		assert_int_equal(try_receive(), expected);
		assert_ok(vbcq_drain_qp(rig.qp, TIMEOUT_MS));
		assert_int_equal(rig.call_count, expected ? 0 : 2);
		assert_int_equal(stats().supplied, late >= SWALLOWS_LATE_POST ? 2 : 0);
		rig_close(state);
	}
}

static void a_full_queue_is_signaled_and_needs_no_spare_slot(void **state)
{
	OPEN(.grace_ms = 10 * TIMEOUT_MS);
	post("uuuuuuuuuuuuuuuu");
	assert_int_equal(try_send(true), -EAGAIN);
	assert_false(mock.sq.signaled[DEPTH - 2]);
	assert_true(mock.sq.signaled[DEPTH - 1]);
	mock_complete(&mock.sq, DEPTH - 1, OK);
	process();

	post("suuuuuuuuuuuuuuu");
	assert_false(mock.sq.signaled[2 * DEPTH - 1]);
	mock_complete(&mock.sq, DEPTH, OK);
	mock.sq.done = mock.sq.posted;
	assert_ok(vbcq_drain_sq(rig.qp, TIMEOUT_MS));
	assert_outcomes("ooooooooooooooooofffffffffffffff");
}

static void reversed_flushes_are_called_in_order(void **state)
{
	OPEN();
	mock.reverses_flushes = true;
	post("susu");
	assert_ok(vbcq_drain_qp(rig.qp, TIMEOUT_MS));
	assert_outcomes("ffff");
	assert_int_equal(rig.calls[0].wc.opcode, IBV_WC_RDMA_READ);
	assert_int_equal(stats().supplied + rig.errors, 0);
	assert_true(rig.debugs);
	assert_int_equal(vbcq_qp_cause(rig.qp), OK);
}

static void the_first_real_cause_may_come_after_flushes(void **state)
{
	OPEN();
	post("uusr");
	mock_complete(&mock.sq, 2, FLUSHED);
	mock_complete(&mock.sq, 1, IBV_WC_REM_ACCESS_ERR);
	mock_complete(&mock.rq, 0, IBV_WC_LOC_LEN_ERR);
	assert_int_equal(vbcq_process(rig.cq, 1), 1);
	assert_int_equal(vbcq_process(rig.cq, 1), 1);
	assert_int_equal(rig.call_count, 0);
	process();
	assert_int_equal(rig.call_count, 4);
	assert_int_equal(rig.calls[2].request, 1);
	assert_int_equal(rig.calls[2].wc.status, IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(vbcq_qp_cause(rig.qp), IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(rig.errors, 1);
	assert_non_null(strstr(rig.last_error, "remote access error"));
}

static void a_flush_that_comes_after_ours_is_dropped(void **state)
{
	OPEN();
	mock.withholds_flushes = true;
	post("ss");
	assert_ok(vbcq_drain_qp(rig.qp, TIMEOUT_MS));
	mock_complete(&mock.sq, 1, FLUSHED);
	process();
	assert_int_equal(rig.errors, 0);
	mock_complete(&mock.sq, 1, FLUSHED);
	mock_complete(&mock.sq, 0, IBV_WC_RETRY_EXC_ERR);
	process();
	assert_outcomes("ff");
	assert_int_equal(stats().rejected, 1);
	assert_int_equal(vbcq_qp_cause(rig.qp), IBV_WC_RETRY_EXC_ERR);
}

static void assert_rejected(uint32_t qp_num, uint64_t wr_id, const char *why)
{
	unsigned int calls = rig.call_count, errors = rig.errors;
	uint64_t rejected = stats().rejected;

	mock_push(qp_num, wr_id, OK);
	process();
	assert_int_equal(rig.call_count, calls);
	assert_int_equal(stats().rejected, rejected + 1);
	assert_int_equal(rig.errors, errors + 1);
	assert_non_null(strstr(rig.last_error, why));
}

static void stale_repeated_and_foreign_ids_are_reported(void **state)
{
	OPEN();
	uint32_t qp_num = mock.qp.qp_num;

	for (unsigned int i = 0; i < DEPTH; i++) {
		post("s");
		mock_complete(&mock.sq, i, OK);
		process();
	}
	post("ss"); /* in the slots of the first two */
	assert_rejected(qp_num, mock.sq.ids[DEPTH - 1], "completed before");
	assert_rejected(qp_num, mock.sq.ids[0], "stale or foreign");
	assert_rejected(qp_num, mock.sq.ids[DEPTH + 1] + 1, "stale or foreign");
	assert_rejected(qp_num, 0, "stale or foreign");
	assert_rejected(qp_num, UINT64_MAX, "stale or foreign");
	assert_rejected(qp_num, (uintptr_t)&rig, "stale or foreign");
	assert_rejected(qp_num + 1, mock.sq.ids[DEPTH], "no queue");
	mock_complete(&mock.sq, DEPTH + 1, FLUSHED);
	assert_rejected(qp_num, mock.sq.ids[DEPTH + 1], "completed before");
	mock_complete(&mock.sq, DEPTH, OK);

	assert_ok(vbcq_qp_destroy(rig.qp, TIMEOUT_MS));
	assert_rejected(qp_num, mock.sq.ids[DEPTH], "no queue");
	rig_create_qp();
	post("s");
	assert_rejected(qp_num, mock.sq.ids[0], "stale or foreign");
}

static void an_srq_checks_ids_and_flushes_what_is_left(void **state)
{
	rig_open((struct vbcq_attr){ .entries = 2 * DEPTH }, true);
	post("rrr");
	mock_complete(&mock.rq, 1, OK);
	process();
	assert_int_equal(rig.calls[0].request, 1);
	post("r"); /* takes over the record */
	assert_rejected(mock.qp.qp_num, mock.rq.ids[1], "not outstanding");
	assert_rejected(mock.qp.qp_num, UINT64_MAX, "not outstanding");

	mock_complete(&mock.rq, 0, FLUSHED);
	assert_ok(vbcq_drain_rq(rig.qp, TIMEOUT_MS));
	assert_int_equal(rig.call_count, 2);
	assert_rejected(mock.qp.qp_num, mock.rq.ids[2], "after the drain");
	assert_int_equal(vbcq_srq_destroy(rig.srq), -EBUSY);
}

static void the_last_wqe_event_ends_an_srq_drain(void **state)
{
	rig_open((struct vbcq_attr){ .entries = 2 * DEPTH, .grace_ms = 10 * TIMEOUT_MS }, true);
	post("rr");
	assert_int_equal(vbcq_drain_qp(rig.qp, 2), -ETIMEDOUT);
	mock_complete(&mock.rq, 0, FLUSHED);
	vbcq_last_wqe_reached(rig.qp);
	assert_ok(vbcq_drain_qp(rig.qp, 0));
	assert_outcomes("f");
}

static void a_drain_times_out_and_can_be_repeated(void **state)
{
	OPEN(.grace_ms = 10 * TIMEOUT_MS);
	mock.withholds_flushes = true;
	post("s");
	assert_int_equal(vbcq_drain_qp(rig.qp, 0), -ETIMEDOUT);
	assert_int_equal(vbcq_qp_destroy(rig.qp, 2), -ETIMEDOUT);
	assert_true(mock.qp_exists);
	assert_outcomes("");
	mock_complete(&mock.sq, 0, FLUSHED);
	assert_ok(vbcq_drain_qp(rig.qp, 0));
	assert_outcomes("f");
}

static void assert_qp_is_gone(void)
{
	assert_false(mock.qp_exists);
}

static void a_dead_device_fails_a_drain_but_not_a_close(void **state)
{
	OPEN();
	post("su");
	mock.dead = true;
	rig.in_callback = assert_qp_is_gone;
	assert_int_equal(vbcq_process(rig.cq, 1), -EIO);
	assert_int_equal(vbcq_drain_qp(rig.qp, TIMEOUT_MS), -EIO);
	assert_ok(vbcq_close(rig.qp, NULL, TIMEOUT_MS));
	assert_outcomes("ff");
	assert_int_equal(rig.errors, 1);
}

static void only_the_posted_part_of_a_chain_is_called(void **state)
{
	for (int srq = 0; srq < 2; srq++) {
		rig_open((struct vbcq_attr){ .entries = 2 * DEPTH }, srq);
		struct ibv_send_wr sends[2] = { { .next = &sends[1] } }, *bad_send;
		struct ibv_recv_wr receives[2] = { { .next = &receives[1] } }, *bad;
		struct vbcq_cqe *cqes[] = { new_request(), new_request(), new_request(),
					    new_request() };

		mock.refuses_from = 1;
		assert_int_equal(vbcq_post_send_list(rig.qp, sends, cqes, 2, &bad_send), -EINVAL);
		assert_ptr_equal(bad_send, &sends[1]);
		assert_int_equal(srq ? vbcq_post_srq_recv_list(rig.srq, receives, cqes + 2, 2, &bad)
				     : vbcq_post_recv_list(rig.qp, receives, cqes + 2, 2, &bad),
				 -EINVAL);
		assert_ptr_equal(bad, &receives[1]);
		discard_request(cqes[1]);
		discard_request(cqes[3]);
		rig_close(state);
	}
}

static void any_mixture_calls_each_request_once_and_in_order(void **state)
{
	for (unsigned int seed = 0; seed < 300; seed++) {
		srandom(seed);
		OPEN();
		mock.late_post = random() % 4;
		mock.reverses_flushes = random() % 2;
		mock.withholds_flushes = random() % 4 == 0;
		for (int i = 0; i < 200; i++) {
			long choice = random() % 6;
			unsigned int recent = mock.sq.posted - 1 - random() % DEPTH;

			if (choice < 3)
				try_send(choice);
			else if (choice == 3)
				vbcq_process(rig.cq, 1 + random() % 3);
			else if (recent < mock.sq.posted)
				mock_complete(&mock.sq, recent, random() % 3 ? OK : random() % 12);
		}
		assert_ok(vbcq_drain_qp(rig.qp, TIMEOUT_MS));
		assert_int_equal(strlen(outcomes()), rig.requests);
		rig_close(state);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(unsignaled_sends_complete_with_a_later_one),
		TEST(on_iwarp_a_send_does_not_vouch_for_an_earlier_read),
		TEST(drain_survives_every_answer_to_its_marker),
		TEST(a_post_in_the_error_state_has_a_callback_only_if_taken),
		TEST(a_full_queue_is_signaled_and_needs_no_spare_slot),
		TEST(reversed_flushes_are_called_in_order),
		TEST(the_first_real_cause_may_come_after_flushes),
		TEST(a_flush_that_comes_after_ours_is_dropped),
		TEST(stale_repeated_and_foreign_ids_are_reported),
		TEST(an_srq_checks_ids_and_flushes_what_is_left),
		TEST(the_last_wqe_event_ends_an_srq_drain),
		TEST(a_drain_times_out_and_can_be_repeated),
		TEST(a_dead_device_fails_a_drain_but_not_a_close),
		TEST(only_the_posted_part_of_a_chain_is_called),
		TEST(any_mixture_calls_each_request_once_and_in_order),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
