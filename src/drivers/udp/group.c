/*
 * Keeps each group's filter right. Nobody is in charge and nothing is locked, since any member may
 * be stopped: whoever knows of a change rebuilds the filter from the roster.
 *
 * The kernel does not tell a socket its index, and changes it when another member dies. So a
 * process sends a probe to each index in turn, and the first that comes back is its own.
 */
#include <errno.h>

#include "core/log.h"
#include "drivers/udp/udp.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/thread.h"
#include "wire/ib.h"

#define MOST_REBUILDS 8
/* Members that have a socket and no name yet are not in the roster. */
#define SPARE_PROBES 16
#define PROBE_WAIT (200 * VB_MICROSECOND)
#define PROBE_WAITS 50
#define MOST_BATCHES_READ 256
/* Each costs a descriptor at both ends. The deaths of members further off are found by patrol. */
#define ELDERS_WATCHED 8
/* Well within the half second for which a usual queue pair retries. */
#define PATROL_GAP (100 * VB_MILLISECOND)
#define FIRST_REVIEW_GAP VB_MILLISECOND
#define LAST_REVIEW_GAP (4 * VB_SECOND)

static struct {
	struct vb_timer timer, patrol;
	uint64_t gap;
	bool warns_others;
} review;

/* A rival may attach an older filter after ours, but then reads again, and corrects it. */
int udp_group_refresh(struct udp_channel *channel)
{
	int result = udp_roster_read(channel), rebuilds = 0;

	/* The filter is everyone's, so it is never made from a roster that could not be read. */
	if (result < 0)
		return result;
	do
		result = udp_steer(channel) ?: udp_roster_read(channel);
	while (result > 0 && ++rebuilds < MOST_REBUILDS);
	return MIN(result, 0);
}

/* It looks like an ack, to a QP number that is never used. Returns its source port. */
static int send_probe(struct udp_channel *channel, uint32_t index, bool afresh)
{
	const struct vb_route route = { .source = channel->local, .destination = channel->local };
	const struct vb_ib_packet probe = { .opcode = VB_IB_ACKNOWLEDGE,
					    .pkey = VB_DEFAULT_PKEY,
					    .qpn = udp_self.block << IBTA_INDEX_BITS,
					    .psn = index,
					    .msn = channel->probe_round };
	uint8_t bytes[VB_IB_OVERHEAD];
	const struct vb_frame frame = { bytes, (uint32_t)vb_ib_size(probe.opcode, 0) };

	vb_ib_build(bytes, &probe);
	if (afresh)
		return udp_send_afresh(channel, &route, &frame);
	udp_send(channel, VB_LINK_EVERYONE, &route, &frame, 1);
	return channel->source_port;
}

/* A probe past the last index goes to any socket, so only the lowest that returns counts. */
void udp_probe_arrives(struct udp_channel *channel, const struct vb_route *route,
		       const struct vb_frame *frame)
{
	struct vb_ib_packet probe;

	if (memcmp(route->source.raw, channel->local.raw, sizeof(channel->local)) != 0 ||
	    !vb_ib_parse(frame->bytes, frame->size, &probe) || probe.opcode != VB_IB_ACKNOWLEDGE)
		ibta_link_drops(&vb_udp_driver, IBTA_DROP_NO_QP);
	else if (route->source_port == channel->probe_port &&
		 !vb_psn_distance(probe.msn, channel->probe_round))
		channel->probe_hit = MIN(channel->probe_hit, probe.psn);
}

static bool probe_returned(struct udp_channel *channel)
{
	struct vb_frame frames[IBTA_BATCH_PACKETS];
	struct vb_route route;
	int count;

	for (int read = 0; read < MOST_BATCHES_READ && channel->probe_hit == UDP_NO_INDEX; read++) {
		count = udp_receive(channel, &route, frames);
		if (count < 0)
			break;
		/* Until the socket is published, nothing that comes can be meant for us. */
		if (channel->name >= 0)
			ibta_link_delivers(&vb_udp_driver, &route, frames, (size_t)count);
	}
	return channel->probe_hit != UDP_NO_INDEX;
}

static void begin_probing(struct udp_channel *channel)
{
	channel->probe_round++;
	channel->probe_hit = UDP_NO_INDEX;
}

static uint32_t await_probe(struct udp_channel *channel)
{
	for (int wait = 0; wait < PROBE_WAITS && !probe_returned(channel); wait++)
		vb_thread_nap(PROBE_WAIT);
	return channel->probe_hit;
}

/* Gives UDP_NO_INDEX if the probe was lost, as when the loopback interface is down. */
static uint32_t find_index(struct udp_channel *channel)
{
	begin_probing(channel);
	for (uint32_t index = 0; index <= channel->roster.members + SPARE_PROBES; index++) {
		channel->probe_port = (uint16_t)send_probe(channel, index, false);
		if (probe_returned(channel))
			break;
	}
	return await_probe(channel);
}

/* Past the last index the source port picks the socket, so a fixed one might always pick ours. */
static bool has_moved(struct udp_channel *channel)
{
	begin_probing(channel);
	int port = send_probe(channel, channel->index, true);

	if (port < 0)
		return false;
	channel->probe_port = (uint16_t)port;
	return await_probe(channel) == UDP_NO_INDEX;
}

static void patrol(struct vb_timer *timer)
{
	vb_list_each(channel, &udp_self.channels, struct udp_channel, entry) {
		if (!channel->patrolled)
			continue;
		vb_timer_start(timer, PATROL_GAP, patrol);
		if (!channel->doubts_index && has_moved(channel)) {
			channel->doubts_index = true;
			udp_groups_review(UDP_MEMBERS_CHANGED);
		}
	}
}

static int publish(struct udp_channel *channel, uint32_t index)
{
	int name = udp_publish_index(channel, index);

	if (name < 0)
		return name;
	vb_fd_close(channel->name);
	channel->name = name;
	channel->index = index;
	return udp_group_refresh(channel);
}

/* Indexes have no gaps, so one that is past the end, or is shared, is out of date. */
static bool looks_wrong(const struct udp_roster *roster, uint32_t block)
{
	for (uint32_t other = 1; other <= IBTA_LAST_BLOCK; other++)
		if (other != block && roster->index_of[other] == roster->index_of[block])
			return true;
	return roster->index_of[block] >= roster->members;
}

static void watch_others(struct udp_channel *channel, bool warn)
{
	const struct udp_roster *roster = &channel->roster;

	channel->patrolled = false;
	for (uint32_t block = 1; block <= IBTA_LAST_BLOCK; block++) {
		uint32_t index = roster->index_of[block];

		if (index == UDP_NO_INDEX || block == udp_self.block)
			continue;
		if (MAX(index, channel->index) - MIN(index, channel->index) > ELDERS_WATCHED)
			channel->patrolled = channel->index != 0; /* sockets move only down */
		else if (index < channel->index)
			udp_tie(block);
		if (warn && looks_wrong(roster, block))
			udp_forward(block, NULL, NULL);
	}
	if (channel->patrolled && !vb_timer_running(&review.patrol))
		vb_timer_start(&review.patrol, PATROL_GAP, patrol);
}

/* Returns whether all is well. */
static bool review_group(struct udp_channel *channel)
{
	int error = udp_group_refresh(channel);

	if (channel->doubts_index || looks_wrong(&channel->roster, udp_self.block)) {
		uint32_t index = find_index(channel);

		channel->doubts_index = index == UDP_NO_INDEX;
		if (index != UDP_NO_INDEX && index != channel->index) {
			vb_log_debug("our socket for %s has moved from index %u to %u",
				     vb_gid_text(&channel->local).text, channel->index, index);
			publish(channel, index);
		}
	}
	watch_others(channel, review.warns_others);
	return !error && !channel->doubts_index && !looks_wrong(&channel->roster, udp_self.block);
}

/* A dying process loses its names and its sockets in no fixed order, so we look at least twice. */
static void review_groups(struct vb_timer *timer)
{
	bool settled = review.gap != 0;

	vb_list_each(channel, &udp_self.channels, struct udp_channel, entry)
		settled &= review_group(channel);
	review.warns_others &= !settled;
	review.gap = MAX(2 * review.gap, FIRST_REVIEW_GAP);
	if (!settled && review.gap <= LAST_REVIEW_GAP)
		vb_timer_start(timer, review.gap, review_groups);
}

void udp_groups_review(enum udp_news news)
{
	/* Passing on a warning could go round for ever. */
	review.warns_others |= news == UDP_MEMBERS_CHANGED;
	if (news == UDP_WARNED)
		vb_list_each(channel, &udp_self.channels, struct udp_channel, entry)
			channel->doubts_index = true;
	/* While one is due soon, more news does not bring it forward. */
	if (!vb_timer_running(&review.timer) || review.gap > FIRST_REVIEW_GAP)
		vb_timer_start(&review.timer, 0, review_groups);
	review.gap = 0;
}

int udp_group_enter(struct udp_channel *channel)
{
	/* Another may be stopped on its way in, with a socket but neither a name nor a filter. */
	int error = udp_group_refresh(channel);

	if (error)
		return error;
	uint32_t index = find_index(channel);

	channel->doubts_index = index == UDP_NO_INDEX;
	error = publish(channel, channel->doubts_index ? channel->roster.members : index);
	if (!error && channel->roster.members > 1)
		udp_groups_review(UDP_MEMBERS_CHANGED);
	return error;
}

void udp_groups_stop(void)
{
	vb_timer_stop(&review.timer);
	vb_timer_stop(&review.patrol);
	udp_groups_forget();
}

void udp_groups_forget(void)
{
	review = (typeof(review)){ 0 };
}
