/* Makes and ends links, each time of another kind. */
#include <arpa/inet.h>

#include "walk.h"

#define READS 4
#define EVERY_DEVICES_OPS                                                                          \
	(IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ |              \
	 IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |                 \
	 IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV)
#define IMMEDIATE_OPS (IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM)

void side_register_area(struct side *side)
{
	check(!side->area_region || !ibv_dereg_mr(side->area_region));
	side->area_region =
		ibv_reg_mr(world.pd, side->memory->area, AREA, FULL_ACCESS | IBV_ACCESS_MW_BIND);
	check(side->area_region);
}

void side_free_window(struct side *side)
{
	check(!side->window || !ibv_dealloc_mw(side->window));
	side->window = NULL;
	side->window_length = 0;
}

void link_init(struct link *link, unsigned int index)
{
	pthread_mutex_init(&link->lock, NULL);
	link->dice = dice_for(index);
	for_each_side(side, link) {
		side->link = link;
		side->other = &link->sides[side == link->sides];
		side->memory = (struct memory *)pages(sizeof(*side->memory));
		side->region = ibv_reg_mr(world.pd, side->memory, offsetof(struct memory, area),
					  FULL_ACCESS);
		check(side->region);
		side_register_area(side);
	}
}

void link_free(struct link *link)
{
	for_each_side(side, link)
		check(!ibv_dereg_mr(side->region) && !ibv_dereg_mr(side->area_region));
}

static uint64_t extended_ops(enum ibv_qp_type type)
{
	if (type == IBV_QPT_RC)
		return EVERY_DEVICES_OPS | (has(IMMEDIATES) ? IMMEDIATE_OPS : 0);
	return type == IBV_QPT_UC ? IMMEDIATE_OPS : IBV_QP_EX_WITH_SEND_WITH_IMM;
}

static void create_qp(struct side *side)
{
	struct link *link = side->link;
	struct end *end = &side->end;

	side->queue = link->channel ? &link->own_queue
				    : &world.queues[roll(&link->dice, COUNT(world.queues))];
	side->extended = one_in(&link->dice, 2);
	side->shares_receives = link->type != IBV_QPT_UC && one_in(&link->dice, 3);

	struct ibv_qp_init_attr_ex init = {
		.qp_context = side,
		.send_cq = side->queue->cq,
		.recv_cq = side->queue->cq,
		.srq = side->shares_receives ? world.srq : NULL,
		.cap = { DEPTH, DEPTH, 2, 2, MAX_INLINE },
		.qp_type = link->type,
		.comp_mask = IBV_QP_INIT_ATTR_PD |
			     (side->extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = world.pd,
		.send_ops_flags = extended_ops(link->type),
	};

	check(!end->id || !rdma_create_qp_ex(end->id, &init));
	end->qp = end->id ? end->id->qp : ibv_create_qp_ex(world.context, &init);
	check(end->qp);
	end->setup = *SETUP(.type = link->type, .retry_cnt = 7, .min_rnr_timer = 1);
	end->self.qpn = end->qp->qp_num;
	queue_join(side->queue, side);
}

static void connect_by_hand(struct link *link)
{
	struct ibv_port_attr port;

	check(!ibv_query_port(world.context, PORT, &port));
	for_each_side(side, link) {
		struct card *card = &side->end.self;

		check(!ibv_query_gid(world.context, PORT, profile.gid_index, &card->gid));
		side->other->end.remote = (struct card){ port.lid, card->gid, card->qpn,
							 card->psn = roll(&link->dice, 1 << 24) };
	}
	for_each_side(side, link)
		bring_up(&side->end, IBV_QPS_RTS);
}

static struct rdma_cm_id *expect_cm_event(struct side *side, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	check(readable(side->end.cm_channel->fd, PATIENCE_MS));
	check(!rdma_get_cm_event(side->end.cm_channel, &event) && event->event == type);

	struct rdma_cm_id *id = event->id;

	check(!rdma_ack_cm_event(event));
	return id;
}

static void connect_by_cm(struct side *client, struct side *server)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	struct rdma_conn_param param = { .responder_resources = READS,
					 .initiator_depth = READS,
					 .retry_count = 7,
					 .rnr_retry_count = 7 };
	struct rdma_cm_id *listener;

	for_each_side(side, client->link) {
		side->end.cm_channel = rdma_create_event_channel();
		set_nonblocking(side->end.cm_channel->fd);
	}
	check(!rdma_create_id(server->end.cm_channel, &listener, NULL, RDMA_PS_TCP));
	check(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
	address.sin_port = rdma_get_src_port(listener);

	check(!rdma_create_id(client->end.cm_channel, &client->end.id, NULL, RDMA_PS_TCP));
	check(!rdma_resolve_addr(client->end.id, NULL, (struct sockaddr *)&address, PATIENCE_MS));
	expect_cm_event(client, RDMA_CM_EVENT_ADDR_RESOLVED);
	check(!rdma_resolve_route(client->end.id, PATIENCE_MS));
	expect_cm_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
	create_qp(client);
	check(!rdma_connect(client->end.id, &param));

	server->end.id = expect_cm_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
	create_qp(server);
	check(!rdma_accept(server->end.id, &param) && !rdma_destroy_id(listener));
	expect_cm_event(client, RDMA_CM_EVENT_ESTABLISHED);
	expect_cm_event(server, RDMA_CM_EVENT_ESTABLISHED);
	for_each_side(side, client->link)
		check(!has(RNR_RETRY) ||
		      !ibv_modify_qp(side->end.qp, &(struct ibv_qp_attr){ .min_rnr_timer = 1 },
				     IBV_QP_MIN_RNR_TIMER));
}

/* What a broken link leaves in the area is anybody's guess. */
static void start_afresh(struct link *link)
{
	for_each_side(side, link) {
		memcpy(side->area_model, side->memory->area, AREA);
		side->planned = side->posted = side->completed = side->last_signaled = 0;
		side->messages_sent = side->messages_acked = side->messages_arrived = 0;
		side->receives_posted = side->receives_completed = 0;
		side->doomed = side->failed = false;
	}
	link->breaking = false;
	world.connections++;
}

void link_connect(struct link *link)
{
	struct dice *dice = &link->dice;

	link->type = IBV_QPT_RC;
	/* These last longer, since no step breaks them. */
	if (has(UNRELIABLE | LOSSLESS) && one_in(dice, 8))
		link->type = one_in(dice, 2) ? IBV_QPT_UC : IBV_QPT_UD;
	start_afresh(link);
	if (one_in(dice, 3)) {
		link->channel = ibv_create_comp_channel(world.context);
		check(link->channel);
		queue_open(&link->own_queue, one_in(dice, 2), link->channel);
	}
	if (link->type == IBV_QPT_RC && (!has(MANUAL_CONNECT) || one_in(dice, 4))) {
		connect_by_cm(&link->sides[0], &link->sides[1]);
		return;
	}
	for_each_side(side, link)
		create_qp(side);
	connect_by_hand(link);
	for_each_side(side, link) {
		struct ibv_ah_attr path = path_to(&side->end.remote);

		side->ah = link->type == IBV_QPT_UD ? ibv_create_ah(world.pd, &path) : NULL;
	}
}

void link_drain(struct link *link)
{
	link->breaking = true;
	for_each_side(side, link)
		move_to(&side->end, IBV_QPS_ERR);
	for_each_side(side, link)
		if (side->shares_receives)
			await_event(side, IBV_EVENT_QP_LAST_WQE_REACHED);
	/* The request that this posts is flushed, and so tells of all those before it. */
	for_each_side(side, link)
		settle(side);
	for_each_side(side, link) {
		await_receives(side);
		if (link->type == IBV_QPT_RC && has(ACKS))
			check(side->messages_acked <= side->messages_arrived);
	}
}

void link_reconnect(struct link *link)
{
	for_each_side(side, link) {
		move_to(&side->end, IBV_QPS_RESET);
		side_free_window(side);
	}
	events_discard(link);
	start_afresh(link);
	connect_by_hand(link);
}

void link_destroy(struct link *link)
{
	for_each_side(side, link) {
		destroy_qp(&side->end);
		queue_leave(side);
		side_free_window(side);
		check(!side->ah || !ibv_destroy_ah(side->ah));
		side->ah = NULL;
		if (side->end.id) {
			check(!rdma_destroy_id(side->end.id));
			rdma_destroy_event_channel(side->end.cm_channel);
		}
		side->end.id = NULL;
		side->events = 0;
		forget_operations(side);
	}
	if (link->channel) {
		queue_close(&link->own_queue);
		check(!ibv_destroy_comp_channel(link->channel));
	}
	link->channel = NULL;
	link->type = 0;
}
