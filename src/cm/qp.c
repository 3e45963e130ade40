/* An id's queue pair. Either may be destroyed first, so each knows of the other. */
#include <errno.h>

#include "cm/id.h"
#include "core/log.h"

static void qp_destroyed(struct vb_qp *qp)
{
	struct vb_cm_id *id = qp->keeper;
	const struct vb_cm_protocol *protocol = vb_cm_driver_of(id)->protocol;

	vb_cm_keep_qp(id, NULL);
	if (id->rdma.qp == &qp->ibv)
		id->rdma.qp = NULL;
	if (id->connection && protocol->qp_destroyed)
		protocol->qp_destroyed(id);
}

void vb_cm_keep_qp(struct vb_cm_id *id, struct vb_qp *qp)
{
	if (id->qp)
		id->qp->keeper = NULL;
	id->qp = qp;
	if (!qp)
		return;
	if (qp->keeper && qp->keeper != id)
		((struct vb_cm_id *)qp->keeper)->qp = NULL;
	qp->keeper = id;
	qp->tell_destroyed = qp_destroyed;
}

int vb_cm_qp_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	if (!id->device)
		return vb_refuse(EINVAL, "the id has no device yet");
	*attr = (struct ibv_qp_attr){ .qp_state = attr->qp_state };
	return vb_cm_driver_of(id)->protocol->qp_attr(id, attr, mask);
}

static int move(const struct vb_cm_id *id, struct vb_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask = IBV_QP_STATE, error = 0;

	if (vb_cm_is_datagram(id) && state == IBV_QPS_RTS)
		mask |= IBV_QP_SQ_PSN;
	else if (state == IBV_QPS_INIT || (state != IBV_QPS_ERR && !vb_cm_is_datagram(id)))
		error = vb_cm_qp_attr(id, &attr, &mask);
	return error ? error : vb_qp_modify(qp, &attr, mask);
}

int vb_cm_move_qp(struct vb_cm_id *id, enum ibv_qp_state state)
{
	struct vb_qp *qp = id->rdma.qp ? vb_qp_of(id->rdma.qp) : NULL;

	/* The checker leaves the id pointing to a QP that was destroyed behind its back. */
	return qp && vb_listed(&qp->object.node) ? move(id, qp, state) : 0;
}

int vb_cm_give_qp(struct vb_cm_id *id, struct vb_qp *qp)
{
	enum ibv_qp_state last = vb_cm_is_datagram(id) ? IBV_QPS_RTS : IBV_QPS_INIT;

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= last; state++) {
		int error = move(id, qp, state);

		if (error)
			return error;
	}
	vb_cm_keep_qp(id, qp);
	id->rdma.qp = &qp->ibv;
	id->rdma.pd = qp->ibv.pd;
	return 0;
}
