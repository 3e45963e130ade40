/* Address handles. */
#include "core/ah.h"

#include "abi/ibverbs/object.h"

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct vb_ah *ah = NULL;
	int error = VB_ON(pd, vb_ah_create(vb_pd_of(pd), attr, &ah));

	return vb_as_null(error, ah);
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port_num, struct ibv_wc *wc,
			struct ibv_grh *grh, struct ibv_ah_attr *ah_attr)
{
	return vb_as_minus_one(
		VB_IN_CONTEXT(context, vb_address_of_sender(vb_device_of(context->device), port_num,
							    wc, grh, ah_attr)));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
				     uint8_t port_num)
{
	struct ibv_ah_attr attr;

	return ibv_init_ah_from_wc(pd->context, port_num, wc, grh, &attr)
		       ? NULL
		       : ibv_create_ah(pd, &attr);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return vb_as_errno(VB_ON(ah, vb_ah_destroy(vb_ah_of(ah))));
}
