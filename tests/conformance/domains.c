/* Parent and thread domains. */
#include "harness/harness.h"

struct lender {
	void *answer; /* unless it is the lender itself, which then allocates */
	int loans;
};

static void *lend(struct ibv_pd *pd, void *context, size_t size, size_t alignment, uint64_t type)
{
	struct lender *lender = context;

	if (lender->answer != lender)
		return lender->answer;
	lender->loans++;
	return aligned_alloc(alignment, size);
}

static void take_back(struct ibv_pd *pd, void *context, void *memory, uint64_t type)
{
	((struct lender *)context)->loans--;
	free(memory);
}

static void free_parent(void *pd)
{
	assert_ok(ibv_dealloc_pd(pd));
}

static struct ibv_pd *parent_of(struct end *end, struct ibv_td *td, struct lender *lender)
{
	struct ibv_parent_domain_init_attr attr = {
		.pd = end->pd,
		.td = td,
		.comp_mask = lender ? IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
					      IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
				    : 0,
		.alloc = lend,
		.free = take_back,
		.pd_context = lender,
	};
	struct ibv_pd *parent = ibv_alloc_parent_domain(end->context, &attr);

	assert_non_null(parent);
	defer(free_parent, parent);
	return parent;
}

static void a_parent_protects_as_its_pd_does(void **state)
{
	struct pair p = pair_open(DEFAULTS);
	struct ibv_mr *target = region(parent_of(p.b, NULL, NULL), p.b->buf, PAGE, FULL_ACCESS);

	fill(p.a->buf, 64, 1);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 64, .remote = target);
	post(p.a, .op = IBV_WR_RDMA_READ, .offset = 64, .length = 64, .remote = target);
	expect_ok(p.a->send_cq, 0);
	expect_ok(p.a->send_cq, 0);
	assert_filled(p.a->buf + 64, 64, 1);
}

static void queues_live_in_the_programs_memory(void **state)
{
	struct pair p = pair_unconnected(DEFAULTS);
	struct lender lender = { &lender };
	struct ibv_pd *parent = parent_of(p.a, NULL, &lender);
	struct ibv_qp_init_attr init = qp_init_attr(p.a);

	destroy_qp(p.a);
	p.a->qp = ibv_create_qp(parent, &init);
	assert_true(lender.loans > 0);
	p.b->remote.qpn = p.a->qp->qp_num;
	bring_up(p.a, IBV_QPS_RTS);
	bring_up(p.b, IBV_QPS_RTS);
	exchange(p.a, p.b);
	exchange(p.b, p.a);
	assert_int_equal(ibv_dealloc_pd(parent), EBUSY);
	destroy_qp(p.a);
	assert_int_equal(lender.loans, 0);
}

static void an_allocator_may_fail_or_decline(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct lender lender = { NULL };
	struct ibv_cq_init_attr_ex attr = { .cqe = 1,
					    .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
					    .parent_domain = parent_of(end, NULL, &lender) };

	assert_null_errno(ibv_create_cq_ex(end->context, &attr), ENOMEM);
	lender.answer = IBV_ALLOCATOR_USE_DEFAULT;
	assert_ok(ibv_destroy_cq(ibv_cq_ex_to_cq(ibv_create_cq_ex(end->context, &attr))));
	assert_int_equal(lender.loans, 0);
	attr.parent_domain = end->pd;
	assert_null_errno(ibv_create_cq_ex(end->context, &attr), EINVAL);
}

static void a_thread_domain_outlives_its_parents(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_td *td = ibv_alloc_td(end->context, &(struct ibv_td_init_attr){ 0 });
	struct ibv_pd *parent = parent_of(end, td, NULL);

	assert_int_equal(ibv_dealloc_td(td), EBUSY);
	release_now(parent);
	assert_ok(ibv_dealloc_td(td));
}

RUN_TESTS(TEST(a_parent_protects_as_its_pd_does), TEST(queues_live_in_the_programs_memory),
	  TEST(an_allocator_may_fail_or_decline), TEST(a_thread_domain_outlives_its_parents))
