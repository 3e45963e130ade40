/* Shared receive queues. */
#include <stdlib.h>

#include "abi/ibverbs/object.h"
#include "core/receive.h"

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
	struct vb_srq *srq = NULL;
	int error = VB_ON(pd, vb_srq_create(vb_pd_of(pd), srq_init_attr, &srq));

	return vb_as_null(error, srq);
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
	return vb_as_errno(VB_ON(srq, vb_srq_modify(vb_srq_of(srq), srq_attr, srq_attr_mask)));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
	return vb_as_errno(VB_ON(srq, vb_srq_query(vb_srq_of(srq), srq_attr)));
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	struct vb_srq *own = vb_srq_of(srq);
	int error = VB_ON(srq, vb_srq_destroy(own));

	if (error)
		return vb_as_errno(error);
	VB_AWAIT_ACKNOWLEDGED(srq, events_completed, own->object.async_events);
	vb_handle_free(own);
	return 0;
}
