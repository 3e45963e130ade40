#include "core/qp.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/multicast.h"
#include "core/receive.h"
#include "core/roster.h"
#include "core/send.h"
#include "core/xrc.h"
#include "os/clock.h"

#define KNOWN_MASK                                                                                 \
	(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |             \
	 IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)

int vb_work_queue_init(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
		       uint32_t max_sge, size_t slot_size)
{
	uint32_t slots = vb_round_to_power_of_two(depth);

	*queue = (struct vb_work_queue){
		.stride = (uint32_t)roundup(slot_size, sizeof(uint64_t)),
		.mask = slots - 1,
		.depth = depth,
		.max_sge = max_sge,
	};
	queue->slots = vb_storage_get(&queue->storage, vb_pd_of(pd), (size_t)slots * queue->stride);
	return queue->slots ? 0 : -ENOMEM;
}

int vb_work_queue_resize(struct vb_work_queue *queue, struct ibv_pd *pd, uint32_t depth,
			 uint32_t max_sge, size_t slot_size)
{
	struct vb_work_queue resized;

	if (vb_work_queue_init(&resized, pd, depth, max_sge, slot_size))
		return -ENOMEM;
	for (uint32_t index = queue->freed; index != queue->posted; index++)
		memcpy(vb_work_queue_slot(&resized, index), vb_work_queue_slot(queue, index),
		       queue->stride);
	resized.posted = queue->posted;
	resized.done = queue->done;
	resized.freed = queue->freed;
	vb_storage_put(&queue->storage);
	*queue = resized;
	return 0;
}

static int check_capacity(const struct vb_device *device, const struct ibv_qp_init_attr_ex *init)
{
	const struct ibv_qp_cap *cap = &init->cap;
	const struct {
		const char *name;
		uint32_t asked;
		int most;
	} limits[] = {
		{ "max_send_wr", cap->max_send_wr, device->attr.max_qp_wr },
		{ "max_send_sge", cap->max_send_sge, device->attr.max_sge },
		{ "max_recv_wr", init->srq ? 0 : cap->max_recv_wr, device->attr.max_qp_wr },
		{ "max_recv_sge", init->srq ? 0 : cap->max_recv_sge, device->attr.max_sge },
		{ "max_inline_data", cap->max_inline_data, VB_MAX_INLINE },
	};

	for (size_t i = 0; i < vb_count_of(limits); i++)
		if (limits[i].asked > (uint32_t)limits[i].most)
			return vb_refuse(EINVAL, "%s %u is above the device's %d", limits[i].name,
					 limits[i].asked, limits[i].most);
	return 0;
}

static uint32_t create_flags_of(const struct ibv_qp_init_attr_ex *init)
{
	return init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS ? init->create_flags : 0;
}

/* Each flag is the bit of its opcode, but for the last two. */
static uint64_t opcodes_asked(uint64_t send_ops_flags)
{
	const uint64_t same = VB_BIT(IBV_WR_TSO + 1) - 1;
	const int shift = IBV_WR_ATOMIC_WRITE - __builtin_ctz(IBV_QP_EX_WITH_ATOMIC_WRITE);

	return send_ops_flags > UINT32_MAX
		       ? UINT64_MAX
		       : (send_ops_flags & same) | (send_ops_flags & ~same) << shift;
}

static int check_extensions(const struct vb_device *device, const struct ibv_qp_init_attr_ex *init)
{
	uint32_t flags = init->qp_type == IBV_QPT_UD ? IBV_QP_CREATE_BLOCK_SELF_MCAST_LB : 0;
	uint64_t opcodes = vb_driver_opcodes(device->driver, init->qp_type);

	if (init->comp_mask & ~(uint32_t)KNOWN_MASK)
		return vb_refuse(EOPNOTSUPP, "QP comp_mask %#x is not supported", init->comp_mask);
	if (create_flags_of(init) & ~flags)
		return vb_refuse(EOPNOTSUPP, "create_flags %#x are not supported",
				 init->create_flags);
	if ((init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
	    (opcodes_asked(init->send_ops_flags) & ~opcodes))
		return vb_refuse(EOPNOTSUPP,
				 "this QP type of %s lacks some of send_ops_flags %#" PRIx64,
				 device->ibv.name, init->send_ops_flags);
	return 0;
}

static int check_init(struct vb_context *context, const struct ibv_qp_init_attr_ex *init)
{
	const struct ibv_context *owner = &context->verbs.context;
	const struct vb_device *device = context->device;

	if (init->qp_type < IBV_QPT_RC ||
	    (init->qp_type > IBV_QPT_XRC_RECV && init->qp_type != IBV_QPT_DRIVER))
		return vb_refuse(EINVAL, "%d is not a QP type", init->qp_type);
	if (init->qp_type == IBV_QPT_DRIVER || !(device->driver->qp_types & VB_BIT(init->qp_type)))
		return vb_refuse(EOPNOTSUPP, "%s has no QP type %d", device->ibv.name,
				 init->qp_type);
	if (init->qp_type == IBV_QPT_XRC_RECV)
		return check_extensions(device, init);
	if (!(init->comp_mask & IBV_QP_INIT_ATTR_PD) || !init->pd || !init->send_cq ||
	    !init->recv_cq)
		return vb_refuse(EINVAL, "a QP needs a PD, a send CQ and a receive CQ");
	if (init->pd->context != owner || init->send_cq->context != owner ||
	    init->recv_cq->context != owner || (init->srq && init->srq->context != owner))
		return vb_refuse(EINVAL, "a QP's PD, CQs and SRQ must share its context");
	if (init->srq && vb_srq_of(init->srq)->xrcd)
		return vb_refuse(EINVAL, "an XRC SRQ belongs to its domain, not to a QP");
	int error = check_extensions(device, init);

	if (!error)
		error = check_capacity(device, init);
	return error ? error : vb_object_admit(context, VB_QP);
}

int vb_qp_allocate_replies(struct vb_qp *qp)
{
	qp->reply_mask = vb_round_to_power_of_two((uint32_t)qp->device->attr.max_qp_rd_atom) - 1;
	qp->replies = reallocarray(NULL, qp->reply_mask + 1, sizeof(*qp->replies));
	return qp->replies ? 0 : -ENOMEM;
}

static int allocate_queues(struct vb_qp *qp, const struct ibv_qp_cap *cap)
{
	size_t payload = MAX(cap->max_send_sge * sizeof(struct ibv_sge), cap->max_inline_data);
	int error = vb_work_queue_init(&qp->sq, qp->ibv.pd, cap->max_send_wr, cap->max_send_sge,
				       sizeof(struct vb_send) + payload);

	if (error)
		return error;
	if (vb_qp_is_reliable(qp) && vb_qp_allocate_replies(qp))
		return -ENOMEM;
	if (!qp->srq)
		return vb_receive_queue_init(&qp->own_rq, qp->ibv.pd, cap->max_recv_wr,
					     cap->max_recv_sge);
	qp->shared_copy = malloc(qp->srq->rq.stride);
	return qp->shared_copy ? 0 : -ENOMEM;
}

static void free_queues(struct vb_qp *qp)
{
	vb_storage_put(&qp->sq.storage);
	vb_storage_put(&qp->own_rq.storage);
	free(qp->shared_copy);
	free(qp->replies);
}

static void count_uses(struct vb_qp *qp, int change)
{
	vb_pd_of(qp->ibv.pd)->object.users += (unsigned int)change;
	qp->send_cq->object.users += (unsigned int)change;
	qp->recv_cq->object.users += (unsigned int)change;
	if (qp->srq)
		qp->srq->object.users += (unsigned int)change;
}

void vb_qp_discard(struct vb_object *object)
{
	struct vb_qp *qp = vb_container_of(object, struct vb_qp, object);

	vb_groups_detach(qp);
	vb_qp_destroy(qp);
	vb_handle_free(qp);
}

static struct ibv_qp_cap grant(const struct ibv_qp_init_attr_ex *init)
{
	struct ibv_qp_cap cap = init->cap;

	cap.max_send_sge = MAX(cap.max_send_sge, 1);
	cap.max_recv_sge = init->srq ? 0 : MAX(cap.max_recv_sge, 1);
	cap.max_recv_wr = init->srq ? 0 : cap.max_recv_wr;
	/* Inline data takes the place of the scatter list, so that much is free. */
	cap.max_inline_data =
		MAX(cap.max_inline_data, cap.max_send_sge * (uint32_t)sizeof(struct ibv_sge));
	return cap;
}

static int create(struct vb_context *context, struct ibv_qp_init_attr_ex *init,
		  struct vb_qp **created)
{
	const struct vb_driver *driver = context->device->driver;
	int error = check_init(context, init);

	if (!error && init->qp_type == IBV_QPT_XRC_RECV)
		return vb_xrc_handle_create(context, init, created);
	struct vb_qp *qp = error ? NULL : vb_roster_allocate(VB_QP, driver->qp_size);

	if (!qp)
		return error ? error : -ENOMEM;
	qp->ibv = (struct ibv_qp){
		.context = &context->verbs.context,
		.qp_context = init->qp_context,
		.pd = init->pd,
		.send_cq = init->send_cq,
		.recv_cq = init->recv_cq,
		.srq = init->srq,
		.qp_type = init->qp_type,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.cond = PTHREAD_COND_INITIALIZER,
	};
	qp->driver = driver;
	qp->transmit = driver->transmit;
	qp->device = context->device;
	qp->pd = vb_pd_of(init->pd)->protection;
	qp->send_cq = vb_cq_of(init->send_cq);
	qp->recv_cq = vb_cq_of(init->recv_cq);
	qp->srq = init->srq ? vb_srq_of(init->srq) : NULL;
	qp->opcodes = vb_driver_opcodes(driver, init->qp_type);
	qp->max_message = init->qp_type == IBV_QPT_UD ? vb_mtu_bytes(qp->device->port.active_mtu)
						      : qp->device->port.max_msg_sz;
	qp->always_signal = init->sq_sig_all ? IBV_SEND_SIGNALED : 0;
	qp->irregular = vb_observed();
	qp->attr.cap = grant(init);
	qp->inline_asked = init->cap.max_inline_data;
	qp->deaf_to_itself = create_flags_of(init) & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
	if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
		vb_builder_init(qp, (uint32_t)opcodes_asked(init->send_ops_flags));

	error = allocate_queues(qp, &qp->attr.cap);
	if (!error)
		error = driver->create_qp(qp);
	if (error) {
		free_queues(qp);
		vb_roster_free(qp);
		return error;
	}
	qp->ibv.handle = vb_object_add(context, &qp->object, VB_QP, vb_qp_discard);
	count_uses(qp, 1);
	init->cap = qp->attr.cap;
	vb_object_announce(&qp->object, qp);
	*created = qp;
	return 0;
}

int vb_qp_create(struct vb_context *context, struct ibv_qp_init_attr_ex *init,
		 struct vb_qp **created)
{
	if (init->qp_type != IBV_QPT_XRC_SEND)
		return create(context, init, created);
	/* Whatever it says about receiving is ignored. */
	struct ibv_qp_init_attr_ex sender = {
		.qp_context = init->qp_context,
		.send_cq = init->send_cq,
		.recv_cq = init->send_cq,
		.cap = { init->cap.max_send_wr, 0, init->cap.max_send_sge, 0,
			 init->cap.max_inline_data },
		.qp_type = init->qp_type,
		.sq_sig_all = init->sq_sig_all,
		.comp_mask = init->comp_mask,
		.pd = init->pd,
		.create_flags = create_flags_of(init),
		.send_ops_flags = init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
					  ? init->send_ops_flags
					  : 0,
	};
	int error = create(context, &sender, created);

	init->cap = sender.cap;
	return error;
}

int vb_qp_destroy(struct vb_qp *qp)
{
	/* What a card would have taken in by now still arrives. */
	vb_progress(VB_PASS_THOROUGH);
	int error = vb_object_remove(vb_context_of(qp->ibv.context), &qp->object);

	if (error)
		return error;
	if (qp->xrc.target) {
		vb_xrc_handle_close(qp);
		return 0;
	}
	vb_qp_move(qp, IBV_QPS_RESET);
	if (qp->keeper)
		qp->tell_destroyed(qp);
	qp->driver->destroy_qp(qp);
	count_uses(qp, -1);
	free_queues(qp);
	return 0;
}

int vb_qp_query(struct vb_qp *qp, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init)
{
	const struct vb_qp *real = qp->xrc.target ? qp->xrc.target : qp;

	vb_progress(VB_PASS_THOROUGH);
	*attr = real->attr;
	attr->qp_state = real->state;
	vb_hook(queried, qp, &attr->qp_state);
	attr->cur_qp_state = qp->ibv.state = attr->qp_state;
	attr->sq_draining = qp->state == IBV_QPS_SQD && qp->sq.done != qp->drain_to;
	*init = (struct ibv_qp_init_attr){
		.qp_context = qp->ibv.qp_context,
		.send_cq = qp->ibv.send_cq,
		.recv_cq = qp->ibv.recv_cq,
		.srq = qp->ibv.srq,
		.cap = qp->attr.cap,
		.qp_type = qp->ibv.qp_type,
		.sq_sig_all = qp->always_signal != 0,
	};
	return 0;
}

static void reset(struct vb_qp *qp)
{
	/* An XRC target's completions belong to the SRQs. */
	if (!qp->xrc.domain) {
		vb_cq_purge(qp->send_cq, qp->ibv.qp_num);
		vb_cq_purge(qp->recv_cq, qp->ibv.qp_num);
	}
	if (qp->srq && qp->receiving)
		qp->srq->rq.freed++;
	qp->sq.posted = qp->sq.done = qp->sq.freed = qp->sent = qp->reported = qp->reads_sent = 0;
	qp->own_rq.posted = qp->own_rq.done = qp->own_rq.freed = 0;
	qp->locals = 0;
	vb_timer_stop(&qp->after_locals);
	qp->receiving = NULL;
	qp->replies_done = qp->replies_accepted = 0;
	qp->heard_in_rtr = false;
	qp->attr = (struct ibv_qp_attr){ .cap = qp->attr.cap };
	qp->fault = VB_NO_FAULT;
	qp->cause[0] = qp->first_error[0] = '\0';
	qp->irregular = vb_observed();
}

void vb_qp_move(struct vb_qp *qp, enum ibv_qp_state state)
{
	enum ibv_qp_state from = qp->state;

	vb_assert_locked();
	qp->state = state;
	if (from != state)
		vb_log_debug("%s: QP %#x goes from %s to %s", qp->device->ibv.name, qp->ibv.qp_num,
			     vb_qp_state_name(from), vb_qp_state_name(state));
	vb_hook(moved, qp, from);
	if (qp->object.adapter)
		qp->object.adapter->moved(qp->object.adapter, from);
	qp->driver->moved(qp, from);

	if (state == IBV_QPS_RESET) {
		reset(qp);
	} else if (state == IBV_QPS_SQE) {
		vb_send_flush(qp);
	} else if (state == IBV_QPS_ERR) {
		qp->replies_done = qp->replies_accepted;
		vb_send_flush(qp);
		vb_receive_flush(qp);
		if (qp->ibv.srq && from != IBV_QPS_ERR)
			vb_qp_raise(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	}
}

static void raise_on(struct vb_qp *qp, enum ibv_event_type event)
{
	if (vb_hook_ask(delays_qp_event, qp, event))
		return;
	vb_async_raise(vb_context_of(qp->ibv.context), &qp->object,
		       (struct ibv_async_event){ .element.qp = &qp->ibv, .event_type = event });
}

void vb_qp_raise(struct vb_qp *qp, enum ibv_event_type event)
{
	if (!qp->xrc.domain) {
		raise_on(qp, event);
		return;
	}
	vb_list_each(handle, &qp->xrc.handles, struct vb_qp, xrc.node)
		raise_on(handle, event);
}

void vb_qp_report(struct vb_qp *qp, const char *heading)
{
	qp->counters.errors++;
	if (!qp->first_error[0])
		(void)snprintf(qp->first_error, sizeof(qp->first_error), "%s: %s", heading,
			       qp->cause);
	vb_log_error("%s: QP %#x: %s: %s", qp->device->ibv.name, qp->ibv.qp_num, heading,
		     qp->cause);
}

void vb_qp_fail(struct vb_qp *qp, enum ibv_event_type event, const char *format, ...)
{
	va_list arguments;

	if (qp->state == IBV_QPS_ERR)
		return;
	va_start(arguments, format);
	(void)vsnprintf(qp->cause, sizeof(qp->cause), format, arguments);
	va_end(arguments);
	vb_qp_report(qp, event == IBV_EVENT_QP_FATAL ? "failed" : "refused its peer's request");
	vb_hook(failed, qp, IBV_WC_SUCCESS, NULL);
	vb_qp_raise(qp, event);
	vb_qp_move(qp, IBV_QPS_ERR);
}

const char *vb_qp_state_name(enum ibv_qp_state state)
{
	static const char *const names[] = VB_QP_STATE_NAMES;

	return (size_t)state < vb_count_of(names) ? names[state] : "an unknown state";
}

uint64_t vb_qp_ack_timeout(const struct vb_qp *qp)
{
	return qp->attr.timeout ? UINT64_C(4096) << qp->attr.timeout : VB_NEVER;
}

/* 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on; zero is the longest. */
uint64_t vb_rnr_delay(uint8_t code)
{
	unsigned int step = code % 32 ? code % 32 : 32;

	return (step % 2 && step > 1 ? 15 : 10) * VB_MICROSECOND << (step / 2);
}
