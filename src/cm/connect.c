/* The states of a connection, on any device: what the program asks, then what protocols report. */
#include <errno.h>

#include "cm/ib_message.h"
#include "cm/id.h"
#include "core/log.h"
#include "util/number.h"

#define MAX_RETRIES 7

static const struct vb_cm_protocol *protocol_of(const struct vb_cm_id *id)
{
	return vb_cm_driver_of(id)->protocol;
}

static int check_data(const void *data, uint8_t *size, uint8_t most)
{
	if (!data)
		*size = 0;
	if (*size > most)
		return vb_refuse(EINVAL, "%u bytes of private data are more than the %u that fit",
				 *size, most);
	return 0;
}

static int settle_depth(const char *name, uint8_t *depth, uint8_t fallback, int most)
{
	if (*depth == RDMA_MAX_INIT_DEPTH)
		*depth = (uint8_t)MIN(fallback, most);
	if (*depth > most)
		return vb_refuse(EINVAL, "%s %u is above the device's %d", name, *depth, most);
	return 0;
}

static int find_qp(struct vb_cm_id *id, struct rdma_conn_param *param)
{
	const struct vb_cm_driver *driver = vb_cm_driver_of(id);

	/* Some programs put a QP of their own making into the id. */
	if (id->rdma.qp) {
		vb_cm_keep_qp(id, vb_qp_of(id->rdma.qp));
		param->qp_num = id->rdma.qp->qp_num;
		param->srq = id->rdma.qp->srq != NULL;
	} else if (driver->find_qp) {
		struct vb_qp *qp = driver->find_qp(id->device, param->qp_num);
		const struct vb_cm_id *keeper = qp ? qp->keeper : NULL;

		if (!qp || (keeper && keeper != id && keeper->connection))
			return vb_refuse(EINVAL, "there is no unconnected QP %#x", param->qp_num);
		vb_cm_keep_qp(id, qp);
	}
	return 0;
}

/* Turns what the program asked into what a protocol is promised. */
static int complete_param(struct vb_cm_id *id, const struct rdma_conn_param *asked, bool accepting,
			  struct rdma_conn_param *param)
{
	static const struct rdma_conn_param defaults = {
		.responder_resources = RDMA_MAX_RESP_RES,
		.initiator_depth = RDMA_MAX_INIT_DEPTH,
		.retry_count = MAX_RETRIES,
		.rnr_retry_count = MAX_RETRIES,
	};
	const struct ibv_device_attr *limits = &id->device->attr;
	uint8_t room =
		accepting ? protocol_of(id)->accept_data_max : protocol_of(id)->connect_data_max;
	int error = 0;

	*param = asked ? *asked : defaults;
	param->retry_count = MIN(param->retry_count, MAX_RETRIES);
	param->rnr_retry_count = MIN(param->rnr_retry_count, MAX_RETRIES);
	if (vb_cm_is_datagram(id))
		room = accepting ? VB_IB_SIDR_REP_DATA : VB_IB_SIDR_REQ_DATA;
	else if (!asked && !id->rdma.qp)
		error = vb_refuse(EINVAL, "an id without a QP needs connection parameters");
	else
		error = settle_depth("responder_resources", &param->responder_resources,
				     accepting ? id->asked_resources : UINT8_MAX,
				     limits->max_qp_rd_atom)
				?: settle_depth("initiator_depth", &param->initiator_depth,
						accepting ? id->asked_depth : UINT8_MAX,
						limits->max_qp_init_rd_atom);
	if (!error)
		error = check_data(param->private_data, &param->private_data_len, room);
	return error ? error : find_qp(id, param);
}

/* Undoes a change of state whose operation failed, unless the peer has had its say since. */
static int or_back(struct vb_cm_id *id, int error, enum vb_cm_state from, enum vb_cm_state to)
{
	if (error && id->state == to)
		id->state = from;
	return error;
}

int vb_cm_connect(struct vb_cm_id *id, const struct rdma_conn_param *asked)
{
	struct rdma_conn_param param;

	if (id->state != VB_CM_ROUTED)
		return vb_refuse(EINVAL, "an id connects once, after its route is resolved");
	int error = complete_param(id, asked, false, &param);

	if (error)
		return error;
	id->state = VB_CM_CONNECTING;
	return or_back(id, protocol_of(id)->connect(id, &param), VB_CM_ROUTED, VB_CM_CONNECTING);
}

int vb_cm_accept(struct vb_cm_id *id, const struct rdma_conn_param *asked)
{
	struct rdma_conn_param param;

	if (id->state != VB_CM_REQUESTED)
		return vb_refuse(EINVAL, "the id has no request, or the peer has withdrawn it");
	int error = complete_param(id, asked, true, &param);

	if (error)
		return error;
	id->state = VB_CM_ACCEPTING;
	return or_back(id, protocol_of(id)->accept(id, &param), VB_CM_REQUESTED, VB_CM_ACCEPTING);
}

int vb_cm_reject(struct vb_cm_id *id, const void *data, uint8_t size)
{
	enum vb_cm_state from = id->state;

	if (from != VB_CM_REQUESTED && from != VB_CM_ANSWERED)
		return vb_refuse(EINVAL, "the id has no request or response to reject");
	int error = check_data(data, &size,
			       vb_cm_is_datagram(id) ? VB_IB_SIDR_REP_DATA
						     : protocol_of(id)->reject_data_max);

	if (error)
		return error;
	id->state = VB_CM_FAILED;
	return or_back(id, protocol_of(id)->reject(id, data, size), from, VB_CM_FAILED);
}

static int establish(struct vb_cm_id *id)
{
	if (id->state != VB_CM_ANSWERED)
		return vb_refuse(EINVAL, "the id has no response to confirm");
	id->state = VB_CM_CONNECTED;
	return or_back(id, protocol_of(id)->establish(id), VB_CM_ANSWERED, VB_CM_CONNECTED);
}

int vb_cm_establish(struct vb_cm_id *id)
{
	if (id->rdma.qp)
		return vb_refuse(EINVAL, "rdma_establish is for an id without a QP");
	return establish(id);
}

int vb_cm_notify(struct vb_cm_id *id, enum ibv_event_type event)
{
	if (event != IBV_EVENT_COMM_EST || id->state < VB_CM_ACCEPTING ||
	    id->state > VB_CM_CONNECTED || !protocol_of(id)->heard)
		return vb_refuse(EINVAL, "only IBV_EVENT_COMM_EST matters, after accepting");
	if (id->state == VB_CM_CONNECTED)
		return -EISCONN;
	protocol_of(id)->heard(id);
	return 0;
}

int vb_cm_disconnect(struct vb_cm_id *id)
{
	enum vb_cm_state from = id->state;

	if (from < VB_CM_ACCEPTING) {
		vb_cm_move_qp(id, IBV_QPS_ERR);
		return from >= VB_CM_CONNECTING ? 0 : vb_refuse(EINVAL, "the id is not connected");
	}
	if (from <= VB_CM_CONNECTED)
		id->state = VB_CM_DISCONNECTING;
	return or_back(id, protocol_of(id)->disconnect(id), from, VB_CM_DISCONNECTING);
}

/* The QP moves only now, so that the program may still be posting receives until it looks. */
static void confirm(struct vb_cm_id *id, struct rdma_cm_event *event)
{
	event->status = establish(id);
	event->event = event->status ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
	if (!event->status)
		return;
	vb_cm_move_qp(id, IBV_QPS_ERR);
	if (id->state == VB_CM_ANSWERED)
		vb_cm_reject(id, NULL, 0);
}

void vb_cm_event_act(struct vb_cm_event *event)
{
	struct vb_cm_id *id = event->owner;

	if (event->rdma.event == RDMA_CM_EVENT_REJECTED)
		vb_cm_move_qp(id, IBV_QPS_ERR);
	else if (event->rdma.event == RDMA_CM_EVENT_CONNECT_RESPONSE && id->rdma.qp)
		confirm(id, &event->rdma);
}

void vb_cm_answered(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	if (id->state != VB_CM_CONNECTING)
		return;
	id->state = VB_CM_ANSWERED;
	vb_cm_listener_seen(id);
	vb_cm_raise(id, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, param);
}

void vb_cm_established(struct vb_cm_id *id, const struct rdma_conn_param *param)
{
	if (id->state != VB_CM_CONNECTING && id->state != VB_CM_ACCEPTING)
		return;
	if (id->state == VB_CM_CONNECTING)
		vb_cm_listener_seen(id);
	id->state = VB_CM_CONNECTED;
	vb_cm_raise(id, RDMA_CM_EVENT_ESTABLISHED, 0, param);
}

void vb_cm_failed(struct vb_cm_id *id, enum rdma_cm_event_type event, int status, const void *data,
		  uint8_t size)
{
	const struct rdma_conn_param param = { .private_data = data, .private_data_len = size };
	enum vb_cm_state from = id->state;

	if (from < VB_CM_CONNECTING || from > VB_CM_ACCEPTING)
		return;
	vb_log_debug("%s: connecting with port %u at %s failed with event %d, status %d",
		     id->device->ibv.name, vb_address_port(vb_cm_remote(id)),
		     vb_address_text(vb_cm_remote(id)).text, event, status);
	id->state = VB_CM_FAILED;
	/* As in Linux, a request that is withdrawn only makes rdma_accept fail. */
	if (from == VB_CM_REQUESTED)
		return;
	vb_list_each(unread, &id->unread, struct vb_cm_event, owned)
		if (unread->rdma.event == RDMA_CM_EVENT_CONNECT_RESPONSE)
			vb_cm_event_drop(unread);
	vb_cm_raise(id, event, status, &param);
}

void vb_cm_disconnected(struct vb_cm_id *id, int status)
{
	if (id->state < VB_CM_ACCEPTING || id->state > VB_CM_DISCONNECTING)
		return;
	id->state = VB_CM_DISCONNECTED;
	vb_cm_raise(id, RDMA_CM_EVENT_DISCONNECTED, status, NULL);
}
