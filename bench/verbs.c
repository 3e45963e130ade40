/*
 * bench-verbs latency|rate: 8-byte sends between two processes on an ib device. Prints the figure
 *                           with extended polling, then with ibv_poll_cq, then their ratio.
 * bench-verbs post|ring|rings pair|alone: prints the rate of such sends by ibv_post_send, by raw
 *                           ConnectX work queues, or by those and a raw CQ. Alone, the process
 *                           sends to itself.
 * bench-verbs register    : prints the milliseconds to touch 1 GiB, then to register it.
 *
 * The two ways of polling take turns, because the speed of a virtual machine drifts.
 */
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <infiniband/mlx4dv.h>

#include "os/clock.h"
#include "pair.h"

#define DEPTH 256
#define WINDOW 128
#define BATCH 16
#define TURNS 20
#define ROUND_TRIPS 50000 /* in a turn, as is the next */
#define MESSAGES 400000
#define ALONE (-1)
#define GIB ((size_t)1 << 30)

static struct ibv_pd *pd;
static struct ibv_cq_ex *cq;
static struct ibv_qp *qp;
static struct ibv_sge sge;
/* The engine may place it from another core, so it has its cache lines to itself. */
static _Alignas(128) uint64_t data[16];
static uint64_t posted, sent, received;
static struct mlx4dv_qp raw_qp;
static struct mlx4dv_cq raw_cq;

static void open_domain(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	must(context && (pd = ibv_alloc_pd(context)));
}

static void post_receive(void)
{
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;

	/* The ring's entries are still as the verbs first posted them. */
	if (raw_qp.rdb)
		__atomic_store_n(raw_qp.rdb, htobe32((DEPTH + received) & 0xffff),
				 __ATOMIC_RELEASE);
	else
		must(!ibv_post_recv(qp, &wr, &bad));
}

/* The entries have 64 bytes, so there is nothing to stamp. */
static void post_to_ring(void)
{
	struct mlx4_wqe_ctrl_seg *control =
		(void *)((char *)raw_qp.buf.buf + raw_qp.sq.offset +
			 ((posted & (raw_qp.sq.wqe_cnt - 1)) << raw_qp.sq.wqe_shift));
	uint32_t owner = posted & raw_qp.sq.wqe_cnt ? 1U << 31 : 0;

	mlx4dv_set_data_seg((void *)(control + 1), sge.length, sge.lkey, sge.addr);
	control->fence_size = 2;
	control->srcrb_flags = htobe32(MLX4_WQE_CTRL_CQ_UPDATE);
	__atomic_store_n(&control->owner_opcode, htobe32(owner | MLX4_OPCODE_SEND),
			 __ATOMIC_RELEASE);
	__atomic_store_n(raw_qp.sdb, raw_qp.doorbell_qpn, __ATOMIC_RELEASE);
}

static void post_send(void)
{
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad;

	if (raw_qp.buf.buf)
		post_to_ring();
	else
		must(!ibv_post_send(qp, &wr, &bad));
	posted++;
}

static void meet(int peer, uint32_t *word)
{
	if (peer != ALONE)
		must(write(peer, word, sizeof(*word)) > 0 && read(peer, word, sizeof(*word)) > 0);
}

static void connect_to(int peer)
{
	struct ibv_cq_init_attr_ex cq_attr = { .cqe = 2 * DEPTH };
	struct ibv_mr *mr = ibv_reg_mr(pd, data, sizeof(data), IBV_ACCESS_LOCAL_WRITE);

	must(mr && (cq = ibv_create_cq_ex(pd->context, &cq_attr)));
	sge = (struct ibv_sge){ (uintptr_t)data, sizeof(*data), mr->lkey };
	struct ibv_qp_init_attr init = { .send_cq = ibv_cq_ex_to_cq(cq),
					 .recv_cq = ibv_cq_ex_to_cq(cq),
					 .cap = { DEPTH, DEPTH, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC,
					 .sq_sig_all = 1 };

	must((qp = ibv_create_qp(pd, &init)));
	struct ibv_qp_attr attr = { .port_num = 1,
				    .path_mtu = IBV_MTU_4096,
				    .dest_qp_num = qp->qp_num,
				    .ah_attr = { .dlid = 1, .port_num = 1 },
				    .timeout = 14,
				    .retry_cnt = 7,
				    .rnr_retry = 7,
				    .min_rnr_timer = 1 };
	static const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	meet(peer, &attr.dest_qp_num);
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		must(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	for (int i = 0; i < DEPTH; i++)
		post_receive();
	meet(peer, &attr.dest_qp_num);
}

static void count(enum ibv_wc_status status, enum ibv_wc_opcode opcode)
{
	must(status == IBV_WC_SUCCESS);
	if (opcode == IBV_WC_SEND) {
		sent++;
		return;
	}
	received++;
	post_receive();
}

static void poll_ring(void)
{
	uint64_t start = sent + received;

	for (uint64_t index = start;; index++) {
		struct mlx4_cqe *cqe =
			(struct mlx4_cqe *)raw_cq.buf.buf + (index & (raw_cq.cqe_cnt - 1));
		uint8_t last = __atomic_load_n(&cqe->owner_sr_opcode, __ATOMIC_ACQUIRE);

		if (!(last & MLX4_CQE_OWNER_MASK) != !(index & raw_cq.cqe_cnt))
			break;
		must((last & MLX4_CQE_OPCODE_MASK) != MLX4_CQE_OPCODE_ERROR);
		count(IBV_WC_SUCCESS, last & MLX4_CQE_IS_SEND_MASK ? IBV_WC_SEND : IBV_WC_RECV);
	}
	__atomic_store_n(raw_cq.set_ci_db, htobe32((sent + received) & 0xffffff), __ATOMIC_RELEASE);
	/* The engine may need this core. */
	if (sent + received == start)
		sched_yield();
}

static void poll_once(bool extended)
{
	struct ibv_poll_cq_attr attr = { 0 };
	struct ibv_wc wc[BATCH];

	if (raw_cq.buf.buf) {
		poll_ring();
	} else if (!extended) {
		for (int i = 0, found = ibv_poll_cq(ibv_cq_ex_to_cq(cq), BATCH, wc); i < found; i++)
			count(wc[i].status, wc[i].opcode);
	} else if (!ibv_start_poll(cq, &attr)) {
		do
			count(cq->status, ibv_wc_read_opcode(cq));
		while (!ibv_next_poll(cq));
		ibv_end_poll(cq);
	}
}

/* The leader sends `burst` messages and awaits `answers`. The other answers a burst with one. */
static void exchange(bool leads, bool extended, uint64_t burst, uint64_t answers)
{
	static uint64_t expected;

	for (uint64_t i = 0; leads && i < burst; i++) {
		while (posted - sent == WINDOW)
			poll_once(extended);
		post_send();
	}
	for (expected += leads ? answers : burst; received < expected;)
		poll_once(extended);
	if (!leads)
		post_send();
}

/* Returns twice: true in the leader, and false in its child. */
static bool start_pair(void)
{
	int sockets[2];

	must(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	bool leads = fork();

	open_domain();
	connect_to(sockets[leads]);
	return leads;
}

/* Returns only in the leader. */
static void end_pair(bool leads)
{
	int status;

	if (!leads)
		exit(0);
	must(wait(&status) > 0 && !status);
}

static void time_sends(uint64_t raw_objects, bool alone)
{
	bool leads = alone || start_pair();

	if (alone) {
		open_domain();
		connect_to(ALONE);
	}
	struct mlx4dv_obj objects = { .qp = { qp, &raw_qp },
				      .cq = { ibv_cq_ex_to_cq(cq), &raw_cq } };
	double rates[TURNS];

	must(!leads || !mlx4dv_init_obj(&objects, raw_objects));
	for (int turn = 0; turn < TURNS; turn++) {
		uint64_t start = vb_now();

		exchange(leads, false, MESSAGES, alone ? MESSAGES : 1);
		rates[turn] = (double)MESSAGES * VB_MICROSECOND / (double)(vb_now() - start);
	}
	if (!alone)
		end_pair(leads);
	printf("%f\n", median(rates, TURNS));
}

static void compare_polling(bool latency)
{
	double figures[2][TURNS], ratios[TURNS];
	bool leads = start_pair();

	for (int turn = 0; turn < TURNS; turn++) {
		for (int extended = 0; extended < 2; extended++) {
			uint64_t start = vb_now();

			for (int i = 0; i < (latency ? ROUND_TRIPS : 1); i++)
				exchange(leads, extended, latency ? 1 : MESSAGES, 1);
			double spent = (double)(vb_now() - start) / VB_MICROSECOND;

			figures[extended][turn] =
				latency ? spent / ROUND_TRIPS / 2 : MESSAGES / spent;
		}
		ratios[turn] = figures[1][turn] / figures[0][turn];
	}
	end_pair(leads);
	printf("%f %f %f\n", median(figures[1], TURNS), median(figures[0], TURNS),
	       median(ratios, TURNS));
}

static void time_registration(void)
{
	char *memory = mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	must(memory != MAP_FAILED);
	open_domain();
	uint64_t start = vb_now();

	memset(memory, 1, GIB);
	uint64_t touched = vb_now();

	must(ibv_reg_mr(pd, memory, GIB, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	printf("%.0f %.3f\n", (double)(touched - start) / VB_MILLISECOND,
	       (double)(vb_now() - touched) / VB_MILLISECOND);
}

int main(int argc, char **argv)
{
	const char *mode = argc >= 2 ? argv[1] : "";
	bool alone = argc == 3 && !strcmp(argv[2], "alone");

	if (!strcmp(mode, "register"))
		time_registration();
	else if (!strcmp(mode, "latency") || !strcmp(mode, "rate"))
		compare_polling(!strcmp(mode, "latency"));
	else if (!strcmp(mode, "post"))
		time_sends(0, alone);
	else if (!strcmp(mode, "ring"))
		time_sends(MLX4DV_OBJ_QP, alone);
	else if (!strcmp(mode, "rings"))
		time_sends(MLX4DV_OBJ_QP | MLX4DV_OBJ_CQ, alone);
	else
		errx(2, "usage: bench-verbs latency|rate|register, or post|ring|rings pair|alone");
	return 0;
}
