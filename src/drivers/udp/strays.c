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
			   const struct vb_frame *frame)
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

/* Returns whether it went to its owner. */
static bool pass_on(const struct udp_roster *roster, const struct vb_route *route,
		    const struct vb_frame *frame)
{
	uint32_t block = udp_addressee(roster, frame);

	if (udp_is_withdrawal(frame))
		tell_listeners(roster, route, frame);
	if (block == udp_self.block || block > IBTA_LAST_BLOCK ||
	    roster->index_of[block] == UDP_NO_INDEX)
		return false;
	udp_forward(block, route, frame);
	return true;
}

/* What is nobody's is the transport's to refuse. Returns whether the filter may be wrong. */
static bool sort_out(struct udp_channel *channel, bool closing)
{
	struct udp_strays *strays = &channel->strays;
	bool suspect = strays->count && udp_roster_read(channel) > 0;

	vb_list_each(stray, &strays->list, struct stray, entry) {
		const struct vb_frame frame = { stray->bytes, stray->size };

		if (pass_on(&channel->roster, &stray->route, &frame))
			suspect = true;
		else if (!closing)
			ibta_link_delivers(&vb_udp_driver, &stray->route, &frame, 1);
		free(stray);
	}
	vb_list_init(&strays->list);
	strays->count = 0;
	strays->sorted_at = vb_now();
	return suspect;
}

static void sort_out_in_time(struct vb_timer *timer)
{
	if (sort_out(vb_container_of(timer, struct udp_channel, strays.timer), false))
		udp_groups_review(UDP_PACKETS_STRAYED);
}

void udp_stray_keep(struct udp_channel *channel, const struct vb_route *route,
		    const struct vb_frame *frame)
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
			       LEAST_GAP - MIN(vb_now() - strays->sorted_at, LEAST_GAP),
			       sort_out_in_time);
}

void udp_strays_finish(struct udp_channel *channel)
{
	vb_timer_stop(&channel->strays.timer);
	sort_out(channel, true);
}
