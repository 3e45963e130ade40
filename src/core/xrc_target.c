/* XRC receive queue pairs. A handle is a vb_qp that stays in RESET and has no queues. */
#include <errno.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/responder.h"
#include "core/roster.h"
#include "core/xrc.h"

#define OPEN_MASK (IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE)

/* No region is in this one. */
static struct vb_pd no_pd;

static int compare(const struct vb_qp *a, const struct vb_qp *b)
{
	return (a->ibv.qp_num > b->ibv.qp_num) - (a->ibv.qp_num < b->ibv.qp_num);
}

RB_GENERATE_INTERNAL(vb_target_tree, vb_qp, xrc.by_number, compare, __attribute__((unused)) static)

static void free_target(struct vb_qp *target)
{
	free(target->shared_copy);
	free(target->replies);
	vb_roster_free(target);
}

int vb_xrc_target_create(struct vb_xrc_domain *domain, uint32_t number, struct vb_qp **created)
{
	const struct vb_driver *driver = domain->device->driver;
	struct vb_qp *target = vb_roster_allocate(VB_QP, driver->qp_size);

	if (!target)
		return -ENOMEM;
	target->ibv = (struct ibv_qp){ .context = vb_xrc_domain_context(domain),
				       .qp_num = number,
				       .qp_type = IBV_QPT_XRC_RECV };
	target->driver = driver;
	target->device = domain->device;
	target->opcodes = vb_driver_opcodes(driver, IBV_QPT_XRC_RECV);
	target->max_message = domain->device->port.max_msg_sz;
	target->irregular = vb_observed();
	target->pd = &no_pd;
	target->shared_copy =
		malloc(sizeof(struct vb_receive) + VB_MAX_SGE * sizeof(struct ibv_sge));
	target->xrc = (struct vb_xrc_role){ .domain = domain, .holds = 1 };
	vb_list_init(&target->xrc.handles);
	int error = target->shared_copy ? vb_qp_allocate_replies(target) : -ENOMEM;

	if (!error)
		error = driver->create_qp(target);
	if (error) {
		free_target(target);
		return error;
	}
	vb_list_append(&domain->targets, &target->xrc.node);
	RB_INSERT(vb_target_tree, &domain->by_number, target);
	*created = target;
	return 0;
}

static struct vb_qp *find_target(struct vb_xrc_domain *domain, uint32_t number)
{
	struct vb_qp key = { .ibv.qp_num = number };

	return RB_FIND(vb_target_tree, &domain->by_number, &key);
}

void vb_xrc_target_destroy(struct vb_qp *target)
{
	/* By this the driver tells its end from a reset. */
	target->xrc.holds = 0;
	vb_qp_move(target, IBV_QPS_RESET);
	target->driver->destroy_qp(target);
	vb_list_remove(&target->xrc.node);
	RB_REMOVE(vb_target_tree, &target->xrc.domain->by_number, target);
	free_target(target);
}

void vb_xrc_target_release(struct vb_qp *target)
{
	if (--target->xrc.holds == 0)
		vb_xrc_target_destroy(target);
}

static void tell_driver_of_handles(struct vb_qp *target)
{
	if (target->driver->handles_changed)
		target->driver->handles_changed(target);
}

static int add_handle(struct vb_xrcd *xrcd, struct vb_qp *target, void *qp_context,
		      struct vb_qp **created)
{
	struct vb_context *context = vb_context_of(xrcd->ibv.context);
	int error = vb_object_admit(context, VB_QP);
	struct vb_qp *handle = error ? NULL : calloc(1, sizeof(*handle));

	if (!handle)
		return error ? error : -ENOMEM;
	handle->ibv = (struct ibv_qp){
		.context = xrcd->ibv.context,
		.qp_context = qp_context,
		.handle = vb_object_add(context, &handle->object, VB_QP, vb_qp_discard),
		.qp_num = target->ibv.qp_num,
		.qp_type = IBV_QPT_XRC_RECV,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	handle->driver = target->driver;
	handle->device = target->device;
	handle->xrc = (struct vb_xrc_role){ .target = target, .xrcd = xrcd };
	vb_list_append(&target->xrc.handles, &handle->xrc.node);
	target->xrc.holds++;
	xrcd->object.users++;
	tell_driver_of_handles(target);
	vb_object_announce(&handle->object, handle);
	*created = handle;
	return 0;
}

int vb_xrc_handle_create(struct vb_context *context, struct ibv_qp_init_attr_ex *init,
			 struct vb_qp **created)
{
	struct vb_qp *target;

	if (!(init->comp_mask & IBV_QP_INIT_ATTR_XRCD) || !init->xrcd ||
	    init->xrcd->context != &context->verbs.context)
		return vb_refuse(EINVAL, "an XRC receive QP needs a domain of its context");
	int error = vb_xrc_target_create(vb_xrcd_of(init->xrcd)->domain, 0, &target);

	if (error)
		return error;
	error = add_handle(vb_xrcd_of(init->xrcd), target, init->qp_context, created);
	vb_xrc_target_release(target);
	return error;
}

int vb_xrc_handle_open(struct vb_context *context, const struct ibv_qp_open_attr *attr,
		       struct vb_qp **opened)
{
	if ((attr->comp_mask & ~(uint32_t)IBV_QP_OPEN_ATTR_CONTEXT) != OPEN_MASK || !attr->xrcd ||
	    attr->xrcd->context != &context->verbs.context || attr->qp_type != IBV_QPT_XRC_RECV)
		return vb_refuse(EINVAL,
				 "opening a QP takes a number, a domain and IBV_QPT_XRC_RECV");
	struct vb_xrcd *xrcd = vb_xrcd_of(attr->xrcd);
	const struct vb_driver *driver = context->device->driver;

	if (!find_target(xrcd->domain, attr->qp_num) && driver->seek_target)
		driver->seek_target(attr->qp_num);
	struct vb_qp *target = find_target(xrcd->domain, attr->qp_num);

	if (!target)
		return vb_refuse(EINVAL, "the domain has no XRC receive QP %#x", attr->qp_num);
	return add_handle(xrcd, target,
			  attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT ? attr->qp_context : NULL,
			  opened);
}

void vb_xrc_handle_close(struct vb_qp *handle)
{
	vb_list_remove(&handle->xrc.node);
	handle->xrc.xrcd->object.users--;
	tell_driver_of_handles(handle->xrc.target);
	vb_xrc_target_release(handle->xrc.target);
}

enum vb_fault vb_xrc_select(struct vb_qp *target, uint32_t srq_number)
{
	struct vb_srq *srq = vb_xrc_srq_find(srq_number);

	if (!srq || srq->xrcd->domain != target->xrc.domain)
		return vb_responder_refuse(target, VB_FAULT_NO_SRQ, "its XRC domain has no SRQ %#x",
					   srq_number);
	if (target->receiving && srq != target->srq)
		return vb_responder_refuse(target, VB_FAULT_MALFORMED,
					   "the SRQ changed in the middle of a message");
	target->srq = srq;
	target->pd = srq->pd;
	target->recv_cq = srq->cq;
	return VB_NO_FAULT;
}

void vb_xrc_deselect(struct vb_qp *target)
{
	target->srq = NULL;
	target->pd = &no_pd;
	target->recv_cq = NULL;
}
