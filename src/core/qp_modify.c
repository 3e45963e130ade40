/* The queue pair state machine: which moves exist, and which attributes each one takes. */
#include <errno.h>
#include <string.h>

#include "core/ah.h"
#include "core/log.h"
#include "core/qp.h"
#include "core/send.h"

#define ACCESS IBV_QP_ACCESS_FLAGS
#define PLACE (IBV_QP_PKEY_INDEX | IBV_QP_PORT)
#define PEER (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define RESPONDER (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define REQUESTER (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
#define PATHS (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define LIVE_UC (IBV_QP_CUR_STATE | ACCESS | PATHS)
#define LIVE_RC (LIVE_UC | IBV_QP_MIN_RNR_TIMER)
#define LIVE_UD (IBV_QP_CUR_STATE | IBV_QP_QKEY)
#define DRAINED_UC (IBV_QP_AV | IBV_QP_PKEY_INDEX | ACCESS | PATHS)
#define NOTIFY IBV_QP_EN_SQD_ASYNC_NOTIFY
#define PSN_MASK 0xffffffU

enum service {
	RC,
	UC,
	UD,
	SERVICES,
};

/* Any state also goes to RESET or ERR, with no attribute. */
static const struct transition {
	enum ibv_qp_state from, to;
	int required[SERVICES], optional[SERVICES];
} transitions[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT,
	  .required = { PLACE | ACCESS, PLACE | ACCESS, PLACE | IBV_QP_QKEY } },
	{ IBV_QPS_INIT, IBV_QPS_INIT,
	  .optional = { PLACE | ACCESS, PLACE | ACCESS, PLACE | IBV_QP_QKEY } },
	{ IBV_QPS_INIT, IBV_QPS_RTR, .required = { PEER | RESPONDER, PEER, 0 },
	  .optional = { IBV_QP_ALT_PATH | ACCESS | IBV_QP_PKEY_INDEX,
			IBV_QP_ALT_PATH | ACCESS | IBV_QP_PKEY_INDEX,
			IBV_QP_PKEY_INDEX | IBV_QP_QKEY } },
	{ IBV_QPS_RTR, IBV_QPS_RTS,
	  .required = { IBV_QP_SQ_PSN | REQUESTER, IBV_QP_SQ_PSN, IBV_QP_SQ_PSN },
	  .optional = { LIVE_RC, LIVE_UC, LIVE_UD } },
	{ IBV_QPS_RTS, IBV_QPS_RTS, .optional = { LIVE_RC, LIVE_UC, LIVE_UD } },
	{ IBV_QPS_RTS, IBV_QPS_SQD, .optional = { NOTIFY, NOTIFY, NOTIFY } },
	{ IBV_QPS_SQD, IBV_QPS_RTS, .optional = { LIVE_RC, LIVE_UC, LIVE_UD } },
	{ IBV_QPS_SQD, IBV_QPS_SQD,
	  .optional = { DRAINED_UC | IBV_QP_PORT | REQUESTER | RESPONDER, DRAINED_UC,
			IBV_QP_PKEY_INDEX | IBV_QP_QKEY } },
	{ IBV_QPS_SQE, IBV_QPS_RTS, .optional = { 0, IBV_QP_CUR_STATE | ACCESS, LIVE_UD } },
};

/* On iWARP, INIT and RTR both mean idle, only rdma_cm leads to RTS, and SQD closes for good. */
static const struct transition iwarp_transitions[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT, .optional = { PLACE | ACCESS } },
	{ IBV_QPS_INIT, IBV_QPS_INIT, .optional = { PLACE | ACCESS } },
	{ IBV_QPS_INIT, IBV_QPS_RTR, .optional = { PLACE | ACCESS } },
	{ IBV_QPS_RTR, IBV_QPS_RTR, .optional = { PLACE | ACCESS } },
	{ IBV_QPS_RTS, IBV_QPS_RTS, .optional = { LIVE_RC | PLACE } },
	{ IBV_QPS_RTS, IBV_QPS_SQD, .optional = { NOTIFY } },
	{ IBV_QPS_SQD, IBV_QPS_SQD, .optional = { 0 } },
};

#define ATTRIBUTE(flag, member)                                                                    \
	{                                                                                          \
#flag, flag, offsetof(struct ibv_qp_attr, member),                                 \
			sizeof(((struct ibv_qp_attr *)NULL)->member)                               \
	}

static const struct attribute {
	const char *name;
	int flag;
	size_t offset, size;
} attributes[] = {
	ATTRIBUTE(IBV_QP_CUR_STATE, cur_qp_state),
	ATTRIBUTE(IBV_QP_EN_SQD_ASYNC_NOTIFY, en_sqd_async_notify),
	ATTRIBUTE(IBV_QP_ACCESS_FLAGS, qp_access_flags),
	ATTRIBUTE(IBV_QP_PKEY_INDEX, pkey_index),
	ATTRIBUTE(IBV_QP_PORT, port_num),
	ATTRIBUTE(IBV_QP_QKEY, qkey),
	ATTRIBUTE(IBV_QP_AV, ah_attr),
	ATTRIBUTE(IBV_QP_PATH_MTU, path_mtu),
	ATTRIBUTE(IBV_QP_TIMEOUT, timeout),
	ATTRIBUTE(IBV_QP_RETRY_CNT, retry_cnt),
	ATTRIBUTE(IBV_QP_RNR_RETRY, rnr_retry),
	ATTRIBUTE(IBV_QP_RQ_PSN, rq_psn),
	ATTRIBUTE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic),
	ATTRIBUTE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer),
	ATTRIBUTE(IBV_QP_SQ_PSN, sq_psn),
	ATTRIBUTE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
	ATTRIBUTE(IBV_QP_PATH_MIG_STATE, path_mig_state),
	ATTRIBUTE(IBV_QP_DEST_QPN, dest_qp_num),
};

static const char *name_of_first(int mask)
{
	for (size_t i = 0; i < vb_count_of(attributes); i++)
		if (mask & attributes[i].flag)
			return attributes[i].name;
	return "one of the attributes in the mask";
}

static enum service service_of(const struct vb_qp *qp)
{
	if (qp->ibv.qp_type == IBV_QPT_UD)
		return UD;
	return qp->ibv.qp_type == IBV_QPT_UC ? UC : RC;
}

/* Each half of an XRC pair takes RC's attributes, and ignores those for the other half. */
static int ignored_by(const struct vb_qp *qp)
{
	if (qp->ibv.qp_type == IBV_QPT_XRC_RECV)
		return REQUESTER & ~IBV_QP_TIMEOUT;
	return qp->ibv.qp_type == IBV_QPT_XRC_SEND ? RESPONDER : 0;
}

static const struct transition *find_transition(const struct vb_qp *qp, enum ibv_qp_state to)
{
	static const struct transition bare;
	bool iwarp = qp->driver->transport == IBV_TRANSPORT_IWARP;
	const struct transition *table = iwarp ? iwarp_transitions : transitions;
	size_t count = iwarp ? vb_count_of(iwarp_transitions) : vb_count_of(transitions);

	for (size_t i = 0; i < count; i++)
		if (table[i].from == qp->state && table[i].to == to)
			return &table[i];
	return to == IBV_QPS_RESET || to == IBV_QPS_ERR ? &bare : NULL;
}

static int check_mask(const struct vb_qp *qp, enum ibv_qp_state to, int mask)
{
	const struct transition *move = find_transition(qp, to);
	const char *from_name = vb_qp_state_name(qp->state), *to_name = vb_qp_state_name(to);

	if (qp->driver->transport == IBV_TRANSPORT_IWARP && qp->state < IBV_QPS_RTS &&
	    (to == IBV_QPS_RTS || (mask & PEER))) {
		vb_log_error("%s: QP %#x: ibv_modify_qp cannot connect an iWARP QP; use rdma_cm",
			     qp->device->ibv.name, qp->ibv.qp_num);
		return -EINVAL;
	}
	if (!move)
		return vb_refuse(EINVAL, "a QP cannot go from %s to %s", from_name, to_name);

	int required = move->required[service_of(qp)] & ~ignored_by(qp);
	int surplus = mask & ~(IBV_QP_STATE | required | move->optional[service_of(qp)]);

	if (required & ~mask)
		return vb_refuse(EINVAL, "going from %s to %s needs %s", from_name, to_name,
				 name_of_first(required & ~mask));
	if (surplus)
		return vb_refuse(EINVAL, "going from %s to %s does not take %s", from_name, to_name,
				 name_of_first(surplus));
	if (mask & IBV_QP_ALT_PATH)
		return vb_refuse(EOPNOTSUPP, "the device has no alternate paths");
	return 0;
}

static int check_values(const struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	const struct vb_device *device = qp->device;
	const struct {
		int flag;
		int64_t value, least, most;
	} ranges[] = {
		{ IBV_QP_CUR_STATE, attr->cur_qp_state, qp->state, qp->state },
		{ IBV_QP_PKEY_INDEX, attr->pkey_index, 0, device->port.pkey_tbl_len - 1 },
		{ IBV_QP_PORT, attr->port_num, VB_PORT, VB_PORT },
		{ IBV_QP_PATH_MTU, attr->path_mtu, IBV_MTU_256, device->port.max_mtu },
		{ IBV_QP_TIMEOUT, attr->timeout, 0, 31 },
		{ IBV_QP_RETRY_CNT, attr->retry_cnt, 0, 7 },
		{ IBV_QP_RNR_RETRY, attr->rnr_retry, 0, 7 },
		{ IBV_QP_MIN_RNR_TIMER, attr->min_rnr_timer, 0, 31 },
		{ IBV_QP_MAX_QP_RD_ATOMIC, attr->max_rd_atomic, 0,
		  device->attr.max_qp_init_rd_atom },
		{ IBV_QP_MAX_DEST_RD_ATOMIC, attr->max_dest_rd_atomic, 0,
		  device->attr.max_qp_rd_atom },
		{ IBV_QP_PATH_MIG_STATE, attr->path_mig_state, IBV_MIG_MIGRATED, IBV_MIG_MIGRATED },
		{ IBV_QP_DEST_QPN, attr->dest_qp_num, 0, 0xffffff },
	};

	for (size_t i = 0; i < vb_count_of(ranges); i++)
		if ((mask & ranges[i].flag) &&
		    (ranges[i].value < ranges[i].least || ranges[i].value > ranges[i].most))
			return vb_refuse(EINVAL, "%s is %lld, and must be %lld to %lld",
					 name_of_first(ranges[i].flag), (long long)ranges[i].value,
					 (long long)ranges[i].least, (long long)ranges[i].most);
	return mask & IBV_QP_AV ? vb_address_check(device, &attr->ah_attr) : 0;
}

static void store(struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	for (size_t i = 0; i < vb_count_of(attributes); i++)
		if (mask & attributes[i].flag)
			memcpy((char *)&qp->attr + attributes[i].offset,
			       (const char *)attr + attributes[i].offset, attributes[i].size);
	qp->attr.rq_psn &= PSN_MASK;
	qp->attr.sq_psn &= PSN_MASK;
}

static int modify(struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	/* What a card would have taken in by now arrives under the old state. */
	if (qp->state >= IBV_QPS_RTR)
		vb_progress(VB_PASS_THOROUGH);

	enum ibv_qp_state from = qp->state, to = mask & IBV_QP_STATE ? attr->qp_state : from;
	int error = check_mask(qp, to, mask);

	if (!error)
		error = check_values(qp, attr, mask);
	if (!error && qp->driver->prepare)
		error = qp->driver->prepare(qp, attr, mask);
	if (error)
		return error;
	if (to == IBV_QPS_SQD && from != to)
		qp->attr.en_sqd_async_notify = 0;
	store(qp, attr, mask);
	qp->ibv.state = to;
	vb_qp_move(qp, to);
	if (to == IBV_QPS_SQD && from != to)
		vb_send_drain(qp);
	if (to == IBV_QPS_RTS && qp->locals)
		vb_send_settle(qp);
	if (to == IBV_QPS_RTS && qp->sent != qp->sq.posted)
		qp->driver->transmit(qp);
	return 0;
}

int vb_qp_modify(struct vb_qp *qp, const struct ibv_qp_attr *attr, int mask)
{
	struct vb_qp *real = qp->xrc.target ? qp->xrc.target : qp;
	int error = modify(real, attr, mask & ~ignored_by(qp));

	if (!error)
		qp->ibv.state = real->ibv.state;
	return error;
}
