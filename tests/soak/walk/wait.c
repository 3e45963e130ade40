/* The ways to wait for a link: by polling, or asleep on its completion channel. */
#include "walk.h"

#define ORDINARY_EVENTS (BIT(IBV_EVENT_COMM_EST) | BIT(IBV_EVENT_SQ_DRAINED))
/* Each poll takes in what has arrived, so after this many a message will not come any more. */
#define POLLS_TO_GIVE_UP 10000

void link_serve(struct link *link)
{
	for_each_side(side, link) {
		struct ibv_wc wcs[COUNT(side->inbox)];
		size_t count = queue_collect(side, wcs);

		for (size_t i = 0; i < count; i++)
			verify_completion(side, &wcs[i]);
		check(link->breaking || !(side->events & ~ORDINARY_EVENTS));
	}
}

static void sleep_for_completion(struct link *link)
{
	struct ibv_cq *cq;
	void *context;

	check(readable(link->channel->fd, PATIENCE_MS));
	check(!ibv_get_cq_event(link->channel, &cq, &context) && cq == link->own_queue.cq);
	ibv_ack_cq_events(cq, 1);
}

static void give_up_on_messages(struct side *side)
{
	world.lost += side->messages_sent - side->messages_arrived;
	side->messages_arrived = side->messages_sent;
}

/* Until so few of the side's requests, and of its messages, are under way. */
static void await_at_most(struct side *side, uint32_t requests, uint32_t messages)
{
	struct link *link = side->link;
	struct side *other = side->other;
	bool reliable = link->type == IBV_QPT_RC, sleeps = link->channel && reliable;
	struct wait wait = wait_begin(PATIENCE_MS);

	for (bool first = true;; first = false) {
		if (side->posted - side->completed <= requests &&
		    other->messages_sent - other->messages_arrived <= messages)
			return;
		if (!first && sleeps)
			sleep_for_completion(link);
		else if (!first)
			check(wait_more(&wait));
		if (!reliable && wait.rounds > POLLS_TO_GIVE_UP)
			give_up_on_messages(other);
		receives_post(other, 0);
		if (sleeps)
			check(!ibv_req_notify_cq(link->own_queue.cq, false));
		link_serve(link);
	}
}

void await_room(struct side *side)
{
	await_at_most(side, DEPTH - LONGEST_BATCH,
		      side->link->breaking ? DEPTH : DEPTH - LONGEST_BATCH);
}

void await_completions(struct side *side)
{
	await_at_most(side, 0, side->link->breaking ? DEPTH : 0);
}

static void serve_meanwhile(struct side *side, struct wait *wait)
{
	check(wait_more(wait));
	link_serve(side->link);
	events_collect();
}

void await_receives(struct side *side)
{
	struct wait wait = wait_begin(PATIENCE_MS);

	while (side->receives_completed != side->receives_posted)
		serve_meanwhile(side, &wait);
}

void await_error(struct side *side)
{
	struct wait wait = wait_begin(PATIENCE_MS);

	while (qp_state(&side->end) != IBV_QPS_ERR) {
		receives_post(side->other, 0);
		serve_meanwhile(side, &wait);
	}
}

void await_event(struct side *side, enum ibv_event_type type)
{
	struct wait wait = wait_begin(PATIENCE_MS);

	while (!(atomic_fetch_and(&side->events, ~BIT(type)) & BIT(type))) {
		receives_post(side->other, 0);
		serve_meanwhile(side, &wait);
	}
}

void settle(struct side *side)
{
	bool reliable = side->link->type == IBV_QPT_RC;

	/* Even without acks, a Read completes only after all that went before it is placed. */
	await_room(side);
	plan(side, reliable ? IBV_WR_RDMA_READ : IBV_WR_SEND_WITH_IMM, 1)->flags |=
		IBV_SEND_SIGNALED;
	post_planned(side);
	await_completions(side);
	if (reliable && !side->link->breaking)
		verify_area(side->other);
}
