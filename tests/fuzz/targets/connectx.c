/* ConnectX entries: to the codec alone, and through the rings of a queue pair that talks to itself.
 */
#include "connectx/connectx.h"

#include "chaos/dice.h"
#include "core/lock.h"
#include "host.h"
#include "os/clock.h"
#include "wire/connectx.h"

#define DEPTH 8
#define PUMPS_TO_FLUSH 100

static struct rings {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct mlx4dv_cq raw_cq;
	struct mlx4dv_qp raw_qp;
	struct vb_cx_queue kind;
	uint16_t lid;
	uint32_t sends, sent, receives, received, consumed;
} own;

static void start(void)
{
	host_start("ib");
	/* Without the observers, this switches on only the model of prefetching. */
	vb_chaos_seed(1);
}

static void move(enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = {
		.qp_state = state,
		.port_num = 1,
		.qkey = HOST_QKEY,
		.qp_access_flags =
			IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = { .dlid = own.lid, .port_num = 1 },
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = own.qp->qp_num,
		.max_rd_atomic = 4,
		.max_dest_rd_atomic = 4,
		.timeout = 14,
		.min_rnr_timer = 1,
		.rnr_retry = 7,
	};

	check(!ibv_modify_qp(own.qp, &attr, IBV_QP_STATE | mask));
}

static void open_rings(struct input *in)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD };
	struct ibv_port_attr port;

	check(!ibv_query_port(host.context, 1, &port));
	own = (struct rings){ .cq = ibv_create_cq(host.context, 4 * DEPTH, NULL, NULL, 0),
			      .lid = port.lid };

	struct ibv_qp_init_attr init = { .send_cq = own.cq,
					 .recv_cq = own.cq,
					 .cap = { DEPTH, DEPTH, 28 >> take_below(in, 5), 2, 0 } };

	init.qp_type = take_from(in, types);
	own.qp = ibv_create_qp(host.pd, &init);
	check(own.qp);
	vb_enter();
	check(!vb_connectx_open_qp(own.qp, &own.raw_qp) &&
	      !vb_connectx_open_cq(own.cq, &own.raw_cq));
	vb_leave();
	own.kind = (struct vb_cx_queue){ init.qp_type, 1U << own.raw_qp.sq.wqe_shift, false };

	bool datagram = init.qp_type == IBV_QPT_UD, reliable = init.qp_type == IBV_QPT_RC;

	move(IBV_QPS_INIT,
	     IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS));
	move(IBV_QPS_RTR,
	     (datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
		     (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
	move(IBV_QPS_RTS,
	     IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
						 IBV_QP_MAX_QP_RD_ATOMIC
				       : 0));
}

static void put_pointer(uint8_t *at, struct aim aim)
{
	mlx4dv_set_data_seg((void *)at, aim.length ?: MLX4_INLINE_SEG, aim.key, aim.address);
}

/* Returns where the data segments begin. */
static uint32_t put_target(struct input *in, uint8_t *entry, uint8_t opcode, uint32_t length)
{
	uint8_t *at = entry + VB_CX_SEGMENT;

	if (own.kind.type == IBV_QPT_UD) {
		mlx4dv_set_dgram_seg((void *)at, 1 << 24, 0, own.lid, 0, 0, 0, 0,
				     (uint8_t[16]){ 0 }, own.qp->qp_num, HOST_QKEY, 0,
				     (uint8_t[6]){ 0 });
		return VB_CX_PIECE;
	}
	if (opcode == MLX4_OPCODE_SEND || opcode == MLX4_OPCODE_SEND_IMM)
		return VB_CX_SEGMENT;
	struct aim aim = arena_aim(in, length);

	vb_put_be64(at, aim.address);
	vb_put_be32(at + sizeof(uint64_t), aim.key);
	return (opcode > MLX4_OPCODE_RDMA_READ ? 3 : 2) * VB_CX_SEGMENT;
}

static void build(struct input *in, uint8_t *entry)
{
	static const uint8_t opcodes[] = { MLX4_OPCODE_SEND,	   MLX4_OPCODE_SEND_IMM,
					   MLX4_OPCODE_RDMA_WRITE, MLX4_OPCODE_RDMA_WRITE_IMM,
					   MLX4_OPCODE_RDMA_READ,  MLX4_OPCODE_ATOMIC_CS,
					   MLX4_OPCODE_ATOMIC_FA,  MLX4_OPCODE_NOP };
	uint8_t opcode = take_chance(in, 16) ? take_below(in, 32) : take_from(in, opcodes);
	uint32_t count =
		opcode > MLX4_OPCODE_RDMA_READ ? 1 : take_below(in, 32) >> take_below(in, 4);
	uint32_t size = put_target(in, entry, opcode, count * 60);

	for (; count-- && size < own.kind.stride; size += VB_CX_SEGMENT) {
		uint32_t length = opcode > MLX4_OPCODE_RDMA_READ ? 8 : take_below(in, 61);

		if (opcode < MLX4_OPCODE_RDMA_READ && take_chance(in, 3)) {
			length = MIN(length, VB_CX_PIECE - size % VB_CX_PIECE - sizeof(uint32_t));
			vb_put_be32(entry + size, MLX4_INLINE_SEG | length);
			size += (length + sizeof(uint32_t) - 1) & -VB_CX_SEGMENT;
		} else {
			put_pointer(entry + size, arena_aim(in, length));
		}
	}
	mlx4dv_set_ctrl_seg((void *)entry, opcode, size / VB_CX_SEGMENT, 0, 0);
	damage(in, entry, size);
}

/* The codec must keep within the entry's own size, and account for every byte. */
static void parse_alone(const uint8_t *entry)
{
	uint32_t size = MAX(MIN(vb_cx_send_size(entry), own.kind.stride), VB_CX_SEGMENT);
	uint8_t *copy = exact_copy(entry, size);
	struct vb_cx_send send;

	if (!vb_cx_parse_send(copy, &own.kind, &send)) {
		check(send.count <= VB_CX_MOST_SEGMENTS && send.inlined >> send.count == 0);
		for (unsigned int i = 0; i < send.count; i++) {
			if (send.inlined >> i & 1)
				touch(copy + send.sge[i].addr, send.sge[i].length);
			send.length -= send.sge[i].length;
		}
		check(send.length == 0);
	}
	free(copy);
}

static uint8_t *send_slot(uint32_t index)
{
	return (uint8_t *)own.raw_qp.buf.buf + own.raw_qp.sq.offset +
	       (size_t)(index % own.raw_qp.sq.wqe_cnt) * own.kind.stride;
}

static void post_send(struct input *in)
{
	_Alignas(VB_CX_SEGMENT) uint8_t entry[VB_CX_LARGEST_SLOT] = { 0 };
	uint32_t index = own.sends++, stride = own.kind.stride;

	if (take_chance(in, 32))
		take_bytes(in, entry, stride);
	else
		build(in, entry);
	parse_alone(entry);
	/* It must be the device's, and be signaled, for its completion to be counted. */
	entry[0] = (entry[0] & 0x7f) | vb_cx_lap(index, own.raw_qp.sq.wqe_cnt) << 7;
	((struct mlx4_wqe_ctrl_seg *)(void *)entry)->srcrb_flags |=
		htobe32(MLX4_WQE_CTRL_CQ_UPDATE);
	memcpy(send_slot(index), entry, stride);
	if (take_chance(in, 32))
		return;
	for (uint32_t at = VB_CX_PIECE; at < stride; at += VB_CX_PIECE)
		vb_put_be32(send_slot(index + VB_CX_REACH / stride + 1) + at, VB_CX_STAMP);
}

static void post_receive(struct input *in)
{
	uint8_t *list = (uint8_t *)own.raw_qp.buf.buf + own.raw_qp.rq.offset +
			((own.receives++ % DEPTH) << own.raw_qp.rq.wqe_shift);

	put_pointer(list, arena_aim(in, 1 + take_length(in)));
	put_pointer(list + VB_CX_SEGMENT, arena_aim(in, 2000));
	damage(in, list, 2 * VB_CX_SEGMENT);
	*own.raw_qp.rdb = htobe32(own.receives);
}

/* Each entry completes once, and in order. */
static void pump(void)
{
	skip_time(VB_MILLISECOND);
	host_pump();
	for (;; *own.raw_cq.set_ci_db = htobe32(++own.consumed)) {
		struct mlx4_cqe *cqe =
			(struct mlx4_cqe *)own.raw_cq.buf.buf + own.consumed % own.raw_cq.cqe_cnt;
		bool is_send = cqe->owner_sr_opcode & MLX4_CQE_IS_SEND_MASK;
		uint8_t opcode = mlx4dv_get_cqe_opcode(cqe);

		if ((bool)mlx4dv_get_cqe_owner(cqe) != vb_cx_lap(own.consumed, own.raw_cq.cqe_cnt))
			return;
		check(be16toh(cqe->wqe_index) == (is_send ? own.sent++ : own.received++));
		check(own.sent <= own.sends && own.received <= own.receives);
		if (opcode == MLX4_CQE_OPCODE_ERROR)
			goals_reached |= GOAL_REFUSED;
		else if (opcode == MLX4_OPCODE_RDMA_READ)
			goals_reached |= GOAL_FETCHED;
		else
			goals_reached |= is_send ? GOAL_SENT : GOAL_RECEIVED;
	}
}

static void run(struct input *in)
{
	host_open();
	arena_lend(arena_zone(ZONE_LOCAL).address, arena_zone(ZONE_LOCAL).length);
	open_rings(in);
	while (in->size) {
		if (!take_chance(in, 4) && own.receives - own.received < DEPTH)
			post_receive(in);
		if (own.sends - own.sent < DEPTH)
			post_send(in);
		if (!take_chance(in, 2))
			pump();
	}
	pump();
	move(IBV_QPS_ERR, 0);
	for (int i = 0; i < PUMPS_TO_FLUSH && own.consumed != own.sends + own.receives; i++)
		pump();
	check(own.sent == own.sends && own.received == own.receives);
	check(!ibv_destroy_qp(own.qp) && !ibv_destroy_cq(own.cq));
	host_close();
}

FUZZ_TARGET("connectx", start, run, GOAL_TRAFFIC);
