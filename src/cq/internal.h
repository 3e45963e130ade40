/*
 * The objects of libverbena-cq.
 *
 * A wr_id is a ticket, never an address. Each work queue numbers its requests from a starting point
 * of its own and keeps their callbacks in a ring. A completion counts only if its QP number finds a
 * queue, and its wr_id is that of a request outstanding there.
 *
 * Locks, outermost first: a QP's `closing`, a CQ's `dispatcher`, a pool's mutex, a CQ's `members`,
 * a QP's `verbs_mutex`, a queue's `posting`. Callbacks run under the first two at most.
 */
#pragma once

#include <errno.h>

#include "cq/lock.h"
#include "cq/moderation.h"
#include "os/alarm.h"
#include "util/list.h"
#include "verbena/cq.h"

/* Every wr_id has the top bit, which addresses and counters lack. */
#define VB_ID_MARK (UINT64_C(1) << 63)
#define VB_ID_RECEIVE (UINT64_C(1) << 62)

/* What a thread takes from a CQ before it lets others have a turn. */
#define VB_FAIR_BUDGET 256

enum vb_outcome {
	VB_AWAITED,
	VB_PARKED,   /* its completion came before that of an earlier request */
	VB_SUPPLIED, /* flushed by us, so the device's own flush may still turn up */
};

struct vb_record {
	void (*done)(struct vbcq_cqe *cqe, const struct ibv_wc *wc);
	struct vbcq_cqe *cqe;
	uint8_t opcode; /* a send's ibv_wr_opcode */
	bool signaled;
	uint16_t outcome;
};

/* Loops keep a copy, which the compiler need not load again after each callback or store. */
struct vb_ring {
	struct vb_record *records;
	uint64_t mask;
};

/* A QP's send or receive queue. On an SRQ the latter has no ring, and `head` counts arrivals. */
struct vb_queue {
	struct vbcq_qp *qp;
	struct vbcq *cq;
	struct vbcq_srq *srq;
	struct vb_ring ring;
	uint32_t depth;
	uint32_t qp_num;
	bool receives;
	_Atomic(struct vb_queue *) next_in_bucket;

	VB_APART struct vb_biased_lock posting;
	_Atomic uint64_t tail; /* the next wr_id */
	atomic_bool shut;

	/* The dispatcher's. */
	VB_APART _Atomic uint64_t head; /* the wr_id whose callback is next */
	struct ibv_wc *parked;		/* parallel to the ring */
	unsigned int parked_count;
	uint64_t succeeded_to; /* unsignaled sends before this one have succeeded */
	uint64_t passed_to;    /* the device has completed something this far on */
	struct vb_list stalled;
	uint64_t stalled_at; /* the CQ's count of completions then */
	bool flush_seen, marked, srq_drained;
	uint64_t quiet_since, quiet_arrivals; /* when a drain last saw progress, and how much */
};

struct vbcq {
	struct ibv_cq *verbs;
	struct vbcq_attr attr;
	_Atomic(struct vb_queue *) *buckets;
	uint32_t bucket_mask;

	struct vb_biased_lock dispatcher;
	_Atomic uint64_t completions, rejected, supplied, sleeps;
	struct vb_list stalled;
	bool broken;

	/* Unless the CQ is polled directly. */
	struct ibv_comp_channel *channel;
	struct vb_alarm alarm;
	bool alarm_set;
	struct vb_moderation moderation;
	pthread_t worker;
	bool stopping;

	/* Guards these and changes to the buckets. Removing also takes `dispatcher`. */
	pthread_mutex_t members;
	atomic_uint queues;
	atomic_uint reserved;
	struct vb_list shares;
	struct rdma_event_channel *quarantine; /* where the events of closing ids go, unread */

	struct vb_list in_pool;
};

struct vbcq_qp {
	struct vb_queue sq, rq;
	_Atomic(struct ibv_qp *) verbs; /* NULL once destroyed */
	bool signals_all;
	_Atomic enum ibv_wc_status cause;
	atomic_bool last_wqe_reached;

	pthread_mutex_t verbs_mutex; /* keeps `verbs` alive for a drain, unless it is `dying` */
	bool in_error, dying;

	pthread_mutex_t closing;
	struct rdma_cm_id *id;
	bool closed;
};

struct vb_shared_record {
	struct vb_record record; /* `done` is NULL while it is free */
	uint64_t id;
};

struct vbcq_srq {
	struct ibv_srq *verbs;
	uint32_t depth;
	atomic_uint users;

	struct vb_biased_lock posting;
	struct vb_shared_record *records;
	uint32_t *spare, spare_count;
	bool shut;
};

/* cq.c */
VB_COLD VB_PRINTF(3) void vb_cq_log(const struct vbcq *cq, enum vbcq_log_level level,
				    const char *format, ...);
/* Counts the queue as a user of its CQ, with room for all its completions. */
int vb_cq_reserve(struct vb_queue *queue);
void vb_cq_unreserve(struct vb_queue *queue);
/* Lets completions find the queue, and stops them. */
void vb_cq_attach(struct vb_queue *queue);
void vb_cq_detach(struct vb_queue *queue);
int vb_cq_open_quarantine(struct vbcq *cq);

/* pool.c: chooses one CQ for both of a QP's queues, and holds the pool until the release. */
struct vbcq *vb_pool_choose(struct vbcq_pool *pool, uint64_t entries);
void vb_pool_release(struct vbcq_pool *pool);

/* dispatch.c; all need the dispatcher's lock. Fewer than `budget` means that the CQ ran empty. */
int vb_dispatch(struct vbcq *cq, int budget);
/* Finishes the queue's requests, with a flush for those that have no completion. */
void vb_supply_flushes(struct vb_queue *queue);

/* post.c */
void vb_post_marker(struct vb_queue *queue);

/* srq.c: returns false if the wr_id is not outstanding. */
bool vb_srq_claim(struct vbcq_srq *srq, uint64_t id, struct vb_record *record);

/* qp.c: a starting point for wr_ids that is far from every other. */
uint64_t vb_first_id(bool receives);

void vb_ignore_completion(struct vbcq_cqe *cqe, const struct ibv_wc *wc);

static inline void *vb_null_with(int error)
{
	errno = -error;
	return NULL;
}

/* Providers return errno, its negative, or -1 with errno set. */
static inline int vb_verb_error(int result)
{
	return result > 0 ? -result : result == -1 && errno ? -errno : result;
}

/* For a constructor that returned NULL, which not every provider explains. */
static inline int vb_last_error(void)
{
	int error = -errno;

	return error < 0 ? error : -EIO;
}

/* For values that have one writer at a time and order nothing. */
#define vb_peek(value) atomic_load_explicit(&(value), memory_order_relaxed)
#define vb_add(value, more)                                                                        \
	atomic_store_explicit(&(value), vb_peek(value) + (more), memory_order_relaxed)

static inline _Atomic(struct vb_queue *) *vb_bucket(const struct vbcq *cq, uint32_t qp_num,
						    bool receives)
{
	/* Some devices number their QPs in strides. */
	return &cq->buckets[((qp_num * 0x9e3779b1U >> 14 << 1) | receives) & cq->bucket_mask];
}

static inline struct vb_record *vb_record_at(struct vb_ring ring, uint64_t id)
{
	return &ring.records[id & ring.mask];
}

/* The callback is copied now, so that nothing is read from the request after the post. */
VB_INLINE bool vb_record_callback(struct vb_record *record, struct vbcq_cqe *cqe)
{
	record->cqe = cqe;
	record->done = vb_likely(cqe) ? cqe->done : vb_ignore_completion;
	return record->done;
}
