/* Unreliable datagrams. Each is one frame, and is complete once it is in the ring. */
#include <errno.h>

#include "core/multicast.h"
#include "core/receive.h"
#include "core/responder.h"
#include "drivers/shm/qp.h"
#include "os/clock.h"
#include "wire/lrh.h"

/* A full ring holds datagrams back as link credits do, but a stopped peer must not hold them all.
 */
#define LONGEST_STALL (100 * VB_MILLISECOND)
#define TRANSPORT_BYTES 24 /* BTH, DETH and ICRC, which the GRH counts as payload */
#define FLOW_BITS 20

static void send_after_wait(struct vb_timer *timer)
{
	shm_datagrams_send(vb_container_of(timer, struct shm_qp, timer), SHM_SLOTS, true);
}

void shm_datagrams_retry(struct shm_qp *qp)
{
	vb_list_remove(&qp->waiter);
	vb_timer_start(&qp->timer, 0, send_after_wait);
}

static void stop_waiting(struct vb_timer *timer)
{
	struct shm_qp *qp = vb_container_of(timer, struct shm_qp, timer);
	struct shm_link *link = shm_node->link_to[qp->tx.stalled_on];

	if (link && vb_send_next(&qp->core))
		link->congested = true;
	send_after_wait(timer);
}

VB_INLINE void describe(const struct vb_qp *core, const struct vb_send *send,
			struct shm_frame *frame)
{
	const struct ibv_ah_attr *to = &send->address;

	frame->kind = SHM_DATAGRAM;
	frame->flags = (send->flags & IBV_SEND_SOLICITED ? SHM_SOLICITED : 0) |
		       (send->opcode == IBV_WR_SEND_WITH_IMM ? SHM_HAS_IMMEDIATE : 0) |
		       (to->is_global ? SHM_HAS_GRH : 0);
	frame->to_qpn = send->remote_qpn;
	frame->from_qpn = core->ibv.qp_num;
	frame->length = send->length;
	frame->key = send->key;
	frame->immediate = send->immediate;
	frame->route.from_lid = core->device->port.lid;
	frame->route.to_lid = to->dlid;
	frame->route.sl = to->sl;
	if (!to->is_global)
		return;
	frame->offset = (uint32_t)to->grh.traffic_class << FLOW_BITS |
			to->grh.flow_label % (1U << FLOW_BITS);
	frame->route.from_gid = to->grh.sgid_index;
	frame->route.to_gid = (uint8_t)shm_gid_index(to->dlid, &to->grh.dgid);
	frame->route.hop_limit = to->grh.hop_limit;
}

/* Returns false if the datagram must wait. Otherwise a link without room is to drop it. */
VB_OUT_OF_LINE static bool await_room(struct shm_qp *qp, struct shm_link *link, uint32_t length,
				      bool has_turn, bool may_look)
{
	bool full = !shm_link_reserve(link, length, 0).frame;

	if (full && may_look && shm_link_look(link)) {
		/* That may have brought room that others wait for, and nobody else will see it. */
		shm_link_serve_waiting(link);
		full = !shm_link_reserve(link, length, 0).frame;
	}
	if (full ? link->congested : has_turn)
		return true;
	shm_qp_wait_for_room(qp, link);
	qp->tx.stalled_on = link->peer_node;
	if (!vb_timer_running(&qp->timer))
		vb_timer_start(&qp->timer, may_look ? LONGEST_STALL : VB_MILLISECOND,
			       may_look ? stop_waiting : send_after_wait);
	shm_link_notify(link);
	return false;
}

/* It goes to all the listeners at once, so that one that had to wait repeats nothing. */
VB_OUT_OF_LINE static bool send_to_group(struct shm_qp *qp, struct vb_send *send, bool has_turn,
					 bool may_look)
{
	const struct ibv_ah_attr *to = &send->address;
	const uint32_t lead = sizeof(to->grh.dgid), length = lead + send->length;

	if (!to->is_global || !vb_is_multicast_lid(to->dlid) || shm_multicast_enrol())
		return true;
	vb_list_each(link, &shm_node->links, struct shm_link, node)
		if (shm_link_hears(link, to->dlid) &&
		    !await_room(qp, link, length, has_turn, may_look))
			return false;
	vb_list_each(link, &shm_node->links, struct shm_link, node) {
		struct shm_room room = shm_link_reserve(link, length, 0);

		if (!room.frame || !shm_link_hears(link, to->dlid))
			continue;
		memcpy(room.bytes, to->grh.dgid.raw, lead);
		if (!vb_send_gather(&qp->core, send, 0, room.bytes + lead, send->length))
			return false;
		describe(&qp->core, send, room.frame);
		room.frame->kind = SHM_MULTICAST;
		room.frame->length = length;
		shm_link_publish(link, room);
		shm_link_notify(link);
	}
	return true;
}

/* Returns false if the datagram must wait, or has failed. */
static bool send_one(struct shm_qp *qp, struct vb_send *send, bool has_turn, bool may_look)
{
	struct shm_link *link;

	if (vb_unlikely(send->remote_qpn == VB_MULTICAST_QPN))
		return send_to_group(qp, send, has_turn, may_look);
	if (shm_link_get(shm_node_of(send->remote_qpn), &link) || link->broken)
		return true;
	struct shm_room room = shm_link_reserve(link, send->length, 0);

	if (vb_unlikely(!room.frame || !has_turn)) {
		if (!await_room(qp, link, send->length, has_turn, may_look))
			return false;
		room = shm_link_reserve(link, send->length, 0);
		if (!room.frame)
			return true;
	}
	if (!vb_send_gather(&qp->core, send, 0, room.bytes, room.size))
		return false;
	describe(&qp->core, send, room.frame);
	if (send->length < SHM_CHUNK / 32)
		room.frame->flags |= shm_link_stream(link);
	shm_link_publish(link, room);
	shm_link_notify(link);
	return true;
}

void shm_datagrams_send(struct shm_qp *qp, uint32_t frames, bool may_look)
{
	struct vb_send *send;

	vb_list_remove(&qp->waiter);
	while ((send = vb_send_next(&qp->core)) && send_one(qp, send, frames-- != 0, may_look)) {
		if (vb_unlikely(vb_timer_running(&qp->timer)))
			vb_timer_stop(&qp->timer);
		vb_send_advance(&qp->core, send);
		vb_send_complete(&qp->core, send);
	}
}

static void build_grh(uint8_t grh[VB_GRH_SIZE], const struct shm_frame *frame, uint32_t size,
		      const union ibv_gid *group)
{
	uint32_t immediate = frame->flags & SHM_HAS_IMMEDIATE ? sizeof(frame->immediate) : 0;
	const struct vb_ib_route route = {
		.class_and_flow = frame->offset,
		.hop_limit = frame->route.hop_limit,
		.source_gid = shm_gid(frame->route.from_lid, frame->route.from_gid),
		.destination_gid =
			group ? *group : shm_gid(frame->route.to_lid, frame->route.to_gid),
	};

	vb_ib_grh_put(grh, &route, TRANSPORT_BYTES + immediate + roundup(size, 4));
}

VB_INLINE void deliver(struct vb_qp *core, const struct shm_frame *frame, const char *bytes,
		       uint32_t size, const union ibv_gid *group)
{
	bool global = frame->flags & SHM_HAS_GRH, immediate = frame->flags & SHM_HAS_IMMEDIATE;
	uint8_t grh[VB_GRH_SIZE];

	if (frame->key != core->attr.qkey || !vb_responder_admits(core) || !vb_receive_claim(core))
		return;
	if (global)
		build_grh(grh, frame, size, group);
	vb_receive_datagram(core, global ? grh : NULL, bytes,
			    (struct ibv_wc){ .byte_len = size,
					     .imm_data = immediate ? frame->immediate : 0,
					     .wc_flags = immediate ? IBV_WC_WITH_IMM : 0,
					     .src_qp = frame->from_qpn,
					     .slid = frame->route.from_lid,
					     .sl = frame->route.sl },
			    frame->flags & SHM_SOLICITED);
}

/* In a stream, most datagrams are as small and plain as the one before, and go the same way. */
VB_OUT_OF_LINE static void take_stream(struct shm_link *link, struct vb_qp *core, uint32_t end)
{
	const volatile struct shm_frame *next;

	while (link->consumed + 1 != end && !vb_receives_are_unpolled(core) &&
	       (next = shm_link_peek(link, 1))) {
		const struct shm_frame frame = { .flags = next->flags &
							  (SHM_STREAMING | SHM_SOLICITED),
						 .from_qpn = next->from_qpn,
						 .length = next->length,
						 .key = next->key,
						 .route.from_lid = next->route.from_lid,
						 .route.sl = next->route.sl };

		if (next->kind != SHM_DATAGRAM || next->flags != frame.flags ||
		    !shm_only_streams(&frame) || next->to_qpn != core->ibv.qp_num ||
		    next->route.to_lid != core->device->port.lid || frame.length > SHM_INLINE_SIZE)
			break;
		shm_link_follow_stream(link);
		deliver(core, &frame, (const char *)next->bytes, frame.length, NULL);
	}
}

void shm_datagram_arrives(struct shm_link *link, const struct shm_arrival *arrival, uint32_t end)
{
	const struct shm_frame *frame = &arrival->frame;
	struct shm_qp *qp = shm_qp_find(frame->to_qpn);

	if (!qp || qp->core.ibv.qp_type != IBV_QPT_UD ||
	    frame->route.to_lid != qp->core.device->port.lid ||
	    ((frame->flags & SHM_HAS_GRH) && frame->route.to_gid >= SHM_GIDS))
		return;
	deliver(&qp->core, frame, arrival->bytes, arrival->size, NULL);
	if (shm_only_streams(frame))
		take_stream(link, &qp->core, end);
}

void shm_multicast_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	union ibv_gid gid;
	struct vb_listeners listeners = { .driver = &vb_shm_driver,
					  .gid = &gid,
					  .lid = frame->route.to_lid,
					  .sender = frame->from_qpn };
	struct vb_qp *qp;

	if (arrival->size < sizeof(gid))
		return;
	memcpy(gid.raw, arrival->bytes, sizeof(gid));
	while ((qp = vb_listeners_next(&listeners)))
		deliver(qp, frame, arrival->bytes + sizeof(gid),
			arrival->size - (uint32_t)sizeof(gid), &gid);
}
