/* A queue pair on the fabric. qp.c ties it to a link; the other files are its roles. */
#pragma once

#include "core/send.h"
#include "drivers/shm/link.h"

#define SHM_GRANTS_KEPT 4
#define SHM_NO_SRQ UINT32_MAX

struct shm_qp {
	struct vb_qp core;
	struct shm_link *link; /* to a connected queue pair's peer, once found */
	struct vb_list member, waiter;
	struct vb_timer timer; /* while it runs, a connected queue pair sends no request */

	/* A PSN counts messages here. Only whether both sides agree on it matters. */
	struct shm_requester {
		bool synced;
		bool behind_reads;
		bool roaming; /* its next request is for an XRC SRQ in another process */
		uint32_t srq_number,
			srq_node; /* that it has selected, and has found its link for */
		uint8_t hints;	  /* shm_flags for the writes that are being posted */
		uint32_t psn;
		uint32_t offset;  /* sent of the request at `sent` */
		uint32_t fetched; /* of the oldest request's reply */
		uint32_t troubled_psn;
		unsigned int retries, rnr_retries, askings;
		/* After many refusals, one frame must be taken before the rest is sent again. */
		enum {
			SHM_NO_PROBE,
			SHM_PROBE_DUE,
			SHM_PROBE_OUT,
		} probe;
		uint32_t probe_end;
		struct shm_verdict trouble;
		int link_error;
		uint32_t stalled_on; /* the node whose ring a datagram waits for */
	} tx;

	struct shm_responder {
		bool synced;
		uint32_t psn;
		uint32_t offset;
		bool granted;
		uint32_t longest; /* a message that path MTUs that differ still let through */
	} rx;

	struct shm_kept_grant {
		uint32_t key, srq_number;
		uint64_t iova;
		struct shm_grant grant;
	} grants[SHM_GRANTS_KEPT];

	struct shm_target {
		uint8_t *interest; /* at home: of each node, once any has asked */
		bool home_lives;   /* for a replica */
		uint32_t told_by;  /* the node whose news is being applied */
	} target;
};

static inline struct shm_qp *shm_qp_of(struct vb_qp *qp)
{
	return vb_container_of(qp, struct shm_qp, core);
}

VB_INLINE bool shm_qp_is_xrc_sender(const struct shm_qp *qp)
{
	return vb_unlikely(qp->core.ibv.qp_type == IBV_QPT_XRC_SEND);
}

VB_OUT_OF_LINE struct shm_qp *shm_replica_find(uint32_t number);

VB_INLINE struct shm_qp *shm_qp_find(uint32_t qpn)
{
	return vb_likely(shm_node_of(qpn) == shm_node->number) ? shm_node->qps[qpn % SHM_QPS]
							       : shm_replica_find(qpn);
}

/* The connected queue pair that a frame is for, if it comes from that queue pair's peer. */
VB_INLINE struct shm_qp *shm_qp_addressed(const struct shm_link *link,
					  const struct shm_frame *frame)
{
	struct shm_qp *qp = shm_qp_find(frame->to_qpn);

	return qp && qp->link == link && qp->core.attr.dest_qp_num == frame->from_qpn ? qp : NULL;
}

VB_INLINE void shm_qp_address(const struct shm_qp *qp, struct shm_frame *frame, enum shm_kind kind)
{
	frame->kind = (uint8_t)kind;
	frame->flags = 0;
	frame->to_qpn = qp->core.attr.dest_qp_num;
	frame->from_qpn = qp->core.ibv.qp_num;
}

static inline void shm_qp_wait_for_room(struct shm_qp *qp, struct shm_link *link)
{
	if (!vb_listed(&qp->waiter))
		vb_list_append(&link->waiting, &qp->waiter);
}

/* qp.c */
void shm_qp_moved(struct vb_qp *core, enum ibv_qp_state from);
void shm_qp_transmit(struct vb_qp *core);
void shm_transmit_by_ring(struct shm_qp *qp);
void shm_qp_join(struct shm_qp *qp, struct shm_link *link);
/* Moves an XRC sender to the link for its next request, as soon as it has none in flight. */
VB_COLD void shm_qp_roam(struct shm_qp *qp);
/* Its peer's process is gone. */
void shm_qp_orphan(struct shm_qp *qp);
void shm_qp_cut_off(struct vb_qp *core);
/* Sends up to `frames`, and joins the link's waiting list if it has more. */
void shm_qp_pump(struct shm_qp *qp, uint32_t frames);

/* requester.c */
bool shm_requests_send(struct shm_qp *qp, uint32_t frames);
bool shm_requests_send_small(struct shm_qp *qp);
void shm_requests_retire(struct shm_qp *qp);
void shm_reply_arrives(struct shm_link *link, const struct shm_arrival *arrival);

/* retry.c */
VB_COLD void shm_requests_refused(struct shm_qp *qp, struct shm_verdict verdict);
VB_COLD void shm_probe_taken(struct shm_qp *qp);
VB_COLD void shm_requests_aborted(struct shm_qp *qp, enum vb_fault fault);
VB_COLD void shm_requests_unreachable(struct shm_qp *qp, int error);

/* responder.c */
struct shm_verdict shm_request_arrives(struct shm_link *link, const struct shm_arrival *arrival);
/*
 * Returns false, having done nothing, unless this is the commonest case of the above. It may move
 * the link on through like frames, short of `end`; the verdict is then on the last of them.
 */
bool shm_small_request_arrives(struct shm_link *link, const struct shm_frame *frame, uint32_t end,
			       struct shm_verdict *verdict);
bool shm_replies_send(struct shm_qp *qp, uint32_t frames);
void shm_replies_abort(struct shm_qp *qp);

/* datagram.c */
void shm_datagrams_send(struct shm_qp *qp, uint32_t frames, bool may_look);
void shm_datagrams_retry(struct shm_qp *qp);
/* It may move the link on through like frames, short of `end`. */
void shm_datagram_arrives(struct shm_link *link, const struct shm_arrival *arrival, uint32_t end);
void shm_multicast_arrives(struct shm_link *link, const struct shm_arrival *arrival);

/* multicast.c */
int shm_multicast_enrol(void);
int shm_groups_prepare(struct vb_device *device);
int shm_group_join(struct vb_device *device, struct vb_group *group);
void shm_group_leave(struct vb_device *device, struct vb_group *group);
bool shm_link_hears(const struct shm_link *link, uint16_t lid);
