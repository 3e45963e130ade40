/* Completion queues and the channels that announce their entries. */
#pragma once

#include "core/domain.h"
#include "core/lock.h"
#include "core/timer.h"
#include "os/clock.h"

struct vb_channel {
	struct ibv_comp_channel ibv;
	struct vb_object object;
	struct vb_event_queue queue;
};

struct vb_cqe {
	struct ibv_wc wc;
	/* As on a card, a work queue gets its slots back only when this entry is polled. */
	uint32_t *freed; /* NULL in a hole */
	uint32_t frees;
	uint32_t earlier; /* in its chain */
};

/* Only from a purge until the entries before `end` are gone. The oldest is never a hole. */
struct vb_cq_chains {
	uint32_t *newest;
	uint32_t end, holes;
};

enum vb_arming {
	VB_UNARMED,
	VB_ARMED_FOR_SOLICITED,
	VB_ARMED,
};

struct vb_cq {
	union {
		struct ibv_cq ibv;
		struct ibv_cq_ex ex;
	};
	struct vb_cqe *entries;
	uint64_t *times; /* of the entries, if the program wants them */
	uint32_t mask;	 /* also how many entries fit */
	uint32_t head, tail;
	enum vb_arming arming;
	bool overrun, ignores_overrun, timed;
	bool irregular; /* overrun, adapted, or the process is observed */
	struct vb_cq_chains chains;

	/* For the extended interface: whose batch it is, and the completion that it has reached. */
	struct vb_turn turn;
	bool ran_dry;
	struct ibv_wc current;
	uint64_t current_time;

	struct vb_pd *parent;
	struct vb_storage storage;
	struct vb_timer overrun_timer;
	struct vb_list event;
	unsigned int events_queued, events_taken;
	struct vb_object object;
};

static inline struct vb_cq *vb_cq_of(struct ibv_cq *cq)
{
	return vb_container_of(cq, struct vb_cq, ibv);
}

static inline struct vb_channel *vb_channel_of(struct ibv_comp_channel *channel)
{
	return vb_container_of(channel, struct vb_channel, ibv);
}

VB_API int vb_channel_create(struct vb_context *context, struct vb_channel **created);
VB_API int vb_channel_destroy(struct vb_channel *channel);
/* Blocks; see vb_event_queue_wait. */
VB_API int vb_channel_take(struct vb_channel *channel, struct vb_cq **cq);

VB_API int vb_cq_create(struct vb_context *context, const struct ibv_cq_init_attr_ex *attr,
			struct vb_cq **created);
VB_API int vb_cq_resize(struct vb_cq *cq, int size);
/* The caller frees the structure, once its events are acknowledged. */
VB_API int vb_cq_destroy(struct vb_cq *cq);
/* Removes a queue pair's entries. */
void vb_cq_purge(struct vb_cq *cq, uint32_t qp_num);
/* Removes those of the work queue that has this counter. */
void vb_cq_purge_queue(struct vb_cq *cq, const uint32_t *freed);
void vb_cq_close_holes(struct vb_cq *cq);
VB_COLD void vb_cq_skip_holes(struct vb_cq *cq);

/* Fills in the extended interface's calls; a forked child's refuse. */
void vb_cq_extend(struct vb_cq *cq);
void vb_cq_disown(struct vb_cq *cq);

/* The program calls these directly, without the lock. */
int vb_poll_cq(struct ibv_cq *ibv, int most, struct ibv_wc *wc);
int vb_req_notify_cq(struct ibv_cq *ibv, int solicited_only);
int vb_poll_cq_observed(struct ibv_cq *ibv, int most, struct ibv_wc *wc);
int vb_req_notify_cq_observed(struct ibv_cq *ibv, int solicited_only);

VB_COLD void vb_cq_publish_slowly(struct vb_cq *cq, bool solicited);
/* Adds an entry that an observer has held back. */
void vb_cq_deliver(struct vb_cq *cq, const struct vb_cqe *entry, bool solicited);
void vb_cq_notify(struct vb_cq *cq);

/* Returns the entry to fill and publish. There is always one spare, even in a full queue. */
VB_INLINE struct vb_cqe *vb_cq_next(struct vb_cq *cq)
{
	return &cq->entries[cq->head & cq->mask];
}

VB_INLINE void vb_cq_advance(struct vb_cq *cq, bool solicited)
{
	if (vb_unlikely(cq->times))
		cq->times[cq->head & cq->mask] = vb_now();
	cq->head++;
	if (vb_unlikely(cq->arming) && (solicited || cq->arming == VB_ARMED))
		vb_cq_notify(cq);
}

VB_INLINE void vb_cq_publish(struct vb_cq *cq, bool solicited)
{
	if (vb_unlikely(cq->head - cq->tail == cq->mask || cq->irregular))
		vb_cq_publish_slowly(cq, solicited);
	else
		vb_cq_advance(cq, solicited);
}

VB_INLINE const struct vb_cqe *vb_cq_pop(struct vb_cq *cq)
{
	const struct vb_cqe *entry = &cq->entries[cq->tail++ & cq->mask];

	*entry->freed += entry->frees;
	if (vb_unlikely(cq->chains.newest))
		vb_cq_skip_holes(cq);
	return entry;
}
