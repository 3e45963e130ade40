/* A completion queue's life, its members, and the three ways of polling it. */
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <rdma/rdma_cma.h>

#include "config/config.h"
#include "cq/internal.h"
#include "os/clock.h"
#include "os/thread.h"
#include "util/number.h"

#define DEFAULT_GRACE_MS 50
#define MOST_BUCKETS (1U << 16)

/* An SRQ's claim on a CQ, which its QPs have in common. */
struct share {
	struct vb_list node;
	const struct vbcq_srq *srq;
	unsigned int users;
};

static enum vb_verbosity verbosity = VB_ERRORS;

static void load_verbosity(void)
{
	struct vb_config config;
	char why[VB_REASON_MAX];

	if (vb_config_load(&config, why, sizeof(why)))
		verbosity = config.verbosity;
}

static void log_to_stderr(void *unused, enum vbcq_log_level level, const char *message)
{
	if (verbosity >= (level == VBCQ_LOG_ERROR ? VB_ERRORS : VB_DEBUG))
		(void)fprintf(stderr, "verbena: cq: %s\n", message);
}

void vb_cq_log(const struct vbcq *cq, enum vbcq_log_level level, const char *format, ...)
{
	char message[256];
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	cq->attr.log(cq->attr.log_context, level, message);
}

static void set_alarm(struct vbcq *cq, uint64_t delay)
{
	if (cq->alarm_set || delay != VB_NEVER)
		vb_alarm_set(&cq->alarm, delay);
	cq->alarm_set = delay != VB_NEVER;
}

static int take_events(struct vbcq *cq)
{
	struct ibv_cq *verbs;
	void *context;

	while (!ibv_get_cq_event(cq->channel, &verbs, &context))
		ibv_ack_cq_events(verbs, 1);
	return errno == EAGAIN ? 0 : vb_last_error();
}

/* Leaves the CQ armed and then seen empty, or else the alarm set: either way no wake-up is lost. */
static int dispatch_and_rearm(struct vbcq *cq, int budget)
{
	int error = take_events(cq);
	int taken = error ? error : vb_dispatch(cq, budget);
	uint64_t delay = 0;

	if (taken < 0)
		return taken;
	if (taken < budget && cq->attr.moderate)
		delay = vb_moderate(&cq->moderation, vb_peek(cq->completions), vb_now());
	if (taken < budget && !delay) {
		error = vb_verb_error(ibv_req_notify_cq(cq->verbs, 0));
		/* What came between the last poll and the arming raises no event. */
		int late = error ? error : vb_dispatch(cq, budget - taken);

		if (late < 0)
			return late;
		taken += late;
		delay = taken < budget ? VB_NEVER : 0;
	}
	vb_add(cq->sleeps, delay != 0);
	set_alarm(cq, delay);
	return taken;
}

int vbcq_process(struct vbcq *cq, int budget)
{
	bool rearms = cq->attr.poll == VBCQ_POLL_FD;

	if (vb_unlikely(vb_in_callback))
		return -EDEADLK;
	if (vb_unlikely(budget <= 0))
		return -EINVAL;
	/* Whoever was woken must see to the arming, since the other dispatcher may not. */
	if (rearms)
		vb_biased_lock(&cq->dispatcher);
	else if (!vb_biased_try(&cq->dispatcher))
		return 0;
	int taken = rearms ? dispatch_and_rearm(cq, budget) : vb_dispatch(cq, budget);

	vb_biased_unlock(&cq->dispatcher);
	return taken;
}

static void *work(void *argument)
{
	struct vbcq *cq = argument;
	int taken = 0;

	vb_thread_ask_for_prompt_wakeups();
	for (bool stopping = false; !stopping && taken >= 0;) {
		if (taken < VB_FAIR_BUDGET)
			poll(&(struct pollfd){ .fd = cq->alarm.fd, .events = POLLIN }, 1, -1);
		vb_biased_lock(&cq->dispatcher);
		stopping = cq->stopping;
		taken = stopping ? 0 : dispatch_and_rearm(cq, VB_FAIR_BUDGET);
		vb_biased_unlock(&cq->dispatcher);
	}
	if (taken < 0)
		vb_cq_log(cq, VBCQ_LOG_ERROR,
			  "a CQ's thread stops on error %d; only a drain will run its callbacks",
			  -taken);
	return NULL;
}

int vbcq_fd(const struct vbcq *cq)
{
	return cq->attr.poll == VBCQ_POLL_FD ? cq->alarm.fd : -EINVAL;
}

void vbcq_get_stats(const struct vbcq *cq, struct vbcq_stats *stats)
{
	*stats = (struct vbcq_stats){
		.completions = vb_peek(cq->completions),
		.rejected = vb_peek(cq->rejected),
		.supplied = vb_peek(cq->supplied),
		.sleeps = vb_peek(cq->sleeps),
	};
}

static int open_channel(struct vbcq *cq, struct ibv_context *context)
{
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);

	if (!channel)
		return vb_last_error();
	int error = fcntl(channel->fd, F_SETFL, O_NONBLOCK)
			    ? vb_last_error()
			    : vb_alarm_open(&cq->alarm, channel->fd);

	if (error)
		ibv_destroy_comp_channel(channel);
	else
		cq->channel = channel;
	return error;
}

static int open_cq(struct vbcq *cq, struct ibv_context *context)
{
	const struct vbcq_attr *attr = &cq->attr;
	int error = attr->poll == VBCQ_POLL_DIRECT ? 0 : open_channel(cq, context);

	if (error)
		return error;
	cq->verbs =
		ibv_create_cq(context, (int)attr->entries, cq, cq->channel, (int)attr->comp_vector);
	if (!cq->verbs)
		return vb_last_error();
	cq->bucket_mask = vb_round_to_power_of_two(MIN(attr->entries / 4 + 2, MOST_BUCKETS)) - 1;
	cq->buckets = calloc(cq->bucket_mask + 1, sizeof(*cq->buckets));
	if (!cq->buckets)
		return -ENOMEM;
	if (cq->channel)
		error = vb_verb_error(ibv_req_notify_cq(cq->verbs, 0));
	if (!error && attr->poll == VBCQ_POLL_THREAD)
		error = vb_thread_start(&cq->worker, "verbena-cq", work, cq);
	return error;
}

static void discard(struct vbcq *cq)
{
	int error = cq->verbs ? ibv_destroy_cq(cq->verbs) : 0;

	if (error)
		vb_cq_log(cq, VBCQ_LOG_ERROR, "the device keeps a freed CQ: error %d", error);
	if (cq->channel) {
		vb_alarm_close(&cq->alarm);
		ibv_destroy_comp_channel(cq->channel);
	}
	if (cq->quarantine)
		rdma_destroy_event_channel(cq->quarantine);
	vb_biased_destroy(&cq->dispatcher);
	pthread_mutex_destroy(&cq->members);
	free(cq->buckets);
	free(cq);
}

struct vbcq *vbcq_alloc(struct ibv_context *context, const struct vbcq_attr *attr)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!context || !attr || !attr->entries || attr->entries > INT_MAX ||
	    (unsigned int)attr->poll > VBCQ_POLL_FD ||
	    (attr->moderate && attr->poll == VBCQ_POLL_DIRECT))
		return vb_null_with(-EINVAL);
	struct vbcq *cq = calloc(1, sizeof(*cq));

	if (!cq)
		return NULL;
	cq->attr = *attr;
	if (!attr->grace_ms)
		cq->attr.grace_ms = DEFAULT_GRACE_MS;
	if (!attr->log) {
		pthread_once(&once, load_verbosity);
		cq->attr.log = log_to_stderr;
	}
	vb_biased_init(&cq->dispatcher);
	pthread_mutex_init(&cq->members, NULL);
	vb_list_init(&cq->stalled);
	vb_list_init(&cq->shares);
	int error = open_cq(cq, context);

	if (!error)
		return cq;
	discard(cq);
	return vb_null_with(error);
}

int vbcq_free(struct vbcq *cq)
{
	if (!cq)
		return 0;
	if (vb_in_callback)
		return -EDEADLK;
	bool has_worker = cq->attr.poll == VBCQ_POLL_THREAD;

	vb_biased_lock(&cq->dispatcher);
	pthread_mutex_lock(&cq->members);
	bool idle = cq->stopping = !cq->queues;

	pthread_mutex_unlock(&cq->members);
	if (idle && has_worker)
		set_alarm(cq, 0);
	vb_biased_unlock(&cq->dispatcher);
	if (!idle)
		return -EBUSY;
	if (has_worker)
		pthread_join(cq->worker, NULL);
	discard(cq);
	return 0;
}

static struct share *find_share(struct vbcq *cq, const struct vbcq_srq *srq)
{
	vb_list_each(share, &cq->shares, struct share, node)
		if (share->srq == srq)
			return share;
	return NULL;
}

static int reserve(struct vbcq *cq, const struct vb_queue *queue)
{
	struct share *share = queue->srq ? find_share(cq, queue->srq) : NULL;
	uint32_t needed = share ? 0 : queue->depth;

	if (needed > cq->attr.entries - cq->reserved) {
		vb_cq_log(cq, VBCQ_LOG_ERROR,
			  "a %s queue of %" PRIu32 " could overrun a CQ with %u of %u entries left",
			  queue->receives ? "receive" : "send", needed,
			  cq->attr.entries - cq->reserved, cq->attr.entries);
		return -ENOSPC;
	}
	if (queue->srq && !share) {
		share = calloc(1, sizeof(*share));
		if (!share)
			return -ENOMEM;
		share->srq = queue->srq;
		vb_list_append(&cq->shares, &share->node);
	}
	if (share)
		share->users++;
	cq->reserved += needed;
	cq->queues++;
	return 0;
}

int vb_cq_reserve(struct vb_queue *queue)
{
	pthread_mutex_lock(&queue->cq->members);
	int error = reserve(queue->cq, queue);

	pthread_mutex_unlock(&queue->cq->members);
	return error;
}

void vb_cq_unreserve(struct vb_queue *queue)
{
	struct vbcq *cq = queue->cq;

	pthread_mutex_lock(&cq->members);
	struct share *share = queue->srq ? find_share(cq, queue->srq) : NULL;

	if (!share || !--share->users) {
		cq->reserved -= queue->depth;
		if (share)
			vb_list_remove(&share->node);
		free(share);
	}
	cq->queues--;
	pthread_mutex_unlock(&cq->members);
}

/* At the front, so that it hides a closed QP whose number the device has used again. */
void vb_cq_attach(struct vb_queue *queue)
{
	_Atomic(struct vb_queue *) *bucket = vb_bucket(queue->cq, queue->qp_num, queue->receives);

	pthread_mutex_lock(&queue->cq->members);
	queue->next_in_bucket = *bucket;
	*bucket = queue;
	pthread_mutex_unlock(&queue->cq->members);
}

void vb_cq_detach(struct vb_queue *queue)
{
	struct vbcq *cq = queue->cq;
	_Atomic(struct vb_queue *) *link = vb_bucket(cq, queue->qp_num, queue->receives);

	vb_biased_lock(&cq->dispatcher);
	pthread_mutex_lock(&cq->members);
	while (*link != queue)
		link = &atomic_load(link)->next_in_bucket;
	*link = queue->next_in_bucket;
	pthread_mutex_unlock(&cq->members);
	vb_list_remove(&queue->stalled);
	vb_biased_unlock(&cq->dispatcher);
}

/* Opened ahead of need, so that a process that has run out of descriptors can still close. */
int vb_cq_open_quarantine(struct vbcq *cq)
{
	pthread_mutex_lock(&cq->members);
	if (!cq->quarantine)
		cq->quarantine = rdma_create_event_channel();
	int error = cq->quarantine ? 0 : vb_last_error();

	pthread_mutex_unlock(&cq->members);
	return error;
}
