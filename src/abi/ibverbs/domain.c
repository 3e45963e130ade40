/* Protection, parent and thread domains. */
#include "core/domain.h"

#include "abi/ibverbs/object.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct vb_pd *pd = NULL;
	int error = VB_IN_CONTEXT(context, vb_pd_create(vb_context_of(context), &pd));

	return vb_as_null(error, pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return vb_as_errno(VB_ON(pd, vb_pd_destroy(vb_pd_of(pd))));
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
					  struct ibv_parent_domain_init_attr *attr)
{
	struct vb_pd *pd = NULL;
	int error = VB_NAMED("ibv_alloc_parent_domain", context, context,
			     vb_parent_domain_create(vb_context_of(context), attr, &pd));

	return vb_as_null(error, pd);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct vb_td *td = NULL;
	int error = VB_NAMED("ibv_alloc_td", context, context,
			     vb_td_create(vb_context_of(context), attr, &td));

	return vb_as_null(error, td);
}

static int dealloc_td(struct ibv_td *td)
{
	return vb_as_errno(
		VB_NAMED("ibv_dealloc_td", td, td->context, vb_td_destroy(vb_td_of(td))));
}

void vb_offer_domain_verbs(struct verbs_context *verbs)
{
	verbs->alloc_parent_domain = alloc_parent_domain;
	verbs->alloc_td = alloc_td;
	verbs->dealloc_td = dealloc_td;
}
