/* What the peer's messages do to an InfiniBand connection. */
#include "cm/ib_connection.h"
#include "os/clock.h"
#include "util/number.h"

/*
 * Linux answers a request to disconnect when the program disconnects too, and else leaves the peer
 * to time out after a minute. We give the program this long.
 */
#define DISCONNECT_GRACE (200 * VB_MILLISECOND)
#define RETRY_BITS 7

/* Answers without a connection, or without disturbing the message that one may have to repeat. */
static void answer(const struct vb_ib_path *path, const struct vb_ib_message *message,
		   struct vb_ib_message reply)
{
	struct vb_ib_path back = *path;

	reply.transaction = message->transaction;
	reply.receiver_id = message->sender_id;
	reply.sender_id = reply.sender_id ? reply.sender_id : message->receiver_id;
	path->device->driver->cm->send(&back, &reply);
}

static void turn_away(const struct vb_ib_path *path, const struct vb_ib_message *message,
		      enum vb_ib_reason reason)
{
	struct vb_ib_message reply = {
		.kind = VB_IB_REJ,
		.status = reason,
		.subject = message->kind == VB_IB_REP ? VB_IB_ABOUT_REP : VB_IB_ABOUT_REQ,
	};

	if (message->kind == VB_IB_SIDR_REQ)
		reply = (struct vb_ib_message){
			.kind = VB_IB_SIDR_REP,
			.status = reason == VB_IB_NO_LISTENER ? VB_IB_SIDR_NO_LISTENER
							      : VB_IB_SIDR_REJECTED,
			.port_space = message->port_space,
			.destination = message->destination,
		};
	answer(path, message, reply);
}

/* The peer has not had our answer: either it was lost, or the program has yet to give it. */
static void answer_again(struct vb_ib_connection *connection, const struct vb_ib_message *message)
{
	bool is_reply = message->kind == VB_IB_REP;
	enum vb_ib_kind said = connection->last.kind;

	if (said == VB_IB_REJ || said == VB_IB_SIDR_REP ||
	    said == (is_reply ? VB_IB_RTU : VB_IB_REP))
		vb_ib_send(connection);
	else if (message->kind != VB_IB_SIDR_REQ &&
		 connection->state == (is_reply ? VB_IB_REP_RECEIVED : VB_IB_REQ_RECEIVED))
		answer(&connection->path, message,
		       (struct vb_ib_message){
			       .kind = VB_IB_MRA,
			       .sender_id = connection->number,
			       .subject = is_reply ? VB_IB_ABOUT_REP : VB_IB_ABOUT_REQ,
			       .cm_timeout = VB_IB_SERVICE_TIMEOUT,
		       });
}

/* Takes in what a request or a reply says of its sender, and returns it as the program sees it. */
static struct rdma_conn_param meet(struct vb_ib_connection *connection,
				   const struct vb_ib_message *message, uint8_t data_size)
{
	connection->peer_number = message->sender_id;
	connection->peer_qpn = message->qpn & VB_IB_24_BITS;
	connection->peer_psn = message->psn & VB_IB_24_BITS;
	connection->responder_resources = message->initiator_depth;
	connection->initiator_depth = message->responder_resources;
	connection->rnr_retry_count = message->rnr_retry_count & RETRY_BITS;
	return (struct rdma_conn_param){
		.private_data = message->data,
		.private_data_len = data_size,
		.responder_resources = connection->responder_resources,
		.initiator_depth = connection->initiator_depth,
		.flow_control = message->flow_control,
		.retry_count = message->retry_count & RETRY_BITS,
		.rnr_retry_count = connection->rnr_retry_count,
		.srq = message->srq,
		.qp_num = connection->peer_qpn,
	};
}

static bool admit(struct vb_cm_id *listener, const struct vb_ib_path *path,
		  const struct vb_ib_message *request)
{
	struct vb_ib_connection *connection = vb_ib_create(path);
	bool datagram = request->kind == VB_IB_SIDR_REQ;

	if (!connection)
		return false;
	struct rdma_conn_param param =
		meet(connection, request, datagram ? VB_IB_SIDR_REQ_DATA : VB_IB_REQ_DATA);

	connection->state = VB_IB_REQ_RECEIVED;
	connection->passive = true;
	connection->transaction = request->transaction;
	connection->retry_count = param.retry_count;
	vb_address_set_port(&connection->path.local, vb_address_port(&request->destination));
	if (vb_cm_requested(listener, path->device, &request->destination, &request->source, &param,
			    connection, &connection->id)) {
		vb_ib_destroy(connection);
		return false;
	}
	if (!datagram) {
		connection->path.mtu = request->mtu;
		connection->path.address.grh.traffic_class = request->traffic_class;
		connection->path.address.grh.flow_label = request->flow_label;
		connection->id->ack_timeout = request->ack_timeout % 32;
	}
	vb_ib_file(connection);
	vb_cm_show_path(connection->id, &connection->path);
	return true;
}

static struct vb_cm_id *find_listener(const struct vb_ib_path *path,
				      const struct vb_ib_message *request)
{
	sa_family_t family = request->destination.any.sa_family;

	if ((family != AF_INET && family != AF_INET6) || request->source.any.sa_family != family)
		return NULL;
	struct vb_cm_id *listener = vb_cm_find_listener(request->port_space, &request->destination);

	if (!listener || !vb_cm_is_bound_with(listener, path->device->driver->cm) ||
	    !vb_cm_device_suits(path->device, listener))
		return NULL;
	/* Two links can both bring a request for one address. */
	if (listener->device && listener->device->driver != path->device->driver)
		return NULL;
	return vb_cm_is_datagram(listener) == (request->kind == VB_IB_SIDR_REQ) ? listener : NULL;
}

static void on_request(const struct vb_ib_path *path, const struct vb_ib_message *request)
{
	struct vb_ib_connection *known = vb_ib_find_passive(path, request->sender_id);
	struct vb_cm_id *listener = find_listener(path, request);
	bool connected = request->kind == VB_IB_REQ;

	if (known && known->transaction == request->transaction)
		answer_again(known, request);
	else if (known && known->state < VB_IB_TIMEWAIT)
		turn_away(path, request, VB_IB_STALE);
	else if (!listener)
		turn_away(path, request, VB_IB_NO_LISTENER);
	else if (connected && !request->unreliable != (listener->rdma.qp_type == IBV_QPT_RC))
		turn_away(path, request, VB_IB_INVALID_TRANSPORT);
	else if (connected &&
		 (request->mtu < IBV_MTU_256 || request->mtu > path->device->port.max_mtu))
		turn_away(path, request, VB_IB_INVALID_MTU);
	/* With no room for it, a request is dropped only if the peer will repeat it. */
	else if (!admit(listener, path, request) && !path->device->driver->cm->lossy)
		turn_away(path, request, VB_IB_NO_RESOURCES);
}

static void on_reply(struct vb_ib_connection *connection, const struct vb_ib_message *reply)
{
	if (connection->state != VB_IB_REQ_SENT) {
		answer_again(connection, reply);
		return;
	}
	struct rdma_conn_param param = meet(connection, reply, VB_IB_REP_DATA);

	vb_ib_enter(connection, VB_IB_REP_RECEIVED);
	vb_cm_answered(connection->id, &param);
}

static void on_datagram_reply(struct vb_ib_connection *connection,
			      const struct vb_ib_message *reply)
{
	const struct rdma_conn_param param = { .private_data = reply->data,
					       .private_data_len = VB_IB_SIDR_REP_DATA };
	struct vb_cm_id *id = connection->id;

	if (reply->status == VB_IB_SIDR_NO_LISTENER) {
		vb_ib_found_no_listener(connection);
		return;
	}
	if (reply->status) {
		vb_ib_end(connection, RDMA_CM_EVENT_UNREACHABLE, reply->status, reply->data,
			  VB_IB_SIDR_REP_DATA);
		return;
	}
	struct vb_cm_event *event = vb_cm_event_make(id, RDMA_CM_EVENT_ESTABLISHED, 0, &param);

	if (event) {
		event->rdma.param.ud.ah_attr = connection->path.address;
		event->rdma.param.ud.qp_num = reply->qpn & VB_IB_24_BITS;
		event->rdma.param.ud.qkey = reply->qkey;
	}
	vb_ib_enter(connection, VB_IB_CLOSED);
	id->state = VB_CM_CONNECTED;
	vb_cm_event_post(id, event);
}

static void end_grace(struct vb_timer *timer)
{
	vb_ib_agree_to_disconnect(vb_container_of(timer, struct vb_ib_connection, timer));
}

static void on_disconnect(struct vb_ib_connection *connection, const struct vb_ib_message *request)
{
	enum vb_ib_state state = connection->state;

	if (state != VB_IB_REP_SENT && state != VB_IB_ESTABLISHED && state != VB_IB_DREQ_SENT)
		return;
	connection->transaction = request->transaction;
	if (connection->id->state == VB_CM_DISCONNECTING) {
		vb_ib_agree_to_disconnect(connection);
	} else {
		/* If the confirmation was lost, this request stands for it. */
		vb_cm_established(connection->id, NULL);
		vb_ib_enter(connection, VB_IB_DREQ_RECEIVED);
		vb_timer_start(&connection->timer, DISCONNECT_GRACE, end_grace);
	}
	vb_cm_disconnected(connection->id, 0);
}

static void dispatch(struct vb_ib_connection *connection, const struct vb_ib_message *message)
{
	switch (message->kind) {
	case VB_IB_MRA:
		connection->give_up_at =
			MAX(connection->give_up_at, vb_now() + vb_ib_duration(message->cm_timeout));
		break;
	case VB_IB_REJ:
		if (connection->state == VB_IB_REQ_SENT && message->status == VB_IB_NO_LISTENER)
			vb_ib_found_no_listener(connection);
		/* A request may reach several processes, and a late one finds no listener. */
		else if (message->status != VB_IB_NO_LISTENER || message->sender_id)
			vb_ib_end(connection, RDMA_CM_EVENT_REJECTED, message->status,
				  message->data, VB_IB_REJ_DATA);
		break;
	case VB_IB_REP:
		if (!connection->passive)
			on_reply(connection, message);
		break;
	case VB_IB_RTU:
		vb_ib_confirmed(connection);
		break;
	case VB_IB_DREQ:
		if (message->qpn == connection->qpn)
			on_disconnect(connection, message);
		break;
	case VB_IB_DREP:
		if (connection->state == VB_IB_DREQ_SENT)
			vb_ib_end(connection, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0);
		break;
	case VB_IB_SIDR_REP:
		if (connection->state == VB_IB_REQ_SENT)
			on_datagram_reply(connection, message);
		break;
	default:
		break;
	}
}

static struct vb_ib_connection *addressee(const struct vb_ib_path *path,
					  const struct vb_ib_message *message)
{
	/* A peer that withdraws its request may not know our number. */
	struct vb_ib_connection *connection = message->kind == VB_IB_REJ && !message->receiver_id
						      ? vb_ib_find_passive(path, message->sender_id)
						      : vb_ib_find(path, message->receiver_id);

	if (!connection || vb_cm_is_datagram(connection->id) != (message->kind == VB_IB_SIDR_REP))
		return NULL;
	/* A request that is repeated or made again may find a listener, and its first refusal be
	 * late. */
	if (message->kind == VB_IB_REJ && message->status == VB_IB_NO_LISTENER &&
	    message->transaction != connection->transaction)
		return NULL;
	if (connection->state == VB_IB_REQ_SENT)
		return connection;
	return message->sender_id == connection->peer_number ? connection : NULL;
}

void vb_ib_receive(const struct vb_ib_path *path, const struct vb_ib_message *message)
{
	if (message->kind == VB_IB_REQ || message->kind == VB_IB_SIDR_REQ) {
		on_request(path, message);
		return;
	}
	struct vb_ib_connection *connection = addressee(path, message);

	if (message->kind == VB_IB_DREQ && (!connection || connection->state >= VB_IB_TIMEWAIT))
		answer(path, message, (struct vb_ib_message){ .kind = VB_IB_DREP });
	else if (connection)
		dispatch(connection, message);
	else if (message->kind == VB_IB_REP)
		turn_away(path, message, VB_IB_INVALID_ID);
}
