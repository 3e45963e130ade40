/* Unreliable datagrams. Each is one frame, and is complete once it is in the ring. */
#include <endian.h>
#include <errno.h>

#include "core/receive.h"
#include "core/responder.h"
#include "drivers/shm/qp.h"
#include "os/clock.h"

/* A full ring holds datagrams back as link credits do, but a stopped peer must not hold them all.
 */
#define LONGEST_STALL (100 * VB_MILLISECOND)
#define GRH_VERSION (6U << 28)
#define GRH_NEXT_IS_BTH 0x1b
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
	const struct vb_send *send = vb_send_next(&qp->core);
	struct shm_link *link;

	if (send && !shm_link_get(shm_node_of(send->remote_qpn), &link))
		link->congested = true;
	send_after_wait(timer);
}

static void describe(const struct vb_qp *core, const struct vb_send *send, struct shm_frame *frame)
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

/* Returns false if the datagram must wait, or has failed. */
static bool send_one(struct shm_qp *qp, struct vb_send *send, bool has_turn, bool may_look)
{
	struct shm_link *link;

	if (shm_link_get(shm_node_of(send->remote_qpn), &link) || link->broken)
		return true;
	struct shm_room room = shm_link_reserve(link, send->length, 0);

	if (!room.frame && may_look && shm_link_look(link)) {
		/* That may have brought room that others wait for, and nobody else will see it. */
		shm_link_serve_waiting(link);
		room = shm_link_reserve(link, send->length, 0);
	}
	if (!room.frame && link->congested)
		return true;
	if (!room.frame || !has_turn) {
		shm_qp_wait_for_room(qp, link);
		if (!vb_timer_running(&qp->timer))
			vb_timer_start(&qp->timer, may_look ? LONGEST_STALL : VB_MILLISECOND,
				       may_look ? stop_waiting : send_after_wait);
		shm_link_notify(link);
		return false;
	}
	if (!vb_send_gather(&qp->core, send, 0, room.bytes, room.size))
		return false;
	describe(&qp->core, send, room.frame);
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

static enum vb_fault place_grh(struct vb_qp *core, const struct shm_frame *frame)
{
	uint32_t immediate = frame->flags & SHM_HAS_IMMEDIATE ? sizeof(frame->immediate) : 0;
	const struct ibv_grh grh = {
		.version_tclass_flow = htobe32(GRH_VERSION | frame->offset % (1U << 28)),
		.paylen = htobe16(
			(uint16_t)(TRANSPORT_BYTES + immediate + roundup(frame->length, 4))),
		.next_hdr = GRH_NEXT_IS_BTH,
		.hop_limit = frame->route.hop_limit,
		.sgid = shm_gid(frame->route.from_lid, frame->route.from_gid),
		.dgid = shm_gid(frame->route.to_lid, frame->route.to_gid),
	};

	return vb_receive_place(core, 0, &grh, sizeof(grh));
}

void shm_datagram_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	struct shm_qp *qp = shm_qp_find(frame->to_qpn);
	struct vb_qp *core = qp ? &qp->core : NULL;
	bool global = frame->flags & SHM_HAS_GRH, immediate = frame->flags & SHM_HAS_IMMEDIATE;

	if (!core || core->ibv.qp_type != IBV_QPT_UD ||
	    frame->route.to_lid != core->device->port.lid ||
	    (global && frame->route.to_gid >= SHM_GIDS) || frame->key != core->attr.qkey ||
	    !vb_responder_admits(core) || !vb_receive_claim(core))
		return;
	if (vb_receive_place(core, VB_GRH_SIZE, arrival->bytes, arrival->size) ||
	    (global && place_grh(core, frame)))
		return;
	vb_receive_complete(core,
			    (struct ibv_wc){ .opcode = IBV_WC_RECV,
					     .byte_len = VB_GRH_SIZE + arrival->size,
					     .imm_data = immediate ? frame->immediate : 0,
					     .wc_flags = (global ? IBV_WC_GRH : 0) |
							 (immediate ? IBV_WC_WITH_IMM : 0),
					     .src_qp = frame->from_qpn,
					     .slid = frame->route.from_lid,
					     .sl = frame->route.sl },
			    frame->flags & SHM_SOLICITED);
}
