/* Queue pairs: their queues, states and attributes. */
#pragma once

#include <bsd/sys/tree.h>

#include "core/builder.h"
#include "core/cq.h"
#include "core/fault.h"
#include "core/memory.h"

/* A ring of requests. The counters run freely: freed <= done <= posted. */
struct vb_work_queue {
	char *slots;
	uint32_t stride, mask;
	uint32_t depth, max_sge;
	uint32_t posted; /* by the program */
	uint32_t done;	 /* sends that have completed; receives that were claimed */
	uint32_t freed;	 /* given back by polling */
	struct vb_storage storage;
	struct vb_adapter *adapter; /* of a receive queue that has one */
};

/* A Read or atomic that the responder has accepted and not yet answered in full. */
struct vb_reply {
	struct vb_access source; /* for a Read */
	uint64_t original;	 /* for an atomic */
	bool atomic;
	uint32_t sent; /* this and the rest are the driver's */
	uint32_t tag;
	uint64_t sink;
};

/* See xrc.h. */
struct vb_xrc_role {
	struct vb_list node;  /* a target's in its domain, a handle's in its target */
	struct vb_qp *target; /* these two are a handle's, and the rest a target's */
	struct vb_xrcd *xrcd;
	struct vb_xrc_domain *domain;
	RB_ENTRY(vb_qp) by_number;
	struct vb_list handles;
	unsigned int holds; /* by handles, and by the driver for other processes */
};

/* Only for `verbena ls` and `verbena top`. Traffic counts for the side that asked for it. */
struct vb_qp_counters {
	uint64_t bytes_out; /* of its own requests that succeeded; sq.done counts them */
	uint64_t bytes_in, requests_in;
	uint32_t retries, errors;
};

struct vb_qp {
	union {
		struct ibv_qp ibv;
		struct ibv_qp_ex ex;
		struct vb_qp_ex_tail newer;
		void *room_for_newer_calls[64];
	};
	const struct vb_driver *driver;
	void (*transmit)(struct vb_qp *qp); /* the driver's, unless an adapter comes first */
	struct vb_pd *pd;
	struct vb_cq *send_cq, *recv_cq;
	enum ibv_qp_state state; /* ibv.state is only what the program last set or asked */

	struct vb_work_queue sq;
	uint32_t sent;	     /* requests that the driver has taken: sq.done <= sent <= sq.posted */
	uint32_t reported;   /* requests that a completion has covered */
	uint32_t drain_to;   /* in SQD, where sending stops */
	uint32_t reads_sent; /* Reads and atomics between sq.done and sent */
	uint32_t locals;     /* binds and invalidations that wait for their turn */
	uint32_t opcodes, max_message;
	unsigned int always_signal; /* IBV_SEND_SIGNALED or nothing */
	bool irregular;		    /* a request has failed, or the process is observed */
	struct vb_qp_counters counters;
	struct vb_builder builder;

	struct vb_work_queue own_rq;
	struct vb_srq *srq;
	const struct vb_receive *receiving; /* claimed by the message that is arriving */
	struct vb_receive *shared_copy;
	bool heard_in_rtr;
	bool cut_off;	     /* by an observer: no request reaches it */
	bool deaf_to_itself; /* in a multicast group */

	struct vb_reply *replies;
	uint32_t reply_mask, replies_accepted, replies_done;

	struct vb_timer after_locals;
	struct ibv_qp_attr attr;
	uint32_t inline_asked; /* attr.cap may grant more */
	struct vb_device *device;
	struct vb_xrc_role xrc;
	struct vb_object object;
	/* Whoever keeps a pointer to it, such as a connection manager's id, and must be told. */
	void *keeper;
	void (*tell_destroyed)(struct vb_qp *qp);
	enum vb_fault fault; /* if it is in error as a responder; set before `moved` is called */
	char cause[VB_CAUSE_MAX];	      /* of the fault that put it into error */
	char first_error[VB_CAUSE_MAX + 100]; /* as it was printed, since the last RESET */
};

static inline struct vb_qp *vb_qp_of(struct ibv_qp *qp)
{
	return vb_container_of(qp, struct vb_qp, ibv);
}

static inline bool vb_qp_is_reliable(const struct vb_qp *qp)
{
	return qp->ibv.qp_type != IBV_QPT_UC && qp->ibv.qp_type != IBV_QPT_UD;
}

/* The core counts all arrivals but Writes, whose ends only a driver knows. */
VB_INLINE void vb_qp_count_arrival(struct vb_qp *qp, uint64_t size, bool is_end)
{
	qp->counters.bytes_in += size;
	qp->counters.requests_in += is_end;
}

static inline uint32_t vb_mtu_bytes(enum ibv_mtu mtu)
{
	return 128U << mtu;
}

/* Writes back what it granted. */
VB_API int vb_qp_create(struct vb_context *context, struct ibv_qp_init_attr_ex *init,
			struct vb_qp **created);
/* The caller frees the structure, once its events are acknowledged. */
VB_API int vb_qp_destroy(struct vb_qp *qp);
void vb_qp_discard(struct vb_object *object);
int vb_qp_allocate_replies(struct vb_qp *qp);
/* Changes nothing unless it succeeds. */
VB_API int vb_qp_modify(struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask);
VB_API int vb_qp_query(struct vb_qp *qp, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init);

/* Enters a state without any check, tells the driver, and flushes or empties the queues. */
void vb_qp_move(struct vb_qp *qp, enum ibv_qp_state state);
void vb_qp_raise(struct vb_qp *qp, enum ibv_event_type event);
/* Prints `cause` under a heading such as the completion status. */
void vb_qp_report(struct vb_qp *qp, const char *heading);
/* For a fault that belongs to no work request: reports it, raises `event` and moves to ERR. */
VB_COLD VB_PRINTF(3) void vb_qp_fail(struct vb_qp *qp, enum ibv_event_type event,
				     const char *format, ...);
#define VB_QP_STATE_NAMES                                                                          \
	{                                                                                          \
		"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"                                 \
	}
const char *vb_qp_state_name(enum ibv_qp_state state);

/* How long the requester waits for an acknowledgement, and after an RNR NAK with this code. */
uint64_t vb_qp_ack_timeout(const struct vb_qp *qp);
uint64_t vb_rnr_delay(uint8_t code);
#define VB_RNR_RETRY_FOREVER 7

int vb_work_queue_init(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
		       uint32_t max_sge, size_t slot_size);
/* Keeps the counters, and the requests that are not yet freed. Slots must not shrink. */
int vb_work_queue_resize(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
			 uint32_t max_sge, size_t slot_size);

VB_INLINE void *vb_work_queue_slot(const struct vb_work_queue *queue, uint32_t index)
{
	return queue->slots + (size_t)(index & queue->mask) * queue->stride;
}

/* Copies a scatter list into a slot, and returns its length in bytes. */
VB_INLINE uint64_t vb_sges_copy(struct ibv_sge *to, const struct ibv_sge *from, int count)
{
	uint64_t length = 0;

	for (int i = 0; i < count; i++) {
		/* Field by field: a wide load stalls behind the program's narrow stores. */
		const volatile struct ibv_sge *sge = &from[i];

		to[i] = (struct ibv_sge){ sge->addr, sge->length, sge->lkey };
		length += to[i].length;
	}
	return length;
}
