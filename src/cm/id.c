/* The life of an id, and its options. */
#include "cm/id.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/roster.h"

#define MAX_ACK_TIMEOUT 31

static struct vb_cm_id *allocate(enum rdma_port_space space, enum ibv_qp_type type)
{
	struct vb_cm_id *id = vb_roster_allocate(VB_CM_ID, sizeof(*id));

	if (!id)
		return NULL;
	*id = (struct vb_cm_id){
		.rdma = { .ps = space, .qp_type = type },
		.ack_timeout = VB_CM_DEFAULT_ACK_TIMEOUT,
		.unread = VB_LIST_INIT(id->unread),
		.life = vb_cm_life,
		.bindings = VB_LIST_INIT(id->bindings),
		.groups = VB_LIST_INIT(id->groups),
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	return id;
}

static int check_type(enum rdma_port_space space, enum ibv_qp_type type)
{
	if (space == RDMA_PS_IB && type != IBV_QPT_RC && type != IBV_QPT_UC && type != IBV_QPT_UD)
		return vb_refuse(EOPNOTSUPP, "ids cannot have QP type %d", type);
	if (space != RDMA_PS_IB && space != RDMA_PS_TCP && space != RDMA_PS_UDP &&
	    space != RDMA_PS_IPOIB)
		return vb_refuse(EINVAL, "%#x is not a port space", space);
	return 0;
}

int vb_cm_id_create(struct vb_cm_channel *channel, enum rdma_port_space space,
		    enum ibv_qp_type type, struct vb_cm_id **created)
{
	int error = check_type(space, type);

	if (error)
		return error;
	if (space != RDMA_PS_IB)
		type = space == RDMA_PS_TCP ? IBV_QPT_RC : IBV_QPT_UD;
	struct vb_cm_id *id = allocate(space, type);

	error = id ? vb_cm_migrate(id, channel) : -ENOMEM;
	if (error) {
		vb_roster_free(id);
		return error;
	}
	vb_hook(born, VB_CM_ID, id);
	*created = id;
	return 0;
}

int vb_cm_requested(struct vb_cm_id *listener, struct vb_device *device,
		    const union vb_address *local, const union vb_address *remote,
		    const struct rdma_conn_param *param, void *connection,
		    struct vb_cm_id **created)
{
	const struct vb_cm_driver *driver = device->driver->cm;

	/* InfiniBand drops a request for its sender to repeat, which comes to keeping it. */
	if (listener->unread_count >= listener->backlog && (driver->lossy || !driver->send))
		return -ENOBUFS;
	struct vb_cm_id *id = allocate(listener->rdma.ps, listener->rdma.qp_type);
	struct vb_cm_event *event =
		id ? vb_cm_event_make(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, param) : NULL;

	if (!event) {
		vb_roster_free(id);
		return -ENOMEM;
	}
	id->state = VB_CM_REQUESTED;
	id->connection = connection;
	id->tos = listener->tos;
	id->asked_resources = param->responder_resources;
	id->asked_depth = param->initiator_depth;
	vb_cm_set_local(id, local);
	vb_cm_set_remote(id, remote);
	vb_cm_attach_device(id, device);
	event->rdma.listen_id = &listener->rdma;
	vb_cm_event_post(listener, event);
	*created = id;
	return 0;
}

int vb_cm_check_id(const struct vb_cm_id *id)
{
	int error = vb_cm_check_life(id->life);

	if (!error && id->closed)
		return vb_refuse(EINVAL, "the id or its channel has been destroyed");
	return error;
}

void vb_cm_id_close(struct vb_cm_id *id)
{
	id->closed = true;
	if (id->connection)
		vb_cm_driver_of(id)->protocol->release(id);
	id->connection = NULL;
	id->state = VB_CM_FAILED;
	vb_cm_port_release(id);
	vb_cm_leave_all(id);
	vb_list_each(event, &id->unread, struct vb_cm_event, owned)
		vb_cm_event_drop(event);
}

int vb_cm_id_destroy(struct vb_cm_id *id)
{
	int error = vb_cm_check_life(id->life);

	if (error)
		return error;
	vb_cm_let_reader_finish(id);
	vb_hook(dying, VB_CM_ID, id);
	vb_cm_id_close(id);
	return 0;
}

void vb_cm_id_free(struct vb_cm_id *id)
{
	vb_cm_keep_qp(id, NULL);
	vb_cm_leave_channel(id);
	free(id->request_qp);
	vb_handle_free(id);
}

static int set_flag(bool *flag, const void *value, size_t size, bool allowed)
{
	int number;

	if (size != sizeof(number))
		return vb_refuse(EINVAL, "the option is an int");
	if (!allowed)
		return vb_refuse(EINVAL, "it is too late to set the option");
	memcpy(&number, value, size);
	*flag = number;
	return 0;
}

static int set_byte(uint8_t *byte, const uint8_t *value, size_t size, uint8_t most)
{
	if (size != sizeof(*byte) || *value > most)
		return vb_refuse(EINVAL, "the option is one byte, at most %u", most);
	*byte = *value;
	return 0;
}

int vb_cm_set_option(struct vb_cm_id *id, int level, int name, const void *value, size_t size)
{
	if (!value)
		return -EFAULT;
	switch (level == RDMA_OPTION_ID ? name : -1) {
	case RDMA_OPTION_ID_TOS:
		return set_byte(&id->tos, value, size, UINT8_MAX);
	case RDMA_OPTION_ID_REUSEADDR:
		return set_flag(&id->reuse_address, value, size, id->state != VB_CM_LISTENING);
	case RDMA_OPTION_ID_AFONLY:
		return set_flag(&id->ipv6_only, value, size, id->state <= VB_CM_BOUND);
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		if (id->rdma.qp_type != IBV_QPT_RC)
			return vb_refuse(EINVAL, "only a reliable connection has an ack timeout");
		return set_byte(&id->ack_timeout, value, size, MAX_ACK_TIMEOUT);
	default:
		return vb_refuse(ENOSYS, "option %d at level %d is not supported", name, level);
	}
}
