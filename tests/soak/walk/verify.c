/* Holds each completion against the model. */
#include "walk.h"

static const enum ibv_wc_opcode completes_as[] = {
	[IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
	[IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
	[IBV_WR_SEND] = IBV_WC_SEND,
	[IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
	[IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
	[IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
	[IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
	[IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
	[IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
};

static struct operation *oldest(struct side *side)
{
	return &side->operations[side->completed % DEPTH];
}

/* The buffer is the program's again, so a device that still reads it sends the wrong bytes. */
static void retire(struct side *side)
{
	struct operation *op = oldest(side);

	buffer_fill(op->buffer, world.noise);
	check(!op->own_region || !ibv_dereg_mr(op->own_region));
	side->completed++;
}

static void succeed(struct side *side)
{
	const struct operation *op = oldest(side);

	check(!side->failed);
	/* Without acks, a Send or a Write can succeed before the peer has refused it. */
	check(!op->status ||
	      (!has(ACKS) && op->status != IBV_WC_LOC_PROT_ERR && !fetches(op->opcode)));
	if (fetches(op->opcode))
		check(buffer_holds(op->buffer, 0, op->bytes, op->buffer.length));
	side->other->messages_acked += is_message(op->opcode);
	world.opcodes |= BIT(op->opcode);
	retire(side);
}

static void verify_send(struct side *side, const struct ibv_wc *wc)
{
	check(wc->wr_id >= side->completed && wc->wr_id < side->posted);
	while (side->completed != wc->wr_id) {
		check(!(oldest(side)->flags & IBV_SEND_SIGNALED));
		succeed(side);
	}
	const struct operation *op = oldest(side);

	if (wc->status == IBV_WC_SUCCESS) {
		check((op->flags & IBV_SEND_SIGNALED) && wc->opcode == completes_as[op->opcode]);
		check(!fetches(op->opcode) || wc->byte_len == op->buffer.length);
		succeed(side);
		return;
	}
	check(side->link->breaking);
	check(!side->failed || wc->status == IBV_WC_WR_FLUSH_ERR);
	check(!side->doomed || !has(ACKS) || wc->status == op->status);
	side->failed = true;
	retire(side);
}

static const struct operation *next_message(struct side *side, const struct ibv_wc *wc)
{
	for (;; world.lost++) {
		check(side->messages_arrived != side->messages_sent);

		const struct operation *message = &side->messages[side->messages_arrived++ % DEPTH];

		if (side->link->type == IBV_QPT_RC)
			return message;
		if (message->serial == wc->imm_data) {
			world.unreliable++;
			return message;
		}
	}
}

static void verify_message(struct side *side, const struct ibv_wc *wc, struct buffer buffer)
{
	const struct operation *message = next_message(side, wc);
	uint32_t length = message->buffer.length, skip = side->ah ? sizeof(struct ibv_grh) : 0;
	bool written = message->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool invalidates = message->opcode == IBV_WR_SEND_WITH_INV;
	bool immediate = written || message->opcode == IBV_WR_SEND_WITH_IMM;

	check(wc->opcode == (written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV));
	check(wc->byte_len == skip + length);
	check(!!(wc->wc_flags & IBV_WC_WITH_IMM) == immediate);
	check(!!(wc->wc_flags & IBV_WC_WITH_INV) == invalidates);
	check(!immediate || wc->imm_data == message->serial);
	check(!invalidates || wc->invalidated_rkey == message->rkey);
	check(!side->ah || wc->src_qp == side->other->end.self.qpn);
	if (!written)
		check(buffer_holds(buffer, skip, message->bytes, length));
	else if (side->link->type == IBV_QPT_UC)
		check(!memcmp(side->memory->area + message->offset, message->bytes, length));
}

void verify_completion(struct side *side, const struct ibv_wc *wc)
{
	if (wc->wr_id < RECEIVE_ID) {
		verify_send(side, wc);
		return;
	}
	struct buffer buffer = receive_take(side, wc);

	if (wc->status == IBV_WC_SUCCESS)
		verify_message(side, wc, buffer);
	else
		check(side->link->breaking && wc->status == IBV_WC_WR_FLUSH_ERR);
	receive_release(side, wc);
}

void verify_area(const struct side *side)
{
	check(!memcmp(side->memory->area, side->area_model, AREA));
}

void forget_operations(struct side *side)
{
	while (side->completed != side->posted)
		retire(side);
}
