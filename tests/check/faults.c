/* Work that fails, and queues that overflow. */
#include "harness.h"

BUG(overrun_cq, ANY, "error: cq-overrun: ")
{
	CONNECT(.cqe = fixed ? DEPTH : 3);
	for (int i = 0; i < 4; i++)
		NAMED(WRITE(&a));
	if (fixed)
		for (int i = 0; i < 4; i++)
			await(a.cq);
	else
		await_error(&a);
}

BUG(never_signal, ANY, "error: send-queue-full: .* unsignaled")
{
	CONNECT();
	for (int i = 1; i <= 2 * DEPTH; i++) {
		bool signaled = fixed && i % DEPTH == 0;

		if (NAMED(WRITE(&a, .unsignaled = !signaled)))
			break;
		if (signaled)
			await(a.cq);
	}
}

/* The twin takes ENOMEM as a sign to poll. */
BUG(trust_the_reply, IBTA, "error: send-queue-full: the peer has replied")
{
	CONNECT();
	receive(&a, a.mr);
	for (int i = 1; i <= DEPTH; i++)
		WRITE(&a, .memory = a.pool + PAGE, .unsignaled = i % 4);
	MUST(!SEND(&b, .memory = b.pool + PAGE) && !await(a.recv_cq).status);
	MUST(NAMED(WRITE(&a)) == ENOMEM);
	if (fixed)
		MUST(!await(a.cq).status && !WRITE(&a));
}

BUG(send_past_region, ANY, "error: local-access: .* IBV_WC_LOC_PROT_ERR.* covers only")
{
	CONNECT();
	struct ibv_mr *mr = NAMED(ibv_reg_mr(pd, a.pool, 64, 0));

	NAMED(WRITE(&a, .mr = mr, .length = fixed ? 64 : 65));
	await(a.cq);
	ibv_dereg_mr(mr);
}

BUG(receive_too_short, "ib", "error: local-access: receive .* IBV_WC_LOC_LEN_ERR")
{
	CONNECT();
	struct ibv_mr *mr = ibv_reg_mr(pd, b.pool, fixed ? 64 : 63, ALL_ACCESS);

	NAMED(receive(&b, mr));
	SEND(&a);
	await(b.recv_cq);
	ibv_dereg_mr(mr);
}

BUG(read_without_right, ANY, "error: remote-access: .* lacks IBV_ACCESS_REMOTE_READ")
{
	CONNECT();
	struct ibv_mr *mr = NAMED(ibv_reg_mr(pd, b.pool, PAGE, fixed ? IBV_ACCESS_REMOTE_READ : 0));

	NAMED(READ(&a, .remote = mr));
	await(a.cq);
	ibv_dereg_mr(mr);
}

BUG(send_before_receive, ANY, "error: rnr-exhausted: ")
{
	CONNECT(.no_rnr_retry = true);
	if (fixed)
		receive(&b, b.mr);
	SEND(&a);
	if (fixed)
		await(b.recv_cq);
	else
		await_error(&a);
}

BUG(small_write_wrong_mtu, "ib", "error: path-mismatch: .*path_mtu")
{
	NAMED(connect_by_hand(fixed ? IBV_MTU_1024 : IBV_MTU_512, 1000));
	MUST(!WRITE(&a) && !await(a.cq).status);
}

BUG(large_write_wrong_mtu, IBTA, "error: path-mismatch: .*(mtu|MTU)")
{
	connect_by_hand(fixed ? IBV_MTU_1024 : IBV_MTU_512, 1000);
	WRITE(&a, .length = 2 * PAGE);
	await(a.cq);
}

BUG(psn_ahead, IBTA, "error: path-mismatch: .*PSN")
{
	connect_by_hand(IBV_MTU_1024, fixed ? 1000 : 1001);
	WRITE(&a);
	await(a.cq);
}

BUG(psn_behind, IBTA, "error: path-mismatch: .*PSN")
{
	connect_by_hand(IBV_MTU_1024, fixed ? 1000 : 0);
	WRITE(&a);
	await(a.cq);
}

BUG(take_flush_for_fault, IBTA, "note: flushed-work: .* rdma_disconnect, which is no fault")
{
	CONNECT();
	receive(&a, a.mr);
	NAMED(rdma_disconnect(a.id));
	enum ibv_wc_status status = await(a.recv_cq).status;

	if (status != IBV_WC_SUCCESS && !(fixed && status == IBV_WC_WR_FLUSH_ERR))
		_exit(1);
}

BUG(trust_flushed_opcode, ANY, "note: flushed-work: .* ibv_modify_qp")
{
	CONNECT();
	receive(&a, a.mr);
	NAMED(move_to_error(&a));
	struct ibv_wc wc = await(a.recv_cq);

	if (fixed ? wc.qp_num != a.qp->qp_num : wc.opcode != IBV_WC_RECV)
		_exit(1);
}

BUG(probe_inline_size, "ib",
    "note: refused-call: ibv_create_qp failed with EINVAL: max_inline_data")
{
	CONNECT();
	struct ibv_qp_init_attr attr = qp_attr(a.cq, a.cq);
	struct ibv_qp *qp;

	for (attr.cap.max_inline_data = fixed ? 64 : 1 << 20; !(qp = ibv_create_qp(pd, &attr));)
		attr.cap.max_inline_data /= 2;
	ibv_destroy_qp(qp);
}

static long resident_pages(void)
{
	FILE *statm = fopen("/proc/self/statm", "r");
	long pages = 0;

	MUST(statm && fscanf(statm, "%*d %ld", &pages) == 1);
	fclose(statm);
	return pages;
}

/* Neither objects, requests nor repeated findings make the checker grow. */
BUG(run_long, "ib", "note: refused-call: ibv_resize_cq")
{
	long settled = 0;

	CONNECT();
	for (int i = 0; i < 30000; i++) {
		struct ibv_mr *mr = ibv_reg_mr(pd, a.pool, PAGE, 0);

		MUST(!receive(&b, b.mr) && !SEND(&a, .mr = mr) && !await(a.cq).status);
		MUST(!await(b.recv_cq).status && !ibv_dereg_mr(mr));
		if (!fixed)
			ibv_resize_cq(a.cq, 0);
		if (i == 10000)
			settled = resident_pages();
	}
	/* A sanitizer keeps what is freed. */
	MUST(resident_pages() - settled < 64 || SANITIZED);
}

BUG(probe_queue_depth, "ib", "note: refused-call: ibv_post_recv failed with ENOMEM: all 16")
{
	CONNECT();
	for (int i = 0; i < (fixed ? DEPTH : 100); i++)
		NAMED(receive(&a, a.mr));
}
