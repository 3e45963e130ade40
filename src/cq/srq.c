/*
 * Shared receive queues. Their requests complete in any order and on several CQs, so a wr_id holds
 * the index of a record, under a count of that record's uses.
 */
#include <stdlib.h>

#include "cq/internal.h"

#define MOST_RECORDS (UINT32_C(1) << 24)
#define INDEX_OF(id) ((uint32_t)(id) & (MOST_RECORDS - 1))

static void discard(struct vbcq_srq *srq)
{
	vb_biased_destroy(&srq->posting);
	free(srq->records);
	free(srq->spare);
	free(srq);
}

struct vbcq_srq *vbcq_srq_create(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	if (!pd || !init || !init->attr.max_wr || init->attr.max_wr > MOST_RECORDS)
		return vb_null_with(-EINVAL);
	struct vbcq_srq *srq = calloc(1, sizeof(*srq));
	struct ibv_srq_init_attr granted = *init;

	if (!srq)
		return NULL;
	vb_biased_init(&srq->posting);
	srq->depth = srq->spare_count = init->attr.max_wr;
	srq->records = calloc(srq->depth, sizeof(*srq->records));
	srq->spare = calloc(srq->depth, sizeof(*srq->spare));
	srq->verbs = srq->records && srq->spare ? ibv_create_srq(pd, &granted) : NULL;
	if (!srq->verbs) {
		int error = vb_last_error();

		discard(srq);
		return vb_null_with(error);
	}
	uint64_t first = vb_first_id(true);

	for (uint32_t i = 0; i < srq->depth; i++) {
		srq->records[i].id = first - INDEX_OF(first) + i;
		srq->spare[i] = srq->depth - 1 - i;
	}
	init->attr.max_sge = granted.attr.max_sge;
	return srq;
}

struct ibv_srq *vbcq_srq_verbs(const struct vbcq_srq *srq)
{
	return srq->verbs;
}

static void release(struct vbcq_srq *srq, uint32_t index)
{
	vb_assert_held(&srq->posting);
	srq->records[index].record.done = NULL;
	srq->records[index].id =
		(srq->records[index].id + MOST_RECORDS) | VB_ID_MARK | VB_ID_RECEIVE;
	srq->spare[srq->spare_count++] = index;
}

bool vb_srq_claim(struct vbcq_srq *srq, uint64_t id, struct vb_record *record)
{
	uint32_t index = INDEX_OF(id);

	vb_biased_lock(&srq->posting);
	bool outstanding = index < srq->depth && srq->records[index].id == id &&
			   srq->records[index].record.done;

	if (outstanding) {
		*record = srq->records[index].record;
		release(srq, index);
	}
	vb_biased_unlock(&srq->posting);
	return outstanding;
}

static int check_list(const struct vbcq_srq *srq, const struct ibv_recv_wr *wr,
		      struct vbcq_cqe *const *cqes, unsigned int count)
{
	if (srq->shut)
		return -ESHUTDOWN;
	for (unsigned int i = 0; i < count; i++, wr = wr->next)
		if (!wr || (cqes[i] && !cqes[i]->done))
			return -EINVAL;
	if (wr || !count || count > srq->depth)
		return -EINVAL;
	return count > srq->spare_count ? -EAGAIN : 0;
}

static int post_list(struct vbcq_srq *srq, struct ibv_recv_wr *first, struct vbcq_cqe *const *cqes,
		     struct ibv_recv_wr **bad)
{
	for (struct ibv_recv_wr *wr = first; wr; wr = wr->next) {
		struct vb_shared_record *slot = &srq->records[srq->spare[--srq->spare_count]];

		vb_record_callback(&slot->record, *cqes++);
		wr->wr_id = slot->id;
	}
	int error = vb_verb_error(ibv_post_srq_recv(srq->verbs, first, bad));

	if (!error)
		return 0;
	*bad = *bad ? *bad : first;
	for (const struct ibv_recv_wr *wr = *bad; wr; wr = wr->next)
		release(srq, INDEX_OF(wr->wr_id));
	return error;
}

int vbcq_post_srq_recv_list(struct vbcq_srq *srq, struct ibv_recv_wr *wr,
			    struct vbcq_cqe *const *cqes, unsigned int count,
			    struct ibv_recv_wr **bad_wr)
{
	*bad_wr = wr;
	vb_biased_lock(&srq->posting);
	int error = check_list(srq, wr, cqes, count);

	if (!error)
		error = post_list(srq, wr, cqes, bad_wr);
	vb_biased_unlock(&srq->posting);
	return error;
}

int vbcq_post_srq_recv(struct vbcq_srq *srq, struct ibv_recv_wr *wr, struct vbcq_cqe *cqe)
{
	struct ibv_recv_wr *bad;

	return vbcq_post_srq_recv_list(srq, wr, &cqe, 1, &bad);
}

int vbcq_srq_destroy(struct vbcq_srq *srq)
{
	if (!srq)
		return 0;
	if (vb_in_callback)
		return -EDEADLK;
	int error = srq->users ? -EBUSY : vb_verb_error(ibv_destroy_srq(srq->verbs));

	if (error)
		return error;
	srq->shut = true;
	vb_in_callback = true;
	for (const struct vb_shared_record *slot = srq->records; slot < srq->records + srq->depth;
	     slot++)
		if (slot->record.done)
			slot->record.done(slot->record.cqe,
					  &(struct ibv_wc){ .wr_id = slot->id,
							    .status = IBV_WC_WR_FLUSH_ERR,
							    .opcode = IBV_WC_RECV });
	vb_in_callback = false;
	discard(srq);
	return 0;
}
