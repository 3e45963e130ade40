/* Receive queues: a side's own, and one that all share, which has a buffer for every message. */
#include "walk.h"

#define SHARED (2 * LINKS * DEPTH)
#define HEAD 100

static uint8_t shared_slots[SHARED][SLOT];
static atomic_bool shared_posted[SHARED];
static struct ibv_mr *shared_region;

static struct buffer buffer_in(uint8_t *slot)
{
	return (struct buffer){ slot, HEAD, HEAD + LONGEST };
}

static int post_shared(uint32_t index)
{
	struct ibv_sge sges[2];
	struct ibv_recv_wr *bad, wr = { RECEIVE_ID | index, NULL, sges };

	wr.num_sge = buffer_describe(buffer_in(shared_slots[index]), shared_region->lkey, sges);
	shared_posted[index] = true;
	return ibv_post_srq_recv(world.srq, &wr, &bad);
}

void shared_receives_open(void)
{
	struct ibv_srq_init_attr init = { .attr = { SHARED, 2, 0 } };

	shared_region =
		ibv_reg_mr(world.pd, shared_slots, sizeof(shared_slots), IBV_ACCESS_LOCAL_WRITE);
	world.srq = ibv_create_srq(world.pd, &init);
	check(shared_region && world.srq && init.attr.max_wr == SHARED);
	for (uint32_t index = 0; index < SHARED; index++)
		check(!post_shared(index));
}

void shared_receives_close(void)
{
	/* It is full again unless a receive has vanished. */
	check(post_shared(0) == ENOMEM);
	check(!ibv_destroy_srq(world.srq) && !ibv_dereg_mr(shared_region));
}

void receives_post(struct side *side, uint32_t spare)
{
	uint32_t wanted = MIN(side->messages_sent - side->messages_arrived + spare, DEPTH);

	while (!side->shares_receives &&
	       side->receives_posted - side->receives_completed < wanted) {
		uint32_t serial = side->receives_posted++;
		struct ibv_sge sges[2];
		struct ibv_recv_wr *bad, wr = { RECEIVE_ID | serial, NULL, sges };

		wr.num_sge = buffer_describe(buffer_in(side->memory->receives[serial % DEPTH]),
					     side->region->lkey, sges);
		check(!ibv_post_recv(side->end.qp, &wr, &bad));
	}
}

struct buffer receive_take(struct side *side, const struct ibv_wc *wc)
{
	uint32_t id = (uint32_t)wc->wr_id;

	if (side->shares_receives) {
		check(id < SHARED && atomic_exchange(&shared_posted[id], false));
		return buffer_in(shared_slots[id]);
	}
	check(id == side->receives_completed && id != side->receives_posted);
	return buffer_in(side->memory->receives[id % DEPTH]);
}

void receive_release(struct side *side, const struct ibv_wc *wc)
{
	if (side->shares_receives)
		check(!post_shared((uint32_t)wc->wr_id));
	else
		side->receives_completed++;
}
