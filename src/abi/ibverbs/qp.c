/* Queue pairs. Posting goes straight to the core. */
#include "core/qp.h"

#include <stdlib.h>
#include <string.h>

#include "abi/ibverbs/object.h"
#include "core/multicast.h"

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
	struct vb_qp *qp = NULL;
	int error = VB_NAMED("ibv_create_qp", context, context,
			     vb_call_uses(init->pd) ?: vb_call_uses(init->send_cq) ?: vb_call_uses(init->recv_cq) ?: vb_call_uses(init->srq) ?: vb_qp_create(vb_context_of(context), init, &qp));

	return vb_as_null(error, qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	struct ibv_qp_init_attr_ex init = { .pd = pd };

	/* The extended structure starts with the plain one's members, but uses its padding. */
	memcpy(&init, qp_init_attr, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
	init.comp_mask = IBV_QP_INIT_ATTR_PD;
	struct ibv_qp *qp = create_qp_ex(pd->context, &init);

	qp_init_attr->cap = init.cap;
	return qp;
}

/* Only a queue pair created with send_ops_flags has the extended interface. */
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	return vb_qp_of(qp)->ex.wr_start ? &vb_qp_of(qp)->ex : NULL;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	return vb_as_errno(VB_ON(qp, vb_qp_modify(vb_qp_of(qp), attr, attr_mask)));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
		 struct ibv_qp_init_attr *init_attr)
{
	return vb_as_errno(VB_ON(qp, vb_qp_query(vb_qp_of(qp), attr, init_attr)));
}

/* Only the end of a Write is ordered, not each byte of a message. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct vb_qp *own = vb_qp_of(qp);
	int error = VB_ON(qp, vb_qp_destroy(own));

	if (error)
		return vb_as_errno(error);
	VB_AWAIT_ACKNOWLEDGED(qp, events_completed, own->object.async_events);
	vb_handle_free(own);
	return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return vb_as_errno(VB_ON(qp, vb_group_attach(vb_qp_of(qp), gid, lid)));
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return vb_as_errno(VB_ON(qp, vb_group_detach(vb_qp_of(qp), gid, lid)));
}

void vb_offer_qp_verbs(struct verbs_context *verbs)
{
	verbs->create_qp_ex = create_qp_ex;
}
