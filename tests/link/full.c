/* A driver that uses the whole table, and goes wrong on demand. */
#include "full.h"

#include "example.h"

struct controls controls;

static int full_open(const struct vb_link_end *end, void **link, char why[VB_LINK_WHY])
{
	controls.opens++;
	if (!controls.open_result)
		return fifo_open(end, link, why);
	(void)snprintf(why, VB_LINK_WHY, "the cable is out");
	return controls.open_result;
}

static void full_close(void *link)
{
	controls.closes++;
	fifo_close(link);
}

/* It damages the last byte before the ICRC, which is payload if there is any. */
static int full_receive(void *link, struct vb_route *route, struct vb_frame frames[VB_LINK_BATCH])
{
	static unsigned int seed = 1;

	controls.receives++;
	int count = controls.receive_error ?: fifo_receive(link, route, frames);

	if (count > 0 && controls.damage_one_in && rand_r(&seed) % controls.damage_one_in == 0) {
		frames->bytes[frames->size - 5] ^= 1;
		controls.damaged++;
	}
	return count;
}

static int full_measure(void *link, const union ibv_gid *remote, struct vb_reach *reach)
{
	reach->largest_frame = controls.largest_frame ?: reach->largest_frame;
	reach->window = controls.window ?: reach->window;
	return 0;
}

static void full_forget(void)
{
	controls.forgets++;
}

const struct vb_link verbena_link = {
	.size = sizeof(struct vb_link),
	.open = full_open,
	.close = full_close,
	.send = fifo_send,
	.receive = full_receive,
	.largest_frame = LARGEST_FRAME,
	.measure = full_measure,
	.forget = full_forget,
};
