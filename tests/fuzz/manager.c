#include "manager.h"

#include <arpa/inet.h>
#include <poll.h>

#define PORT 7471
#define IDS 6
#define LISTENERS 2
#define REMEMBERED 4
#define PEER_QPN 0x4321

static struct {
	const char *peer;
	struct rdma_event_channel *channel;
	struct rdma_cm_id *ids[IDS];
	struct vb_ib_message heard[REMEMBERED];
	unsigned int heard_count;
	uint32_t qpn; /* the host's latest */
} manager;

static uint32_t first_peer_id;

struct sockaddr *manager_address(const char *address, uint16_t port)
{
	static union vb_address result;

	result.v4 = (struct sockaddr_in){ .sin_family = AF_INET,
					  .sin_port = htons(port),
					  .sin_addr.s_addr = inet_addr(address) };
	return &result.any;
}

bool manager_event(struct rdma_event_channel *channel, struct rdma_cm_event *event)
{
	struct rdma_cm_event *next;

	if (poll(&(struct pollfd){ channel->fd, POLLIN, 0 }, 1, 0) != 1)
		return false;
	check(!rdma_get_cm_event(channel, &next));
	*event = *next;
	touch(next->param.conn.private_data, next->param.conn.private_data_len);
	check(!rdma_ack_cm_event(next));
	goals_reached |= event->event == RDMA_CM_EVENT_ESTABLISHED ? GOAL_ACCEPTED : 0;
	goals_reached |= event->event == RDMA_CM_EVENT_REJECTED ? GOAL_REFUSED : 0;
	return true;
}

void manager_open(const char *peer)
{
	manager = (typeof(manager)){ .peer = peer, .channel = rdma_create_event_channel() };
	/* The host may remember the last input's. */
	first_peer_id += 8;
	for (int i = 0; i < LISTENERS; i++) {
		check(!rdma_create_id(manager.channel, &manager.ids[i], NULL,
				      i ? RDMA_PS_UDP : RDMA_PS_TCP));
		check(!rdma_bind_addr(manager.ids[i], manager_address("127.0.0.1", PORT)));
		check(!rdma_listen(manager.ids[i], 2));
	}
}

static void destroy(struct rdma_cm_id **id)
{
	if (*id && (*id)->qp) {
		host_pump(); /* for its events */
		rdma_destroy_qp(*id);
	}
	check(!*id || !rdma_destroy_id(*id));
	*id = NULL;
}

void manager_close(void)
{
	for (int i = 0; i < IDS; i++)
		destroy(&manager.ids[i]);
	rdma_destroy_event_channel(manager.channel);
}

static struct rdma_cm_id **take_place(struct input *in)
{
	return &manager.ids[LISTENERS + take_below(in, IDS - LISTENERS)];
}

static struct rdma_conn_param *prepare(struct input *in, struct rdma_cm_id *id)
{
	static struct rdma_conn_param param = { .private_data = "hello",
						.private_data_len = 5,
						.responder_resources = 1,
						.initiator_depth = 1,
						.qp_num = PEER_QPN };
	struct ibv_qp_init_attr init = { .send_cq = host.cq,
					 .recv_cq = host.cq,
					 .cap = { 1, 1, 1, 1, 0 },
					 .qp_type = id->qp_type };

	if (!take_chance(in, 8))
		check(!rdma_create_qp(id, host.pd, &init));
	return &param;
}

static void call(struct input *in, struct rdma_cm_id **id)
{
	destroy(id);
	check(!rdma_create_id(manager.channel, id, NULL,
			      take_chance(in, 4) ? RDMA_PS_UDP : RDMA_PS_TCP));
	check(!rdma_resolve_addr(*id, NULL, manager_address(manager.peer, PORT), 1000));
}

void manager_act(struct input *in)
{
	struct rdma_cm_id **id = take_place(in);
	unsigned int choice = take_below(in, 8);

	if (choice == 7)
		skip_time(UINT64_C(1000000) << take_below(in, 18));
	else if (choice == 6)
		destroy(&manager.ids[take_below(in, IDS)]);
	else if (!*id)
		call(in, id);
	else if (choice == 5)
		rdma_notify(*id, IBV_EVENT_COMM_EST);
	else if (choice == 4)
		rdma_accept(*id, NULL);
	else
		rdma_disconnect(*id);
}

static void answer_request(struct input *in, struct rdma_cm_id *id)
{
	struct rdma_cm_id **place = take_place(in);
	unsigned int choice = take_below(in, 8);

	destroy(place);
	*place = id;
	if (choice < 6)
		rdma_accept(id, prepare(in, id));
	else if (choice == 6)
		rdma_reject(id, "no", 2);
}

void manager_answer(struct input *in)
{
	struct rdma_cm_event event;

	while (manager_event(manager.channel, &event)) {
		if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED)
			rdma_resolve_route(event.id, 1000);
		else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED)
			rdma_connect(event.id, prepare(in, event.id));
		else if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
			answer_request(in, event.id);
		else if (event.event == RDMA_CM_EVENT_CONNECT_RESPONSE && !take_chance(in, 4))
			rdma_establish(event.id);
	}
}

void manager_overhear(const struct vb_ib_message *message)
{
	manager.heard[manager.heard_count++ % REMEMBERED] = *message;
	if (message->kind == VB_IB_REQ || message->kind == VB_IB_REP)
		manager.qpn = message->qpn;
}

struct vb_ib_message manager_message(struct input *in)
{
	unsigned int age = take_chance(in, 4) ? take_below(in, REMEMBERED) : 0;
	const struct vb_ib_message *heard =
		&manager.heard[(manager.heard_count - 1 - age) % REMEMBERED];
	struct vb_ib_message message = {
		.kind = VB_IB_REQ + take_below(in, VB_IB_SIDR_REP - VB_IB_REQ + 1),
		.transaction = heard->transaction,
		.sender_id = heard->receiver_id ?: first_peer_id,
		.receiver_id = heard->sender_id,
		.qpn = PEER_QPN,
		.mtu = IBV_MTU_1024,
		.responder_resources = 1,
		.initiator_depth = 1,
	};

	message.cm_timeout = take_below(in, 32);
	if (message.kind == VB_IB_REQ || message.kind == VB_IB_SIDR_REQ) {
		message.sender_id = first_peer_id + take_below(in, 4);
		message.transaction = take_below(in, 2);
		message.receiver_id = 0;
		message.port_space = message.kind == VB_IB_REQ ? RDMA_PS_TCP : RDMA_PS_UDP;
		vb_address_read(&message.source, manager_address(manager.peer, PORT + 1));
		vb_address_read(&message.destination, manager_address("127.0.0.1", PORT));
	} else if (message.kind == VB_IB_DREQ) {
		message.qpn = manager.qpn;
	} else if (message.kind == VB_IB_REJ || message.kind == VB_IB_SIDR_REP) {
		message.status = take_chance(in, 2) ? take_below(in, 32) : 0;
		message.receiver_id = take_chance(in, 8) ? 0 : message.receiver_id;
	}
	damage(in, &message, offsetof(struct vb_ib_message, data));
	return message;
}
