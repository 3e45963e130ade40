/* What the calls on ids share. */
#pragma once

#include "abi/ibverbs/object.h"
#include "abi/rdmacm/newer.h"
#include "cm/cm.h"

/* Evaluates `call` under the lock, unless the id is inherited or closed. Fails as librdmacm does.
 */
#define VB_ON_ID(id, call) VB_ON_ID_AS(__func__, id, call)
#define VB_ON_ID_AS(name, id, call)                                                                \
	vb_as_minus_one(VB_VERB(name, id, vb_cm_check_id(vb_cm_id_of(id)) ?: (call)))

/* Has the connection manager's contexts opened, if they are not yet. */
int vb_open_devices(void);
int vb_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		 enum rdma_port_space space, enum ibv_qp_type type);
