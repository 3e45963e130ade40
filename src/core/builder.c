/*
 * The program may call other verbs while it builds, so the lock is held only at the start and at
 * the end. The slots in between lie past `posted`, where nothing else looks.
 */
#include "core/builder.h"

#include <errno.h>

#include "core/ah.h"
#include "core/hooks.h"
#include "core/log.h"
#include "core/process.h"
#include "core/send.h"
#include "core/xrc.h"

VB_INLINE struct vb_qp *qp_of(struct ibv_qp_ex *ex)
{
	return vb_container_of(ex, struct vb_qp, ex);
}

/* The first error is the one that ibv_wr_complete returns. */
static void note(struct vb_builder *builder, int error)
{
	if (!builder->error)
		builder->error = error;
}

static void start(struct ibv_qp_ex *ex)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_builder *builder = &qp->builder;

	vb_lock();
	vb_turn_take(&builder->turn);
	builder->first = builder->next = qp->sq.posted;
	builder->end = qp->sq.freed + qp->sq.depth;
	builder->send = NULL;
	builder->error = 0;
	vb_unlock();
}

VB_COLD static bool admit_after_all(struct vb_qp *qp, unsigned int opcode)
{
	struct vb_builder *builder = &qp->builder;

	if (!(builder->opcodes & VB_BIT(opcode))) {
		note(builder, vb_refuse(EINVAL, "the send_ops_flags of QP %#x lack opcode %u",
					qp->ibv.qp_num, opcode));
		return false;
	}
	/* Polling may have freed slots since the start. */
	vb_lock();
	if (builder->first == qp->sq.posted && !builder->error)
		builder->end = qp->sq.freed + qp->sq.depth;
	vb_unlock();
	if (builder->next == builder->end && !builder->error)
		note(builder, vb_send_refuse_full(qp));
	return builder->next != builder->end;
}

/* Returns NULL if the request is refused. */
VB_INLINE struct vb_send *begin(struct ibv_qp_ex *ex, unsigned int opcode, uint32_t key,
				uint64_t address, uint32_t immediate)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_builder *builder = &qp->builder;

	if (vb_unlikely(builder->next == builder->end || !(builder->opcodes & VB_BIT(opcode))) &&
	    !admit_after_all(qp, opcode))
		return builder->send = NULL;
	struct vb_send *send = vb_send_at(qp, builder->next++);

	vb_send_init(qp, send, ex->wr_id, opcode, ex->wr_flags & ~(unsigned int)IBV_SEND_INLINE);
	send->length = 0;
	send->immediate = immediate;
	send->key = key;
	send->remote_address = address;
	return builder->send = send;
}

static void build_send(struct ibv_qp_ex *ex)
{
	begin(ex, IBV_WR_SEND, 0, 0, 0);
}

static void build_send_imm(struct ibv_qp_ex *ex, __be32 immediate)
{
	begin(ex, IBV_WR_SEND_WITH_IMM, 0, 0, immediate);
}

static void build_send_inv(struct ibv_qp_ex *ex, uint32_t key)
{
	begin(ex, IBV_WR_SEND_WITH_INV, 0, 0, key);
}

static void build_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
	begin(ex, IBV_WR_RDMA_WRITE, key, address, 0);
}

static void build_write_imm(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, __be32 immediate)
{
	begin(ex, IBV_WR_RDMA_WRITE_WITH_IMM, key, address, immediate);
}

static void build_read(struct ibv_qp_ex *ex, uint32_t key, uint64_t address)
{
	begin(ex, IBV_WR_RDMA_READ, key, address, 0);
}

static void set_operands(struct vb_send *send, uint64_t compare_add, uint64_t swap)
{
	if (!send)
		return;
	send->compare_add = compare_add;
	send->swap = swap;
}

static void build_compare_swap(struct ibv_qp_ex *ex, uint32_t key, uint64_t address,
			       uint64_t compare, uint64_t swap)
{
	set_operands(begin(ex, IBV_WR_ATOMIC_CMP_AND_SWP, key, address, 0), compare, swap);
}

static void build_fetch_add(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint64_t add)
{
	set_operands(begin(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, key, address, 0), add, 0);
}

static void build_atomic_write(struct ibv_qp_ex *ex, uint32_t key, uint64_t address,
			       const void *word)
{
	struct vb_send *send = begin(ex, IBV_WR_ATOMIC_WRITE, key, address, 0);

	/* Neither can fail: the space of one SGE is always there. */
	if (send && !vb_send_inline_begin(send))
		vb_send_inline_append(qp_of(ex), send, word, sizeof(uint64_t));
}

static void build_flush(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, size_t length,
			uint8_t placement, uint8_t level)
{
	struct vb_send *send = begin(ex, VB_WR_FLUSH, key, address, 0);

	if (!send)
		return;
	if (!vb_flush_is_valid(placement, level))
		note(&qp_of(ex)->builder,
		     vb_refuse(EINVAL, "a flush has no type %u or no level %u", placement, level));
	send->flush.length = level == VB_FLUSH_RANGE ? (uint32_t)MIN(length, UINT32_MAX) : 0;
	send->flush.placement = placement;
	send->flush.level = level;
}

static void build_bind(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t key,
		       const struct ibv_mw_bind_info *info)
{
	struct vb_send *send = begin(ex, IBV_WR_BIND_MW, 0, 0, 0);

	if (send)
		note(&qp_of(ex)->builder, vb_bind_describe(&send->bind, mw, key, info));
}

static void build_invalidation(struct ibv_qp_ex *ex, uint32_t key)
{
	begin(ex, IBV_WR_LOCAL_INV, 0, 0, key);
}

/* The request that a setter is for, if there is one. */
VB_INLINE struct vb_send *latest(struct vb_qp *qp)
{
	if (vb_unlikely(!qp->builder.send && !qp->builder.error))
		qp->builder.error = vb_refuse(EINVAL, "an ibv_wr_set call came before any request");
	return qp->builder.send;
}

static void set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_send *send = latest(qp);

	if (send && ah && qp->ibv.qp_type == IBV_QPT_UD) {
		vb_send_address(qp, send, &vb_ah_of(ah)->address, qpn, qkey);
		send->flags |= VB_SEND_ADDRESSED;
	}
}

static void set_xrc_srqn(struct ibv_qp_ex *ex, uint32_t number)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_send *send = latest(qp);

	if (send && qp->ibv.qp_type == IBV_QPT_XRC_SEND) {
		send->srq_number = number & VB_SRQN_MASK;
		send->flags |= VB_SEND_ADDRESSED;
	}
}

static void set_sge(struct ibv_qp_ex *ex, uint32_t key, uint64_t address, uint32_t length)
{
	struct vb_send *send = latest(qp_of(ex));

	if (vb_unlikely(!send))
		return;
	send->flags &= (uint8_t)~IBV_SEND_INLINE;
	send->sge[0] = (struct ibv_sge){ address, length, key };
	send->length = length;
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *list)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_send *send = latest(qp);

	if (!send)
		return;
	uint32_t most = send->opcode == IBV_WR_RDMA_READ
				? MIN(qp->sq.max_sge, (uint32_t)qp->device->attr.max_sge_rd)
				: qp->sq.max_sge;

	if (count > most) {
		note(&qp->builder,
		     vb_refuse(EINVAL, "%zu SGEs are above the limit of %u", count, most));
		return;
	}
	uint64_t length = vb_sges_copy(send->sge, list, (int)count);

	send->flags &= (uint8_t)~IBV_SEND_INLINE;
	/* That is above any limit too. */
	send->length = (uint32_t)MIN(length, UINT32_MAX);
}

VB_INLINE void set_inline_data_list(struct ibv_qp_ex *ex, size_t count,
				    const struct ibv_data_buf *list)
{
	struct vb_qp *qp = qp_of(ex);
	struct vb_send *send = latest(qp);

	if (vb_unlikely(!send))
		return;
	int error = vb_send_inline_begin(send);

	for (size_t i = 0; i < count && !error; i++)
		error = vb_send_inline_append(qp, send, list[i].addr, list[i].length);
	if (vb_unlikely(error))
		note(&qp->builder, error);
}

static void set_inline_data(struct ibv_qp_ex *ex, void *data, size_t length)
{
	set_inline_data_list(ex, 1, &(struct ibv_data_buf){ data, length });
}

VB_INLINE int check_batch(const struct vb_qp *qp)
{
	const struct vb_builder *builder = &qp->builder;

	/* The second means that it has been through RESET since the start. */
	if (vb_unlikely(qp->state < IBV_QPS_RTS || builder->first != qp->sq.posted))
		return vb_send_refuse_state(qp);
	if (vb_likely(qp->ibv.qp_type < IBV_QPT_UD) || builder->error)
		return builder->error;
	for (uint32_t index = builder->first; index != builder->next; index++)
		if (!(vb_send_at(qp, index)->flags & VB_SEND_ADDRESSED) &&
		    !(VB_BIT(vb_send_at(qp, index)->opcode) & VB_LOCAL_OPCODES))
			return vb_refuse(EINVAL, "a request on QP %#x was given no destination",
					 qp->ibv.qp_num);
	return 0;
}

VB_INLINE int post_batch(struct vb_qp *qp, bool observed)
{
	int error = check_batch(qp);

	while (!error && qp->sq.posted != qp->builder.next) {
		struct vb_send *send = vb_send_at(qp, qp->sq.posted);

		vb_send_enqueue(qp, send, send->length, observed);
	}
	vb_turn_give(&qp->builder.turn);
	vb_send_start(qp);
	return error;
}

static int complete(struct ibv_qp_ex *ex)
{
	vb_lock();
	int error = post_batch(qp_of(ex), false);

	vb_unlock();
	return -error;
}

static void abandon(struct ibv_qp_ex *ex)
{
	vb_lock();
	vb_turn_give(&qp_of(ex)->builder.turn);
	vb_unlock();
}

/* Observers may refuse the queue pair, which must then not be built on. */
static void start_observed(struct ibv_qp_ex *ex)
{
	struct vb_builder *builder = &qp_of(ex)->builder;

	start(ex);
	builder->error = VB_DATA_CALL("ibv_wr_start", &ex->qp_base, 0);
	if (builder->error)
		builder->end = builder->next;
}

static int complete_observed(struct ibv_qp_ex *ex)
{
	int error = VB_DATA_CALL("ibv_wr_complete", &ex->qp_base, post_batch(qp_of(ex), true));

	/* If the call was refused, the turn is still ours. */
	if (error) {
		vb_lock();
		if (qp_of(ex)->builder.turn.owner == &vb_locker)
			vb_turn_give(&qp_of(ex)->builder.turn);
		vb_unlock();
	}
	return -error;
}

void vb_builder_init(struct vb_qp *qp, uint32_t opcodes)
{
	struct ibv_qp_ex *ex = &qp->ex;

	qp->builder.opcodes = opcodes;
	ex->wr_start = vb_observed() ? start_observed : start;
	ex->wr_complete = vb_observed() ? complete_observed : complete;
	ex->wr_abort = abandon;
	ex->wr_send = build_send;
	ex->wr_send_imm = build_send_imm;
	ex->wr_send_inv = build_send_inv;
	ex->wr_rdma_write = build_write;
	ex->wr_rdma_write_imm = build_write_imm;
	ex->wr_rdma_read = build_read;
	ex->wr_atomic_cmp_swp = build_compare_swap;
	ex->wr_atomic_fetch_add = build_fetch_add;
	ex->wr_atomic_write = build_atomic_write;
	qp->newer.wr_flush = build_flush;
	ex->wr_bind_mw = build_bind;
	ex->wr_local_inv = build_invalidation;
	ex->wr_set_ud_addr = set_ud_addr;
	ex->wr_set_xrc_srqn = set_xrc_srqn;
	ex->wr_set_sge = set_sge;
	ex->wr_set_sge_list = set_sge_list;
	ex->wr_set_inline_data = set_inline_data;
	ex->wr_set_inline_data_list = set_inline_data_list;
}

static int refuse_inherited(struct ibv_qp_ex *ex)
{
	return vb_process_refuse_inherited();
}

void vb_builder_disown(struct vb_qp *qp)
{
	vb_turn_give(&qp->builder.turn);
	qp->ex.wr_complete = refuse_inherited;
}
