/*
 * The oldest and plainest driver there can be: its table ends with `receive`, and it gives every
 * frame to everyone. This table must never change, as one in a compiled driver cannot.
 */
#include "example.h"

/* Two hosts may have the same station, so pipes are named by process. */
static int plain_open(const struct vb_link_end *end, void **link, char why[VB_LINK_WHY])
{
	struct vb_link_end own = *end;

	own.station = (uint32_t)getpid();
	return fifo_open(&own, link, why);
}

static void plain_send(void *link, uint32_t station, const struct vb_route *route,
		       const struct vb_frame *frames, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (frames[i].size > VB_LINK_DEFAULT_FRAME)
			abort();
	fifo_send(link, VB_LINK_EVERYONE, route, frames, count);
}

const struct {
	size_t size;
	typeof(plain_open) *open;
	typeof(fifo_close) *close;
	typeof(plain_send) *send;
	typeof(fifo_receive) *receive;
	intptr_t beyond[8]; /* which must never be read */
} old_table __asm__("verbena_link") = {
	5 * sizeof(void *), plain_open,	  fifo_close,
	plain_send,	    fifo_receive, { 1, 1, 1, 1, 1, 1, 1, 1 },
};
