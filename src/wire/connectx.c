#include "wire/connectx.h"

#include <infiniband/mlx4dv.h>

#include "util/compiler.h"
#include "util/number.h"

#define CONTROL sizeof(struct mlx4_wqe_ctrl_seg)
#define INLINE_HEADER sizeof(struct mlx4_wqe_inline_seg)
#define GLOBAL_ROUTE 0x80
#define HAS_GRH 0x80000000U
/* No syndrome stands for IBV_WC_GENERAL_ERR; any unknown one is read as that. */
#define OTHER_SYNDROME 0xff

#define GET(bits, at, segment, member) vb_get_be##bits((at) + offsetof(struct segment, member))
#define BYTE(at, segment, member) (at)[offsetof(struct segment, member)]
#define PUT(bits, at, segment, member, value)                                                      \
	vb_put_be##bits((at) + offsetof(struct segment, member), value)

_Static_assert(sizeof(struct mlx4_cqe) == VB_CX_COMPLETION_SIZE, "the entry is the header's");

#define REMOTE sizeof(struct mlx4_wqe_raddr_seg)
#define ATOMIC (REMOTE + sizeof(struct mlx4_wqe_atomic_seg))
/* Each opcode, and the bytes between its control segment and its data. */
#define OPERATIONS(X)                                                                              \
	X(MLX4_OPCODE_NOP, IBV_WR_DRIVER1, 0)                                                      \
	X(MLX4_OPCODE_SEND, IBV_WR_SEND, 0)                                                        \
	X(MLX4_OPCODE_SEND_IMM, IBV_WR_SEND_WITH_IMM, 0)                                           \
	X(MLX4_OPCODE_SEND_INVAL, IBV_WR_SEND_WITH_INV, 0)                                         \
	X(MLX4_OPCODE_RDMA_WRITE, IBV_WR_RDMA_WRITE, REMOTE)                                       \
	X(MLX4_OPCODE_RDMA_WRITE_IMM, IBV_WR_RDMA_WRITE_WITH_IMM, REMOTE)                          \
	X(MLX4_OPCODE_RDMA_READ, IBV_WR_RDMA_READ, REMOTE)                                         \
	X(MLX4_OPCODE_ATOMIC_CS, IBV_WR_ATOMIC_CMP_AND_SWP, ATOMIC)                                \
	X(MLX4_OPCODE_ATOMIC_FA, IBV_WR_ATOMIC_FETCH_AND_ADD, ATOMIC)                              \
	X(MLX4_OPCODE_BIND_MW, IBV_WR_BIND_MW, sizeof(struct mlx4_wqe_bind_seg))                   \
	X(MLX4_OPCODE_LOCAL_INVAL, IBV_WR_LOCAL_INV, sizeof(struct mlx4_wqe_local_inval_seg))
#define BY_CARD(card, verb, header) [card] = { true, verb, header },
#define BY_VERB(card, verb, header) [verb] = card,

static const struct operation {
	bool known;
	uint8_t verb, header;
} operations[] = { OPERATIONS(BY_CARD) };

static const uint8_t card_opcodes[] = { OPERATIONS(BY_VERB) };

static const uint8_t syndromes[] = {
	[IBV_WC_LOC_LEN_ERR] = MLX4_CQE_SYNDROME_LOCAL_LENGTH_ERR,
	[IBV_WC_LOC_QP_OP_ERR] = MLX4_CQE_SYNDROME_LOCAL_QP_OP_ERR,
	[IBV_WC_LOC_PROT_ERR] = MLX4_CQE_SYNDROME_LOCAL_PROT_ERR,
	[IBV_WC_WR_FLUSH_ERR] = MLX4_CQE_SYNDROME_WR_FLUSH_ERR,
	[IBV_WC_MW_BIND_ERR] = MLX4_CQE_SYNDROME_MW_BIND_ERR,
	[IBV_WC_BAD_RESP_ERR] = MLX4_CQE_SYNDROME_BAD_RESP_ERR,
	[IBV_WC_LOC_ACCESS_ERR] = MLX4_CQE_SYNDROME_LOCAL_ACCESS_ERR,
	[IBV_WC_REM_INV_REQ_ERR] = MLX4_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
	[IBV_WC_REM_ACCESS_ERR] = MLX4_CQE_SYNDROME_REMOTE_ACCESS_ERR,
	[IBV_WC_REM_OP_ERR] = MLX4_CQE_SYNDROME_REMOTE_OP_ERR,
	[IBV_WC_RETRY_EXC_ERR] = MLX4_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
	[IBV_WC_RNR_RETRY_EXC_ERR] = MLX4_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
	[IBV_WC_REM_ABORT_ERR] = MLX4_CQE_SYNDROME_REMOTE_ABORTED_ERR,
};

struct vb_cx_send_layout vb_cx_send_layout(enum ibv_qp_type type, const struct ibv_qp_cap *asked)
{
	uint32_t header =
		CONTROL + (type == IBV_QPT_UD ? sizeof(struct mlx4_wqe_datagram_seg) : REMOTE);
	/* Inline data needs a header of its own in each piece that it touches. */
	uint32_t pieces =
		howmany(asked->max_inline_data + header % VB_CX_PIECE, VB_CX_PIECE - INLINE_HEADER);
	uint32_t data = MAX(asked->max_send_sge * VB_CX_SEGMENT,
			    asked->max_inline_data + pieces * INLINE_HEADER);
	uint32_t stride = vb_round_to_power_of_two(MAX(header + data, VB_CX_PIECE));
	uint32_t headroom = VB_CX_REACH / stride + 1, room = stride - header;

	return (struct vb_cx_send_layout){
		.slots = vb_round_to_power_of_two(asked->max_send_wr + headroom),
		.stride = stride,
		.headroom = headroom,
		.max_sge = room / VB_CX_SEGMENT,
		.max_inline = room - howmany(room, VB_CX_PIECE) * INLINE_HEADER,
	};
}

unsigned int vb_cx_stamped_piece(const uint8_t *entry, uint32_t size)
{
	for (uint32_t at = VB_CX_PIECE; at < size; at += VB_CX_PIECE)
		if (vb_cx_is_stamped(entry + at))
			return at / VB_CX_PIECE;
	return 0;
}

static struct ibv_sge parse_pointer(const uint8_t *segment)
{
	return (struct ibv_sge){ GET(64, segment, mlx4_wqe_data_seg, addr),
				 GET(32, segment, mlx4_wqe_data_seg, byte_count),
				 GET(32, segment, mlx4_wqe_data_seg, lkey) };
}

static const char *parse_data(const uint8_t *entry, uint32_t at, uint32_t size,
			      struct vb_cx_send *send)
{
	while (at < size) {
		struct ibv_sge sge = parse_pointer(entry + at);

		if (sge.length & MLX4_INLINE_SEG) {
			sge.length &= ~(uint32_t)MLX4_INLINE_SEG;
			sge.addr = at + INLINE_HEADER;
			if (sge.length > size - sge.addr)
				return "an inline segment runs past the entry's size";
			if (sge.length > VB_CX_PIECE - sge.addr % VB_CX_PIECE)
				return "an inline segment crosses a boundary of 64 bytes";
			send->inlined |= (uint32_t)(sge.length != 0) << send->count;
			at += roundup(INLINE_HEADER + sge.length, VB_CX_SEGMENT);
		} else if (sge.length) {
			at += VB_CX_SEGMENT;
		} else {
			return "a data segment has a byte count of 0; an empty one is 0x80000000";
		}
		if (sge.length)
			send->sge[send->count++] = sge;
		send->length += sge.length;
	}
	return NULL;
}

static void parse_datagram(const uint8_t *at, bool ethernet, struct vb_cx_send *send)
{
	uint32_t route = GET(32, at, mlx4_av, sl_tclass_flowlabel);
	uint8_t source = BYTE(at, mlx4_av, g_slid);

	send->address = (struct ibv_ah_attr){
		.grh = { .flow_label = route & 0xfffff,
			 .sgid_index = BYTE(at, mlx4_av, gid_index),
			 .hop_limit = BYTE(at, mlx4_av, hop_limit),
			 .traffic_class = (uint8_t)(route >> 20) },
		.dlid = GET(16, at, mlx4_av, dlid),
		.sl = (uint8_t)(route >> (ethernet ? 29 : 28)),
		.src_path_bits = source & ~GLOBAL_ROUTE,
		.is_global = (source & GLOBAL_ROUTE) != 0,
		/* The bits above it are flags, such as the one for a VLAN. */
		.port_num = BYTE(at, mlx4_av, port_pd) & 0x1f,
	};
	memcpy(&send->address.grh.dgid, &BYTE(at, mlx4_av, dgid), sizeof(union ibv_gid));
	send->remote_qpn = GET(32, at, mlx4_wqe_datagram_seg, dqpn) & MLX4_CQE_QPN_MASK;
	send->key = GET(32, at, mlx4_wqe_datagram_seg, qkey);
}

static void parse_bind(const uint8_t *at, struct vb_cx_send *send)
{
	uint32_t rights = GET(32, at, mlx4_wqe_bind_seg, flags1);
	uint32_t kind = GET(32, at, mlx4_wqe_bind_seg, flags2);

	send->bind.access = (rights & MLX4_WQE_MW_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
			    (rights & MLX4_WQE_MW_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0) |
			    (rights & MLX4_WQE_MW_ATOMIC ? IBV_ACCESS_REMOTE_ATOMIC : 0) |
			    (kind & MLX4_WQE_BIND_ZERO_BASED ? IBV_ACCESS_ZERO_BASED : 0);
	send->key = GET(32, at, mlx4_wqe_bind_seg, new_rkey);
	send->bind.region_key = GET(32, at, mlx4_wqe_bind_seg, lkey);
	send->remote_address = GET(64, at, mlx4_wqe_bind_seg, addr);
	send->bind.length = GET(64, at, mlx4_wqe_bind_seg, length);
}

static void parse_target(const uint8_t *at, uint32_t header, struct vb_cx_send *send)
{
	send->remote_address = header ? GET(64, at, mlx4_wqe_raddr_seg, raddr) : 0;
	send->key = header ? GET(32, at, mlx4_wqe_raddr_seg, rkey) : 0;
	send->compare_add = send->swap = 0;
	if (header != ATOMIC)
		return;
	uint64_t operand = GET(64, at + REMOTE, mlx4_wqe_atomic_seg, swap_add);

	if (send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		send->compare_add = operand;
	} else {
		send->compare_add = GET(64, at + REMOTE, mlx4_wqe_atomic_seg, compare);
		send->swap = operand;
	}
}

static void parse_control(const uint8_t *entry, struct vb_cx_send *send)
{
	uint32_t flags = GET(32, entry, mlx4_wqe_ctrl_seg, srcrb_flags);
	uint32_t immediate = GET(32, entry, mlx4_wqe_ctrl_seg, imm);

	send->flags = (flags & MLX4_WQE_CTRL_CQ_UPDATE ? IBV_SEND_SIGNALED : 0) |
		      (flags & MLX4_WQE_CTRL_SOLICIT ? IBV_SEND_SOLICITED : 0) |
		      (entry[VB_CX_SIZE_AT] & MLX4_WQE_CTRL_FENCE ? IBV_SEND_FENCE : 0);
	send->srq_number = flags >> 8;
	if (send->opcode == IBV_WR_SEND_WITH_INV)
		send->key_to_invalidate = immediate;
	else
		send->immediate = htobe32(immediate);
	send->length = send->count = send->inlined = 0;
}

const char *vb_cx_parse_send(const uint8_t *entry, const struct vb_cx_queue *queue,
			     struct vb_cx_send *send)
{
	/* The bytes between it and the owner bit are for BlueFlame's index. */
	uint8_t opcode = (uint8_t)vb_get_be32(entry);
	uint32_t size = vb_cx_send_size(entry);

	if (opcode >= vb_count_of(operations) || !operations[opcode].known)
		return "the device has no such opcode";
	if (size > queue->stride)
		return "its size is above the slot's";
	send->opcode = operations[opcode].verb;

	bool datagram = queue->type == IBV_QPT_UD && opcode != MLX4_OPCODE_NOP;
	uint32_t header = operations[opcode].header;

	if (datagram && opcode != MLX4_OPCODE_SEND && opcode != MLX4_OPCODE_SEND_IMM)
		return "a UD queue pair can only send";
	if (datagram)
		header = sizeof(struct mlx4_wqe_datagram_seg);
	if (size < CONTROL + header)
		return "its size leaves out a segment that its opcode needs";
	parse_control(entry, send);
	if (opcode == MLX4_OPCODE_NOP)
		return NULL;
	if (vb_cx_stamped_piece(entry, size))
		return "one of its pieces is stamped";
	if (opcode == MLX4_OPCODE_BIND_MW) {
		parse_bind(entry + CONTROL, send);
		return NULL;
	}
	if (opcode == MLX4_OPCODE_LOCAL_INVAL) {
		send->key_to_invalidate =
			GET(32, entry + CONTROL, mlx4_wqe_local_inval_seg, mem_key);
		return NULL;
	}
	if (datagram)
		parse_datagram(entry + CONTROL, queue->ethernet, send);
	else
		parse_target(entry + CONTROL, header, send);

	const char *fault = parse_data(entry, CONTROL + header, size, send);

	if (!fault && send->inlined && (opcode == MLX4_OPCODE_RDMA_READ || header == ATOMIC))
		return "a read or an atomic cannot have inline data";
	return fault;
}

uint64_t vb_cx_parse_scatter(const uint8_t *list, uint32_t most, struct ibv_sge *sge)
{
	uint64_t length = 0;

	for (uint32_t i = 0; i < most; i++) {
		sge[i] = parse_pointer(list + i * VB_CX_SEGMENT);
		if (sge[i].lkey == MLX4_INVALID_LKEY)
			break;
		length += sge[i].length;
	}
	return length;
}

void vb_cx_build_scatter(uint8_t *list, uint32_t most, const struct ibv_sge *sge, uint64_t length)
{
	for (uint32_t i = 0; i < most; i++, list += VB_CX_SEGMENT) {
		struct ibv_sge next =
			length ? sge[i] : (struct ibv_sge){ .lkey = MLX4_INVALID_LKEY };

		PUT(32, list, mlx4_wqe_data_seg, byte_count, next.length);
		PUT(32, list, mlx4_wqe_data_seg, lkey, next.lkey);
		PUT(64, list, mlx4_wqe_data_seg, addr, next.addr);
		length -= MIN(length, next.length);
	}
}

/* Returns the opcode. */
static uint8_t build_arrival(uint8_t *entry, const struct ibv_wc *wc, bool ethernet)
{
	PUT(32, entry, mlx4_cqe, g_mlpath_rqpn,
	    (wc->wc_flags & IBV_WC_GRH ? HAS_GRH : 0) | (wc->dlid_path_bits & 0x7fU) << 24 |
		    (wc->src_qp & MLX4_CQE_QPN_MASK));
	PUT(16, entry, mlx4_cqe, sl_vid, (uint16_t)(wc->sl << (ethernet ? 13 : 12)));
	PUT(16, entry, mlx4_cqe, rlid, wc->slid);
	if (wc->wc_flags & IBV_WC_WITH_INV) {
		PUT(32, entry, mlx4_cqe, immed_rss_invalid, wc->invalidated_rkey);
		return MLX4_RECV_OPCODE_SEND_INVAL;
	}
	if (!(wc->wc_flags & IBV_WC_WITH_IMM)) {
		PUT(32, entry, mlx4_cqe, immed_rss_invalid, wc->pkey_index);
		return MLX4_RECV_OPCODE_SEND;
	}
	PUT(32, entry, mlx4_cqe, immed_rss_invalid, be32toh(wc->imm_data));
	return wc->opcode == IBV_WC_RECV ? MLX4_RECV_OPCODE_SEND_IMM
					 : MLX4_RECV_OPCODE_RDMA_WRITE_IMM;
}

void vb_cx_build_completion(uint8_t *entry, const struct vb_cx_completion *completion)
{
	const struct ibv_wc *wc = completion->wc;
	bool is_send = !(wc->opcode & IBV_WC_RECV);
	uint8_t opcode = MLX4_CQE_OPCODE_ERROR;

	memset(entry, 0, VB_CX_COMPLETION_SIZE);
	PUT(32, entry, mlx4_cqe, vlan_my_qpn, wc->qp_num & MLX4_CQE_QPN_MASK);
	PUT(16, entry, mlx4_cqe, wqe_index, completion->index);
	if (wc->status) {
		uint8_t syndrome = wc->status < vb_count_of(syndromes) ? syndromes[wc->status] : 0;

		BYTE(entry, mlx4_err_cqe, syndrome) = syndrome ?: OTHER_SYNDROME;
		BYTE(entry, mlx4_err_cqe, vendor_err) = (uint8_t)wc->vendor_err;
	} else {
		PUT(32, entry, mlx4_cqe, byte_cnt, wc->byte_len);
		if (!is_send)
			opcode = build_arrival(entry, wc, completion->ethernet);
		else if (completion->sent < vb_count_of(card_opcodes))
			opcode = card_opcodes[completion->sent];
		else
			opcode = MLX4_OPCODE_NOP;
	}
	BYTE(entry, mlx4_cqe, owner_sr_opcode) = (completion->owner ? MLX4_CQE_OWNER_MASK : 0) |
						 (is_send ? MLX4_CQE_IS_SEND_MASK : 0) | opcode;
}
