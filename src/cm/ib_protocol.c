/* What the program's calls do to an InfiniBand connection. */
#include <endian.h>
#include <errno.h>

#include "cm/ib_connection.h"
#include "core/log.h"
#include "os/random.h"
#include "util/number.h"

static void describe_end(const struct vb_ib_connection *connection,
			 const struct rdma_conn_param *param, struct vb_ib_message *message)
{
	message->guid = be64toh(connection->path.device->attr.node_guid);
	message->qpn = connection->qpn;
	message->psn = connection->psn;
	message->responder_resources = param->responder_resources;
	message->initiator_depth = param->initiator_depth;
	message->rnr_retry_count = param->rnr_retry_count;
	message->flow_control = param->flow_control != 0;
	message->srq = param->srq != 0;
}

static void take_param(struct vb_ib_connection *connection, const struct rdma_conn_param *param)
{
	connection->qpn = param->qp_num & VB_IB_24_BITS;
	connection->responder_resources = param->responder_resources;
	connection->initiator_depth = param->initiator_depth;
}

static void compose_request(struct vb_ib_connection *connection,
			    const struct rdma_conn_param *param)
{
	const struct vb_cm_id *id = connection->id;
	const struct vb_ib_path *path = &connection->path;
	struct vb_ib_message *request =
		vb_ib_compose(connection, vb_cm_is_datagram(id) ? VB_IB_SIDR_REQ : VB_IB_REQ,
			      param->private_data, param->private_data_len);

	request->port_space = id->rdma.ps;
	request->source = path->local;
	request->destination = path->remote;
	if (vb_cm_is_datagram(id))
		return;
	describe_end(connection, param, request);
	request->cm_timeout = VB_IB_CM_TIMEOUT;
	request->cm_retries = VB_IB_CM_RETRIES;
	request->unreliable = id->rdma.qp_type == IBV_QPT_UC;
	request->retry_count = param->retry_count;
	request->mtu = path->mtu;
	request->flow_label = path->address.grh.flow_label;
	request->traffic_class = path->address.grh.traffic_class;
	request->hop_limit = path->address.grh.hop_limit;
	request->ack_timeout = id->ack_timeout;
}

static int connect_id(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	struct vb_ib_path path;
	int error = vb_cm_find_path(id, &path);
	struct vb_ib_connection *connection = error ? NULL : vb_ib_create(&path);

	if (!connection)
		return error ? error : -ENOMEM;
	connection->id = id;
	connection->retry_count = param->retry_count;
	take_param(connection, param);
	compose_request(connection, param);
	error = vb_ib_request(connection);
	if (error)
		vb_ib_destroy(connection);
	else
		id->connection = connection;
	return error;
}

static void answer_datagram_id(struct vb_ib_connection *connection, enum vb_ib_sidr_status status,
			       const void *data, uint8_t size)
{
	struct vb_ib_message *reply = vb_ib_compose(connection, VB_IB_SIDR_REP, data, size);

	reply->status = status;
	reply->port_space = connection->id->rdma.ps;
	reply->destination = connection->path.local;
	if (status == VB_IB_SIDR_VALID) {
		reply->qpn = connection->qpn;
		reply->qkey = RDMA_UDP_QKEY;
	}
	vb_ib_send(connection);
	vb_ib_enter(connection, VB_IB_CLOSED);
}

/* These moves take in what has arrived, so the caller must look at the state again. */
static int ready_qp(struct vb_cm_id *id)
{
	return vb_cm_move_qp(id, IBV_QPS_RTR) ?: vb_cm_move_qp(id, IBV_QPS_RTS);
}

static int accept_id(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	struct vb_ib_connection *connection = id->connection;
	/* As in Linux, the request decides the QP's rights, and the reply its depths. */
	int error = vb_cm_is_datagram(id) ? 0 : vb_cm_move_qp(id, IBV_QPS_INIT);

	if (error)
		return error;
	take_param(connection, param);
	if (vb_cm_is_datagram(id)) {
		answer_datagram_id(connection, VB_IB_SIDR_VALID, param->private_data,
				   param->private_data_len);
		id->state = VB_CM_CONNECTED;
		return 0;
	}
	error = ready_qp(id);
	if (connection->state != VB_IB_REQ_RECEIVED)
		return 0;
	if (error)
		return error;
	describe_end(
		connection, param,
		vb_ib_compose(connection, VB_IB_REP, param->private_data, param->private_data_len));
	vb_ib_ask(connection, VB_IB_REP_SENT);
	return 0;
}

static int establish(struct vb_cm_id *id)
{
	struct vb_ib_connection *connection = id->connection;
	int error = vb_cm_move_qp(id, IBV_QPS_INIT) ?: ready_qp(id);

	if (error || connection->state != VB_IB_REP_RECEIVED)
		return error;
	vb_ib_compose(connection, VB_IB_RTU, NULL, 0);
	vb_ib_send(connection);
	vb_ib_enter(connection, VB_IB_ESTABLISHED);
	return 0;
}

static void compose_disconnect(struct vb_ib_connection *connection)
{
	connection->transaction = vb_random();
	vb_ib_compose(connection, VB_IB_DREQ, NULL, 0)->qpn = connection->peer_qpn;
}

static void ask_to_disconnect(struct vb_ib_connection *connection)
{
	compose_disconnect(connection);
	vb_ib_ask(connection, VB_IB_DREQ_SENT);
}

void vb_ib_agree_to_disconnect(struct vb_ib_connection *connection)
{
	vb_ib_compose(connection, VB_IB_DREP, NULL, 0);
	vb_ib_send(connection);
	vb_ib_enter(connection, VB_IB_TIMEWAIT);
}

void vb_ib_confirmed(struct vb_ib_connection *connection)
{
	if (connection->state != VB_IB_REP_SENT)
		return;
	vb_ib_enter(connection, VB_IB_ESTABLISHED);
	/* A peer ignores a request to disconnect until it is connected, so ours has waited. */
	if (connection->id->state == VB_CM_DISCONNECTING)
		ask_to_disconnect(connection);
	else
		vb_cm_established(connection->id, NULL);
}

static void heard(struct vb_cm_id *id)
{
	vb_ib_confirmed(id->connection);
}

static int disconnect(struct vb_cm_id *id)
{
	struct vb_ib_connection *connection = id->connection;

	vb_cm_move_qp(id, IBV_QPS_ERR);
	if (vb_cm_is_datagram(id))
		id->state = VB_CM_DISCONNECTED;
	else if (connection->state == VB_IB_ESTABLISHED)
		ask_to_disconnect(connection);
	else if (connection->state == VB_IB_DREQ_RECEIVED)
		vb_ib_agree_to_disconnect(connection);
	return 0;
}

static void compose_rejection(struct vb_ib_connection *connection, const void *data, uint8_t size)
{
	struct vb_ib_message *rejection = vb_ib_compose(connection, VB_IB_REJ, data, size);
	__be64 guid = connection->path.device->attr.node_guid;

	rejection->status =
		connection->state == VB_IB_REQ_SENT ? VB_IB_TIMED_OUT : VB_IB_BY_CONSUMER;
	rejection->guid = be64toh(guid);
	if (connection->state == VB_IB_REQ_RECEIVED)
		rejection->subject = VB_IB_ABOUT_REQ;
	else if (connection->state == VB_IB_REP_RECEIVED)
		rejection->subject = VB_IB_ABOUT_REP;
	else
		rejection->subject = VB_IB_ABOUT_OTHER;
}

void vb_ib_abandon(struct vb_ib_connection *connection, const void *data, uint8_t size)
{
	enum vb_ib_state state = connection->state;

	if (vb_cm_is_datagram(connection->id)) {
		if (state == VB_IB_REQ_RECEIVED)
			answer_datagram_id(connection, VB_IB_SIDR_REJECTED, data, size);
	} else if (state == VB_IB_DREQ_RECEIVED) {
		vb_ib_agree_to_disconnect(connection);
	} else if (state <= VB_IB_ESTABLISHED && connection->filed) {
		if (state == VB_IB_ESTABLISHED)
			compose_disconnect(connection);
		else
			compose_rejection(connection, data, size);
		vb_ib_send(connection);
	}
	vb_ib_enter(connection, VB_IB_CLOSED);
}

static int reject(struct vb_cm_id *id, const void *data, uint8_t size)
{
	vb_ib_abandon(id->connection, data, size);
	return 0;
}

static void release(struct vb_cm_id *id)
{
	vb_ib_abandon(id->connection, NULL, 0);
	vb_ib_destroy(id->connection);
}

static int init_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr)
{
	const struct vb_ib_connection *connection = id->connection;
	const int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

	attr->port_num = VB_PORT;
	if (vb_cm_is_datagram(id)) {
		attr->qkey = RDMA_UDP_QKEY;
		return mask | IBV_QP_QKEY;
	}
	if (connection)
		attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	if (connection && connection->responder_resources)
		attr->qp_access_flags |=
			IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | VB_ACCESS_FLUSH;
	return mask | IBV_QP_ACCESS_FLAGS;
}

static int rtr_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr)
{
	const struct vb_ib_connection *connection = id->connection;
	const int mask =
		IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;

	attr->ah_attr = connection->path.address;
	attr->path_mtu = connection->path.mtu;
	attr->dest_qp_num = connection->peer_qpn;
	attr->rq_psn = connection->psn;
	if (id->rdma.qp_type != IBV_QPT_RC)
		return mask;
	attr->max_dest_rd_atomic =
		(uint8_t)MIN(connection->responder_resources, id->device->attr.max_qp_rd_atom);
	return mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

static int rts_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr)
{
	const struct vb_ib_connection *connection = id->connection;
	const int mask = IBV_QP_STATE | IBV_QP_SQ_PSN;

	attr->sq_psn = connection->peer_psn;
	if (id->rdma.qp_type != IBV_QPT_RC)
		return mask;
	attr->timeout = id->ack_timeout;
	attr->retry_cnt = connection->retry_count;
	attr->rnr_retry = connection->rnr_retry_count;
	attr->max_rd_atomic =
		(uint8_t)MIN(connection->initiator_depth, id->device->attr.max_qp_init_rd_atom);
	return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
	       IBV_QP_MAX_QP_RD_ATOMIC;
}

static int qp_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	const struct vb_ib_connection *connection = id->connection;

	if (attr->qp_state == IBV_QPS_INIT || !connection || vb_cm_is_datagram(id))
		*mask = init_attr(id, attr);
	else if (connection->state == VB_IB_REQ_SENT || connection->state > VB_IB_ESTABLISHED)
		return vb_refuse(EINVAL, "the id has no peer to take a QP's attributes from");
	else if (attr->qp_state == IBV_QPS_RTR)
		*mask = rtr_attr(id, attr);
	else if (attr->qp_state == IBV_QPS_RTS)
		*mask = rts_attr(id, attr);
	else
		return vb_refuse(EINVAL, "an id has attributes for INIT, RTR and RTS");
	return 0;
}

const struct vb_cm_protocol vb_ib_protocol = {
	.connect_data_max = VB_IB_REQ_DATA,
	.accept_data_max = VB_IB_REP_DATA,
	.reject_data_max = VB_IB_REJ_DATA,
	.connect = connect_id,
	.accept = accept_id,
	.reject = reject,
	.disconnect = disconnect,
	.release = release,
	.qp_attr = qp_attr,
	.establish = establish,
	.heard = heard,
};
