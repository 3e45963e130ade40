#include "drivers/ibta/qp.h"

#include <errno.h>

#include "core/log.h"

/* Requests wait to make a batch once this many packets are in flight, unless they are long. */
#define BUSY_PACKETS 2
#define LONGEST_BATCHED (16U << 10)

static void schedule(struct ibta_qp *qp, struct vb_list *list)
{
	vb_list_remove(&qp->job);
	vb_list_append(list, &qp->job);
}

void ibta_qp_due(struct ibta_qp *qp)
{
	if (qp->job.next != &qp->node->due)
		schedule(qp, &qp->node->due);
}

void ibta_qp_later(struct ibta_qp *qp)
{
	if (!vb_listed(&qp->job))
		schedule(qp, &qp->node->later);
	vb_traffic_defer(&qp->path.channel->traffic);
}

void ibta_finish(struct ibta_node *node, enum vb_pass pass)
{
	struct ibta_qp *qp;

	while ((qp = vb_list_first(&node->due, struct ibta_qp, job))) {
		vb_list_remove(&qp->job);
		if (ibta_service(qp) == VB_IB_UC) {
			ibta_unreliable_send(qp);
			continue;
		}
		ibta_answers_send(qp);
		/* An ack is worth more to the peer than the window of requests that may follow. */
		ibta_ack_send_or_hold(qp, pass);
		ibta_requests_send(qp);
	}
	ibta_batch_flush(node);
}

static bool worth_batching(const struct ibta_qp *qp)
{
	const struct vb_qp *core = &qp->core;
	/* One batch carries the packets of all the queue pairs that lead to a peer. */
	bool busy = qp->tx.psn - qp->tx.acked >= BUSY_PACKETS ||
		    qp->peer->charged - qp->tx.charge >= BUSY_PACKETS * ibta_cost(0);

	return busy && core->sq.posted - core->sent < IBTA_BATCH_PACKETS &&
	       vb_send_at(core, core->sq.posted - 1)->length <= LONGEST_BATCHED;
}

void ibta_qp_transmit(struct vb_qp *core)
{
	struct ibta_qp *qp = ibta_qp_of(core);

	if (ibta_service(qp) == VB_IB_UD) {
		ibta_datagrams_send(qp);
	} else if (ibta_service(qp) == VB_IB_UC) {
		ibta_unreliable_send(qp);
	} else if (worth_batching(qp)) {
		ibta_qp_later(qp);
		return;
	} else {
		ibta_requests_send(qp);
		ibta_ack_join_request(qp);
	}
	ibta_finish(qp->node, VB_PASS_PATIENT);
}

static void leave_peer(struct ibta_qp *qp)
{
	vb_list_remove(&qp->turn);
	if (qp->peer)
		ibta_requests_refund(qp, qp->tx.charge);
}

static int connect_to(struct ibta_qp *qp, const struct ibv_ah_attr *address, uint32_t qpn,
		      enum ibv_mtu mtu)
{
	const struct vb_device *device = qp->core.device;
	struct ibta_path path = ibta_path_to(device, address);
	struct vb_reach reach;
	int error = ibta_path_measure(&path, &reach);

	if (error)
		return error;
	enum ibv_mtu most = ibta_mtu_within(reach.largest_frame);

	if (mtu > most) {
		vb_log_error("%s: QP %#x: a path MTU of %u cannot work: the interface or route to "
			     "the peer allows %u at most",
			     device->ibv.name, qp->core.ibv.qp_num, vb_mtu_bytes(mtu),
			     most ? vb_mtu_bytes(most) : 0);
		return -EINVAL;
	}
	struct ibta_peer *peer = ibta_peer_get(&path, qpn, reach.window);

	if (!peer)
		return -ENOMEM;
	if (qp->node->driver->write_receipt && vb_qp_is_reliable(&qp->core))
		qp->node->driver->watch(&path.route.destination, peer->block);
	leave_peer(qp);
	ibta_peer_put(qp->peer);
	qp->peer = peer;
	qp->path = path;
	qp->mtu = vb_mtu_bytes(mtu);
	qp->read_span =
		IBTA_SHORT_SPAN * MAX(peer->window / 2 / ibta_cost(qp->mtu) / IBTA_SHORT_SPAN, 1);
	return 0;
}

int ibta_qp_prepare(struct vb_qp *core, const struct ibv_qp_attr *attr, int mask)
{
	const struct ibv_qp_attr *peer = mask & IBV_QP_DEST_QPN ? attr : &core->attr;
	struct ibta_qp *qp = ibta_qp_of(core);

	if (mask & IBV_QP_AV)
		return connect_to(qp, &attr->ah_attr, peer->dest_qp_num, peer->path_mtu);
	/* A datagram may come to any of the port's addresses. */
	if (ibta_service(qp) == VB_IB_UD && (mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RTR)
		return ibta_channels_expect_datagrams(core->device);
	return 0;
}

/* This may run in the middle of the queue pair's own work, or of another's. */
static void stop(struct ibta_qp *qp)
{
	/* The requests before the faulty one were sound, and are answered. */
	if (qp->core.fault && qp->core.state == IBV_QPS_ERR)
		ibta_answers_send(qp);
	if (qp->core.state == IBV_QPS_RESET)
		ibta_ack_last(qp);
	ibta_ack_send(qp);
	ibta_batch_flush(qp->node);
	qp->rx.unsent = 0;
	qp->rx.owes = false;
	leave_peer(qp);
	vb_list_remove(&qp->job);
	vb_timer_stop(&qp->talk.timer);
	ibta_retry_reset(qp, 0);
}

void ibta_qp_moved(struct vb_qp *core, enum ibv_qp_state from)
{
	struct ibta_qp *qp = ibta_qp_of(core);

	if (core->state == IBV_QPS_ERR || core->state == IBV_QPS_RESET)
		stop(qp);
	if (core->state == IBV_QPS_RESET) {
		qp->reused |= qp->peer != NULL;
		ibta_peer_put(qp->peer);
		qp->rx = (struct ibta_responder){ 0 };
		qp->talk = (struct ibta_conversation){ 0 };
		qp->peer = NULL;
	} else if (core->state == IBV_QPS_RTR) {
		qp->rx.psn = core->attr.rq_psn;
	} else if (core->state == IBV_QPS_RTS && from == IBV_QPS_RTR) {
		ibta_retry_reset(qp, core->attr.sq_psn);
	} else if (core->state == IBV_QPS_SQE) {
		qp->tx.index = 0;
	}
}
