/* Memory that is changed or given back while the device owns it. */
#include "harness.h"

#define LARGE (64 << 20)

BUG(free_while_sending, ANY, "error: buffer-released: free .* write")
{
	CONNECT();
	char *buffer = calloc(1, PAGE);
	struct ibv_mr *mr = ibv_reg_mr(pd, buffer, PAGE, 0);

	NAMED(WRITE(&a, .mr = mr));
	if (fixed)
		await(a.cq);
	NAMED(free(buffer));
	/* Before the device reads it, which AddressSanitizer would object to. */
	if (!fixed)
		_exit(0);
	ibv_dereg_mr(mr);
}

BUG(unmap_while_reading, ANY, "error: buffer-released: munmap .* read")
{
	CONNECT();
	NAMED(READ(&a));
	if (fixed)
		await(a.cq);
	NAMED(munmap(a.pool, POOL));
}

BUG(deregister_while_sending, ANY, "error: buffer-released: ibv_dereg_mr .* write")
{
	CONNECT();
	NAMED(WRITE(&a, .unsignaled = true));
	if (fixed)
		MUST(!WRITE(&a) && !await(a.cq).status);
	NAMED(ibv_dereg_mr(a.mr));
	a.mr = NULL;
}

BUG(deregister_idle_receive, ANY, "error: buffer-released: .* receive")
{
	CONNECT();
	NAMED(receive(&b, b.mr));
	if (fixed)
		rdma_destroy_qp(b.id);
	NAMED(ibv_dereg_mr(b.mr));
	b.mr = NULL;
}

BUG(unmap_shared_receive, "ib", "error: buffer-released: munmap .* receive .* SRQ")
{
	CONNECT(.with_srq = true);
	NAMED(receive(&b, b.mr));
	if (fixed)
		MUST(!SEND(&a) && !await(b.recv_cq).status);
	NAMED(munmap(b.pool, POOL));
}

/* Gives `b` a UD QP in place of its own, with a receive in a new region. */
static struct ibv_mr *await_datagram(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1 };

	connect_by_hand(IBV_MTU_1024, 1000);
	struct ibv_qp_init_attr init = qp_attr(b.cq, b.recv_cq);
	struct ibv_mr *mr = ibv_reg_mr(pd, b.pool, PAGE, ALL_ACCESS);

	init.qp_type = IBV_QPT_UD;
	MUST(!ibv_destroy_qp(b.qp) && (b.qp = ibv_create_qp(pd, &init)));
	MUST(!ibv_modify_qp(b.qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(b.qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(b.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	MUST(!NAMED(receive(&b, mr)));
	return mr;
}

BUG(deregister_idle_datagram, "ib", "warning: buffer-released: .* receive")
{
	struct ibv_mr *mr = await_datagram();

	if (fixed)
		move_to_error(&b);
	NAMED(ibv_dereg_mr(mr));
}

BUG(deregister_needed_datagram, "ib", "error: buffer-released: .* a message came")
{
	struct ibv_mr *mr = await_datagram();
	struct ibv_port_attr port;

	MUST(!ibv_query_port(context, 1, &port));
	struct ibv_ah *ah =
		ibv_create_ah(pd, &(struct ibv_ah_attr){ .dlid = port.lid, .port_num = 1 });
	struct ibv_sge sge = { (uintptr_t)a.pool, 64, a.mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge,
					.num_sge = 1,
					.opcode = IBV_WR_SEND,
					.wr.ud = { ah, b.qp->qp_num, 1 } };

	if (!fixed)
		NAMED(ibv_dereg_mr(mr));
	MUST(!ibv_post_send(b.qp, &wr, &bad));
	MUST(await(b.recv_cq).status == (fixed ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR));
	MUST(!ibv_destroy_ah(ah) && (!fixed || !ibv_dereg_mr(mr)));
}

BUG(negate_while_sending, "ib", "error: buffer-modified: ")
{
	CONNECT();
	double *numbers = (double *)(void *)a.pool;

	NAMED(WRITE(&a, .length = PAGE));
	if (fixed)
		await(a.cq);
	for (size_t i = 0; i < PAGE / sizeof(*numbers); i++)
		numbers[i] = -numbers[i];
	if (!fixed)
		await(a.cq);
}

BUG(change_send_buffer, ANY, "error: buffer-modified: .* could still read")
{
	CONNECT();
	receive(&b, b.mr);
	NAMED(SEND(&a, .length = 3 * PAGE + 5));
	a.pool[3 * PAGE + (fixed ? 5 : 4)] = 1;
	await(a.cq);
}

BUG(reuse_unsignaled_buffer, ANY, "error: buffer-modified: ")
{
	CONNECT();
	for (char i = 0; i < 4; i++) {
		char *slice = a.pool + (fixed ? 8 * i : 0);

		*slice = i;
		NAMED(WRITE(&a, .memory = slice, .length = 8, .unsignaled = true));
	}
	MUST(!WRITE(&a) && !await(a.cq).status);
}

BUG(change_built_buffer, "ib", "error: buffer-modified: ")
{
	CONNECT(.extended = true);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	for (int i = 0; i < 100; i++) {
		ibv_wr_start(qp);
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.pool);
		ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.pool, 64);
		ibv_wr_complete(qp);
		a.pool[fixed ? 64 : 63]++;
		await(a.cq);
	}
}

/* The read waits behind a send that has no receive, and the program's timeout passes. */
BUG(reuse_slice_after_timeout, IBTA, "error: buffer-modified: .* read .* overwrite")
{
	CONNECT();
	SEND(&a);
	NAMED(READ(&a, .memory = a.pool + PAGE));
	usleep(20000);
	memset(a.pool + (fixed ? 2 : 1) * PAGE, 'x', 64);
	receive(&b, b.mr);
	MUST(!await(a.cq).status && !await(a.cq).status);
}

/* The twin shows that overlapping requests, and the device's own writes, are no findings. */
BUG(change_read_sink, ANY, "error: buffer-modified: .* read ")
{
	CONNECT();
	memset(b.pool, 'b', POOL);
	for (int i = 0; fixed && i < 10; i++) {
		receive(&a, a.mr);
		MUST(!WRITE(&a) && !READ(&a, .length = POOL) && !READ(&a) && !SEND(&b) &&
		     !WRITE(&b));
		for (int done = 0; done < 5; done++)
			MUST(!await(done < 3 ? a.cq : b.cq).status);
		await(a.recv_cq);
		memset(a.pool, i, POOL);
	}
	NAMED(READ(&a));
	a.pool[fixed ? 64 : 0]++;
	await(a.cq);
}

static void register_afresh(struct end *end)
{
	MUST(!ibv_dereg_mr(end->mr) && (end->mr = ibv_reg_mr(pd, end->pool, POOL, ALL_ACCESS)));
}

BUG(remap_under_peer, ANY, "error: stale-registration: a peer's .* munmap")
{
	CONNECT();
	NAMED(munmap(b.pool, PAGE));
	map_pages(b.pool, PAGE);
	if (fixed)
		register_afresh(&b);
	MUST(!READ(&a) && !await(a.cq).status);
}

BUG(map_over_source, "ib", "error: stale-registration: a write .* mmap")
{
	CONNECT();
	NAMED(map_pages(a.pool + PAGE, PAGE));
	NAMED(WRITE(&a, .memory = a.pool + (fixed ? 0 : PAGE)));
	await(a.cq);
}

BUG(replace_page_by_page, "ib", "error: stale-registration: a write .* mmap")
{
	CONNECT();
	for (int at = PAGE; at < POOL; at += PAGE)
		NAMED(map_pages(a.pool + at, PAGE));
	NAMED(WRITE(&a, .memory = a.pool + (fixed ? 0 : POOL - PAGE)));
	await(a.cq);
}

BUG(discard_pages, "ib", "error: stale-registration: a receive .* madvise")
{
	CONNECT();
	NAMED(madvise(b.pool, PAGE, MADV_DONTNEED));
	if (fixed)
		register_afresh(&b);
	NAMED(receive(&b, b.mr));
}

#if !SANITIZED
/* Only libc's own allocator is sure to unmap the block at once. */
BUG(cache_outlives_free, "ib", "error: stale-registration: .* free")
{
	CONNECT();
	char *first = malloc(LARGE);
	struct ibv_mr *cached = NAMED(ibv_reg_mr(pd, first, LARGE, 0));

	NAMED(free(first));
	char *second = malloc(LARGE);
	struct ibv_mr *fresh = ibv_reg_mr(pd, second, LARGE, 0);

	NAMED(WRITE(&a, .mr = fixed ? fresh : cached));
	await(a.cq);
	MUST(!ibv_dereg_mr(cached) && !ibv_dereg_mr(fresh));
	free(second);
}
#endif
