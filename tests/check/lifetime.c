/* Objects that are used or destroyed at the wrong time. */
#include <rdma/rsocket.h>
#include <signal.h>

#include "harness.h"

BUG(post_after_destroy, ANY, "error: use-after-destroy: ibv_post_send .* QP 0x")
{
	CONNECT();
	if (fixed)
		MUST(!WRITE(&a) && !await(a.cq).status);
	NAMED(rdma_destroy_qp(a.id));
	if (!fixed)
		MUST(NAMED(WRITE(&a)) == EINVAL);
}

BUG(build_after_destroy, "ib", "error: use-after-destroy: ibv_wr_start")
{
	CONNECT(.extended = true);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);

	if (!fixed)
		rdma_destroy_qp(a.id);
	ibv_wr_start(qp);
	ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.pool);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.pool, 64);
	ibv_wr_abort(qp);
}

BUG(create_on_destroyed_cq, "ib", "error: use-after-destroy: ibv_create_qp .* CQ #")
{
	CONNECT();
	struct ibv_cq *cq = NAMED(ibv_create_cq(context, 1, NULL, NULL, 0));
	struct ibv_qp_init_attr attr = qp_attr(fixed ? a.cq : cq, a.cq);

	NAMED(ibv_destroy_cq(cq));
	struct ibv_qp *qp = NAMED(ibv_create_qp(pd, &attr));

	MUST(fixed ? !ibv_destroy_qp(qp) : !qp);
}

BUG(post_with_deregistered_key, ANY, "error: use-after-destroy: write .* deregistered")
{
	CONNECT();
	struct ibv_mr *mr = NAMED(ibv_reg_mr(pd, a.pool, PAGE, 0)), copy = *mr;

	NAMED(ibv_dereg_mr(mr));
	NAMED(WRITE(&a, .mr = fixed ? a.mr : &copy));
	await(a.cq);
}

BUG(disconnect_destroyed_id, "ib", "error: use-after-destroy: rdma_disconnect .* CM id")
{
	CONNECT();
	struct rdma_cm_id *id = a.id;

	rdma_destroy_qp(id);
	NAMED(rdma_destroy_id(id));
	a.id = NULL;
	a.qp = NULL;
	NAMED(rdma_disconnect(fixed ? b.id : id));
}

BUG(destroy_cq_twice, "ib", "error: double-destroy: ibv_destroy_cq")
{
	CONNECT();
	struct ibv_cq *cq = NAMED(ibv_create_cq(context, 1, NULL, NULL, 0));

	NAMED(ibv_destroy_cq(cq));
	if (!fixed)
		MUST(NAMED(ibv_destroy_cq(cq)) == EINVAL);
}

BUG(destroy_qp_of_id_twice, "ib", "error: double-destroy: rdma_destroy_qp finds no QP")
{
	CONNECT();
	NAMED(rdma_destroy_qp(a.id));
	if (!fixed)
		NAMED(rdma_destroy_qp(a.id));
}

BUG(query_cleared_qp, "ib", "error: use-after-destroy: ibv_query_qp was given NULL")
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	CONNECT();
	NAMED(rdma_destroy_qp(a.id));
	if (!fixed || a.id->qp)
		MUST(NAMED(ibv_query_qp(a.id->qp, &attr, IBV_QP_STATE, &init)) == EINVAL);
}

BUG(deregister_twice, "ib", "error: double-destroy: ibv_dereg_mr")
{
	CONNECT();
	for (int i = 0; i < (fixed ? 1 : 4); i++)
		NAMED(ibv_dereg_mr(a.mr));
	a.mr = NULL;
}

static atomic_int polls;
static atomic_bool stop;

static void *keep_polling(void *cq)
{
	struct ibv_wc wc;

	while (!stop && ibv_poll_cq(cq, 1, &wc) >= 0)
		polls++;
	return NULL;
}

BUG(destroy_polled_cq, "ib", "error: destroyed-while-polled: ")
{
	CONNECT();
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	pthread_t poller;

	MUST(!pthread_create(&poller, NULL, keep_polling, cq));
	while (!polls)
		usleep(100);
	stop = fixed;
	if (fixed)
		pthread_join(poller, NULL);
	NAMED(ibv_destroy_cq(cq));
	if (!fixed)
		pthread_join(poller, NULL);
}

BUG(destroy_id_before_qp, ANY, "error: id-before-qp: ")
{
	CONNECT();
	if (fixed)
		rdma_destroy_qp(a.id);
	NAMED(rdma_destroy_id(a.id));
	a.id = NULL;
	if (fixed)
		a.qp = NULL;
}

BUG(never_destroy_qp_of_id, "ib", "error: id-before-qp: .* never destroyed")
{
	CONNECT();
	rdma_disconnect(a.id);
	if (fixed)
		rdma_destroy_qp(a.id);
	NAMED(rdma_destroy_id(a.id));
	_exit(0);
}

/* The peer's disconnect leaves the QP open to it until the program calls rdma_disconnect too. */
BUG(destroy_id_of_open_qp, IBTA, "error: id-before-qp: .* still has")
{
	CONNECT();
	rdma_disconnect(b.id);
	rdma_ack_cm_event(take_cm_event(RDMA_CM_EVENT_DISCONNECTED));
	if (fixed)
		rdma_destroy_qp(a.id);
	NAMED(rdma_destroy_id(a.id));
	a.id = NULL;
	if (fixed)
		a.qp = NULL;
}

BUG(destroy_id_of_stopped_qp, ANY, "warning: id-before-qp: ")
{
	CONNECT();
	rdma_disconnect(a.id);
	await_error(&a);
	if (!fixed) {
		NAMED(rdma_destroy_id(a.id));
		a.id = NULL;
	}
}

static void *keep_using_id(void *id)
{
	uint8_t tos = 0;

	for (; !stop; polls++)
		rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos));
	return NULL;
}

/* The twin shows that another thread's calls on the id do not confuse the rule. */
BUG(destroy_qp_of_shared_id, "ib", "warning: qp-behind-id: ")
{
	pthread_t other;

	CONNECT();
	struct ibv_qp_init_attr attr = qp_attr(a.cq, a.cq);
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 2000));
	MUST(!pthread_create(&other, NULL, keep_using_id, id));
	for (int i = 0; fixed && i < 300; i++) {
		MUST(!rdma_create_qp(id, pd, &attr));
		rdma_destroy_qp(id);
	}
	stop = true;
	pthread_join(other, NULL);
	if (!fixed)
		MUST(!rdma_create_qp(id, pd, &attr) && !NAMED(ibv_destroy_qp(id->qp)));
	rdma_destroy_id(id);
}

BUG(destroy_qp_behind_id, ANY, "warning: qp-behind-id: ")
{
	CONNECT();
	if (!fixed) {
		NAMED(ibv_destroy_qp(a.qp));
		a.qp = NULL;
	}
}

BUG(disconnect_without_qp, ANY, "error: qp-behind-id: rdma_disconnect")
{
	CONNECT();
	if (fixed)
		rdma_destroy_qp(a.id);
	else
		NAMED(ibv_destroy_qp(a.qp));
	/* A call that leaves the QP alone comes between. */
	MUST(!rdma_migrate_id(a.id, events));
	NAMED(rdma_disconnect(a.id));
}

BUG(free_busy_pd, "ib", "error: live-children: ibv_dealloc_pd .* EBUSY.*: MR 0x")
{
	CONNECT();
	struct ibv_pd *own = NAMED(ibv_alloc_pd(context));
	struct ibv_mr *mr = NAMED(ibv_reg_mr(own, a.pool, PAGE, 0));

	if (!fixed)
		MUST(NAMED(ibv_dealloc_pd(own)) == EBUSY);
	MUST(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(own));
}

BUG(destroy_busy_cq, "ib", "error: live-children: ibv_destroy_cq .*: QP 0x")
{
	CONNECT();
	if (!fixed)
		MUST(NAMED(ibv_destroy_cq(a.cq)) == EBUSY);
}

BUG(close_busy_device, "ib", "error: live-children: ibv_close_device .*: PD #.*, MR 0x")
{
	CONNECT();
	struct ibv_context *own = ibv_open_device(context->device);
	struct ibv_pd *domain = NAMED(ibv_alloc_pd(own));
	struct ibv_mr *mr = NAMED(ibv_reg_mr(domain, a.pool, PAGE, 0));

	if (fixed)
		MUST(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(domain));
	NAMED(ibv_close_device(own));
}

BUG(close_device_before_pd, "ib", "error: double-destroy: ibv_dealloc_pd")
{
	CONNECT();
	struct ibv_context *own = ibv_open_device(context->device);
	struct ibv_pd *domain = NAMED(ibv_alloc_pd(own));

	if (fixed)
		ibv_dealloc_pd(domain);
	NAMED(ibv_close_device(own));
	if (!fixed)
		NAMED(ibv_dealloc_pd(domain));
}

BUG(post_in_child, ANY, "error: used-after-fork: .* ibv_post_send")
{
	CONNECT();
	pid_t child = fork();

	if (!child) {
		a.pool[0] = 1;
		if (!fixed)
			MUST(NAMED(WRITE(&a)) == EIO);
		exit(0);
	}
	MUST(waitpid(child, NULL, 0) == child);
	MUST(!WRITE(&a) && !await(a.cq).status && !a.pool[0]);
}

BUG(crash_after_bug, "ib", "error: double-destroy: ")
{
	CONNECT();
	struct ibv_pd *own = NAMED(ibv_alloc_pd(context));

	ibv_dealloc_pd(own);
	if (!fixed && NAMED(ibv_dealloc_pd(own)))
		raise(SIGKILL);
}

/* The twin shows that what rsockets keeps for itself is not the program's leak. */
BUG(leak_rsocket, "ib", "warning: leak: CM id #")
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	MUST(fd >= 0 && !rbind(fd, (struct sockaddr *)&address, sizeof(address)));
	if (fixed)
		rclose(fd);
}

BUG(leak_cqs, "ib", "warning: leak: CQ #")
{
	CONNECT();
	for (int i = 0; i < 100; i++) {
		struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);

		if (fixed)
			ibv_destroy_cq(cq);
	}
}
