/* The requests that arrive for a connected queue pair, and its replies to them. */
#include "core/responder.h"

#include "core/receive.h"
#include "core/xrc.h"
#include "drivers/shm/direct.h"
#include "drivers/shm/qp.h"
#include "drivers/shm/xrc.h"

#define PSN_MASK 0xffffffU

static const struct shm_verdict accepted;

static struct shm_verdict refusal(enum shm_refusal why, unsigned int detail)
{
	return (struct shm_verdict){ (uint8_t)why, (uint8_t)detail };
}

/* For a sync, and for a request that comes out of turn. */
VB_COLD static struct shm_verdict check_connection(struct shm_link *link, struct shm_qp *qp,
						   const struct shm_frame *frame)
{
	bool xrc = frame->kind == SHM_SYNC && frame->sync.xrc;

	if (!qp)
		return xrc ? shm_target_unknown(frame) : refusal(SHM_NO_SUCH_QP, 0);
	const struct vb_qp *core = &qp->core;

	if (core->cut_off)
		return refusal(SHM_CUT_OFF, 0);
	if (core->state < IBV_QPS_RTR || core->state == IBV_QPS_ERR)
		return refusal(SHM_WRONG_STATE, core->state);
	if (core->attr.dest_qp_num != frame->from_qpn || core->ibv.qp_type == IBV_QPT_UD ||
	    core->ibv.qp_type == IBV_QPT_XRC_SEND ||
	    (frame->kind == SHM_SYNC && xrc != (core->ibv.qp_type == IBV_QPT_XRC_RECV)) ||
	    shm_node_of(frame->from_qpn) != link->peer_node ||
	    (core->ibv.qp_type == IBV_QPT_UC) != !!(frame->flags & SHM_UNRELIABLE))
		return refusal(SHM_WRONG_PEER, 0);
	if (!qp->link)
		shm_qp_join(qp, link);
	return accepted;
}

VB_COLD static struct shm_verdict synchronise(struct shm_qp *qp, const struct shm_frame *frame)
{
	const struct vb_qp *core = &qp->core;
	const struct shm_sync *sync = &frame->sync;

	qp->rx.synced = false;
	if (sync->to_lid != core->device->port.lid || sync->from_lid != core->attr.ah_attr.dlid)
		return refusal(SHM_WRONG_LID, 0);
	if (((frame->psn ^ qp->rx.psn) & PSN_MASK) && !(sync->xrc && sync->resumes))
		return refusal(SHM_WRONG_PSN, 0);
	if (sync->mtu != core->attr.path_mtu)
		vb_hook(mismatched, &qp->core,
			"its path_mtu differs from its peer's, so a message above the smaller will fail");
	qp->rx.synced = true;
	qp->rx.psn = frame->psn;
	qp->rx.offset = 0;
	qp->rx.longest = sync->mtu == core->attr.path_mtu
				 ? UINT32_MAX
				 : vb_mtu_bytes(MIN(sync->mtu, core->attr.path_mtu));
	return accepted;
}

VB_INLINE struct vb_access target_of(const struct shm_frame *frame, unsigned int right)
{
	return (struct vb_access){ frame->address, frame->length, frame->key, right };
}

VB_INLINE void complete(struct shm_qp *qp, const struct shm_frame *frame, enum ibv_wc_opcode opcode)
{
	bool immediate = frame->kind != SHM_SEND;
	unsigned int flag = frame->kind == SHM_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;

	vb_receive_complete(&qp->core,
			    (struct ibv_wc){ .opcode = opcode,
					     .byte_len = frame->length,
					     .imm_data = immediate ? frame->immediate : 0,
					     .wc_flags = immediate ? flag : 0,
					     .src_qp = frame->from_qpn,
					     .slid = qp->core.attr.ah_attr.dlid },
			    frame->flags & SHM_SOLICITED);
}

/* Part of a message. */
struct piece {
	const char *bytes;
	uint32_t offset, size;
	bool last;
};

VB_INLINE enum vb_fault take_send(struct shm_qp *qp, const struct shm_frame *frame,
				  struct piece piece)
{
	if (vb_unlikely(!vb_receive_claim(&qp->core)))
		return VB_FAULT_NO_RECEIVE;
	enum vb_fault fault = vb_receive_fits(&qp->core, frame->length);

	if (vb_likely(!fault))
		fault = vb_receive_place(&qp->core, piece.offset, piece.bytes, piece.size);
	if (frame->kind == SHM_SEND_WITH_INV && !fault && piece.last)
		fault = vb_responder_invalidate(&qp->core, frame->immediate);
	if (vb_likely(!fault) && piece.last)
		complete(qp, frame, IBV_WC_RECV);
	return fault;
}

VB_INLINE enum vb_fault take_write(struct shm_qp *qp, const struct shm_frame *frame,
				   struct piece piece)
{
	bool immediate = frame->kind == SHM_WRITE_WITH_IMM;
	enum vb_fault fault = immediate ? vb_receive_claim_for_write(&qp->core) : VB_NO_FAULT;

	if (vb_likely(!fault))
		fault = vb_responder_write(&qp->core, target_of(frame, IBV_ACCESS_REMOTE_WRITE),
					   piece.offset, piece.bytes, piece.size);
	if (vb_unlikely(fault) || !piece.last)
		return fault;
	vb_qp_count_arrival(&qp->core, frame->length, true);
	if (immediate)
		complete(qp, frame, IBV_WC_RECV_RDMA_WITH_IMM);
	else
		qp->link->writes_heard++;
	/* The program is spinning for this, perhaps on the core that the engine has taken. */
	if (frame->flags & SHM_LINGERS)
		vb_program_woken();
	if (vb_unlikely(frame->flags & SHM_WANTS_GRANT) && frame->length)
		shm_direct_grant(qp, frame->key);
	return VB_NO_FAULT;
}

VB_INLINE enum vb_fault take_bytes(struct shm_qp *qp, const struct shm_frame *frame,
				   struct piece piece)
{
	enum vb_fault fault = frame->kind >= SHM_SEND ? take_send(qp, frame, piece)
						      : take_write(qp, frame, piece);

	if (vb_unlikely(fault))
		return fault;
	qp->rx.offset = piece.last ? 0 : piece.offset + piece.size;
	qp->rx.psn += piece.last;
	qp->link->requests_heard += piece.last;
	qp->link->expects_frames |= !piece.last;
	return VB_NO_FAULT;
}

static enum vb_fault take_fetch(struct shm_qp *qp, const struct shm_frame *frame)
{
	struct vb_atomic atomic = { .opcode = frame->kind,
				    .key = frame->key,
				    .address = frame->address,
				    .compare_add = frame->atomic.compare_add,
				    .swap = frame->atomic.swap };
	struct vb_reply *reply;
	enum vb_fault fault =
		frame->kind == SHM_READ
			? vb_responder_accept_read(&qp->core,
						   target_of(frame, IBV_ACCESS_REMOTE_READ), &reply)
			: vb_responder_atomic(&qp->core, &atomic, &reply);

	if (fault)
		return fault;
	reply->tag = qp->rx.psn++;
	if (!vb_list_empty(&qp->link->waiting) || !shm_replies_send(qp, 1))
		shm_qp_wait_for_room(qp, qp->link);
	return VB_NO_FAULT;
}

VB_COLD static enum vb_fault refuse_malformed(struct shm_qp *qp, const struct shm_frame *frame)
{
	if (frame->length > qp->rx.longest)
		return vb_responder_refuse(&qp->core, VB_FAULT_MALFORMED,
					   "the two QPs' path_mtu differ, so %u bytes cannot pass",
					   frame->length);
	return vb_responder_refuse(&qp->core, VB_FAULT_MALFORMED, "a frame is malformed");
}

/* Requests of one frame that need no reply. */
static enum vb_fault take_placement(struct shm_qp *qp, const struct shm_frame *frame)
{
	enum vb_fault fault;

	if (frame->kind == SHM_FLUSH)
		fault = vb_responder_flush(&qp->core, frame->key, frame->address,
					   frame->flush.length, frame->flush.placement,
					   frame->flush.level);
	else if (frame->length == sizeof(uint64_t))
		fault = vb_responder_atomic_write(&qp->core, frame->key, frame->address,
						  frame->bytes);
	else
		fault = refuse_malformed(qp, frame);
	qp->rx.psn += !fault;
	return fault;
}

static enum vb_fault take(struct shm_qp *qp, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	uint64_t end = (uint64_t)frame->offset + arrival->size;

	if (frame->kind == SHM_SELECT && qp->core.ibv.qp_type == IBV_QPT_XRC_RECV)
		return vb_xrc_select(&qp->core, frame->key);
	if (frame->offset != qp->rx.offset || frame->length > qp->rx.longest ||
	    end > frame->length || frame->kind >= SHM_SYNC ||
	    !(qp->core.opcodes & ~VB_LOCAL_OPCODES & VB_BIT(frame->kind)))
		return refuse_malformed(qp, frame);
	if (frame->kind >= SHM_FLUSH)
		return take_placement(qp, frame);
	if (frame->kind >= SHM_READ && frame->kind <= SHM_FETCH_ADD)
		return take_fetch(qp, frame);
	return take_bytes(qp, frame,
			  (struct piece){ arrival->bytes, frame->offset, arrival->size,
					  end == frame->length });
}

VB_INLINE struct shm_verdict verdict_on(struct shm_qp *qp, enum vb_fault fault)
{
	if (vb_likely(!fault))
		return accepted;
	qp->rx.synced = false;
	return fault == VB_FAULT_NO_RECEIVE ? refusal(SHM_NOT_READY, qp->core.attr.min_rnr_timer)
					    : refusal(SHM_FAULT, fault);
}

/* A message that cannot be taken whole is dropped, and nobody is told. */
static void take_unreliable(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	struct shm_qp *qp = shm_qp_addressed(link, frame);

	if (vb_unlikely(!qp || qp->core.ibv.qp_type != IBV_QPT_UC)) {
		qp = shm_qp_find(frame->to_qpn);
		if (check_connection(link, qp, frame).refusal)
			return;
	}
	qp->rx.longest = UINT32_MAX;
	if (!frame->offset)
		qp->rx.offset = 0;
	if (frame->kind < SHM_SYNC && vb_responder_admits(&qp->core) && take(qp, arrival))
		qp->rx.offset = 0;
}

struct shm_verdict shm_request_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;

	if (vb_unlikely(frame->flags & SHM_UNRELIABLE)) {
		take_unreliable(link, arrival);
		return accepted;
	}
	struct shm_qp *qp = shm_qp_addressed(link, frame);

	if (vb_unlikely(!qp || !qp->rx.synced || frame->kind == SHM_SYNC)) {
		qp = shm_qp_find(frame->to_qpn);
		struct shm_verdict verdict = check_connection(link, qp, frame);

		if (verdict.refusal)
			return verdict;
		return frame->kind == SHM_SYNC ? synchronise(qp, frame)
					       : refusal(SHM_OUT_OF_SYNC, 0);
	}
	vb_responder_admits(&qp->core);
	/* Were it to fail, the replies to earlier requests would be lost with it. */
	if (vb_unlikely(vb_responder_next_reply(&qp->core)) && frame->kind != SHM_READ) {
		qp->rx.synced = false;
		return refusal(SHM_BUSY, 0);
	}
	return verdict_on(qp, take(qp, arrival));
}

/* In a stream, most frames differ from the one before only in their bytes and where those go. */
VB_INLINE enum vb_fault take_like(struct shm_qp *qp, enum shm_kind kind, uint32_t end)
{
	struct shm_link *link = qp->link;
	const uint32_t ours = qp->core.ibv.qp_num, theirs = qp->core.attr.dest_qp_num;
	const volatile struct shm_frame *next;
	enum vb_fault fault = VB_NO_FAULT;

	while (!fault && link->consumed + 1 != end && qp->rx.synced &&
	       (next = shm_link_peek(link, 1))) {
		const struct shm_frame frame = { .kind = kind,
						 .flags = next->flags,
						 .from_qpn = theirs,
						 .length = next->length,
						 .key = next->key,
						 .address = next->address };

		if (next->kind != kind || !shm_only_streams(&frame) || next->to_qpn != ours ||
		    next->from_qpn != theirs || frame.length > SHM_INLINE_SIZE)
			break;
		shm_link_follow_stream(link);
		fault = take_bytes(
			qp, &frame,
			(struct piece){ (const char *)next->bytes, 0, frame.length, true });
	}
	return fault;
}

VB_OUT_OF_LINE static enum vb_fault take_stream(struct shm_qp *qp, uint8_t kind, uint32_t end)
{
	if (kind == SHM_SEND)
		return take_like(qp, SHM_SEND, end);
	return kind == SHM_WRITE ? take_like(qp, SHM_WRITE, end) : VB_NO_FAULT;
}

bool shm_small_request_arrives(struct shm_link *link, const struct shm_frame *frame, uint32_t end,
			       struct shm_verdict *verdict)
{
	if (frame->kind > SHM_SEND_WITH_IMM || frame->length > SHM_INLINE_SIZE ||
	    (frame->flags & SHM_UNRELIABLE))
		return false;
	struct shm_qp *qp = shm_qp_addressed(link, frame);

	if (vb_unlikely(!qp || !qp->rx.synced || qp->rx.offset ||
			vb_responder_next_reply(&qp->core)))
		return false;
	vb_responder_admits(&qp->core);
	enum vb_fault fault =
		take_bytes(qp, frame, (struct piece){ frame->bytes, 0, frame->length, true });

	if (!fault && shm_only_streams(frame))
		fault = take_stream(qp, frame->kind, end);
	*verdict = verdict_on(qp, fault);
	return true;
}

/* Returns false if it stopped for want of room, or of `frames`. */
bool shm_replies_send(struct shm_qp *qp, uint32_t frames)
{
	struct vb_reply *reply;

	while ((reply = vb_responder_next_reply(&qp->core))) {
		uint32_t length = (uint32_t)reply->source.length;
		struct shm_room room = shm_link_reserve(qp->link, length, reply->sent);

		if (!room.frame || !frames--)
			return false;
		if (reply->atomic)
			memcpy(room.bytes, &reply->original, sizeof(reply->original));
		else if (vb_responder_read(&qp->core, reply->source, reply->sent, room.bytes,
					   room.size))
			break;
		shm_qp_address(qp, room.frame, SHM_REPLY);
		room.frame->psn = reply->tag;
		room.frame->length = length;
		room.frame->offset = reply->sent;
		shm_link_publish(qp->link, room);
		reply->sent += room.size;
		qp->core.replies_done += reply->sent == length;
	}
	return true;
}

void shm_replies_abort(struct shm_qp *qp)
{
	const struct vb_reply *owed = vb_responder_next_reply(&qp->core);

	if (!owed)
		return;
	struct shm_frame frame = { .psn = owed->tag, .key = qp->core.fault };

	shm_qp_address(qp, &frame, SHM_ABORT);
	shm_link_send_control(qp->link, frame, NULL);
}
