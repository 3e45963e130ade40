/* The transport's share of a driver's tables. */
#pragma once

#include "cm/ib_message.h"
#include "drivers/ibta/ports.h"
#include "drivers/ibta/qp.h"

#define IBTA_QP_TYPES                                                                              \
	(VB_BIT(IBV_QPT_RC) | VB_BIT(IBV_QPT_UC) | VB_BIT(IBV_QPT_UD) | VB_BIT(IBV_QPT_XRC_SEND) | \
	 VB_BIT(IBV_QPT_XRC_RECV))
#define IBTA_OPCODES                                                                               \
	((VB_BIT(IBV_WR_ATOMIC_FETCH_AND_ADD + 1) - 1) | VB_BIT(IBV_WR_SEND_WITH_INV) |            \
	 VB_BIT(VB_WR_FLUSH) | VB_BIT(IBV_WR_ATOMIC_WRITE))

/* clang-format off */
#define IBTA_VERBS				\
	.node_type = IBV_NODE_CA,		\
	.transport = IBV_TRANSPORT_IB,		\
	.qp_types = IBTA_QP_TYPES,		\
	.opcodes = IBTA_OPCODES,		\
	.reliable_only = VB_BIT(IBV_WR_SEND_WITH_INV), \
	.qp_size = sizeof(struct ibta_qp),	\
	.close = ibta_close,			\
	.exit = ibta_exit,			\
	.forget = ibta_forget,			\
	.create_qp = ibta_create_qp,		\
	.destroy_qp = ibta_destroy_qp,		\
	.check_address = ibta_check_address,	\
	.prepare = ibta_qp_prepare,		\
	.join_group = ibta_group_join,		\
	.leave_group = ibta_group_leave,	\
	.first_srq_number = ibta_first_srq_number, \
	.moved = ibta_qp_moved,			\
	.take_late_packet = ibta_take_late_packet, \
	.transmit = ibta_qp_transmit

#define IBTA_CM					\
	.protocol = &vb_ib_protocol,		\
	.has_datagrams = true,			\
	.lossy = true,				\
	.binding_size = sizeof(struct ibta_binding), \
	.reaches = ibta_reaches,		\
	.bind = ibta_bind,			\
	.listen = ibta_listen,			\
	.unbind = ibta_unbind,			\
	.hold_block = ibta_block_hold,		\
	.release_block = ibta_block_release,	\
	.block_hold_size = sizeof(int),		\
	.find_qp = ibta_cm_find_qp,		\
	.make_id = ibta_cm_make_id,		\
	.send = ibta_cm_send
/* clang-format on */

/* cm.c */
struct vb_qp *ibta_cm_find_qp(struct vb_device *device, uint32_t number);
uint32_t ibta_cm_make_id(const struct vb_ib_path *path, uint32_t random);
int ibta_cm_find_path(struct vb_ib_path *path);
int ibta_cm_send(struct vb_ib_path *path, const struct vb_ib_message *message);
