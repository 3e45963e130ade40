/* Chooses requests, and does to the model what each must do to the other side. */
#include "walk.h"

#define LONGEST_DATAGRAM 1024
#define MESSAGE_SHARE (AREA / DEPTH)

static void choose_buffer(struct side *side, struct operation *op, uint32_t length)
{
	struct dice *dice = &side->link->dice;
	bool whole = is_atomic(op->opcode) || (fetches(op->opcode) && has(STREAMS));

	op->buffer = (struct buffer){ side->memory->slots[op->serial % DEPTH], 0, length };
	if (!whole && length && one_in(dice, 3))
		op->buffer.head = roll(dice, MIN(length, LONGEST_HEAD));
	op->lkey = side->region->lkey;
	if (one_in(dice, 64)) {
		op->own_region = ibv_reg_mr(world.pd, op->buffer.slot, SLOT, FULL_ACCESS);
		check(op->own_region);
		op->lkey = op->own_region->lkey;
	}
	op->bytes = world.noise + roll(dice, AREA);
	buffer_fill(op->buffer, op->bytes);
	if (!fetches(op->opcode) && !is_local(op->opcode) && length <= MAX_INLINE &&
	    one_in(dice, 3))
		op->flags |= IBV_SEND_INLINE;
}

/* Targets overlap freely, so the result is right only if they are reached in order. */
static void choose_target(struct side *side, struct operation *op)
{
	const struct side *target = side->other;
	struct dice *dice = &side->link->dice;
	uint32_t length = op->buffer.length, start = 0, room = AREA - length;

	op->rkey = target->area_region->rkey;
	if (target->window_length > length && one_in(dice, 2)) {
		op->rkey = target->window_key;
		start = target->window_start;
		room = target->window_length - length;
	}
	op->offset = start + roll_scale(dice, room + 1) - 1;
	if (is_atomic(op->opcode))
		op->offset &= ~7U;
	/* Except for those that may be lost, which are each verified as they arrive. */
	if (side->link->type != IBV_QPT_RC)
		op->offset = target->messages_sent % DEPTH * MESSAGE_SHARE;
	if (op->opcode == IBV_WR_SEND_WITH_INV)
		op->rkey = target->window_key;
	else if (is_local(op->opcode))
		op->rkey = side->window_key;
}

/* Without a fence, a Read may see what a later request does, or lose its window to it. */
static bool needs_fence(const struct side *side, const struct operation *op)
{
	for (uint32_t serial = side->completed; serial != op->serial; serial++) {
		const struct operation *read = &side->operations[serial % DEPTH];

		if (read->opcode == IBV_WR_RDMA_READ &&
		    (op->opcode == IBV_WR_SEND_WITH_INV ||
		     (read->offset < op->offset + op->buffer.length &&
		      op->offset < read->offset + read->buffer.length)))
			return writes(op->opcode) || is_atomic(op->opcode) ||
			       op->opcode == IBV_WR_SEND_WITH_INV;
	}
	return false;
}

static void apply_atomic(struct dice *dice, struct operation *op, uint8_t *target)
{
	uint64_t word;

	memcpy(&word, target, sizeof(word));
	op->compare_add = one_in(dice, 2) ? word : roll(dice, UINT32_MAX);
	op->swap = (uint64_t)roll(dice, UINT32_MAX) << 17;
	if (op->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		word += op->compare_add;
	else if (word == op->compare_add)
		word = op->swap;
	memcpy(target, &word, sizeof(word));
}

static void apply(struct side *side, struct operation *op)
{
	struct side *other = side->other;
	uint8_t *target = other->area_model + op->offset;

	if (fetches(op->opcode))
		op->bytes = memcpy(side->fetches[op->serial % DEPTH], target, op->buffer.length);
	if (is_atomic(op->opcode))
		apply_atomic(&side->link->dice, op, target);
	if (writes(op->opcode))
		memcpy(target, op->bytes, op->buffer.length);
	if (op->opcode == IBV_WR_SEND_WITH_INV)
		other->window_length = 0;
	if (is_message(op->opcode))
		other->messages[other->messages_sent++ % DEPTH] = *op;
}

struct operation *plan(struct side *side, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct operation *op = &side->operations[side->planned % DEPTH];
	struct dice *dice = &side->link->dice;

	check(side->planned - side->completed < DEPTH);
	*op = (struct operation){ opcode, .serial = side->planned++ };
	choose_buffer(side, op, length);
	choose_target(side, op);
	if (one_in(dice, 2) || op->serial - side->last_signaled >= DEPTH / 2) {
		op->flags |= IBV_SEND_SIGNALED;
		side->last_signaled = op->serial;
	}
	if (side->link->type == IBV_QPT_RC && (needs_fence(side, op) || one_in(dice, 32)))
		op->flags |= IBV_SEND_FENCE;
	if (is_message(opcode) && one_in(dice, 8))
		op->flags |= IBV_SEND_SOLICITED;
	if (side->doomed || side->link->breaking)
		op->status = IBV_WC_WR_FLUSH_ERR;
	else
		apply(side, op);
	return op;
}

void plan_random(struct side *side)
{
	static const enum ibv_wr_opcode opcodes[] = {
		/* Those that may be lost are known by their immediate data. */
		IBV_WR_SEND_WITH_IMM,
		IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_SEND,
		IBV_WR_SEND,
		IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_READ,
		IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_CMP_AND_SWP,
		IBV_WR_ATOMIC_FETCH_AND_ADD,
	};
	struct dice *dice = &side->link->dice;
	enum ibv_qp_type type = side->link->type;
	uint32_t first = has(IMMEDIATES) ? 0 : 2;
	uint32_t end = type == IBV_QPT_UD ? 1 : type == IBV_QPT_UC ? 2 : COUNT(opcodes);
	uint32_t longest = type == IBV_QPT_UD	? LONGEST_DATAGRAM
			   : type == IBV_QPT_UC ? MESSAGE_SHARE
						: LONGEST;
	enum ibv_wr_opcode opcode = opcodes[first + roll(dice, end - first)];

	plan(side, opcode, is_atomic(opcode) ? 8 : roll_scale(dice, longest + 1) - 1);
}

void plan_failure(struct side *side, enum ibv_wc_status status)
{
	side->doomed = true;

	struct operation *op = plan(side, IBV_WR_RDMA_WRITE, 2 + roll(&side->link->dice, 3000));

	op->status = status;
	/* The fence lets earlier Reads finish. */
	op->flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE;
	if (status == IBV_WC_LOC_PROT_ERR)
		op->lkey ^= 1;
	else if (one_in(&side->link->dice, 2))
		op->rkey ^= 0x80;
	else
		op->offset = AREA - 1;
}
