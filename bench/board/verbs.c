/* The traffic, by the verbs. Each thread has a lane: a CQ, and its share of the queue pairs. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "board.h"
#include "util/compiler.h"
#include "util/number.h"

#define RECEIVES (4 * WINDOW)
#define BATCH 16
#define READS 16

static struct lane {
	VB_APART struct ibv_cq_ex *cq;
	struct ibv_srq *srq; /* with several queue pairs */
	struct ibv_qp **qps;
	uint64_t qp_count, next_qp;
	uint64_t posted, completed, received, receives_posted;
	uint64_t goal;
} lanes[MOST_THREADS];

/* What programs would exchange in messages. iWARP has no RNR retry, so a sender needs credits. */
static struct {
	struct {
		uint64_t address;
		uint32_t key;
	} regions[2];
	struct {
		VB_APART _Atomic uint64_t receives_posted;
	} credits[MOST_THREADS];
} * shared;

static struct ibv_mr *mr;

static int describe(uint64_t message, struct ibv_sge *sges)
{
	uint64_t at = (uintptr_t)memory + place_of(message), left = shape.size;

	for (uint64_t count = shape.sges; count; count--) {
		uint32_t size = (uint32_t)(count == 1 ? left : left / count);

		*sges++ = (struct ibv_sge){ at, size, mr->lkey };
		at += size;
		left -= size;
	}
	return (int)shape.sges;
}

static void post_receive(struct lane *lane)
{
	struct ibv_sge sges[MOST_SGES];
	struct ibv_recv_wr wr = { .sg_list = sges }, *bad;

	wr.num_sge = describe(lane->receives_posted++, sges);
	must(!(lane->srq ? ibv_post_srq_recv(lane->srq, &wr, &bad)
			 : ibv_post_recv(lane->qps[0], &wr, &bad)));
}

static void post_extended(struct ibv_qp_ex *qp, struct ibv_sge *sges, uint64_t address,
			  uint32_t key)
{
	ibv_wr_start(qp);
	if (shape.opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else if (shape.opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, key, address);
	else if (shape.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		ibv_wr_rdma_write_imm(qp, key, address, 0);
	else if (shape.opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, key, address);
	else
		ibv_wr_atomic_fetch_add(qp, key, address, 1);
	ibv_wr_set_sge_list(qp, shape.sges, sges);
	must(!ibv_wr_complete(qp));
}

static void post(struct lane *lane)
{
	struct ibv_qp *qp = lane->qps[lane->next_qp];
	struct ibv_sge sges[MOST_SGES];
	struct ibv_send_wr wr, *bad;
	uint64_t address = shared->regions[!leads].address + place_of(lane->posted);
	uint32_t key = shared->regions[!leads].key;

	wr.num_sge = describe(lane->posted++, sges);
	if (++lane->next_qp == lane->qp_count)
		lane->next_qp = 0;
	if (shape.extended) {
		post_extended(ibv_qp_to_qp_ex(qp), sges, address, key);
		return;
	}
	/* Field by field: to clear all of a request takes a third as long as to post it. */
	wr.wr_id = wr.send_flags = wr.imm_data = 0;
	wr.next = NULL;
	wr.sg_list = sges;
	wr.opcode = shape.opcode;
	wr.wr.atomic = (typeof(wr.wr.atomic)){ address, 1, 0, key };
	if (shape.opcode != IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.rdma.rkey = key;
	must(!(errno = ibv_post_send(qp, &wr, &bad)));
}

static void count(struct lane *lane, enum ibv_wc_status status, enum ibv_wc_opcode opcode)
{
	if (status)
		errx(1, "a request failed: %s", ibv_wc_status_str(status));
	if (!(opcode & IBV_WC_RECV)) {
		lane->completed++;
		return;
	}
	lane->received++;
	post_receive(lane);
	if (!leads && lane->received % WINDOW == 0)
		atomic_store_explicit(&shared->credits[lane - lanes].receives_posted,
				      lane->receives_posted, memory_order_release);
}

static int poll_once(struct lane *lane)
{
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_wc wc[BATCH];
	int found = 0;

	if (!shape.extended) {
		must((found = ibv_poll_cq(ibv_cq_ex_to_cq(lane->cq), BATCH, wc)) >= 0);
		for (int i = 0; i < found; i++)
			count(lane, wc[i].status, wc[i].opcode);
	} else if (!ibv_start_poll(lane->cq, &attr)) {
		do
			count(lane, lane->cq->status, ibv_wc_read_opcode(lane->cq));
		while (++found < BATCH && !ibv_next_poll(lane->cq));
		ibv_end_poll(lane->cq);
	}
	return found;
}

/* Only when a completion is certain to come. */
static void await_some(struct lane *lane)
{
	struct ibv_cq *cq = ibv_cq_ex_to_cq(lane->cq);
	void *context;

	if (poll_once(lane) || !shape.events)
		return;
	must(!ibv_req_notify_cq(cq, 0));
	if (poll_once(lane))
		return;
	must(!ibv_get_cq_event(cq->channel, &cq, &context));
	ibv_ack_cq_events(cq, 1);
}

static uint64_t credit_of(const struct lane *lane)
{
	return is_two_sided() ? atomic_load_explicit(&shared->credits[lane - lanes].receives_posted,
						     memory_order_acquire)
			      : UINT64_MAX;
}

static void lead(struct lane *lane)
{
	const uint64_t window = shape.stream ? WINDOW : 1;
	const uint64_t *done = !shape.stream && is_two_sided() ? &lane->received : &lane->completed;

	while (*done < lane->goal) {
		uint64_t credit = credit_of(lane);
		uint64_t most =
			MIN(MIN(lane->goal, credit), MIN(*done + window, lane->completed + WINDOW));

		while (lane->posted < most)
			post(lane);
		if (*done != lane->posted)
			await_some(lane);
		else
			poll_once(lane);
	}
}

static void follow(struct lane *lane)
{
	while (lane->received < lane->goal) {
		await_some(lane);
		while (!shape.stream && lane->posted < lane->received)
			post(lane);
	}
}

static void *run_lane(void *lane)
{
	if (leads)
		lead(lane);
	else if (is_two_sided())
		follow(lane);
	return NULL;
}

static void carry(uint64_t count)
{
	pthread_t threads[MOST_THREADS] = { 0 };

	for (uint64_t i = 0; i < shape.threads; i++) {
		lanes[i].goal += count / shape.threads;
		must(!i || !pthread_create(&threads[i], NULL, run_lane, &lanes[i]));
	}
	run_lane(lanes);
	for (uint64_t i = 1; i < shape.threads; i++)
		pthread_join(threads[i], NULL);
}

static void open_lane(struct lane *lane, struct ibv_pd *pd)
{
	struct ibv_cq_init_attr_ex cq = { .cqe = WINDOW + RECEIVES };
	struct ibv_srq_init_attr srq = { .attr = { RECEIVES, (uint32_t)shape.sges, 0 } };

	must(!shape.events || (cq.channel = ibv_create_comp_channel(pd->context)));
	must(lane->cq = ibv_create_cq_ex(pd->context, &cq));
	must(lane->qps = calloc(shape.qps, sizeof(struct ibv_qp *)));
	must(shape.qps == shape.threads || (lane->srq = ibv_create_srq(pd, &srq)));
}

static void register_memory(struct ibv_pd *pd)
{
	must(mr = ibv_reg_mr(pd, memory, memory_size(),
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
				     IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC));
	shared->regions[leads].address = (uintptr_t)memory;
	shared->regions[leads].key = mr->rkey;
}

static void add_qp(struct lane *lane, struct rdma_cm_id *id)
{
	if (!mr)
		register_memory(id->pd);
	if (!lane->cq)
		open_lane(lane, id->pd);
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = ibv_cq_ex_to_cq(lane->cq),
		.recv_cq = ibv_cq_ex_to_cq(lane->cq),
		.srq = lane->srq,
		.cap = { WINDOW, RECEIVES, (uint32_t)shape.sges, (uint32_t)shape.sges, 0 },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD |
			     (shape.extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = id->pd,
		.send_ops_flags = 1U << shape.opcode, /* the flags are in the opcodes' order */
	};

	must(!rdma_create_qp_ex(id, &attr));
	lane->qps[lane->qp_count++] = id->qp;
	while (lane->receives_posted < RECEIVES)
		post_receive(lane);
}

void connect_verbs(struct rdma_cm_id *listener, struct sockaddr_in *address)
{
	struct rdma_conn_param terms = { .responder_resources = READS,
					 .initiator_depth = READS,
					 .retry_count = 7,
					 .rnr_retry_count = 7 };

	for (uint64_t i = 0; i < shape.qps; i++) {
		struct rdma_cm_id *id = leads ? resolve(address) : NULL;

		must(leads || !rdma_get_request(listener, &id));
		add_qp(&lanes[i % shape.threads], id);
		must(!(leads ? rdma_connect(id, &terms) : rdma_accept(id, &terms)));
	}
}

static void prepare(void)
{
	shared = map(sizeof(*shared), MAP_SHARED);
	for (int i = 0; i < MOST_THREADS; i++)
		shared->credits[i].receives_posted = RECEIVES;
}

const struct carrier by_verbs = { prepare, carry };
