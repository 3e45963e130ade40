/* Shows packets to a capture, with the IP and UDP headers that the kernel adds or took away. */
#include "core/tap.h"

#include "drivers/ibta/frame.h"
#include "drivers/udp/udp.h"
#include "wire/ib.h"

static struct udp_sender sender_of(const struct vb_route *route)
{
	return (struct udp_sender){ route->source, route->source_port };
}

void udp_tap_sending(struct udp_channel *channel, const struct vb_route *route,
		     const struct vb_frame *frames, size_t count)
{
	const struct udp_sender self = sender_of(route);

	if (!channel->announced)
		vb_tap->announce(&self, sizeof(self));
	channel->announced = true;
	for (size_t id = 0; id < count; id++)
		if (!udp_is_probe(&frames[id]))
			ibta_frame_show(route, (uint16_t)id, &frames[id]);
	vb_tap->flush();
}

/* The answer is kept, because a sender's last packets may be read after it has gone. */
static bool is_shown_by_sender(struct udp_channel *channel, const struct vb_route *route)
{
	const struct udp_sender sender = sender_of(route);
	struct udp_sender *known = &channel->shown_senders[sender.port % UDP_SHOWN_SENDERS];

	if (memcmp(known, &sender, sizeof(sender)) != 0 &&
	    !vb_tap->is_announced(&sender, sizeof(sender)))
		return false;
	*known = sender;
	return true;
}

void udp_tap_received(struct udp_channel *channel, const struct vb_route *route,
		      const struct vb_frame *frame, uint16_t likely_id)
{
	bool is_whole = frame->size >= VB_BTH_SIZE + VB_ICRC_SIZE;

	if ((is_whole && udp_is_probe(frame)) || is_shown_by_sender(channel, route))
		return;
	int id = is_whole ? vb_icrc_verify(route, likely_id, frame->bytes, frame->size,
					   &channel->memo)
			  : -1;

	ibta_frame_show(route, id < 0 ? likely_id : (uint16_t)id, frame);
	vb_tap->flush();
}
