/* MPA's request and reply, as the connection manager's protocol. */
#include <errno.h>

#include "core/log.h"
#include "drivers/iwarp/conn.h"
#include "drivers/iwarp/port.h"
#include "os/clock.h"
#include "os/tcp.h"

#define OLDEST_REVISION 1
#define REVISION 2
#define ANY_RTR (VB_MPA_RTR_SEND | VB_MPA_RTR_WRITE | VB_MPA_RTR_READ)
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define REQUEST_PATIENCE (5 * VB_SECOND)
/* The peer's program has to run before these can come. */
#define ANSWER_PATIENCE (20 * VB_SECOND)

static bool wants_crc(const struct iw_conn *conn)
{
	enum vb_crc_policy policy = vb_process_config()->crc;

	return policy == VB_CRC_TO_OTHER_HOSTS ? !vb_address_is_local(&conn->remote)
					       : policy == VB_CRC_ALWAYS;
}

/* A new socket has room for a whole frame. */
static int send_frame(struct iw_conn *conn, const struct vb_mpa_start *start)
{
	uint8_t frame[VB_MPA_START_MAX];
	struct iovec whole = { frame, vb_mpa_start_put(frame, start) };

	if (vb_tapped() && !iw_tap_start_frame(conn, frame, whole.iov_len))
		return -EAGAIN;
	ssize_t size = vb_tcp_send(conn->watch.fd, &whole, 1);

	if (size < 0)
		return (int)size;
	return (size_t)size == whole.iov_len ? 0 : -ENOBUFS;
}

/* Takes no byte beyond the frame, since FPDUs may follow. Gives -EAGAIN until it is whole. */
static int receive_frame(struct iw_conn *conn, enum vb_mpa_kind kind, struct vb_mpa_start *start)
{
	int missing;

	while ((missing = vb_mpa_start_get(conn->frame, conn->frame_size, kind, start)) > 0) {
		ssize_t size = vb_tcp_receive(conn->watch.fd, conn->frame + conn->frame_size,
					      (size_t)missing);

		if (size <= 0)
			return size ? (int)size : -ECONNRESET;
		conn->frame_size += (size_t)size;
	}
	if (vb_tapped())
		iw_tap_bytes(conn, IW_IN, conn->frame, conn->frame_size);
	return missing;
}

/* Why we cannot go on with the sender of this frame, or NULL. */
static const char *objection_to(const struct vb_mpa_start *start)
{
	if (start->markers)
		return "it asks for MPA markers, which are not supported";
	if (start->revision < OLDEST_REVISION || start->revision > REVISION)
		return "its MPA revision is neither 1 nor 2";
	if (start->private_size > VB_CM_DATA_MAX)
		return "its private data is longer than rdma_cm's 255 bytes";
	return NULL;
}

static struct rdma_conn_param param_of(const struct vb_device *device,
				       const struct vb_mpa_start *start)
{
	return (struct rdma_conn_param){
		.private_data = start->private_data,
		.private_data_len = (uint8_t)start->private_size,
		.responder_resources = (uint8_t)MIN(start->ord, device->attr.max_qp_rd_atom),
		.initiator_depth = (uint8_t)MIN(start->ird, device->attr.max_qp_init_rd_atom),
	};
}

static int check_idle(const struct vb_cm_id *id)
{
	if (!id->qp || id->qp->state > IBV_QPS_RTR || iw_qp_of(id->qp)->conn)
		return vb_refuse(EINVAL, "an iWARP connection needs a QP that is idle");
	return 0;
}

static void start_qp(struct iw_conn *conn, unsigned int ird, unsigned int ord, bool peer_to_peer)
{
	struct vb_qp *qp = conn->qp;

	if (qp->state == IBV_QPS_RESET)
		qp->attr.qp_access_flags = REMOTE_ACCESS;
	qp->attr.port_num = VB_PORT;
	qp->attr.path_mtu = qp->device->port.active_mtu;
	qp->attr.max_dest_rd_atomic = (uint8_t)ird;
	qp->attr.max_rd_atomic = (uint8_t)ord;
	qp->ibv.state = IBV_QPS_RTS;
	vb_qp_move(qp, IBV_QPS_RTS);
	vb_log_debug("%s: QP %#x is connected to %s port %u: %s, %s, IRD %u, ORD %u",
		     qp->device->ibv.name, qp->ibv.qp_num, vb_address_text(&conn->remote).text,
		     vb_address_port(&conn->remote), conn->crc ? "crc" : "no-crc",
		     peer_to_peer ? "p2p" : "no-p2p", ird, ord);
}

static void fail(struct iw_conn *conn, int error, const void *data, size_t size)
{
	enum rdma_cm_event_type event = RDMA_CM_EVENT_CONNECT_ERROR;

	if (error == -ECONNREFUSED || error == -ECONNRESET)
		event = RDMA_CM_EVENT_REJECTED;
	else if (error == -ETIMEDOUT || error == -EHOSTUNREACH || error == -ENETUNREACH)
		event = RDMA_CM_EVENT_UNREACHABLE;
	iw_conn_close(conn);
	vb_cm_failed(conn->id, event, error, data, (uint8_t)MIN(size, VB_CM_DATA_MAX));
}

static void time_out(struct vb_timer *timer)
{
	struct iw_conn *conn = vb_container_of(timer, struct iw_conn, timer);

	vb_log_debug("%s did not set up its iWARP connection in time",
		     vb_address_text(&conn->remote).text);
	if (conn->phase == IW_STRANGER)
		iw_conn_close(conn);
	else if (conn->phase == IW_STREAMING)
		iw_conn_end(conn, -ETIMEDOUT);
	else
		fail(conn, -ETIMEDOUT, NULL, 0);
}

/* The initiator. */

static void dial(struct vb_timer *timer);

/* Nobody listened, or the listener went before it had read the request. */
static void fail_or_retry(struct iw_conn *conn, int error)
{
	if ((error != -ECONNREFUSED && error != -ECONNRESET) || conn->frame_size ||
	    !vb_cm_listener_may_return(conn->id)) {
		fail(conn, error, NULL, 0);
		return;
	}
	vb_watch_close(&conn->watch);
	conn->phase = IW_IDLE;
	vb_timer_start(&conn->timer, VB_CM_RETRY_DELAY, dial);
}

static void ask(struct iw_conn *conn)
{
	int error = send_frame(conn, &conn->request);

	if (!error) {
		conn->phase = IW_ASKING;
		vb_watch_change(&conn->watch, POLLIN);
	} else if (error != -EAGAIN) {
		fail_or_retry(conn, error);
	}
}

static void dial(struct vb_timer *timer)
{
	struct iw_conn *conn = vb_container_of(timer, struct iw_conn, timer);
	int socket = iw_port_dial(conn->id);
	int error = socket < 0 ? socket : iw_conn_watch(conn, socket, IW_DIALING);

	if (error) {
		fail(conn, error, NULL, 0);
		return;
	}
	vb_timer_start(timer, ANSWER_PATIENCE, time_out);
	ask(conn);
}

static int connect_id(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	int error = check_idle(id);
	struct iw_conn *conn = error ? NULL : iw_conn_create();

	if (!conn)
		return error ? error : -ENOMEM;
	conn->id = id;
	id->connection = conn;
	conn->remote = *vb_cm_remote(id);
	iw_conn_attach(conn, id->qp);
	/* The reply takes this room only after the request has gone. */
	if (param->private_data_len)
		memcpy(conn->frame, param->private_data, param->private_data_len);
	conn->request = (struct vb_mpa_start){
		.kind = VB_MPA_REQUEST,
		.revision = REVISION,
		.crc = wants_crc(conn),
		.enhanced = true,
		.peer_to_peer = !vb_process_config()->client_sends_first,
		.rtr = ANY_RTR,
		.ird = param->responder_resources,
		.ord = param->initiator_depth,
		.private_data = conn->frame,
		.private_size = param->private_data_len,
	};
	dial(&conn->timer);
	return 0;
}

/* RFC 6581, 9.1 and 9.2. */
static void agree(struct iw_conn *conn, const struct vb_mpa_start *reply)
{
	const struct vb_mpa_start *request = &conn->request;
	struct rdma_conn_param param = param_of(conn->qp->device, reply);
	unsigned int ird = reply->ord == VB_MPA_ANY_DEPTH ? 0 : reply->ord;
	unsigned int rtr = request->peer_to_peer ? reply->rtr : 0;

	if (ird > (unsigned int)conn->qp->device->attr.max_qp_rd_atom) {
		iw_refuse(conn, VB_TERM_IRD);
		return;
	}
	if (reply->peer_to_peer && !rtr) {
		iw_refuse(conn, VB_TERM_RTR);
		return;
	}
	start_qp(conn, MAX(request->ird, ird), MIN(request->ord, reply->ird), rtr);
	if (rtr & VB_MPA_RTR_WRITE)
		rtr = VB_MPA_RTR_WRITE;
	conn->tx.empty_message = rtr & VB_MPA_RTR_SEND ? VB_MPA_RTR_SEND : rtr;
	conn->rx.awaits_rtr_reply = rtr == VB_MPA_RTR_READ;
	iw_siw_suspect(conn, reply);
	iw_siw_replied(conn);
	iw_transmit(conn);
	vb_cm_established(conn->id, &param);
}

static void take_reply(struct iw_conn *conn)
{
	struct vb_mpa_start reply;
	int error = receive_frame(conn, VB_MPA_REPLY, &reply);

	if (error == -EAGAIN)
		return;
	if (!error && reply.reject) {
		fail(conn, -ECONNREFUSED, reply.private_data, reply.private_size);
		return;
	}
	const char *objection = error ? NULL : objection_to(&reply);

	if (objection || error == -EPROTO) {
		vb_log_error("%s: cannot connect to %s port %u: %s", conn->id->device->ibv.name,
			     vb_address_text(&conn->remote).text, vb_address_port(&conn->remote),
			     objection ? objection : "it does not speak MPA");
		error = -EPROTO;
	}
	if (!error)
		error = iw_conn_stream(conn, conn->request.crc || reply.crc);
	if (error)
		fail_or_retry(conn, error);
	else
		agree(conn, &reply);
}

/* The responder. */

static struct vb_mpa_start reply_to(const struct iw_conn *conn, const void *data, uint8_t size)
{
	return (struct vb_mpa_start){
		.kind = VB_MPA_REPLY,
		.revision = conn->request.revision < REVISION ? OLDEST_REVISION : REVISION,
		.crc = conn->request.crc || wants_crc(conn),
		.enhanced = conn->request.enhanced,
		.private_data = data,
		.private_size = size,
	};
}

static void send_rejection(struct iw_conn *conn, const void *data, uint8_t size)
{
	struct vb_mpa_start reply = reply_to(conn, data, size);

	reply.reject = true;
	send_frame(conn, &reply);
	vb_tcp_discard(conn->watch.fd);
	iw_conn_close(conn);
}

static int offer(struct iw_conn *conn)
{
	struct vb_cm_id *listener = vb_cm_find_listener(RDMA_PS_TCP, &conn->local);
	struct vb_device *device = vb_cm_find_device(&iw_cm_driver, &conn->local, &conn->remote);
	const char *objection = objection_to(&conn->request);

	if (!listener || !device)
		return -ENOENT;
	if (objection) {
		vb_log_error("%s: rejected a connection from %s: %s", device->ibv.name,
			     vb_address_text(&conn->remote).text, objection);
		return -EPROTO;
	}
	struct rdma_conn_param param = param_of(device, &conn->request);

	return vb_cm_requested(listener, device, &conn->local, &conn->remote, &param, conn,
			       &conn->id);
}

static void take_request(struct iw_conn *conn)
{
	int error = receive_frame(conn, VB_MPA_REQUEST, &conn->request);
	bool asked = !error;

	if (error == -EAGAIN)
		return;
	if (asked)
		error = offer(conn);
	if (!asked || error == -ENOENT) {
		vb_log_debug("dropped a connection from %s: %s",
			     vb_address_text(&conn->remote).text,
			     asked ? "no id listens for it" : "it sent no MPA request");
		iw_conn_close(conn);
	} else if (error) {
		send_rejection(conn, NULL, 0);
	} else {
		conn->phase = IW_OFFERED;
		vb_timer_stop(&conn->timer);
		vb_list_remove(&conn->among_strangers);
		vb_watch_change(&conn->watch, POLLRDHUP);
	}
}

void iw_handshake_greet(struct iw_conn *conn)
{
	vb_timer_start(&conn->timer, REQUEST_PATIENCE, time_out);
	take_request(conn);
}

/* An empty Read needs a place in the read queue, which is made only if nothing else will do. */
static unsigned int choose_rtr(unsigned int offered, unsigned int ird)
{
	unsigned int others = offered & ~(unsigned int)VB_MPA_RTR_READ;

	if (!offered)
		return VB_MPA_RTR_WRITE;
	return others && !ird ? others : offered;
}

static int accept_id(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	struct iw_conn *conn = id->connection;
	const struct vb_mpa_start *request = &conn->request;
	struct vb_mpa_start reply = reply_to(conn, param->private_data, param->private_data_len);
	unsigned int ird = param->responder_resources;
	unsigned int ord = MIN(param->initiator_depth, request->ird);
	int error = check_idle(id);

	if (error)
		return error;
	reply.peer_to_peer = request->peer_to_peer;
	reply.rtr = choose_rtr(request->rtr, ird);
	if (reply.rtr == VB_MPA_RTR_READ)
		ird = MAX(ird, 1);
	reply.ird = request->ord == VB_MPA_ANY_DEPTH ? VB_MPA_ANY_DEPTH : (uint16_t)ird;
	reply.ord = request->ird == VB_MPA_ANY_DEPTH ? VB_MPA_ANY_DEPTH : (uint16_t)ord;
	error = send_frame(conn, &reply);
	if (!error)
		error = iw_conn_stream(conn, reply.crc);
	if (error) {
		fail(conn, error, NULL, 0);
		return 0;
	}
	/* The initiator sends first (RFC 5044, 7.1.2). */
	conn->tx.held = true;
	conn->rx.may_hear_rtr_send = reply.rtr & VB_MPA_RTR_SEND;
	iw_siw_suspect(conn, request);
	iw_conn_attach(conn, id->qp);
	start_qp(conn, ird, ord, reply.peer_to_peer);
	if (reply.peer_to_peer)
		vb_timer_start(&conn->timer, ANSWER_PATIENCE, time_out);
	else
		vb_cm_established(id, NULL);
	return 0;
}

void iw_handshake_heard(struct iw_conn *conn)
{
	conn->rx.heard = true;
	conn->tx.held = false;
	if (conn->phase != IW_STREAMING)
		return;
	vb_timer_stop(&conn->timer);
	if (conn->id->state == VB_CM_ACCEPTING)
		vb_cm_established(conn->id, NULL);
}

static int reject_id(struct vb_cm_id *id, const void *data, uint8_t size)
{
	send_rejection(id->connection, data, size);
	return 0;
}

/* Both. */

void iw_handshake_ready(struct vb_watch *watch, unsigned int events)
{
	struct iw_conn *conn = vb_container_of(watch, struct iw_conn, watch);

	if (conn->phase == IW_DIALING)
		ask(conn);
	else if (conn->phase == IW_ASKING)
		take_reply(conn);
	else if (conn->phase == IW_STRANGER)
		take_request(conn);
	else
		fail(conn, -ECONNRESET, NULL, 0);
}

static int disconnect_id(struct vb_cm_id *id)
{
	const struct iw_conn *conn = id->connection;

	/* What was posted goes first. That may also show that the peer has closed already. */
	vb_progress(VB_PASS_THOROUGH);
	if (conn && conn->phase == IW_STREAMING) {
		conn->qp->ibv.state = IBV_QPS_SQD;
		vb_qp_move(conn->qp, IBV_QPS_SQD);
	}
	return 0;
}

static void release_id(struct vb_cm_id *id)
{
	struct iw_conn *conn = id->connection;

	conn->id = NULL;
	if (conn->phase == IW_OFFERED) {
		send_rejection(conn, NULL, 0);
		return;
	}
	if (conn->phase == IW_STREAMING)
		iw_transmit(conn);
	iw_conn_end(conn, 0);
	if (conn->phase == IW_CLOSED)
		iw_conn_close(conn);
}

/* As in Linux, the step to RTS has no state in its mask, and is left to the connection. */
static int qp_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	if (attr->qp_state < IBV_QPS_INIT || attr->qp_state > IBV_QPS_RTS)
		return vb_refuse(EINVAL, "rdma_cm has no attributes for %s",
				 vb_qp_state_name(attr->qp_state));
	attr->port_num = VB_PORT;
	attr->qp_access_flags = REMOTE_ACCESS;
	*mask = IBV_QP_PORT;
	if (attr->qp_state != IBV_QPS_RTS)
		*mask |= IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
	return 0;
}

const struct vb_cm_protocol iw_protocol = {
	.connect_data_max = VB_CM_DATA_MAX,
	.accept_data_max = VB_CM_DATA_MAX,
	.reject_data_max = VB_CM_DATA_MAX,
	.connect = connect_id,
	.accept = accept_id,
	.reject = reject_id,
	.disconnect = disconnect_id,
	.release = release_id,
	.qp_attr = qp_attr,
};
