/*
 * Packets that reach the wrong process: while the filter is out of date, when GRO has joined them
 * to another's, or when they name nobody. They are passed on by hand.
 */
#include <stdlib.h>

#include "drivers/udp/udp.h"

#define MOST_STRAYS 1024
/* Each look reads the whole roster, so a flood must not bring one for each packet. */
#define LEAST_GAP VB_MILLISECOND

struct stray {
	struct vb_list entry;
	struct vb_route route;
	uint32_t size;
	uint8_t bytes[];
};

/* A withdrawn request names neither its receiver nor its port. */
static void tell_listeners(const struct udp_roster *roster, const struct vb_route *route,
			   const struct ibta_frame *frame)
{
	bool told[IBTA_LAST_BLOCK + 1] = { false };

	told[udp_self.block] = true;
	for (uint32_t i = 0; i < roster->service_count; i++) {
		uint32_t block = roster->services[i].block;

		if (!told[block])
			udp_forward(block, route, frame);
		told[block] = true;
	}
}

/* Returns whether it went to another process. What is nobody's is the transport's to refuse. */
static bool pass_on(const struct udp_roster *roster, struct stray *stray)
{
	const struct ibta_frame frame = { stray->bytes, stray->size };
	uint32_t block = udp_addressee(roster, &frame);

	if (block != udp_self.block && block <= IBTA_LAST_BLOCK &&
	    roster->index_of[block] != UDP_NO_INDEX) {
		udp_forward(block, &stray->route, &frame);
		return true;
	}
	if (udp_is_withdrawal(&frame))
		tell_listeners(roster, &stray->route, &frame);
	ibta_link_delivers(&vb_udp_driver, &stray->route, &frame, 1);
	return false;
}

static void sort_out(struct vb_timer *timer)
{
	struct udp_channel *channel = vb_container_of(timer, struct udp_channel, strays.timer);
	bool changed = udp_roster_read(channel), misled = false;

	vb_list_each(stray, &channel->strays.list, struct stray, entry)
		misled |= pass_on(&channel->roster, stray);
	udp_strays_discard(channel);
	channel->strays.sorted_at = vb_now();
	if (changed || misled)
		udp_groups_review(UDP_PACKETS_STRAYED);
}

void udp_stray_keep(struct udp_channel *channel, const struct vb_route *route,
		    const struct ibta_frame *frame)
{
	struct udp_strays *strays = &channel->strays;
	bool fits = frame->size <= UDP_LARGEST_PACKET;
	struct stray *stray =
		fits && strays->count < MOST_STRAYS ? malloc(sizeof(*stray) + frame->size) : NULL;

	if (!stray) {
		ibta_link_drops(&vb_udp_driver, fits ? IBTA_DROP_OVERLOAD : IBTA_DROP_MALFORMED);
		return;
	}
	stray->route = *route;
	stray->size = frame->size;
	memcpy(stray->bytes, frame->bytes, frame->size);
	vb_list_append(&strays->list, &stray->entry);
	if (!strays->count++)
		vb_timer_start(&strays->timer,
			       LEAST_GAP - MIN(vb_now() - strays->sorted_at, LEAST_GAP), sort_out);
}

void udp_strays_discard(struct udp_channel *channel)
{
	struct udp_strays *strays = &channel->strays;

	vb_list_each(stray, &strays->list, struct stray, entry)
		free(stray);
	vb_list_init(&strays->list);
	strays->count = 0;
	vb_timer_stop(&strays->timer);
}
