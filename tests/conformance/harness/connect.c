/* Connects two ends, by hand where the device allows it and otherwise through rdma_cm. */
#include "cm.h"

#define READS_IN_FLIGHT 4

struct ibv_ah_attr path_to(const struct card *card)
{
	return (struct ibv_ah_attr){
		.dlid = card->lid,
		.port_num = PORT,
		.is_global = !has(LIDS),
		.grh = { .dgid = card->gid, .sgid_index = profile.gid_index, .hop_limit = 64 },
	};
}

static int required_mask(enum ibv_qp_type type, enum ibv_qp_state to)
{
	const int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	const int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int requester =
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	bool datagram = type == IBV_QPT_UD, reliable = !datagram && type != IBV_QPT_UC;

	if (to == IBV_QPS_INIT)
		return IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		       (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	if (to == IBV_QPS_RTR)
		return (datagram ? 0 : path) | (reliable ? responder : 0);
	return IBV_QP_SQ_PSN | (reliable ? requester : 0);
}

int step_attr(const struct end *end, enum ibv_qp_state to, struct ibv_qp_attr *attr)
{
	*attr = (struct ibv_qp_attr){
		.qp_state = to,
		.port_num = PORT,
		.qkey = QKEY,
		.qp_access_flags = end->setup.qp_access,
		.ah_attr = path_to(&end->remote),
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = end->remote.qpn,
		.rq_psn = end->remote.psn,
		.sq_psn = end->self.psn,
		.max_dest_rd_atomic = READS_IN_FLIGHT,
		.max_rd_atomic = READS_IN_FLIGHT,
		.min_rnr_timer = end->setup.min_rnr_timer,
		.timeout = end->setup.timeout,
		.retry_cnt = end->setup.retry_cnt,
		.rnr_retry = end->setup.rnr_retry,
	};
	return IBV_QP_STATE | required_mask(end->setup.type, to);
}

void bring_up(struct end *end, enum ibv_qp_state to)
{
	for (enum ibv_qp_state step = qp_state(end) + 1; step <= to; step++) {
		struct ibv_qp_attr attr;
		int mask = step_attr(end, step, &attr);

		assert_ok(ibv_modify_qp(end->qp, &attr, mask));
	}
}

void move_to(struct end *end, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	assert_ok(ibv_modify_qp(end->qp, &attr, IBV_QP_STATE));
}

static struct rdma_cm_id *cm_await(struct end *end, enum rdma_cm_event_type type)
{
	struct rdma_cm_event seen = next_event(end->cm_channel).event;

	assert_string_equal(rdma_event_str(seen.event), rdma_event_str(type));
	return seen.id;
}

static struct end *cm_end(const struct setup *setup)
{
	struct end *end = end_new(setup);

	end->cm_channel = rdma_create_event_channel();
	assert_non_null(end->cm_channel);
	assert_ok(rdma_create_id(end->cm_channel, &end->id, NULL, RDMA_PS_TCP));
	return end;
}

static struct rdma_conn_param cm_param(struct end *end)
{
	assert_ok(rdma_set_option(end->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
				  &end->setup.timeout, sizeof(end->setup.timeout)));
	return (struct rdma_conn_param){ .responder_resources = READS_IN_FLIGHT,
					 .initiator_depth = READS_IN_FLIGHT,
					 .retry_count = end->setup.retry_cnt,
					 .rnr_retry_count = end->setup.rnr_retry };
}

static in_port_t cm_listen(struct end *end)
{
	assert_ok(try_bind(end->id, NULL, 0));
	assert_ok(rdma_listen(end->id, 1));
	return rdma_get_src_port(end->id);
}

static void cm_connect(struct end *end, in_port_t port)
{
	assert_ok(try_resolve(end->id, NULL, port));
	cm_await(end, RDMA_CM_EVENT_ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(end->id, DEADLINE_MS));
	cm_await(end, RDMA_CM_EVENT_ROUTE_RESOLVED);
	end_populate(end, end->id->verbs);

	struct rdma_conn_param param = cm_param(end);

	assert_ok(rdma_connect(end->id, &param));
}

static void cm_accept(struct end *end)
{
	struct rdma_cm_id *listener = end->id;

	end->id = cm_await(end, RDMA_CM_EVENT_CONNECT_REQUEST);
	assert_ok(rdma_destroy_id(listener));
	end_populate(end, end->id->verbs);

	struct rdma_conn_param param = cm_param(end);

	assert_ok(rdma_accept(end->id, &param));
}

static struct pair introduce(struct end *a, struct end *b)
{
	a->remote = b->self;
	b->remote = a->self;
	return (struct pair){ a, b };
}

struct pair pair_unconnected(const struct setup *setup)
{
	require(MANUAL_CONNECT);

	struct end *a = end_open(setup);

	return introduce(a, end_open(setup));
}

struct pair pair_open_each(const struct setup *setup_a, const struct setup *setup_b)
{
	bool manual = has(MANUAL_CONNECT) || setup_a->type != IBV_QPT_RC;
	struct end *a = manual ? end_open(setup_a) : cm_end(setup_a);
	struct end *b = manual ? end_open(setup_b) : cm_end(setup_b);

	if (manual) {
		introduce(a, b);
		bring_up(a, IBV_QPS_RTS);
		bring_up(b, IBV_QPS_RTS);
	} else {
		cm_connect(a, cm_listen(b));
		cm_accept(b);
		cm_await(a, RDMA_CM_EVENT_ESTABLISHED);
		cm_await(b, RDMA_CM_EVENT_ESTABLISHED);
	}
	return introduce(a, b);
}

struct pair pair_open(const struct setup *setup)
{
	return pair_open_each(setup, setup);
}

static struct end *cm_end_connected(struct peer *peer, const struct setup *setup)
{
	struct end *end = cm_end(setup);
	in_port_t port;

	if (peer->pid) {
		hear(peer, &port, sizeof(port));
		cm_connect(end, port);
	} else {
		port = cm_listen(end);
		tell(peer, &port, sizeof(port));
		cm_accept(end);
	}
	cm_await(end, RDMA_CM_EVENT_ESTABLISHED);
	return end;
}

struct end *end_connect(struct peer *peer, const struct setup *setup)
{
	struct end *end = has(MANUAL_CONNECT) ? end_open(setup) : cm_end_connected(peer, setup);

	end->peer = peer;
	tell(peer, &end->self, sizeof(end->self));
	hear(peer, &end->remote, sizeof(end->remote));
	bring_up(end, IBV_QPS_RTS);
	meet(peer);
	return end;
}
