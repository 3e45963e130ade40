/* The host's requests. Each has a slot of ZONE_LOCAL, which may change only until it completes. */
#include "host.h"

#define SLOTS 16
#define SLOT_SIZE 1536
#define FIRST_PIECE 100
#define GAP 20
#define SLOT_ROOM (SLOT_SIZE - 2 * GAP)

static struct request {
	uint64_t id;	/* zero while the slot is free */
	uint64_t *last; /* the id that its queue last completed; NULL for a shared one */
	uint32_t length;
	enum goal goal;
	struct ibv_sge pieces[2];
} requests[SLOTS];

static uint64_t serial;

static struct request *begin(uint32_t length, uint64_t *last, enum goal goal)
{
	struct aim zone = arena_zone(ZONE_LOCAL);
	uint32_t first = MIN(length, FIRST_PIECE);

	for (size_t slot = 0; slot < SLOTS; slot++) {
		uint64_t start = zone.address + slot * SLOT_SIZE;

		if (requests[slot].id)
			continue;
		requests[slot] = (struct request){
			++serial * SLOTS + slot,
			last,
			length,
			goal,
			{ { start, first, zone.key },
			  { start + FIRST_PIECE + GAP, length - first, zone.key } },
		};
		return &requests[slot];
	}
	return NULL;
}

static void lend(const struct request *request)
{
	for (size_t i = 0; i < vb_count_of(request->pieces); i++)
		arena_lend(request->pieces[i].addr, request->pieces[i].length);
}

static void end(struct request *request)
{
	for (size_t i = 0; i < vb_count_of(request->pieces); i++)
		arena_reclaim(request->pieces[i].addr);
	request->id = 0;
}

void work_post_receive(struct input *in, struct host_qp *qp)
{
	struct ibv_srq *srq = qp->qp->qp_type == IBV_QPT_XRC_RECV ? host.xrc_srq : qp->qp->srq;
	uint32_t length = take_chance(in, 8) ? take_below(in, SLOT_ROOM) : SLOT_ROOM;
	struct request *request = begin(length, srq ? NULL : &qp->last_receive, GOAL_RECEIVED);

	if (!request)
		return;
	struct ibv_recv_wr *bad, wr = { request->id, NULL, request->pieces, 2 };

	lend(request);
	if (srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp->qp, &wr, &bad))
		end(request);
}

static void use_zone(struct ibv_send_wr *wr, struct ibv_sge *sge, enum zone zone, uint32_t length)
{
	struct aim whole = arena_zone(zone);

	*sge = (struct ibv_sge){ whole.address + whole.length - length, length, whole.key };
	wr->sg_list = sge;
	wr->num_sge = 1;
}

void work_post_send(struct input *in, struct host_qp *qp)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND,
		IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_READ,
		IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_FETCH_AND_ADD,
		IBV_WR_ATOMIC_CMP_AND_SWP,
		IBV_WR_SEND_WITH_IMM,
		IBV_WR_RDMA_WRITE_WITH_IMM,
		IBV_WR_SEND_WITH_INV,
		IBV_WR_ATOMIC_WRITE,
		IBV_WR_BIND_MW,
	};
	struct ibv_send_wr *bad, wr = { .opcode = take_from(in, opcodes), .num_sge = 2 };
	bool atomic =
		wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
	bool fetches = atomic || wr.opcode == IBV_WR_RDMA_READ;
	uint32_t length = atomic || wr.opcode == IBV_WR_ATOMIC_WRITE ? 8 : take_length(in);
	struct request *request =
		begin(MIN(length, SLOT_ROOM), &qp->last_send, fetches ? GOAL_FETCHED : GOAL_SENT);
	struct ibv_sge sge;

	if (!request)
		return;
	wr.wr_id = request->id;
	wr.sg_list = request->pieces;
	wr.send_flags = take_chance(in, 16) ? IBV_SEND_FENCE : 0;
	wr.qp_type.xrc.remote_srqn = qp->peer_qpn;
	if (wr.opcode == IBV_WR_BIND_MW)
		arena_bind_window(&wr);
	else if (!fetches && take_chance(in, 64))
		use_zone(&wr, &sge, ZONE_BULK, request->length = 1U << take_below(in, 22));
	else if (fetches && (length > SLOT_ROOM || host.context->device->node_type != IBV_NODE_CA))
		use_zone(&wr, &sge, ZONE_OPEN, request->length = MIN(length, 5000));
	else if (fetches)
		lend(request);
	if (qp->qp->qp_type == IBV_QPT_UD) {
		wr.wr.ud.ah = host.ah;
		wr.wr.ud.remote_qpn = qp->peer_qpn;
	}
	if (ibv_post_send(qp->qp, &wr, &bad))
		end(request);
}

void work_poll(void)
{
	struct ibv_wc wc;
	int count;

	while ((count = ibv_poll_cq(host.cq, 1, &wc))) {
		struct request *request = &requests[wc.wr_id % SLOTS];

		check(count == 1 && wc.wr_id && request->id == wc.wr_id);
		check(wc.status <= IBV_WC_GENERAL_ERR);
		if (request->last) {
			check(*request->last < wc.wr_id);
			*request->last = wc.wr_id;
		}
		if (wc.status == IBV_WC_SUCCESS) {
			check(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM ||
			      wc.byte_len <= request->length);
			goals_reached |= request->goal;
		}
		end(request);
	}
}

void work_finish(void)
{
	for (struct request *request = requests; request < requests + SLOTS; request++) {
		check(!request->id || !request->last);
		request->id = 0;
	}
}
