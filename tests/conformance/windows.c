/* Memory windows and invalidation. `b` owns the window, and `a` goes through it. */
#include "harness/harness.h"

#define START 1000
#define SPAN 500
#define READ_WRITE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define BINDABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

struct window {
	struct ibv_mw *mw;
	struct ibv_mw_bind_info info;
	struct ibv_mr view; /* as the peer names it */
};

static const struct kind {
	const char *name;
	enum ibv_mw_type type;
} kinds[] = { { "type 1", IBV_MW_TYPE_1 }, { "type 2", IBV_MW_TYPE_2 } };

static void free_window(void *mw)
{
	assert_ok(ibv_dealloc_mw(mw));
}

static struct window window_on(struct end *end, enum ibv_mw_type type, unsigned int region_access)
{
	struct ibv_mr *mr = region(end->pd, end->buf, PAGE, region_access);
	struct ibv_mw *mw = ibv_alloc_mw(end->pd, type);

	assert_non_null(mw);
	defer(free_window, mw);
	return (struct window){ mw,
				{ mr, (uintptr_t)end->buf + START, SPAN, READ_WRITE },
				{ .addr = end->buf + START, .rkey = mw->rkey } };
}

static void post_bind(struct end *end, struct window *window)
{
	struct ibv_mw_bind bind = { 7, IBV_SEND_SIGNALED, window->info };
	struct request request;

	window->view.rkey = ibv_inc_rkey(window->view.rkey);
	if (window->mw->type == IBV_MW_TYPE_1) {
		assert_ok(ibv_bind_mw(end->qp, window->mw, &bind));
		assert_int_equal(window->mw->rkey, window->view.rkey);
		return;
	}
	prepare(&request, end, WORK(.op = IBV_WR_BIND_MW, .id = 7));
	request.wr.bind_mw.mw = window->mw;
	request.wr.bind_mw.rkey = window->view.rkey;
	request.wr.bind_mw.bind_info = window->info;
	assert_ok(post_request(end, &request));
}

static void bind_now(struct end *end, struct window *window)
{
	post_bind(end, window);
	assert_int_equal(expect_ok(end->send_cq, 7).opcode, IBV_WC_BIND_MW);
}

static struct window bound_window(struct end *end, enum ibv_mw_type type)
{
	struct window window = window_on(end, type, BINDABLE);

	bind_now(end, &window);
	return window;
}

static void go_through(struct end *end, const struct ibv_mr *view)
{
	fill(end->buf, SPAN, view->rkey);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = SPAN, .remote = view);
	expect_ok(end->send_cq, 0);
	post(end, .op = IBV_WR_RDMA_READ, .offset = SPAN, .length = SPAN, .remote = view);
	expect_ok(end->send_cq, 0);
	assert_filled(end->buf + SPAN, SPAN, view->rkey);
}

static void expect_closed(struct pair p, const struct ibv_mr *view, const char *why)
{
	capture_messages();
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = SPAN, .remote = view);
	expect_refused(p, IBV_WC_REM_ACCESS_ERR);
	assert_true(count_messages(why) > 0);
}

static void opens_its_range_and_no_more(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, ((struct kind *)*state)->type);

	go_through(p.a, &window.view);
	assert_filled(p.b->buf + START, SPAN, window.view.rkey);
	assert_int_equal(ibv_dereg_mr(window.info.mr), EBUSY);
	window.view.addr = p.b->buf + START + 1;
	expect_closed(p, &window.view, "covers only");
	assert_zero(p.b->buf + START + SPAN, 1);
}

static void gives_only_its_own_rights(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window =
		window_on(p.b, ((struct kind *)*state)->type, BINDABLE | REMOTE_ACCESS);

	window.info.mw_access_flags = IBV_ACCESS_REMOTE_READ;
	bind_now(p.b, &window);
	expect_closed(p, &window.view, "lacks IBV_ACCESS_REMOTE_WRITE");
}

static void closes_when_freed(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, ((struct kind *)*state)->type);

	release_now(window.mw);
	expect_closed(p, &window.view, "not registered");
}

static void binding_again_ends_the_old_key(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, IBV_MW_TYPE_1);
	struct ibv_mr old = window.view;

	bind_now(p.b, &window);
	go_through(p.a, &window.view);
	window.info.length = 0;
	bind_now(p.b, &window);
	release_now(window.info.mr);
	expect_closed(p, &old, "not registered");
}

static void can_be_zero_based(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = window_on(p.b, IBV_MW_TYPE_2, BINDABLE);

	window.info.mw_access_flags |= IBV_ACCESS_ZERO_BASED;
	window.view.addr = NULL;
	bind_now(p.b, &window);
	go_through(p.a, &window.view);
	assert_filled(p.b->buf + START, SPAN, window.view.rkey);
}

static void invalidate(struct end *end, const struct window *window)
{
	post(end, .op = IBV_WR_LOCAL_INV, .invalidate = window->view.rkey);
	assert_int_equal(expect_ok(end->send_cq, 0).opcode, IBV_WC_LOCAL_INV);
}

static void local_invalidation_frees_it_for_another_bind(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, IBV_MW_TYPE_2);

	invalidate(p.b, &window);
	bind_now(p.b, &window);
	go_through(p.a, &window.view);
	invalidate(p.b, &window);
	expect_closed(p, &window.view, "not bound");
}

static void a_send_invalidates_it(void **state)
{
	require(REMOTE_INVALIDATION);

	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, IBV_MW_TYPE_2);

	go_through(p.a, &window.view);
	fill(p.a->buf, 40 * KIB, 3);
	post_recv(p.b, .offset = PAGE, .length = 40 * KIB);
	post(p.a, .op = IBV_WR_SEND_WITH_INV, .length = 40 * KIB, .invalidate = window.view.rkey);
	expect_ok(p.a->send_cq, 0);
	struct ibv_wc wc = expect_ok(p.b->recv_cq, 0);

	assert_int_equal(wc.wc_flags, IBV_WC_WITH_INV);
	assert_int_equal(wc.invalidated_rkey, window.view.rkey);
	assert_filled(p.b->buf + PAGE, 40 * KIB, 3);
	expect_closed(p, &window.view, "not bound");
}

static void a_send_cannot_invalidate_type_1(void **state)
{
	require(REMOTE_INVALIDATION);

	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.b, IBV_MW_TYPE_1);

	capture_messages();
	post_recv(p.b, .id = 1);
	post(p.a, .op = IBV_WR_SEND_WITH_INV, .invalidate = window.view.rkey);
	expect_refused(p, IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(count_messages("not a type 2"), 1);
}

/* Or the window would go on opening memory that the program believes closed. */
static void its_region_cannot_be_invalidated(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = window_on(p.b, IBV_MW_TYPE_1, BINDABLE | REMOTE_ACCESS);

	capture_messages();
	bind_now(p.b, &window);
	post(p.b, .op = IBV_WR_LOCAL_INV, .invalidate = window.info.mr->rkey);
	expect(p.b->send_cq, 0, IBV_WC_MW_BIND_ERR);
}

static void type_2_serves_only_the_queue_pair_that_bound_it(void **state)
{
	require(MANUAL_CONNECT);

	struct pair p = pair_open(DEFAULTS);
	struct window any = bound_window(p.b, IBV_MW_TYPE_1),
		      own = bound_window(p.b, IBV_MW_TYPE_2);
	struct ibv_qp_init_attr init = qp_init_attr(p.b);

	destroy_qp(p.b);
	p.b->qp = ibv_create_qp(p.b->pd, &init);
	p.a->remote.qpn = p.b->qp->qp_num;
	move_to(p.a, IBV_QPS_RESET);
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	go_through(p.a, &any.view);
	expect_closed(p, &own.view, "another QP");
}

static void a_bind_keeps_its_place_in_the_queue(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = window_on(p.a, IBV_MW_TYPE_2, BINDABLE);

	post_recv(p.b, .id = 1);
	post(p.a, .op = IBV_WR_RDMA_READ, .id = 6, .offset = PAGE, .length = 32 * KIB);
	post_bind(p.a, &window);
	post(p.a, .op = IBV_WR_SEND, .id = 8);
	expect_ok(p.b->recv_cq, 1);
	go_through(p.b, &window.view);
	for (int id = 6; id <= 8; id++)
		expect_ok(p.a->send_cq, id);
}

static void the_builder_binds_and_invalidates(void **state)
{
	struct pair p =
		pair_open(SETUP(.send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV));
	struct window window = window_on(p.b, IBV_MW_TYPE_2, BINDABLE);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p.b->qp);

	ibv_wr_start(qp);
	ibv_wr_bind_mw(qp, window.mw, window.view.rkey, &window.info);
	ibv_wr_local_inv(qp, window.view.rkey);
	window.view.rkey = ibv_inc_rkey(window.view.rkey);
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_bind_mw(qp, window.mw, window.view.rkey, &window.info);
	assert_ok(ibv_wr_complete(qp));
	expect_ok(p.b->send_cq, 0);
	go_through(p.a, &window.view);
}

static const struct bad_bind {
	const char *why;
	unsigned int region_access;
	size_t length;
	bool twice;
} bad_binds[] = {
	{ "lacks IBV_ACCESS_MW_BIND", FULL_ACCESS, SPAN },
	{ "needs a region with IBV_ACCESS_LOCAL_WRITE", IBV_ACCESS_MW_BIND, SPAN },
	{ "not within the region", BINDABLE, MIB },
	{ "cannot be empty", BINDABLE, 0 },
	{ "must be invalidated", BINDABLE, SPAN, true },
};

static void a_bad_bind_fails_the_queue_pair(void **state)
{
	const struct bad_bind *row = *state;
	struct pair p = pair_open(DEFAULTS);
	struct window window = window_on(p.b, IBV_MW_TYPE_2, row->region_access);

	capture_messages();
	window.info.length = row->length;
	if (row->twice)
		bind_now(p.b, &window);
	post_bind(p.b, &window);
	expect(p.b->send_cq, 7, IBV_WC_MW_BIND_ERR);
	expect_in_error(p.b);
	assert_int_equal(count_messages(row->why), 1);
}

static void its_key_is_no_lkey(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct window window = bound_window(p.a, IBV_MW_TYPE_1);

	capture_messages();
	window.view.lkey = window.view.rkey;
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8, .local = &window.view);
	expect(p.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
}

static void bind_then_invalidate(struct end *end)
{
	struct window window = bound_window(end, IBV_MW_TYPE_2);

	tell(end->peer, &window.view, sizeof(window.view));
	meet(end->peer);
	invalidate(end, &window);
	memset(end->buf, 0, PAGE);
	meet(end->peer);
	meet(end->peer);
	assert_zero(end->buf, PAGE);
}

/* Spaced writes to a process that sleeps are the ones that take the short cut. */
static void invalidation_stops_a_writer_in_another_process(void **state)
{
	require(ACKS);
	capture_messages();

	struct end *end = peer_start(DEFAULTS, bind_then_invalidate);
	struct ibv_mr view;

	hear(end->peer, &view, sizeof(view));
	for (int i = 0; i < 5; i++) {
		sleep_ms(2);
		go_through(end, &view);
	}
	meet(end->peer);
	meet(end->peer);
	sleep_ms(5);
	post(end, .op = IBV_WR_RDMA_WRITE, .length = SPAN, .remote = &view);
	expect(end->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	peer_finish(end->peer);
}

RUN_TESTS(TABLE(opens_its_range_and_no_more, kinds), TABLE(gives_only_its_own_rights, kinds),
	  TABLE(closes_when_freed, kinds), TEST(binding_again_ends_the_old_key),
	  TEST(can_be_zero_based), TEST(local_invalidation_frees_it_for_another_bind),
	  TEST(a_send_invalidates_it), TEST(a_send_cannot_invalidate_type_1),
	  TEST(its_region_cannot_be_invalidated),
	  TEST(type_2_serves_only_the_queue_pair_that_bound_it),
	  TEST(a_bind_keeps_its_place_in_the_queue), TEST(the_builder_binds_and_invalidates),
	  TABLE(a_bad_bind_fails_the_queue_pair, bad_binds), TEST(its_key_is_no_lkey),
	  TEST(invalidation_stops_a_writer_in_another_process))
