#include "mock.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define RUBBISH 77

struct mock mock;

static struct {
	pthread_mutex_t mutex;
	struct ibv_cq verbs;
	struct ibv_comp_channel channel;
	struct ibv_wc entries[4 * MOCK_MOST];
	unsigned int head, tail;
	bool armed;
} cq = { .mutex = PTHREAD_MUTEX_INITIALIZER };

void mock_push(uint32_t qp_num, uint64_t wr_id, enum ibv_wc_status status)
{
	pthread_mutex_lock(&cq.mutex);
	assert_in_range(cq.tail, 0, 4 * MOCK_MOST - 1);
	cq.entries[cq.tail++] = (struct ibv_wc){
		.wr_id = wr_id, .status = status, .opcode = status ? RUBBISH : 0, .qp_num = qp_num
	};
	if (cq.armed)
		eventfd_write(cq.channel.fd, 1);
	cq.armed = false;
	pthread_mutex_unlock(&cq.mutex);
}

void mock_complete(struct mock_queue *queue, unsigned int index, enum ibv_wc_status status)
{
	if (queue->done <= index)
		queue->done = index + 1;
	mock_push(mock.qp.qp_num, queue->ids[index], status);
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *wc)
{
	int count = 0;

	pthread_mutex_lock(&cq.mutex);
	while (count < most && cq.head != cq.tail)
		wc[count++] = cq.entries[cq.head++];
	pthread_mutex_unlock(&cq.mutex);
	return mock.dead ? -1 : count;
}

static int arm(struct ibv_cq *verbs, int solicited_only)
{
	if (mock.before_arming)
		mock.before_arming();
	pthread_mutex_lock(&cq.mutex);
	cq.armed = true;
	pthread_mutex_unlock(&cq.mutex);
	return 0;
}

static void flush(struct mock_queue *queue)
{
	unsigned int from = queue->done, count = queue->posted - from;

	for (unsigned int i = 0; i < count && !mock.withholds_flushes; i++)
		mock_complete(queue, from + (mock.reverses_flushes ? count - 1 - i : i),
			      IBV_WC_WR_FLUSH_ERR);
}

static bool take(struct mock_queue *queue, uint64_t id, bool signaled)
{
	bool late = mock.qp.state == IBV_QPS_ERR;

	if ((late && mock.late_post == REFUSES_LATE_POST) ||
	    (mock.refuses_from && queue->posted == mock.refuses_from))
		return false;
	assert_in_range(queue->posted, 0, MOCK_MOST - 1);
	queue->signaled[queue->posted] = signaled;
	queue->ids[queue->posted++] = id;
	if (late && mock.late_post == FLUSHES_LATE_POST)
		flush(queue);
	return true;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	assert_true(mock.qp_exists);
	for (*bad = wr; *bad; *bad = (*bad)->next)
		if (!take(&mock.sq, (*bad)->wr_id, (*bad)->send_flags & IBV_SEND_SIGNALED))
			return -EINVAL; /* with cxgb4's sign */
	return qp->state == IBV_QPS_ERR && mock.late_post == FAILS_LATE_DOORBELL ? ENOTCONN : 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (*bad = wr; *bad; *bad = (*bad)->next)
		if (!take(&mock.rq, (*bad)->wr_id, true))
			return EINVAL;
	return 0;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return post_recv(NULL, wr, bad);
}

void mock_reset(void)
{
	mock = (struct mock){
		.context.ops = { .poll_cq = poll_cq,
				 .req_notify_cq = arm,
				 .post_send = post_send,
				 .post_recv = post_recv,
				 .post_srq_recv = post_srq_recv },
		.context.device = &mock.device,
		.pd.context = &mock.context,
	};
	cq.head = cq.tail = 0;
	cq.armed = false;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	cq.channel.fd = eventfd(0, EFD_SEMAPHORE);
	return &cq.channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return close(channel->fd);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **verbs, void **cq_context)
{
	eventfd_t one;

	*verbs = &cq.verbs;
	if (eventfd_read(channel->fd, &one))
		return -1;
	cq.verbs.comp_events_completed--;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *verbs, unsigned int nevents)
{
	verbs->comp_events_completed += nevents;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	cq.verbs = (struct ibv_cq){ .context = context, .cqe = cqe };
	return &cq.verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs)
{
	assert_false(mock.qp_exists);
	assert_int_equal(verbs->comp_events_completed, 0);
	return 0;
}

/* Each has the number of the one before, as when a device uses it again. */
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	mock.qp = (struct ibv_qp){
		.context = pd->context, .srq = init->srq, .qp_num = 0x42, .state = IBV_QPS_RTS
	};
	mock.qp_exists = true;
	mock.signals_all = init->sq_sig_all;
	return &mock.qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	assert_true(mock.qp_exists);
	if (mock.dead || qp->state == IBV_QPS_ERR)
		return mock.dead ? EIO : EINVAL;
	qp->state = attr->qp_state;
	flush(&mock.sq);
	if (!qp->srq)
		flush(&mock.rq);
	return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
		 struct ibv_qp_init_attr *init)
{
	attr->qp_state = qp->state;
	return mock.dead ? EIO : 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	assert_true(mock.qp_exists);
	if (mock.while_destroying_qp)
		mock.while_destroying_qp();
	mock.qp_exists = false;
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	static struct ibv_srq srq = { .context = &mock.context };

	return &srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	return 0;
}
