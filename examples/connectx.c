/*
 * connectx [--no-stamp]: sends messages to itself through ConnectX rings that it fills by hand,
 * and checks each one. See docs/connectx.md.
 */
#include <err.h>
#include <errno.h>
#include <infiniband/mlx4dv.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define LAPS 200
#define DEPTH 23   /* with the headroom, 32 slots */
#define WORDS 14   /* in a message, each with a data segment: that takes 256-byte entries */
#define BUFFERS 61 /* no multiple of the ring, so a slot's pointers change from lap to lap */
#define PIECE 64
#define PREFETCH 2048

/* Sets errno from a verb that returns it. */
#define must(call) ((errno = (call)) ? err(1, "%s", #call) : (void)0)
#define need(pointer) ((pointer) ? (void)0 : err(1, "%s", #pointer))

struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct mlx4dv_cq raw_cq;
	struct mlx4dv_qp raw_qp;
	uint32_t posted, completed, consumed;
};

static struct {
	uint64_t out[BUFFERS][WORDS], in[BUFFERS][WORDS];
} memory;
static struct ibv_mr *mr;
static bool stamps = true;

/* The device must see everything before this store first. */
static void publish(__be32 *word, uint32_t value)
{
	__atomic_store_n(word, htobe32(value), __ATOMIC_RELEASE);
}

static void *send_slot(const struct mlx4dv_qp *qp, uint32_t index)
{
	return (char *)qp->buf.buf + qp->sq.offset +
	       ((index & (qp->sq.wqe_cnt - 1)) << qp->sq.wqe_shift);
}

static uint32_t headroom(const struct mlx4dv_qp *qp)
{
	return (PREFETCH >> qp->sq.wqe_shift) + 1;
}

/* Marks each piece but the first as not yet written. The owner bit does that for the first. */
static void stamp(const struct mlx4dv_qp *qp, uint32_t index)
{
	__be32 *words = send_slot(qp, index);

	for (size_t at = PIECE; at < (size_t)1 << qp->sq.wqe_shift; at += PIECE)
		publish(&words[at / sizeof(*words)], 0xffffffff);
}

static void post_send(struct end *end)
{
	const struct mlx4dv_qp *qp = &end->raw_qp;
	uint32_t index = end->posted++;
	struct mlx4_wqe_ctrl_seg *control = send_slot(qp, index);
	struct mlx4_wqe_data_seg *segments = (void *)(control + 1);
	uint64_t *message = memory.out[index % BUFFERS];

	/* Backwards, and each count last, so that a piece loses its stamp only when it is whole. */
	for (int i = WORDS - 1; i >= 0; i--) {
		message[i] = (uint64_t)index * WORDS + i;
		segments[i].lkey = htobe32(mr->lkey);
		segments[i].addr = htobe64((uintptr_t)&message[i]);
		publish(&segments[i].byte_count, sizeof(message[i]));
	}
	control->fence_size = 1 + WORDS;
	control->srcrb_flags = htobe32(MLX4_WQE_CTRL_CQ_UPDATE);
	control->imm = 0;
	/* From here on the device may run the entry, without waiting for the doorbell. */
	publish(&control->owner_opcode, MLX4_OPCODE_SEND | (index & qp->sq.wqe_cnt ? 1U << 31 : 0));
	__atomic_store_n(qp->sdb, qp->doorbell_qpn, __ATOMIC_RELEASE);
	if (stamps)
		stamp(qp, index + headroom(qp));
}

static void post_receive(struct end *end)
{
	const struct mlx4dv_qp *qp = &end->raw_qp;
	uint32_t index = end->posted++;
	void *slot = (char *)qp->buf.buf + qp->rq.offset +
		     ((index & (qp->rq.wqe_cnt - 1)) << qp->rq.wqe_shift);

	mlx4dv_set_data_seg(slot, sizeof(memory.in[0]), mr->lkey,
			    (uintptr_t)memory.in[index % BUFFERS]);
	publish(qp->rdb, end->posted & 0xffff);
}

/* Returns whether there was a completion. */
static bool poll_ring(struct end *end)
{
	const struct mlx4dv_cq *cq = &end->raw_cq;
	/* With entries of 64 bytes, the second half counts. */
	size_t end_of_entry = ((end->consumed & (cq->cqe_cnt - 1)) + 1) * (size_t)cq->cqe_size;
	struct mlx4_cqe *cqe = (struct mlx4_cqe *)((char *)cq->buf.buf + end_of_entry) - 1;
	uint8_t last = __atomic_load_n(&cqe->owner_sr_opcode, __ATOMIC_ACQUIRE);

	if (!(last & MLX4_CQE_OWNER_MASK) != !(end->consumed & cq->cqe_cnt))
		return false;
	if (mlx4dv_get_cqe_opcode(cqe) == MLX4_CQE_OPCODE_ERROR)
		errx(1, "request %u failed with syndrome %#x", end->completed,
		     ((struct mlx4_err_cqe *)cqe)->syndrome);
	end->completed++;
	publish(cq->set_ci_db, ++end->consumed & 0xffffff);
	return true;
}

static void check_message(uint32_t index, uint32_t slots)
{
	const uint64_t *message = memory.in[index % BUFFERS];

	for (unsigned int i = 0; i < WORDS; i++)
		if (message[i] != (uint64_t)index * WORDS + i)
			errx(1,
			     "message %u has stale data: piece %zu of slot %u gave a word of message %u",
			     index, (i + 1) * sizeof(struct mlx4_wqe_data_seg) / PIECE,
			     index % slots, (unsigned int)(message[i] / WORDS));
}

static void open_end(struct end *end, struct ibv_pd *pd)
{
	need(end->cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0));

	struct ibv_qp_init_attr init = { .send_cq = end->cq,
					 .recv_cq = end->cq,
					 .cap = { DEPTH, DEPTH, WORDS, 1, 0 },
					 .qp_type = IBV_QPT_RC };

	need(end->qp = ibv_create_qp(pd, &init));

	struct mlx4dv_obj objects = { .qp = { end->qp, &end->raw_qp },
				      .cq = { end->cq, &end->raw_cq } };

	must(mlx4dv_init_obj(&objects, MLX4DV_OBJ_QP | MLX4DV_OBJ_CQ));
}

static void connect_end(struct end *end, const struct end *peer)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp->qp_num,
		.ah_attr = { .grh.hop_limit = 1, .is_global = 1, .port_num = 1 },
		.min_rnr_timer = 1,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	struct ibv_port_attr port;

	must(ibv_query_port(end->qp->context, 1, &port));
	need(!ibv_query_gid(end->qp->context, 1, 0, &attr.ah_attr.grh.dgid));
	attr.ah_attr.dlid = port.lid;
	attr.qp_state = IBV_QPS_INIT;
	must(ibv_modify_qp(end->qp, &attr,
			   IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	must(ibv_modify_qp(end->qp, &attr,
			   IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				   IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	must(ibv_modify_qp(end->qp, &attr,
			   IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void converse(struct end *sender, struct end *receiver)
{
	uint32_t slots = sender->raw_qp.sq.wqe_cnt, total = LAPS * slots;

	while (receiver->completed < total || sender->completed < total) {
		while (receiver->posted < total && receiver->posted - receiver->completed < DEPTH)
			post_receive(receiver);
		while (sender->posted < receiver->posted &&
		       sender->posted - sender->completed < slots - headroom(&sender->raw_qp))
			post_send(sender);

		bool busy = false;

		for (; poll_ring(receiver); busy = true)
			check_message(receiver->completed - 1, slots);
		while (poll_ring(sender))
			busy = true;
		/* Verbena's device is a thread, which may need this core. */
		if (!busy)
			sched_yield();
	}
	printf("%u messages arrived intact, in %d laps of %u entries of %d bytes\n", total, LAPS,
	       slots, 1 << sender->raw_qp.sq.wqe_shift);
}

int main(int argc, char **argv)
{
	struct end ends[2] = { 0 };
	struct ibv_context *context;
	struct ibv_pd *pd;

	stamps = argc == 1;
	if (!stamps && (argc != 2 || strcmp(argv[1], "--no-stamp") != 0))
		errx(2, "usage: connectx [--no-stamp]");

	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (!devices || !*devices)
		errx(1, "there is no RDMA device; start this with `verbena run`");
	if ((*devices)->transport_type != IBV_TRANSPORT_IB)
		errx(1, "the verbs alone cannot connect on iWARP; use an ib or roce device");
	need(context = ibv_open_device(*devices));
	ibv_free_device_list(devices);
	need(pd = ibv_alloc_pd(context));
	need(mr = ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));
	for (int i = 0; i < 2; i++)
		open_end(&ends[i], pd);
	for (int i = 0; i < 2; i++)
		connect_end(&ends[i], &ends[!i]);

	converse(&ends[0], &ends[1]);
	if (!stamps)
		puts("Without stamps that was luck: try `verbena run --chaos 1`, or --check");

	for (int i = 0; i < 2; i++) {
		must(ibv_destroy_qp(ends[i].qp));
		must(ibv_destroy_cq(ends[i].cq));
	}
	must(ibv_dereg_mr(mr));
	must(ibv_dealloc_pd(pd));
	return ibv_close_device(context) != 0;
}
