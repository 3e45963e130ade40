/* A connected queue pair's own requests, while all goes well. */
#include "drivers/shm/qp.h"

_Static_assert((int)SHM_WRITE == IBV_WR_RDMA_WRITE && (int)SHM_SEND == IBV_WR_SEND &&
		       (int)SHM_READ == IBV_WR_RDMA_READ &&
		       (int)SHM_FETCH_ADD == IBV_WR_ATOMIC_FETCH_AND_ADD &&
		       (int)SHM_SEND_WITH_INV == IBV_WR_SEND_WITH_INV &&
		       (int)SHM_FLUSH == VB_WR_FLUSH &&
		       (int)SHM_ATOMIC_WRITE == IBV_WR_ATOMIC_WRITE,
	       "a request's kind is its opcode");
_Static_assert((int)SHM_SOLICITED == IBV_SEND_SOLICITED, "the flag is copied as it is");

static bool send_sync(struct shm_qp *qp, const struct vb_send *send)
{
	struct shm_room room = shm_link_reserve(qp->link, 0, 0);
	const struct vb_qp *core = &qp->core;

	/* Nothing is heard of what becomes of UC frames, so their responder needs no sync. */
	if (core->ibv.qp_type == IBV_QPT_UC)
		return true;
	if (!room.frame)
		return false;
	qp->tx.synced = true;
	qp->tx.srq_number = SHM_NO_SRQ;
	shm_qp_address(qp, room.frame, SHM_SYNC);
	room.frame->psn = qp->tx.psn;
	room.frame->key = shm_qp_is_xrc_sender(qp) ? send->srq_number : 0;
	room.frame->sync = (struct shm_sync){
		.from_lid = core->device->port.lid,
		.to_lid = core->attr.ah_attr.dlid,
		.mtu = (uint8_t)core->attr.path_mtu,
		.xrc = shm_qp_is_xrc_sender(qp),
		.resumes = shm_qp_is_xrc_sender(qp) && qp->tx.psn != core->attr.sq_psn,
	};
	if (core->attr.ah_attr.is_global &&
	    shm_gid_index(core->attr.ah_attr.dlid, &core->attr.ah_attr.grh.dgid) < 0)
		room.frame->sync.to_lid = 0;
	shm_link_publish(qp->link, room);
	return true;
}

VB_INLINE void describe(const struct shm_qp *qp, const struct vb_send *send,
			struct shm_frame *frame, uint8_t flags)
{
	shm_qp_address(qp, frame, send->opcode);
	frame->flags = flags | qp->tx.hints | (send->flags & SHM_SOLICITED);
	frame->length = send->length;
	frame->key = send->key;
	frame->immediate = send->immediate;
	frame->address = send->remote_address;
}

VB_INLINE void advance(struct shm_qp *qp, struct shm_link *link, struct vb_send *send)
{
	send->psn = qp->tx.psn++;
	send->mark = link->produced;
	vb_send_advance(&qp->core, send);
}

enum step {
	SENT,
	RING_FULL,
	FAILED
};

static enum step send_frame(struct shm_qp *qp, struct vb_send *send)
{
	struct shm_link *link = qp->link;
	bool fetches = vb_send_fetches(send), unreliable = qp->core.ibv.qp_type == IBV_QPT_UC;
	struct shm_room room = shm_link_reserve(link, fetches ? 0 : send->length, qp->tx.offset);

	if (!room.frame)
		return RING_FULL;
	if (fetches) {
		room.frame->atomic.compare_add = send->compare_add;
		room.frame->atomic.swap = send->swap;
		link->expects_frames = true;
		/* Whatever followed a long Read would only be refused as SHM_BUSY. */
		qp->tx.behind_reads |= send->length > SHM_CHUNK;
	} else if (send->opcode == VB_WR_FLUSH) {
		room.frame->flush.length = send->flush.length;
		room.frame->flush.placement = send->flush.placement;
		room.frame->flush.level = send->flush.level;
	} else if (!vb_send_gather(&qp->core, send, qp->tx.offset, room.bytes, room.size)) {
		return FAILED;
	}
	uint8_t stream = shm_link_stream(link);

	describe(qp, send, room.frame,
		 (unreliable ? SHM_UNRELIABLE : 0) |
			 (send->length < SHM_CHUNK / 32 && !fetches ? stream : 0));
	room.frame->offset = qp->tx.offset;
	shm_link_publish(link, room);
	if (vb_unlikely(qp->tx.probe)) {
		qp->tx.probe = SHM_PROBE_OUT;
		qp->tx.probe_end = link->produced;
	}
	qp->tx.offset += room.size;
	if (fetches || qp->tx.offset == send->length) {
		qp->tx.offset = 0;
		advance(qp, link, send);
		if (unreliable)
			vb_send_complete(&qp->core, send);
	}
	return SENT;
}

VB_INLINE bool needs_selection(const struct shm_qp *qp, const struct vb_send *send)
{
	return shm_qp_is_xrc_sender(qp) && send->srq_number != qp->tx.srq_number;
}

static enum step send_selection(struct shm_qp *qp, const struct vb_send *send)
{
	struct shm_room room = shm_link_reserve(qp->link, 0, 0);

	if (!room.frame)
		return RING_FULL;
	shm_qp_address(qp, room.frame, SHM_SELECT);
	room.frame->key = qp->tx.srq_number = send->srq_number;
	shm_link_publish(qp->link, room);
	return SENT;
}

static bool must_wait(struct shm_qp *qp, const struct vb_send *send)
{
	if (qp->tx.probe == SHM_PROBE_OUT)
		return true;
	if (shm_qp_is_xrc_sender(qp) && shm_node_of(send->srq_number) != qp->tx.srq_node) {
		shm_qp_roam(qp);
		return true;
	}
	/* Replies that are owed depend on the SRQ's PD. */
	if (needs_selection(qp, send) && qp->core.reads_sent)
		return true;
	qp->tx.behind_reads &= qp->core.reads_sent != 0;
	return qp->tx.behind_reads && send->opcode != IBV_WR_RDMA_READ;
}

/* Returns false if it stopped for want of room, or of `frames`. */
bool shm_requests_send(struct shm_qp *qp, uint32_t frames)
{
	struct shm_link *link = qp->link;
	uint32_t start = link->produced;
	enum step step = SENT;
	struct vb_send *send;

	if (vb_timer_running(&qp->timer))
		return true;
	while (step == SENT && (send = vb_send_next(&qp->core)) && !must_wait(qp, send)) {
		if (link->produced - start >= frames || (!qp->tx.synced && !send_sync(qp, send)))
			step = RING_FULL;
		else if (needs_selection(qp, send))
			step = send_selection(qp, send);
		else
			step = send_frame(qp, send);
	}
	if (link->produced != start && vb_qp_is_reliable(&qp->core))
		shm_link_track(link, qp);
	return step != RING_FULL;
}

/* The commonest case of the above, for as long as it lasts. Returns whether nothing is left. */
bool shm_requests_send_small(struct shm_qp *qp)
{
	struct shm_link *link = qp->link;
	uint32_t start = link->produced;
	struct vb_send *send;

	if (vb_unlikely(!qp->tx.synced || qp->tx.behind_reads || qp->tx.probe))
		return false;
	while ((send = vb_send_next(&qp->core)) && send->length <= SHM_INLINE_SIZE &&
	       send->opcode <= IBV_WR_SEND_WITH_IMM && !needs_selection(qp, send)) {
		struct shm_room room = shm_link_reserve(link, send->length, 0);

		if (vb_unlikely(!room.frame ||
				!vb_send_gather(&qp->core, send, 0, room.bytes, room.size)))
			break;
		describe(qp, send, room.frame, shm_link_stream(link));
		room.frame->offset = 0;
		shm_link_publish(link, room);
		advance(qp, link, send);
	}
	if (link->produced != start)
		shm_link_track(link, qp);
	return qp->core.sent == qp->core.sq.posted;
}

void shm_requests_retire(struct shm_qp *qp)
{
	const struct vb_send *oldest;

	/* A queue pair that fails meanwhile has nothing left. */
	while ((oldest = vb_send_oldest(&qp->core)) && !vb_send_fetches(oldest) &&
	       !vb_before(qp->link->receipted, oldest->mark))
		vb_send_complete(&qp->core, oldest);
	if (vb_unlikely(qp->tx.probe == SHM_PROBE_OUT) &&
	    !vb_before(qp->link->receipted, qp->tx.probe_end))
		shm_probe_taken(qp);
	if (vb_unlikely(qp->tx.roaming))
		shm_qp_roam(qp);
}

void shm_reply_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;
	struct shm_qp *qp = shm_qp_addressed(link, frame);
	struct vb_send *oldest = qp ? vb_send_oldest(&qp->core) : NULL;

	/* Otherwise it is meant for an earlier life of this queue pair. */
	if (!oldest || !vb_send_fetches(oldest) || oldest->psn != frame->psn)
		return;
	if (frame->kind == SHM_ABORT) {
		shm_requests_aborted(qp, frame->key < VB_FAULTS ? frame->key : VB_NO_FAULT);
		return;
	}
	if (frame->offset != qp->tx.fetched || frame->length != oldest->length ||
	    arrival->size > oldest->length - frame->offset) {
		vb_send_fail(&qp->core, oldest, IBV_WC_BAD_RESP_ERR, "the reply does not fit it");
		return;
	}
	if (!vb_send_scatter(&qp->core, oldest, frame->offset, arrival->bytes, arrival->size))
		return;
	qp->tx.fetched += arrival->size;
	if (qp->tx.fetched == oldest->length) {
		qp->tx.fetched = 0;
		vb_send_complete(&qp->core, oldest);
		shm_requests_retire(qp);
		if (qp->core.sent != qp->core.sq.posted)
			shm_qp_wait_for_room(qp, link);
	}
	link->expects_frames |= qp->core.reads_sent != 0;
}
