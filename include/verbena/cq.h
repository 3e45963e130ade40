/*
 * libverbena-cq: callback completions, queue drain and safe teardown, on any verbs device.
 *
 *	struct request {
 *		struct vbcq_cqe cqe;
 *		...
 *	};
 *
 *	static void sent(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
 *	{
 *		free(vbcq_container_of(cqe, struct request, cqe));
 *	}
 *
 *	request->cqe.done = sent;
 *	error = vbcq_post_send(qp, &wr, &request->cqe);
 *
 * The rules:
 *
 *  - If a request was posted, its callback runs exactly once, signaled or not. If not, never.
 *  - The callbacks of one CQ never overlap. Those of a send or receive queue run in posting order.
 *  - A callback may free its request, post, and create objects. It may not process, drain, close,
 *    destroy or free: those calls wait for callbacks, and return -EDEADLK from any of them.
 *  - Any thread may make any call at any time, except on an object that is being freed.
 *  - Calls that return a pointer return NULL and set errno. The others return a negative errno.
 *  - Timeouts are in milliseconds. Zero does what it can without waiting; -1 waits for ever.
 *
 * See verbena-cq(7). Build with `pkg-config --cflags --libs verbena-cq`.
 */
#ifndef VERBENA_CQ_H
#define VERBENA_CQ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rdma_cm_event;
struct rdma_cm_id;

struct vbcq;
struct vbcq_pool;
struct vbcq_qp;
struct vbcq_srq;

/*
 * Embed one in each request. `done` is read when the request is posted.
 *
 * In `wc`, status, opcode and qp_num are always valid, and wr_id is the library's. An unsignaled
 * send has no byte_len. IBV_WC_WR_FLUSH_ERR means that the device is done with the request and
 * may or may not have carried it out.
 */
struct vbcq_cqe {
	void (*done)(struct vbcq_cqe *cqe, const struct ibv_wc *wc);
};

#define vbcq_container_of(pointer, type, member)                                                   \
	((type *)(void *)((char *)(pointer) - (offsetof(type, member))))

/* Completion queues */

/* Who runs the callbacks. A thread that drains or closes also does, in every mode. */
enum vbcq_poll {
	VBCQ_POLL_DIRECT, /* you, by spinning on vbcq_process() */
	VBCQ_POLL_THREAD, /* a thread that belongs to the CQ */
	VBCQ_POLL_FD,	  /* you, by calling vbcq_process() when vbcq_fd() is readable */
};

enum vbcq_log_level {
	VBCQ_LOG_ERROR, /* a QP's first real fault, or a completion that matches no request */
	VBCQ_LOG_DEBUG, /* flushes */
};

/* Zero is the default for every member but `entries`. */
struct vbcq_attr {
	/* At least the sum of the depths of the queues that will complete here. */
	unsigned int entries;
	enum vbcq_poll poll;
	unsigned int comp_vector;
	/* Under load, wake less often and for larger batches, at up to 64 us more latency. */
	bool moderate;
	/* How long a QP in error must be silent before a drain supplies its flushes. Default 50. */
	unsigned int grace_ms;
	/* Takes the messages in place of standard error. It must not call this library. */
	void (*log)(void *log_context, enum vbcq_log_level level, const char *message);
	void *log_context;
};

struct vbcq *vbcq_alloc(struct ibv_context *context, const struct vbcq_attr *attr);

/* Waits for callbacks in progress. Then returns -EBUSY if a QP still uses the CQ, or frees it. */
int vbcq_free(struct vbcq *cq);

/*
 * Takes up to `budget` completions from the device, runs their callbacks, and returns how many it
 * took. While another thread is dispatching, it waits its turn on a VBCQ_POLL_FD queue and returns
 * 0 on the others.
 */
int vbcq_process(struct vbcq *cq, int budget);

/*
 * The descriptor of a VBCQ_POLL_FD queue. Only wait on it. It becomes readable anew after a
 * vbcq_process() that spent its budget, so one call for each wake-up loses nothing.
 */
int vbcq_fd(const struct vbcq *cq);

struct vbcq_stats {
	uint64_t completions; /* taken from the device */
	uint64_t rejected;    /* of those, how many had a stale, repeated or foreign wr_id */
	uint64_t supplied;    /* flushes that the library made up for the device */
	uint64_t sleeps;      /* times that the CQ ran empty and was set to wake its poller */
};

void vbcq_get_stats(const struct vbcq *cq, struct vbcq_stats *stats);

/*
 * A pool spreads QPs over shared CQs, one for each completion vector or processor, and adds larger
 * ones when those are full. `attr` describes the first: poll must be VBCQ_POLL_THREAD, and entries
 * may be zero for 4096. With NULL, those are the settings.
 */
struct vbcq_pool *vbcq_pool_create(struct ibv_context *context, const struct vbcq_attr *attr);
/* Returns -EBUSY while a QP uses the pool. */
int vbcq_pool_destroy(struct vbcq_pool *pool);

/* Queue pairs */

struct vbcq_qp_attr {
	/* Either `pool` or `send_cq`. Without `recv_cq`, receives complete where sends do. */
	struct vbcq_pool *pool;
	struct vbcq *send_cq, *recv_cq;
	struct vbcq_srq *srq;
	/* If given, the QP is made by rdma_create_qp(), and on success it owns the id. */
	struct rdma_cm_id *id;
	enum ibv_qp_type qp_type; /* RC, UC or UD; by default the id's, or RC */
	struct ibv_qp_cap cap;	  /* no spare slot is needed; sge and inline limits are updated */
	bool sq_sig_all;
	void *qp_context;
};

/* Fails with ENOSPC if the QP could overrun a CQ. With an id, `pd` may be NULL for the id's. */
struct vbcq_qp *vbcq_qp_create(struct ibv_pd *pd, struct vbcq_qp_attr *attr);

/* For ibv_modify_qp() and the like, until the QP is closed. Never post to it or destroy it. */
struct ibv_qp *vbcq_qp_verbs(const struct vbcq_qp *qp);

/* The first status that was neither success nor a flush, or else IBV_WC_SUCCESS. */
enum ibv_wc_status vbcq_qp_cause(const struct vbcq_qp *qp);

/*
 * Posting. The library overwrites wr_id, and allocates nothing. `cqe` may be NULL if nobody needs
 * to know. An unsignaled send's callback runs when a later send completes; should the queue fill
 * up with them, the last is signaled for you. On UD and on iWARP, all are.
 *
 * Returns -EAGAIN if the queue is full, -ESHUTDOWN once its drain has begun, or the device's error.
 */
int vbcq_post_send(struct vbcq_qp *qp, struct ibv_send_wr *wr, struct vbcq_cqe *cqe);
int vbcq_post_recv(struct vbcq_qp *qp, struct ibv_recv_wr *wr, struct vbcq_cqe *cqe);

/*
 * Posts a chain of exactly `count` requests; cqes[i] belongs to the i-th. On an error, *bad_wr is
 * the first that was not posted. Only the device can refuse a chain part of the way through.
 */
int vbcq_post_send_list(struct vbcq_qp *qp, struct ibv_send_wr *wr, struct vbcq_cqe *const *cqes,
			unsigned int count, struct ibv_send_wr **bad_wr);
int vbcq_post_recv_list(struct vbcq_qp *qp, struct ibv_recv_wr *wr, struct vbcq_cqe *const *cqes,
			unsigned int count, struct ibv_recv_wr **bad_wr);

/*
 * Draining. These refuse further posts to the queue, move the QP to the error state for good, and
 * return 0 once the callback of every request on the queue has returned. After -ETIMEDOUT or any
 * other error, callbacks are still to come: free nothing, and call again.
 */
int vbcq_drain_sq(struct vbcq_qp *qp, int timeout_ms);
int vbcq_drain_rq(struct vbcq_qp *qp, int timeout_ms);
int vbcq_drain_qp(struct vbcq_qp *qp, int timeout_ms);

/*
 * Closes a connection: stops its CM events, disconnects, drains, and destroys the verbs QP and then
 * the id. Without an id it drains and destroys the verbs QP. It works on a dead device too.
 *
 * The handle stays valid, so other threads may go on posting (-ESHUTDOWN) or close it as well (0,
 * once it is closed). After an error the id has left its channel; call again.
 *
 * Like rdma_destroy_id(), this waits, beyond any timeout, until the CM and asynchronous events that
 * were taken for the connection are acknowledged. So a thread that holds such a CM event must pass
 * it as `event`, which is otherwise NULL. The call acknowledges it whatever the result, and returns
 * -EALREADY if another thread is closing.
 */
int vbcq_close(struct vbcq_qp *qp, struct rdma_cm_event *event, int timeout_ms);

/* Closes the QP, if that is still to do, and on success frees the handle. */
int vbcq_qp_destroy(struct vbcq_qp *qp, int timeout_ms);

/* Shared receive queues */

/* Updates init->attr.max_sge. Each CQ that the SRQ feeds needs room for its max_wr, once. */
struct vbcq_srq *vbcq_srq_create(struct ibv_pd *pd, struct ibv_srq_init_attr *init);
struct ibv_srq *vbcq_srq_verbs(const struct vbcq_srq *srq);

/* Returns -EBUSY while a QP uses it. Flushes the requests that are left, on the calling thread. */
int vbcq_srq_destroy(struct vbcq_srq *srq);

int vbcq_post_srq_recv(struct vbcq_srq *srq, struct ibv_recv_wr *wr, struct vbcq_cqe *cqe);
int vbcq_post_srq_recv_list(struct vbcq_srq *srq, struct ibv_recv_wr *wr,
			    struct vbcq_cqe *const *cqes, unsigned int count,
			    struct ibv_recv_wr **bad_wr);

/*
 * Call this for IBV_EVENT_QP_LAST_WQE_REACHED, before acknowledging it. Asynchronous events belong
 * to the program, so without it the drain of a QP on an SRQ lasts for grace_ms.
 */
void vbcq_last_wqe_reached(struct vbcq_qp *qp);

#ifdef __cplusplus
}
#endif

#endif
