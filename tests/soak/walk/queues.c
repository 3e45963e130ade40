/* Completions and events, from whichever thread takes them to the side that they are for. */
#include "walk.h"

#define ENTRIES (2 * LINKS * 3 * DEPTH)
#define BATCH 5

void queue_open(struct queue *queue, bool extended, struct ibv_comp_channel *channel)
{
	struct ibv_cq_init_attr_ex attr = { .cqe = ENTRIES,
					    .channel = channel,
					    .wc_flags = IBV_WC_STANDARD_FLAGS };

	*queue = (struct queue){ PTHREAD_MUTEX_INITIALIZER };
	queue->extended = extended ? ibv_create_cq_ex(world.context, &attr) : NULL;
	queue->cq = extended ? ibv_cq_ex_to_cq(queue->extended)
			     : ibv_create_cq(world.context, ENTRIES, NULL, channel, 0);
	check(queue->cq);
}

void queue_close(struct queue *queue)
{
	check(ibv_poll_cq(queue->cq, 1, &(struct ibv_wc){ 0 }) == 0);
	check(!ibv_destroy_cq(queue->cq));
}

static void replace_side(struct queue *queue, const struct side *old, struct side *new)
{
	struct side **place = queue->sides;

	pthread_mutex_lock(&queue->lock);
	while (*place != old)
		place++;
	*place = new;
	pthread_mutex_unlock(&queue->lock);
}

void queue_join(struct queue *queue, struct side *side)
{
	side->inbox_count = 0;
	replace_side(queue, NULL, side);
}

void queue_leave(struct side *side)
{
	replace_side(side->queue, side, NULL);
}

void queue_resize(struct queue *queue, struct dice *dice)
{
	check(!ibv_resize_cq(queue->cq, ENTRIES + (int)roll(dice, 3 * ENTRIES)));
}

static void deliver(struct queue *queue, const struct ibv_wc *wc)
{
	for (size_t i = 0; i < COUNT(queue->sides); i++) {
		struct side *side = queue->sides[i];

		if (side && side->end.self.qpn == wc->qp_num) {
			check(side->inbox_count < COUNT(side->inbox));
			side->inbox[side->inbox_count++] = *wc;
			return;
		}
	}
	check(!"a completion is for a queue pair that exists");
}

static void poll_classic(struct queue *queue)
{
	struct ibv_wc wcs[BATCH];
	int count;

	do {
		count = ibv_poll_cq(queue->cq, BATCH, wcs);
		check(count >= 0);
		for (int i = 0; i < count; i++)
			deliver(queue, &wcs[i]);
	} while (count == BATCH);
}

static struct ibv_wc read_completion(struct ibv_cq_ex *cq)
{
	struct ibv_wc wc = { cq->wr_id, cq->status, .qp_num = ibv_wc_read_qp_num(cq) };

	if (wc.status == IBV_WC_SUCCESS) {
		wc.opcode = ibv_wc_read_opcode(cq);
		wc.byte_len = ibv_wc_read_byte_len(cq);
		wc.wc_flags = ibv_wc_read_wc_flags(cq);
		wc.imm_data = ibv_wc_read_imm_data(cq);
		wc.src_qp = ibv_wc_read_src_qp(cq);
	}
	return wc;
}

static void poll_extended(struct queue *queue)
{
	int error = ibv_start_poll(queue->extended, &(struct ibv_poll_cq_attr){ 0 });
	bool started = !error;

	for (; !error; error = ibv_next_poll(queue->extended)) {
		struct ibv_wc wc = read_completion(queue->extended);

		deliver(queue, &wc);
	}
	check(error == ENOENT);
	if (started)
		ibv_end_poll(queue->extended);
}

size_t queue_collect(struct side *side, struct ibv_wc *taken)
{
	struct queue *queue = side->queue;

	pthread_mutex_lock(&queue->lock);
	(queue->extended ? poll_extended : poll_classic)(queue);

	size_t count = side->inbox_count;

	memcpy(taken, side->inbox, count * sizeof(*taken));
	side->inbox_count = 0;
	pthread_mutex_unlock(&queue->lock);
	return count;
}

static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;

/* A queue pair is not destroyed before its event is acknowledged. */
void events_collect(void)
{
	struct ibv_async_event event;

	pthread_mutex_lock(&events_lock);
	while (!ibv_get_async_event(world.context, &event)) {
		check(event.event_type != IBV_EVENT_CQ_ERR &&
		      event.event_type != IBV_EVENT_SRQ_ERR);
		if (event.event_type != IBV_EVENT_SRQ_LIMIT_REACHED) {
			struct side *side = event.element.qp->qp_context;

			side->events |= BIT(event.event_type);
		}
		ibv_ack_async_event(&event);
	}
	check(errno == EAGAIN);
	pthread_mutex_unlock(&events_lock);
}

void events_discard(struct link *link)
{
	events_collect();
	for_each_side(side, link)
		side->events = 0;
}
