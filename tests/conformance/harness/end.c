/* The objects at one end of a connection. */
#include <sys/mman.h>

#include "harness.h"

static void close_device(void *context)
{
	assert_ok(ibv_close_device(context));
}

static struct ibv_context *open_context(unsigned int index)
{
	int count = 0;
	struct ibv_device **list = ibv_get_device_list(&count);

	assert_true(index < (unsigned int)count);

	struct ibv_context *context = ibv_open_device(list[index]);

	ibv_free_device_list(list);
	assert_non_null(context);
	return context;
}

struct ibv_context *open_device(unsigned int index)
{
	struct ibv_context *context = open_context(index);

	defer(close_device, context);
	return context;
}

struct ibv_device_attr device_limits(struct ibv_context *context)
{
	struct ibv_device_attr limits;

	assert_ok(ibv_query_device(context, &limits));
	return limits;
}

static void deregister(void *mr)
{
	assert_ok(ibv_dereg_mr(mr));
}

struct ibv_mr *region(struct ibv_pd *pd, void *addr, size_t length, unsigned int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, addr, length, access);

	assert_non_null(mr);
	defer(deregister, mr);
	return mr;
}

static uint8_t *map_zeroed(size_t length)
{
	void *addr = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	assert_ptr_not_equal(addr, MAP_FAILED);
	return addr;
}

struct mapping {
	void *addr;
	size_t length;
};

static void unmap(void *object)
{
	struct mapping *mapping = object;

	munmap(mapping->addr, mapping->length);
	free(mapping);
}

uint8_t *pages(size_t length)
{
	struct mapping *mapping = malloc(sizeof(*mapping));

	*mapping = (struct mapping){ map_zeroed(length), length };
	defer(unmap, mapping);
	return mapping->addr;
}

void destroy_qp(struct end *end)
{
	if (end->id)
		rdma_destroy_qp(end->id);
	else
		assert_ok(ibv_destroy_qp(end->qp));
	end->qp = NULL;
}

static void end_close(void *object)
{
	struct end *end = object;

	if (end->qp)
		destroy_qp(end);
	if (end->srq)
		assert_ok(ibv_destroy_srq(end->srq));
	if (end->send_cq)
		assert_ok(ibv_destroy_cq(end->send_cq));
	if (end->recv_cq)
		assert_ok(ibv_destroy_cq(end->recv_cq));
	if (end->channel)
		assert_ok(ibv_destroy_comp_channel(end->channel));
	if (end->mr)
		deregister(end->mr);
	if (end->pd)
		assert_ok(ibv_dealloc_pd(end->pd));
	if (end->id)
		assert_ok(rdma_destroy_id(end->id));
	else if (end->context)
		close_device(end->context);
	if (end->cm_channel)
		rdma_destroy_event_channel(end->cm_channel);
	munmap(end->buf, end->setup.size);
	free(end);
}

struct end *end_new(const struct setup *setup)
{
	struct end *end = calloc(1, sizeof(*end));

	assert_non_null(end);
	end->setup = *setup;
	end->buf = map_zeroed(setup->size);
	defer(end_close, end);
	return end;
}

struct ibv_qp_init_attr qp_init_attr(const struct end *end)
{
	const struct setup *setup = &end->setup;

	return (struct ibv_qp_init_attr){
		.qp_context = (void *)end,
		.send_cq = end->send_cq,
		.recv_cq = end->recv_cq,
		.srq = end->srq,
		.cap = { .max_send_wr = setup->depth,
			 .max_recv_wr = setup->depth,
			 .max_send_sge = setup->sges,
			 .max_recv_sge = setup->sges,
			 .max_inline_data = setup->max_inline },
		.qp_type = setup->type,
		.sq_sig_all = setup->signal_all,
	};
}

static struct ibv_cq *create_cq(struct end *end)
{
	const struct setup *setup = &end->setup;
	struct ibv_cq_init_attr_ex attr = { .cqe = setup->cq_size ? (uint32_t)setup->cq_size
								  : setup->depth,
					    .cq_context = end,
					    .channel = end->channel,
					    .wc_flags = setup->wc_flags };

	return setup->wc_flags ? ibv_cq_ex_to_cq(ibv_create_cq_ex(end->context, &attr))
			       : ibv_create_cq(end->context, (int)attr.cqe, end, end->channel, 0);
}

static struct ibv_qp *create_extended_qp(struct end *end, const struct ibv_qp_init_attr *plain)
{
	struct ibv_qp_init_attr_ex init = { .pd = end->pd,
					    .create_flags = end->setup.create_flags,
					    .send_ops_flags = end->setup.send_ops };

	memcpy(&init, plain, sizeof(*plain));
	init.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
			 IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
	if (!end->id)
		return ibv_create_qp_ex(end->context, &init);
	assert_ok(rdma_create_qp_ex(end->id, &init));
	return end->id->qp;
}

static struct ibv_qp *create_qp(struct end *end)
{
	struct ibv_qp_init_attr init = qp_init_attr(end);

	if (end->setup.send_ops || end->setup.create_flags)
		return create_extended_qp(end, &init);
	if (!end->id)
		return ibv_create_qp(end->pd, &init);
	assert_ok(rdma_create_qp(end->id, end->pd, &init));
	return end->id->qp;
}

static void create_queues(struct end *end)
{
	const struct setup *setup = &end->setup;

	end->channel = ibv_create_comp_channel(end->context);
	assert_non_null(end->channel);
	end->send_cq = create_cq(end);
	assert_non_null(end->send_cq);
	end->recv_cq = create_cq(end);
	assert_non_null(end->recv_cq);
	if (setup->srq) {
		struct ibv_srq_init_attr shared = { .attr = { setup->depth, setup->sges, 0 } };

		end->srq = ibv_create_srq(end->pd, &shared);
		assert_non_null(end->srq);
	}
	end->qp = create_qp(end);
	assert_non_null(end->qp);
}

void end_populate(struct end *end, struct ibv_context *context)
{
	struct ibv_port_attr port;

	end->context = context;
	end->pd = ibv_alloc_pd(context);
	assert_non_null(end->pd);
	end->mr = ibv_reg_mr(end->pd, end->buf, end->setup.size, FULL_ACCESS);
	assert_non_null(end->mr);
	create_queues(end);

	assert_ok(ibv_query_port(context, PORT, &port));
	assert_ok(ibv_query_gid(context, PORT, profile.gid_index, &end->self.gid));
	end->self.lid = port.lid;
	end->self.qpn = end->qp->qp_num;
	/* Just short of 2^24, so that most tests see the sequence numbers wrap. */
	end->self.psn = 0xfffffe - end->qp->qp_num % 4;
	end->self.mr.addr = end->buf;
	end->self.mr.length = end->mr->length;
	end->self.mr.rkey = end->mr->rkey;
}

struct end *end_open(const struct setup *setup)
{
	if (setup->type != IBV_QPT_RC)
		require(UNRELIABLE);

	struct end *end = end_new(setup);

	end_populate(end, open_context(setup->device));
	return end;
}

enum ibv_qp_state qp_state(const struct end *end)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	assert_ok(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init));
	return attr.qp_state;
}

void expect_in_error(const struct end *end)
{
	if (has(PROMPT_ERRORS))
		assert_int_equal(qp_state(end), IBV_QPS_ERR);
	await(qp_state(end) == IBV_QPS_ERR);
}
