/*
 * Observers: what checks, disturbs or records a program's use of the verbs.
 *
 * Every hook is optional, and runs with the lock held. Posting and polling reach most of them, so
 * a hook must switch cancellation off around any cancellation point.
 *
 * With no observer a control verb pays one branch, and the data path nothing: an observed process
 * has its own table for posting and polling, and fails tests that the data path makes anyway.
 */
#pragma once

#include "core/device.h"
#include "core/process.h"

struct vb_access;
struct vb_cm_event;
struct vb_cq;
struct vb_cqe;
struct vb_pd;
struct vb_qp;
struct vb_receive;
struct vb_region;
struct vb_send;
struct vb_work_queue;

/* A call that the program has made. One of librdmacm's may make further ones, in turn. */
struct vb_call {
	const char *verb;   /* as in the manual; variants such as ibv_reg_mr_iova share one name */
	void *handle;	    /* what it acts on, as the program knows it; may be NULL */
	const void *caller; /* the return address */
	bool data_path;	    /* posting, polling or arming */
};

/* The packet that a reliable responder expects next. */
struct vb_request_packet {
	const void *bytes;
	uint32_t size;
	uint32_t place;	    /* counts from the connection's first PSN */
	bool retry_is_free; /* the requester has had an answer, so would not count a timeout */
};

enum vb_event_kind {
	VB_CQ_EVENT,
	VB_ASYNC_EVENT,
	VB_CM_EVENT,
	VB_EVENT_KINDS,
};

/* How a program can misuse a send ring that it fills by hand. */
enum vb_ring_fault {
	VB_RING_MISSING_STAMP,
	VB_RING_EARLY_OWNER,
	VB_RING_HEADROOM,
	VB_RING_MALFORMED,
};

struct vb_observer {
	struct vb_observer *next;

	/* A negative errno fails the call, which then does nothing. */
	int (*calling)(const struct vb_call *call);
	/* The same, for another handle among its arguments, which may be NULL. */
	int (*uses)(void *handle);
	/* Not reached if the thread is cancelled in a call that blocks. */
	void (*returned)(const struct vb_call *call, int result);
	/* Why the current call is about to fail with this positive errno. */
	void (*refused)(int error, const char *why);

	/* A handle is the public structure, and but for a context, the start of ours. */
	void (*born)(enum vb_object_kind kind, void *handle);
	/* It is still whole. What a closing context discards dies after the context. */
	void (*dying)(enum vb_object_kind kind, void *handle);
	/*
	 * Returns true to take over a dead handle's memory, and pass it to vb_roster_free later,
	 * or a CM event's to vb_reserve_free.
	 */
	bool (*keeps)(void *handle, void *memory);
	/* The state is set; the driver has not heard, and nothing is flushed. */
	void (*moved)(struct vb_qp *qp, enum ibv_qp_state from);
	/* May change the state that ibv_query_qp reports. */
	void (*queried)(const struct vb_qp *qp, enum ibv_qp_state *state);
	/* A negative errno refuses a region that is otherwise in order. `replaced` may be NULL. */
	int (*registering)(const struct vb_region *region, const struct vb_region *replaced);

	/* Only for ibv_post_send. A negative errno refuses the request. */
	int (*posting)(struct vb_qp *qp, const struct ibv_send_wr *wr);
	/* It is the newest in its queue. The hook may call vb_send_fail, or set VB_SEND_HELD. */
	void (*send_posted)(struct vb_qp *qp, struct vb_send *send);
	/* `handle` is the QP or SRQ that has the queue. */
	void (*receive_posted)(void *handle, struct vb_work_queue *queue,
			       struct vb_receive *receive);
	/* The hook above may make a length negative. This one then gives the status and the cause.
	 */
	int (*dooms_receive)(struct vb_qp *qp);
	/* The device is about to touch some of `memory`, for a local request or a peer's. */
	void (*accessing)(const struct vb_access *access, char *memory);
	/* Returns true to lose it, or to give a copy to the driver's take_late_packet. */
	bool (*intercepts)(struct vb_qp *qp, const struct vb_request_packet *packet);
	/* An access was refused; `denial` is a vb_denial. */
	void (*denied)(const struct vb_access *access, int denial, const char *cause);
	/* Every send, signaled or not, in order, and before any completion for it. */
	void (*send_done)(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status);
	/* Any completion. It is a receive's if `entry->freed` lies in a receive queue. */
	void (*completed)(struct vb_cq *cq, struct vb_cqe *entry);
	/* Returns true to keep a copy of the entry, and pass it to vb_cq_deliver later. */
	bool (*delays_completion)(struct vb_cq *cq, const struct vb_cqe *entry, bool solicited);
	/* Only when there are any. The hook may change all but their `wr_id` and `status`. */
	void (*polled)(struct vb_cq *cq, struct ibv_wc *wc, int count);

	/*
	 * A fault, which `qp->cause` describes, is putting the queue pair into error. It is that of
	 * `send`; without one, of `qp->receiving` if there is a status; else of no local request.
	 */
	void (*failed)(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send);
	/* Its peer was set up differently, though that may not have failed anything yet. */
	void (*mismatched)(struct vb_qp *qp, const char *why);
	void (*ring_misused)(struct vb_qp *qp, enum vb_ring_fault fault, const char *why);
	void (*overrun)(struct vb_cq *cq, const struct vb_cqe *lost);

	void (*async_raised)(struct vb_context *context, const struct ibv_async_event *event);
	void (*cm_raised)(struct vb_cm_event *event);
	/* Returns true to call vb_qp_raise again later. */
	bool (*delays_qp_event)(struct vb_qp *qp, enum ibv_event_type event);
	/* Returns true to keep it on a list, by `queued`, for vb_cm_event_deliver. It may leave. */
	bool (*delays_cm_event)(struct vb_cm_event *event);
	void (*cm_taken)(struct vb_cm_event *event);
	/* The pointer is the program's, and has not been followed. A negative errno refuses it. */
	int (*cm_acknowledging)(const void *event);
	/* `handle` is the object whose destruction waits for the acknowledgement. */
	void (*event_taken)(enum vb_event_kind kind, void *handle);
	void (*acknowledged)(enum vb_event_kind kind, void *handle, unsigned int count);
};

/* Set before the first device is listed, and then constant. */
extern struct vb_observer *vb_observers __attribute__((visibility("hidden")));

/* Up to a NULL. Each looks at the options, and may call vb_observe. A negative errno is fatal. */
extern int (*const vb_observer_starters[])(const struct vb_config *config);

int vb_observers_start(const struct vb_config *config);
void vb_observe(struct vb_observer *observer);

static inline bool vb_observed(void)
{
	return vb_unlikely(vb_observers);
}

#define vb_hook(hook, ...)                                                                         \
	do {                                                                                       \
		for (struct vb_observer *o_ = vb_observers; vb_unlikely(o_); o_ = o_->next)        \
			if (o_->hook)                                                              \
				o_->hook(__VA_ARGS__);                                             \
	} while (0)

/* Stops at the first observer whose answer is not zero, and gives that. */
#define vb_hook_ask(hook, ...)                                                                     \
	({                                                                                         \
		int answer_ = 0;                                                                   \
		for (struct vb_observer *o_ = vb_observers; vb_unlikely(o_) && !answer_;           \
		     o_ = o_->next)                                                                \
			answer_ = o_->hook ? o_->hook(__VA_ARGS__) : 0;                            \
		answer_;                                                                           \
	})

VB_API int vb_call_begin(const struct vb_call *call);
VB_API void vb_call_end(const struct vb_call *call, int result);

VB_API int vb_call_uses(void *handle);

/* Evaluates `work` as a call by the program, unless an observer fails it. */
#define VB_CALL(name, subject, on_data_path, work)                                                 \
	({                                                                                         \
		const struct vb_call call_ = { name, subject, __builtin_return_address(0),         \
					       on_data_path };                                     \
		int refusal_ = vb_call_begin(&call_);                                              \
		int returned_ = refusal_ < 0 ? refusal_ : (work);                                  \
		vb_call_end(&call_, returned_);                                                    \
		returned_;                                                                         \
	})

/* The same in an observed context's table, which the program calls without the lock. */
#define VB_DATA_CALL(name, subject, work)                                                          \
	({                                                                                         \
		vb_lock_politely();                                                                \
		int outcome_ = VB_CALL(name, subject, true,                                        \
				       vb_context_of((subject)->context)->inherited                \
					       ? -vb_process_refuse_inherited()                    \
					       : (work));                                          \
		vb_unlock();                                                                       \
		outcome_;                                                                          \
	})

/* These two take the lock if they need it. */
VB_API void vb_handle_free(void *handle);
VB_API void vb_events_acknowledged(const struct vb_call *call, enum vb_event_kind kind,
				   unsigned int count);
