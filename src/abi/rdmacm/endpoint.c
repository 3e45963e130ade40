/* The queues that librdmacm makes for an id, and endpoints, which are ids with those. */
#include <rdma/rdma_verbs.h>
#include <stdlib.h>
#include <string.h>

#include "abi/rdmacm/id.h"

#define RESOLVE_TIMEOUT_MS 2000

static void destroy_cq(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
	if (*cq)
		ibv_destroy_cq(*cq);
	if (*channel)
		ibv_destroy_comp_channel(*channel);
	*cq = NULL;
	*channel = NULL;
}

static void destroy_cqs(struct rdma_cm_id *id)
{
	/* A program may have put one of its own in both places. */
	if (id->send_cq == id->recv_cq)
		id->send_cq = NULL;
	if (id->send_cq_channel == id->recv_cq_channel)
		id->send_cq_channel = NULL;
	destroy_cq(&id->send_cq, &id->send_cq_channel);
	destroy_cq(&id->recv_cq, &id->recv_cq_channel);
}

/* Gives the QP the id's CQ, which is made now if neither has one. */
static int provide_cq(struct rdma_cm_id *id, struct ibv_cq **wanted, struct ibv_cq **own,
		      struct ibv_comp_channel **channel, uint32_t size)
{
	if (*wanted)
		return *own && *own != *wanted ? -EINVAL : 0;
	if (!*own && size) {
		*channel = ibv_create_comp_channel(id->verbs);
		*own = *channel ? ibv_create_cq(id->verbs, (int)size, id, *channel, 0) : NULL;
		if (!*own)
			return -errno;
	}
	*wanted = *own;
	return 0;
}

static int create_qp(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	int error = provide_cq(id, &attr->send_cq, &id->send_cq, &id->send_cq_channel,
			       attr->cap.max_send_wr);

	if (!error)
		error = provide_cq(id, &attr->recv_cq, &id->recv_cq, &id->recv_cq_channel,
				   attr->cap.max_recv_wr);
	if (error)
		return error;
	if (!attr->srq)
		attr->srq = id->srq;

	struct ibv_qp *qp = ibv_create_qp_ex(id->verbs, attr);

	if (!qp)
		return -errno;
	error = VB_LOCKED(vb_cm_give_qp(vb_cm_id_of(id), vb_qp_of(qp)));
	if (error)
		ibv_destroy_qp(qp);
	return error;
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *qp_init_attr)
{
	if (VB_ON_ID_AS("rdma_create_qp", id, id->verbs && !id->qp ? 0 : -EINVAL))
		return -1;
	if (!(qp_init_attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !qp_init_attr->pd)
		qp_init_attr->pd = id->pd;
	qp_init_attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
	if (qp_init_attr->pd->context != id->verbs)
		return vb_as_minus_one(-EINVAL);

	struct ibv_cq *send_cq = qp_init_attr->send_cq, *recv_cq = qp_init_attr->recv_cq;
	int error = create_qp(id, qp_init_attr);

	if (error) {
		destroy_cqs(id);
		qp_init_attr->send_cq = send_cq;
		qp_init_attr->recv_cq = recv_cq;
	}
	return vb_as_minus_one(error);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	/* The extended structure starts with the plain one's members, but uses its padding. */
	const size_t common = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
	struct ibv_qp_init_attr_ex attr = { .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd };

	memcpy(&attr, qp_init_attr, common);
	int result = rdma_create_qp_ex(id, &attr);

	memcpy(qp_init_attr, &attr, common);
	return result;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	struct ibv_qp *qp = NULL;

	VB_VERB(__func__, id, (qp = id->qp, 0));
	/* The library clears the id's pointer under its lock, unless the program put it there. */
	if (!qp || ibv_destroy_qp(qp))
		return;
	if (id->qp)
		id->qp = NULL;
	destroy_cqs(id);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
	if (VB_ON_ID_AS("rdma_create_srq", id,
			id->verbs && (attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) ? 0 : -EINVAL))
		return -1;
	if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
		attr->pd = id->pd;
	attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;

	struct ibv_srq *srq = ibv_create_srq_ex(id->verbs, attr);

	if (!srq)
		return -1;
	id->srq = srq;
	return 0;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq_init_attr_ex extended = {
		.srq_context = attr->srq_context,
		.attr = attr->attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
		.srq_type = IBV_SRQT_BASIC,
		.pd = pd,
	};
	int result = rdma_create_srq_ex(id, &extended);

	attr->attr = extended.attr;
	return result;
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
	if (id->srq && !ibv_destroy_srq(id->srq))
		id->srq = NULL;
}

static int prepare_listener(struct rdma_cm_id *id, const struct rdma_addrinfo *info,
			    struct ibv_pd *pd, const struct ibv_qp_init_attr *attr)
{
	struct vb_cm_id *own = vb_cm_id_of(id);

	if (rdma_bind_addr(id, info->ai_src_addr))
		return -1;
	if (pd)
		id->pd = pd;
	if (!attr)
		return 0;
	own->request_qp = malloc(sizeof(*attr));
	if (!own->request_qp)
		return -1;
	*own->request_qp = *attr;
	own->request_qp->qp_type = id->qp_type;
	return 0;
}

static int prepare_caller(struct rdma_cm_id *id, const struct rdma_addrinfo *info,
			  struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	if (rdma_resolve_addr(id, info->ai_src_addr, info->ai_dst_addr, RESOLVE_TIMEOUT_MS) ||
	    rdma_resolve_route(id, RESOLVE_TIMEOUT_MS))
		return -1;
	if (!attr)
		return 0;
	attr->qp_type = id->qp_type;
	return rdma_create_qp(id, pd, attr);
}

int rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *res, struct ibv_pd *pd,
		   struct ibv_qp_init_attr *qp_init_attr)
{
	struct rdma_cm_id *made;

	if (vb_create_id(NULL, &made, NULL, res->ai_port_space, res->ai_qp_type))
		return -1;
	if (res->ai_flags & RAI_PASSIVE ? prepare_listener(made, res, pd, qp_init_attr)
					: prepare_caller(made, res, pd, qp_init_attr)) {
		int error = -errno;

		rdma_destroy_ep(made);
		return vb_as_minus_one(error);
	}
	*id = made;
	return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
	if (id->qp)
		rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	rdma_destroy_id(id);
}
