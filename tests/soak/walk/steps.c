/* What a thread may do to a link, and how often. Each step gets one side of it, at random. */
#include "walk.h"

static struct dice *dice_of(const struct side *side)
{
	return &side->link->dice;
}

static void post_batch(struct side *side)
{
	await_room(side);
	for (uint32_t count = roll_scale(dice_of(side), LONGEST_BATCH); count; count--)
		plan_random(side);
	post_planned(side);
}

static void post_alone(struct side *side, enum ibv_wr_opcode opcode)
{
	plan(side, opcode, 0)->flags |= IBV_SEND_SIGNALED;
	post_planned(side);
	await_completions(side);
}

static void post_receives(struct side *side)
{
	receives_post(side, roll(dice_of(side), DEPTH));
}

static void poll_once(struct side *side)
{
	link_serve(side->link);
}

static void look_around(struct side *side)
{
	struct ibv_srq_attr limit = { .srq_limit = 2 * LINKS * DEPTH - roll(dice_of(side), 8) };

	check(qp_state(&side->end) == IBV_QPS_RTS);
	check(!ibv_modify_srq(world.srq, &limit, IBV_SRQ_LIMIT));
	check(!ibv_query_srq(world.srq, &limit));
	events_collect();
}

static void resize_queue(struct side *side)
{
	queue_resize(side->queue, dice_of(side));
}

/* Objects of another context come and go beside the traffic. */
static void use_another_context(struct side *side)
{
	struct ibv_context *context = ibv_open_device(world.context->device);
	struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;

	check(pd);

	struct ibv_mr *mr = ibv_reg_mr(pd, side->memory, SLOT, 0);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });

	check(mr && cq && srq && ibv_dealloc_pd(pd) == EBUSY);
	check(!ibv_destroy_srq(srq) && !ibv_destroy_cq(cq) && !ibv_dereg_mr(mr));
	check(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
}

static void register_again(struct side *side)
{
	settle(side->other);
	side_free_window(side);
	side_register_area(side);
}

static void bind_window(struct side *side)
{
	struct dice *dice = dice_of(side);

	if (!side->window) {
		side->window = ibv_alloc_mw(world.pd, IBV_MW_TYPE_1 + roll(dice, 2));
		check(side->window);
		side->window_key = side->window->rkey;
	}
	await_room(side);
	side->window_key = ibv_inc_rkey(side->window_key);
	side->window_start = roll(dice, AREA / 2) & ~7U;
	side->window_length = 1 + roll(dice, AREA / 2);
	post_alone(side, IBV_WR_BIND_MW);
	check(side->window->type == IBV_MW_TYPE_2 || side->window->rkey == side->window_key);
}

/* A window of type 2 can be bound again only if its invalidation has worked. */
static void change_window(struct side *side)
{
	bool invalidates = side->window_length && side->window->type == IBV_MW_TYPE_2;

	if (invalidates && one_in(dice_of(side), 2)) {
		await_room(side->other);
		post_alone(side->other, IBV_WR_SEND_WITH_INV);
	} else {
		settle(side->other);
		await_room(side);
		if (invalidates)
			post_alone(side, IBV_WR_LOCAL_INV);
	}
	bind_window(side);
}

static void pause_sending(struct side *side)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = true };

	if (has(STREAMS))
		return;
	await_room(side);
	check(!ibv_modify_qp(side->end.qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	plan_random(side);
	post_planned(side);
	await_event(side, IBV_EVENT_SQ_DRAINED);
	move_to(&side->end, IBV_QPS_RTS);
}

static void end_or_reconnect(struct side *side)
{
	link_drain(side->link);
	if (!side->end.id && one_in(dice_of(side), 2))
		link_reconnect(side->link);
	else
		link_destroy(side->link);
}

static void end_in_peace(struct side *side)
{
	settle(side);
	settle(side->other);
	end_or_reconnect(side);
}

/* All that went before the bad request has its effect, and nothing from it on. */
static void make_a_mistake(struct side *side)
{
	bool remote = one_in(dice_of(side), 2);

	await_room(side);
	plan_random(side);
	plan_failure(side, remote ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
	plan_random(side);
	side->link->breaking = true;
	world.faults++;
	post_planned(side);
	await_error(side);
	if (remote)
		await_error(side->other);
	if (remote || has(ACKS))
		verify_area(side->other);
	end_or_reconnect(side);
}

static void break_off(struct side *side)
{
	side->link->breaking = true;
	world.faults++;
	if (side->end.id && one_in(dice_of(side), 2))
		check(!rdma_disconnect(side->end.id));
	else
		move_to(&side->end, IBV_QPS_ERR);
	link_serve(side->link);
	end_or_reconnect(side);
}

/* A shared queue would lose the receives whose completions go with the queue pair. */
static void destroy_at_once(struct side *side)
{
	if (side->shares_receives || side->other->shares_receives)
		return;
	world.faults++;
	link_destroy(side->link);
}

static const struct step {
	void (*take)(struct side *side);
	uint32_t weight;
	bool needs_rc;
} steps[] = {
	{ post_batch, 1200 },
	{ poll_once, 300 },
	{ post_receives, 100 },
	{ look_around, 30 },
	{ settle, 20 },
	{ resize_queue, 5 },
	{ use_another_context, 2 },
	{ pause_sending, 8 },
	{ end_in_peace, 4 },
	{ register_again, 5, true },
	{ change_window, 20, true },
	{ make_a_mistake, 3, true },
	{ break_off, 3, true },
	{ destroy_at_once, 2, true },
};

void link_step(struct link *link)
{
	const struct step *step = steps;
	uint32_t total = 0;

	for (size_t i = 0; i < COUNT(steps); i++)
		total += steps[i].weight;
	for (uint32_t left = roll(&link->dice, total); left >= step->weight; step++)
		left -= step->weight;
	if (!link->type)
		link_connect(link);
	else if (!step->needs_rc || link->type == IBV_QPT_RC)
		step->take(&link->sides[roll(&link->dice, 2)]);
}

void link_finish(struct link *link)
{
	while (link->type)
		end_in_peace(link->sides);
}
