/* Ids: their addresses and connections. On a synchronous id, a call also waits for its event. */
#include "abi/rdmacm/id.h"

#include "util/number.h"

int vb_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		 enum rdma_port_space space, enum ibv_qp_type type)
{
	struct vb_cm_id *own = NULL;
	int error = id ? 0 : -EINVAL;

	if (!error && !channel)
		error = vb_open_devices();
	if (!error)
		error = VB_VERB("rdma_create_id", channel,
				vb_cm_id_create(vb_cm_channel_of(channel), space, type, &own));
	if (!own)
		return vb_as_minus_one(error);
	own->rdma.context = context;
	*id = &own->rdma;
	return 0;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	return vb_create_id(channel, id, context, ps, IBV_QPT_RC);
}

static void acknowledge_last(struct rdma_cm_id *id)
{
	if (id->event)
		rdma_ack_cm_event(id->event);
	id->event = NULL;
}

/* Events that are taken after `taken` was read may be acknowledged first. */
static void await_acknowledged(struct vb_cm_id *id, unsigned int taken)
{
	pthread_mutex_lock(&id->mutex);
	while (vb_before(id->events_acknowledged, taken))
		pthread_cond_wait(&id->cond, &id->mutex);
	pthread_mutex_unlock(&id->mutex);
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	struct vb_cm_id *own = vb_cm_id_of(id);

	if (vb_as_errno(VB_VERB(__func__, id, vb_cm_id_destroy(own))))
		return -1;
	acknowledge_last(id);
	await_acknowledged(own, own->events_taken);
	rdma_freeaddrinfo(own->names);
	return VB_LOCKED((vb_cm_id_free(own), 0));
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	struct vb_cm_id *own = vb_cm_id_of(id);
	unsigned int taken = 0;

	if (VB_ON_ID(id, (taken = own->events_taken,
			  vb_call_uses(channel) ?: vb_cm_migrate(own, vb_cm_channel_of(channel)))))
		return -1;
	acknowledge_last(id);
	await_acknowledged(own, taken);
	return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	return VB_ON_ID(id, vb_cm_set_option(vb_cm_id_of(id), level, optname, optval, optlen));
}

static int error_of(const struct rdma_cm_event *event)
{
	if (event->event == RDMA_CM_EVENT_REJECTED)
		return -ECONNREFUSED;
	return event->status > 0 ? -event->status : event->status;
}

static int complete(struct rdma_cm_id *id)
{
	if (!VB_LOCKED(vb_cm_event_is_due(vb_cm_id_of(id))))
		return 0;
	acknowledge_last(id);
	return rdma_get_cm_event(id->channel, &id->event) ?: vb_as_minus_one(error_of(id->event));
}

/* Once the call is made, another thread may take an asynchronous id's event and destroy it. */
#define COMPLETED_AS(name, id, call)                                                               \
	({                                                                                         \
		bool synchronous_ = false;                                                         \
		VB_ON_ID_AS(name, id, (synchronous_ = vb_cm_id_of(id)->synchronous, (call)))       \
		?: (synchronous_ ? complete(id) : 0);                                              \
	})
#define COMPLETED(id, call) COMPLETED_AS(__func__, id, call)

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	return VB_ON_ID(id, vb_cm_bind(vb_cm_id_of(id), addr));
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	return VB_ON_ID(id, vb_cm_listen(vb_cm_id_of(id), backlog));
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	return COMPLETED(id, vb_cm_resolve_address(vb_cm_id_of(id), src_addr, dst_addr));
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	return COMPLETED(id, vb_cm_resolve_route(vb_cm_id_of(id)));
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return id->route.addr.dst_sin.sin_port;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	return COMPLETED(id, vb_cm_connect(vb_cm_id_of(id), conn_param));
}

int rdma_get_request(struct rdma_cm_id *listen, struct rdma_cm_id **id)
{
	const struct vb_cm_id *own = vb_cm_id_of(listen);

	if (VB_ON_ID(listen, own->synchronous && own->state == VB_CM_LISTENING ? 0 : -EINVAL))
		return -1;

	struct rdma_cm_event *event;

	acknowledge_last(listen);
	if (rdma_get_cm_event(listen->channel, &event))
		return -1;
	event->id->event = event;
	if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
		return vb_as_minus_one(error_of(event) ?: -EINVAL);
	if (own->request_qp) {
		struct ibv_qp_init_attr attr = *own->request_qp;

		if (rdma_create_qp(event->id, listen->pd, &attr)) {
			int error = -errno;

			rdma_destroy_id(event->id);
			return vb_as_minus_one(error);
		}
	}
	*id = event->id;
	return 0;
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	return COMPLETED(id, vb_cm_accept(vb_cm_id_of(id), conn_param));
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	return VB_ON_ID(id, vb_cm_reject(vb_cm_id_of(id), private_data, private_data_len));
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
	return VB_ON_ID(id, vb_cm_qp_attr(vb_cm_id_of(id), qp_attr, qp_attr_mask));
}

int rdma_establish(struct rdma_cm_id *id)
{
	return VB_ON_ID(id, vb_cm_establish(vb_cm_id_of(id)));
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return VB_ON_ID(id, vb_cm_notify(vb_cm_id_of(id), event));
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	return COMPLETED(id, vb_cm_disconnect(vb_cm_id_of(id)));
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *addr, void *context)
{
	return COMPLETED(id, vb_cm_join(vb_cm_id_of(id), addr, false, context));
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *mc_join_attr,
			   void *context)
{
	const uint32_t all = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
	uint32_t flags = mc_join_attr->join_flags;

	if (mc_join_attr->comp_mask != all || flags >= RDMA_MC_JOIN_FLAG_RESERVED)
		return vb_as_minus_one(mc_join_attr->comp_mask > all ? -EOPNOTSUPP : -EINVAL);
	return COMPLETED_AS("rdma_join_multicast", id,
			    vb_cm_join(vb_cm_id_of(id), mc_join_attr->addr,
				       flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context));
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *addr)
{
	struct vb_cm_group group = { 0 };
	int result = VB_ON_ID(id, vb_cm_leave(vb_cm_id_of(id), addr, &group));

	if (group.receives && id->qp)
		ibv_detach_mcast(id->qp, &group.gid, group.lid);
	return result;
}
