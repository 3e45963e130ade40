/* XRC domains, their SRQs, and receive queue pairs that exist already. */
#include "core/xrc.h"

#include "abi/ibverbs/object.h"

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
	struct vb_xrcd *xrcd = NULL;
	int error = VB_NAMED("ibv_open_xrcd", context, context,
			     vb_xrcd_open(vb_context_of(context), attr, &xrcd));

	return vb_as_null(error, xrcd);
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
	return vb_as_errno(
		VB_NAMED("ibv_close_xrcd", xrcd, xrcd->context, vb_xrcd_close(vb_xrcd_of(xrcd))));
}

/* The header sends a basic SRQ to ibv_create_srq, unless its mask has members that it needs not. */
static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *init)
{
	struct vb_srq *srq = NULL;

	if ((init->comp_mask & IBV_SRQ_INIT_ATTR_PD) &&
	    (!(init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) || init->srq_type == IBV_SRQT_BASIC))
		return ibv_create_srq(init->pd, (struct ibv_srq_init_attr *)init);
	int error =
		VB_NAMED("ibv_create_srq", init->comp_mask & IBV_SRQ_INIT_ATTR_PD ? init->pd : NULL,
			 context, vb_xrc_srq_create(vb_context_of(context), init, &srq));

	return vb_as_null(error, srq);
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
	if (!vb_srq_of(srq)->xrcd)
		return vb_as_errno(-EINVAL);
	*number = vb_srq_of(srq)->number;
	return 0;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	struct vb_qp *qp = NULL;
	int error = VB_NAMED("ibv_open_qp", context, context,
			     vb_xrc_handle_open(vb_context_of(context), attr, &qp));

	return vb_as_null(error, qp);
}

void vb_offer_xrc_verbs(struct verbs_context *verbs)
{
	verbs->open_xrcd = open_xrcd;
	verbs->close_xrcd = close_xrcd;
	verbs->create_srq_ex = create_srq_ex;
	verbs->get_srq_num = get_srq_num;
	verbs->open_qp = open_qp;
}
