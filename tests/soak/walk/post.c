/* Posts a side's planned requests in one batch, through either interface. */
#include "walk.h"

static uint64_t address_of(const struct side *side, uint32_t offset)
{
	return (uintptr_t)side->memory->area + offset;
}

static struct ibv_mw_bind_info range_of_window(const struct side *side)
{
	return (struct ibv_mw_bind_info){ side->area_region, address_of(side, side->window_start),
					  side->window_length, REMOTE_ACCESS };
}

static struct ibv_send_wr describe(const struct side *side, const struct operation *op,
				   struct ibv_sge sges[2])
{
	struct ibv_send_wr wr = { op->serial,
				  NULL,
				  sges,
				  .opcode = op->opcode,
				  .send_flags = op->flags,
				  .imm_data = op->serial };
	uint64_t address = address_of(side->other, op->offset);

	wr.num_sge = op->buffer.length ? buffer_describe(op->buffer, op->lkey, sges) : 0;
	if (side->ah)
		wr.wr.ud = (typeof(wr.wr.ud)){ side->ah, side->other->end.self.qpn, QKEY };
	else if (is_atomic(op->opcode))
		wr.wr.atomic =
			(typeof(wr.wr.atomic)){ address, op->compare_add, op->swap, op->rkey };
	else if (op->opcode == IBV_WR_BIND_MW)
		wr.bind_mw = (typeof(wr.bind_mw)){ side->window, op->rkey, range_of_window(side) };
	else if (op->opcode == IBV_WR_SEND_WITH_INV || op->opcode == IBV_WR_LOCAL_INV)
		wr.invalidate_rkey = op->rkey;
	else
		wr.wr.rdma = (typeof(wr.wr.rdma)){ address, op->rkey };
	return wr;
}

static void begin_request(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	const typeof(wr->wr.atomic) *atomic = &wr->wr.atomic;
	const typeof(wr->wr.rdma) *rdma = &wr->wr.rdma;

	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	switch (wr->opcode) {
	case IBV_WR_SEND:
		return ibv_wr_send(qp);
	case IBV_WR_SEND_WITH_IMM:
		return ibv_wr_send_imm(qp, wr->imm_data);
	case IBV_WR_SEND_WITH_INV:
		return ibv_wr_send_inv(qp, wr->invalidate_rkey);
	case IBV_WR_RDMA_WRITE:
		return ibv_wr_rdma_write(qp, rdma->rkey, rdma->remote_addr);
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return ibv_wr_rdma_write_imm(qp, rdma->rkey, rdma->remote_addr, wr->imm_data);
	case IBV_WR_RDMA_READ:
		return ibv_wr_rdma_read(qp, rdma->rkey, rdma->remote_addr);
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		return ibv_wr_atomic_cmp_swp(qp, atomic->rkey, atomic->remote_addr,
					     atomic->compare_add, atomic->swap);
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		return ibv_wr_atomic_fetch_add(qp, atomic->rkey, atomic->remote_addr,
					       atomic->compare_add);
	case IBV_WR_BIND_MW:
		return ibv_wr_bind_mw(qp, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
	default:
		return ibv_wr_local_inv(qp, wr->invalidate_rkey);
	}
}

static void set_data(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	struct ibv_data_buf pieces[2];

	for (int i = 0; i < wr->num_sge; i++)
		pieces[i] =
			(struct ibv_data_buf){ (void *)wr->sg_list[i].addr, wr->sg_list[i].length };
	if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data_list(qp, wr->num_sge, pieces);
	else
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
}

static int post_extended(const struct side *side, const struct ibv_send_wr *first, bool aborts)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(side->end.qp);

	ibv_wr_start(qp);
	for (const struct ibv_send_wr *wr = first; wr; wr = wr->next) {
		begin_request(qp, wr);
		if (side->ah)
			ibv_wr_set_ud_addr(qp, side->ah, wr->wr.ud.remote_qpn, QKEY);
		if (!is_local(wr->opcode))
			set_data(qp, wr);
	}
	if (!aborts)
		return ibv_wr_complete(qp);
	ibv_wr_abort(qp);
	return 0;
}

static int bind_type_1(const struct side *side, const struct ibv_send_wr *wr)
{
	struct ibv_mw_bind bind = { wr->wr_id, wr->send_flags, wr->bind_mw.bind_info };

	return ibv_bind_mw(side->end.qp, side->window, &bind);
}

void post_planned(struct side *side)
{
	struct ibv_send_wr wrs[LONGEST_BATCH] = { 0 }, *bad;
	struct ibv_sge sges[LONGEST_BATCH][2];
	struct dice *dice = &side->link->dice;
	uint32_t count = side->planned - side->posted;

	for (uint32_t i = 0; i < count; i++) {
		wrs[i] = describe(side, &side->operations[(side->posted + i) % DEPTH], sges[i]);
		wrs[i].next = i + 1 < count ? &wrs[i + 1] : NULL;
	}
	/* Where a message can wait for its receive, some have to. */
	if (side->link->type != IBV_QPT_RC || !has(RNR_RETRY) || !one_in(dice, 8))
		receives_post(side->other, 0);
	if (side->extended && one_in(dice, 32))
		post_extended(side, wrs, true);
	if (wrs->opcode == IBV_WR_BIND_MW && side->window->type == IBV_MW_TYPE_1)
		check(!bind_type_1(side, wrs));
	else if (side->extended && !one_in(dice, 4))
		check(!post_extended(side, wrs, false));
	else
		check(!ibv_post_send(side->end.qp, wrs, &bad));
	world.operations += count;
	/* Inline data is the program's again at once. */
	for (; side->posted != side->planned; side->posted++)
		if (side->operations[side->posted % DEPTH].flags & IBV_SEND_INLINE)
			buffer_fill(side->operations[side->posted % DEPTH].buffer, world.noise);
}
