#include "raw.h"

#include <sys/param.h>

struct raw_cq raw_open_cq(struct ibv_cq *cq)
{
	struct raw_cq raw = { .dv.comp_mask = MLX4DV_CQ_MASK_UAR };

	assert_ok(mlx4dv_init_obj(&(struct mlx4dv_obj){ .cq = { cq, &raw.dv } }, MLX4DV_OBJ_CQ));
	raw.consumed = be32toh(*raw.dv.set_ci_db);
	return raw;
}

struct raw raw_open_qp(struct end *end)
{
	struct raw raw = { .end = end };

	assert_ok(
		mlx4dv_init_obj(&(struct mlx4dv_obj){ .qp = { end->qp, &raw.qp } }, MLX4DV_OBJ_QP));
	if (raw.qp.rdb)
		raw.receives = be32toh(__atomic_load_n(raw.qp.rdb, __ATOMIC_ACQUIRE));
	return raw;
}

struct raw raw_open(struct end *end)
{
	struct raw raw = raw_open_qp(end);

	raw.send_cq = raw_open_cq(end->send_cq);
	raw.recv_cq = raw_open_cq(end->recv_cq);
	return raw;
}

struct entry entry_begin(uint32_t opcode, uint32_t flags)
{
	return (struct entry){ .control = { .srcrb_flags = htobe32(flags), .fence_size = 1 },
			       .opcode = opcode,
			       .size = SEGMENT };
}

void *entry_add(struct entry *entry, size_t size)
{
	void *segment = entry->bytes + entry->size;

	entry->size += roundup(size, SEGMENT);
	assert_true(entry->size <= sizeof(entry->bytes));
	entry->control.fence_size = entry->size / SEGMENT;
	return segment;
}

void entry_add_remote(struct entry *entry, uint64_t address, uint32_t rkey)
{
	struct mlx4_wqe_raddr_seg *segment = entry_add(entry, sizeof(*segment));

	segment->raddr = htobe64(address);
	segment->rkey = htobe32(rkey);
}

void entry_add_pointer(struct entry *entry, const struct end *end, size_t offset, size_t length)
{
	mlx4dv_set_data_seg(entry_add(entry, SEGMENT), length ?: MLX4_INLINE_SEG, end->mr->lkey,
			    (uintptr_t)end->buf + offset);
}

void entry_add_inline(struct entry *entry, const void *data, size_t length)
{
	for (size_t done = 0, part; done < length; done += part) {
		part = MIN(length - done, PIECE - entry->size % PIECE - sizeof(__be32));

		__be32 *count = entry_add(entry, sizeof(*count) + part);

		*count = htobe32(MLX4_INLINE_SEG | part);
		memcpy(count + 1, (const char *)data + done, part);
	}
}

struct entry entry_gather(const struct end *end, size_t offset, unsigned int count, size_t length)
{
	struct entry entry = entry_begin(MLX4_OPCODE_SEND, MLX4_WQE_CTRL_CQ_UPDATE);

	for (unsigned int i = 0; i < count; i++)
		entry_add_pointer(&entry, end, offset + i * length, length);
	return entry;
}

void publish(void *word, uint32_t value)
{
	__atomic_store_n((__be32 *)word, htobe32(value), __ATOMIC_RELEASE);
}

uint8_t *raw_slot(const struct raw *raw, uint32_t index)
{
	return (uint8_t *)raw->qp.buf.buf + raw->qp.sq.offset +
	       ((index & (raw->qp.sq.wqe_cnt - 1)) << raw->qp.sq.wqe_shift);
}

uint32_t raw_headroom(const struct raw *raw)
{
	return (2048 >> raw->qp.sq.wqe_shift) + 1;
}

void raw_write(struct raw *raw, const struct entry *entry)
{
	uint8_t *slot = raw_slot(raw, raw->sends);

	for (uint32_t at = 0; at < entry->size; at += PIECE) {
		__be32 first;

		memcpy(&first, entry->bytes + at, sizeof(first));
		memcpy(slot + at + sizeof(first), entry->bytes + at + sizeof(first),
		       MIN(entry->size - at, PIECE) - sizeof(first));
		if (at)
			publish(slot + at, be32toh(first));
	}
}

void raw_give(struct raw *raw, uint32_t opcode)
{
	publish(raw_slot(raw, raw->sends),
		opcode | (raw->sends & raw->qp.sq.wqe_cnt ? 1U << 31 : 0));
}

/* Both forms of the stamp, a lap each. */
void raw_stamp(struct raw *raw, uint32_t index)
{
	uint32_t stamp = index & raw->qp.sq.wqe_cnt ? 0x7fffffff : 0xffffffff;

	for (int at = PIECE; at < 1 << raw->qp.sq.wqe_shift; at += PIECE)
		publish(raw_slot(raw, index) + at, stamp);
}

void raw_post(struct raw *raw, const struct entry *entry)
{
	raw_write(raw, entry);
	raw_give(raw, entry->opcode);
	publish(raw->qp.sdb, be32toh(raw->qp.doorbell_qpn));
	raw_stamp(raw, raw->sends++ + raw_headroom(raw));
}

void raw_post_recv(struct raw *raw, size_t offset, size_t length)
{
	const struct mlx4dv_qp *qp = &raw->qp;
	struct mlx4_wqe_data_seg *list =
		(void *)((char *)qp->buf.buf + qp->rq.offset +
			 ((raw->receives++ & (qp->rq.wqe_cnt - 1)) << qp->rq.wqe_shift));

	mlx4dv_set_data_seg(list, length, raw->end->mr->lkey, (uintptr_t)raw->end->buf + offset);
	if (1 << qp->rq.wqe_shift > SEGMENT)
		mlx4dv_set_data_seg(list + 1, 0, MLX4_INVALID_LKEY, 0);
	publish(qp->rdb, raw->receives & 0xffff);
}

static struct mlx4_cqe *next_entry(const struct raw_cq *cq)
{
	assert_int_equal(cq->dv.cqe_size, sizeof(struct mlx4_cqe));
	return (struct mlx4_cqe *)cq->dv.buf.buf + (cq->consumed & (cq->dv.cqe_cnt - 1));
}

bool raw_is_ready(const struct raw_cq *cq)
{
	uint8_t last = __atomic_load_n(&next_entry(cq)->owner_sr_opcode, __ATOMIC_ACQUIRE);

	return !(last & MLX4_CQE_OWNER_MASK) == !(cq->consumed & cq->dv.cqe_cnt);
}

struct mlx4_cqe raw_next(struct raw_cq *cq)
{
	await(raw_is_ready(cq));

	struct mlx4_cqe cqe = *next_entry(cq);

	publish(cq->dv.set_ci_db, ++cq->consumed & 0xffffff);
	return cqe;
}

struct mlx4_cqe raw_expect(struct raw_cq *cq, uint32_t index, uint8_t opcode)
{
	struct mlx4_cqe cqe = raw_next(cq);

	assert_int_equal(cqe.owner_sr_opcode & ~MLX4_CQE_OWNER_MASK, opcode);
	assert_int_equal(be16toh(cqe.wqe_index), index & 0xffff);
	return cqe;
}

void raw_expect_error(struct raw_cq *cq, uint32_t index, uint8_t syndrome)
{
	struct mlx4_cqe cqe = raw_next(cq);
	struct mlx4_err_cqe error;

	memcpy(&error, &cqe, sizeof(error));
	assert_int_equal(mlx4dv_get_cqe_opcode(&cqe), MLX4_CQE_OPCODE_ERROR);
	assert_int_equal(error.syndrome, syndrome);
	assert_int_equal(be16toh(error.wqe_index), index);
}
