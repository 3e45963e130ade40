/*
 * Takes a queue's completions out of a CQ. Thousands of queue pairs may go while all their flushes
 * wait there. So entries are chained by QP number, once, and those that go leave holes.
 */
#include <stdlib.h>

#include "core/cq.h"
#include "util/number.h"

#define FEW_ENTRIES 64
#define MOST_CHAINS (1U << 14)
#define NO_QP UINT32_MAX

static struct vb_cqe *entry_at(const struct vb_cq *cq, uint32_t position)
{
	return &cq->entries[position & cq->mask];
}

static bool is_chained(const struct vb_cq *cq, uint32_t position)
{
	return position - cq->tail < cq->chains.end - cq->tail;
}

static uint32_t *chain_of(const struct vb_cq *cq, uint32_t qp_num)
{
	return &cq->chains.newest[qp_num & cq->mask & (MOST_CHAINS - 1)];
}

static void drop_chains(struct vb_cq *cq)
{
	free(cq->chains.newest);
	cq->chains = (struct vb_cq_chains){ 0 };
}

static bool chain_all(struct vb_cq *cq)
{
	struct vb_cq_chains *chains = &cq->chains;
	uint32_t count = MIN(cq->mask + 1, MOST_CHAINS), none = cq->tail - 1;

	if (!chains->newest) {
		chains->newest = reallocarray(NULL, count, sizeof(*chains->newest));
		if (!chains->newest)
			return false;
		for (uint32_t i = 0; i < count; i++)
			chains->newest[i] = none;
		chains->end = cq->tail;
	}
	for (; chains->end != cq->head; chains->end++) {
		struct vb_cqe *entry = entry_at(cq, chains->end);
		uint32_t *newest = chain_of(cq, entry->wc.qp_num);

		entry->earlier = is_chained(cq, *newest) ? *newest : none;
		*newest = chains->end;
	}
	return true;
}

static void make_hole(struct vb_cqe *entry)
{
	*entry->freed += entry->frees;
	entry->freed = NULL;
}

void vb_cq_skip_holes(struct vb_cq *cq)
{
	for (; cq->tail != cq->chains.end && !entry_at(cq, cq->tail)->freed; cq->tail++)
		cq->chains.holes--;
	if (cq->tail == cq->chains.end)
		drop_chains(cq);
}

/* Takes out the entries that have this number or this counter, and closes all the holes. */
static void sweep(struct vb_cq *cq, uint32_t qp_num, const uint32_t *freed)
{
	uint32_t kept = cq->tail;

	for (uint32_t at = cq->tail; at != cq->head; at++) {
		struct vb_cqe *entry = entry_at(cq, at);

		if (entry->freed && (entry->wc.qp_num == qp_num || entry->freed == freed))
			make_hole(entry);
		if (!entry->freed)
			continue;
		if (cq->times)
			cq->times[kept & cq->mask] = cq->times[at & cq->mask];
		*entry_at(cq, kept++) = *entry;
	}
	cq->head = kept;
	drop_chains(cq);
}

void vb_cq_close_holes(struct vb_cq *cq)
{
	if (cq->chains.newest)
		sweep(cq, NO_QP, NULL);
}

void vb_cq_purge(struct vb_cq *cq, uint32_t qp_num)
{
	if (cq->object.adapter)
		return;
	if (cq->head - cq->tail <= FEW_ENTRIES || !chain_all(cq)) {
		sweep(cq, qp_num, NULL);
		return;
	}
	for (uint32_t *link = chain_of(cq, qp_num); is_chained(cq, *link);) {
		struct vb_cqe *entry = entry_at(cq, *link);

		if (entry->freed && entry->wc.qp_num == qp_num) {
			make_hole(entry);
			cq->chains.holes++;
			*link = entry->earlier;
		} else {
			link = &entry->earlier;
		}
	}
	vb_cq_skip_holes(cq);
}

void vb_cq_purge_queue(struct vb_cq *cq, const uint32_t *freed)
{
	if (!cq->object.adapter)
		sweep(cq, NO_QP, freed);
}
