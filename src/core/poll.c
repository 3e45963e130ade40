/* Taking completions: in batches with ibv_poll_cq, or one at a time from an extended queue. */
#include <errno.h>

#include "core/cq.h"
#include "core/hooks.h"
#include "core/log.h"
#include "core/process.h"

/* A program with an armed queue may go to sleep in its own poll(2), and we would not know. */
VB_INLINE bool may_sleep_unseen(const struct vb_cq *cq)
{
	return cq->arming != VB_UNARMED && !vb_channel_of(cq->ibv.channel)->queue.waits_here;
}

VB_INLINE void take_in(const struct vb_cq *cq, int wanted, bool spinning)
{
	/* Taking in no more than is asked for lets the program repost its receives in time. */
	bool enough = (int)(cq->head - cq->tail) >= wanted;

	if (vb_unlikely(!spinning)) {
		if (!enough)
			vb_progress(VB_PASS_THOROUGH);
	} else if (enough) {
		vb_program_takes();
	} else {
		vb_program_polls();
	}
}

VB_INLINE int poll_cq(struct vb_cq *cq, int most, struct ibv_wc *wc, bool observed)
{
	bool spinning = !may_sleep_unseen(cq);
	int count = 0;

	do {
		take_in(cq, most, spinning);
		for (; count < most && cq->tail != cq->head; count++)
			wc[count] = vb_cq_pop(cq)->wc;
		if (observed && count)
			vb_hook(polled, cq, wc, count);
		if (vb_unlikely(cq->overrun) && !count)
			count = -EOVERFLOW;
	} while (vb_unlikely(vb_program_found(count || !spinning)));
	return count;
}

int vb_poll_cq(struct ibv_cq *ibv, int most, struct ibv_wc *wc)
{
	vb_lock_politely();
	int count = poll_cq(vb_cq_of(ibv), most, wc, false);

	vb_unlock();
	return count;
}

int vb_poll_cq_observed(struct ibv_cq *ibv, int most, struct ibv_wc *wc)
{
	return VB_DATA_CALL("ibv_poll_cq", ibv, poll_cq(vb_cq_of(ibv), most, wc, true));
}

static int arm(struct vb_cq *cq, int solicited_only)
{
	if (!cq->ibv.channel)
		return 0;
	if (cq->arming != VB_ARMED)
		cq->arming = solicited_only ? VB_ARMED_FOR_SOLICITED : VB_ARMED;
	if (may_sleep_unseen(cq))
		vb_program_may_sleep();
	return 0;
}

int vb_req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	vb_lock();
	arm(vb_cq_of(ibv), solicited_only);
	vb_unlock();
	return 0;
}

int vb_req_notify_cq_observed(struct ibv_cq *ibv, int solicited_only)
{
	return -VB_DATA_CALL("ibv_req_notify_cq", ibv, arm(vb_cq_of(ibv), solicited_only));
}

VB_INLINE struct vb_cq *cq_of(struct ibv_cq_ex *ex)
{
	return vb_container_of(ex, struct vb_cq, ex);
}

/* The program reads a copy, because the entry's slot is free as soon as the lock is. */
VB_INLINE int advance(struct vb_cq *cq)
{
	if (cq->tail == cq->head)
		return vb_unlikely(cq->overrun) ? EOVERFLOW : ENOENT;
	if (cq->times)
		cq->current_time = cq->times[cq->tail & cq->mask];
	const struct ibv_wc *wc = &vb_cq_pop(cq)->wc;

	cq->ex.wr_id = wc->wr_id;
	cq->ex.status = wc->status;
	cq->current = *wc;
	return 0;
}

static int tell_polled(struct vb_cq *cq, int error)
{
	if (!error)
		vb_hook(polled, cq, &cq->current, 1);
	return error;
}

VB_INLINE int start_batch(struct vb_cq *cq, const struct ibv_poll_cq_attr *attr, bool observed)
{
	if (vb_unlikely(attr && attr->comp_mask))
		return EINVAL;
	bool spinning;
	int error;

	do {
		vb_turn_await(&cq->turn);
		spinning = !may_sleep_unseen(cq);
		take_in(cq, 1, spinning);
		error = observed ? tell_polled(cq, advance(cq)) : advance(cq);
		if (!error)
			vb_turn_take(&cq->turn);
	} while (vb_unlikely(vb_program_found(!error || !spinning)));
	return error;
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	vb_lock_politely();
	int error = start_batch(cq_of(ex), attr, false);

	vb_unlock();
	return error;
}

static int start_poll_observed(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	return -VB_DATA_CALL("ibv_start_poll", ex, -start_batch(cq_of(ex), attr, true));
}

/* A program may spin here, without ever ending its batch. */
VB_INLINE int continue_batch(struct vb_cq *cq)
{
	if (cq->ran_dry)
		take_in(cq, 1, !may_sleep_unseen(cq));
	int error = advance(cq);

	cq->ran_dry = error;
	return error;
}

static int next_poll(struct ibv_cq_ex *ex)
{
	vb_lock_politely();
	int error = continue_batch(cq_of(ex));

	vb_unlock();
	return error;
}

static int next_poll_observed(struct ibv_cq_ex *ex)
{
	return -VB_DATA_CALL("ibv_next_poll", ex,
			     -tell_polled(cq_of(ex), continue_batch(cq_of(ex))));
}

static void end_poll(struct ibv_cq_ex *ex)
{
	vb_lock();
	cq_of(ex)->ran_dry = false;
	vb_turn_give(&cq_of(ex)->turn);
	vb_unlock();
}

#define READER(type, field)                                                                        \
	static type read_##field(struct ibv_cq_ex *ex)                                             \
	{                                                                                          \
		return cq_of(ex)->current.field;                                                   \
	}

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned int, wc_flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

static uint64_t read_time(struct ibv_cq_ex *ex)
{
	return cq_of(ex)->current_time;
}

static uint64_t read_wall_time(struct ibv_cq_ex *ex)
{
	return vb_wall_time(cq_of(ex)->current_time);
}

void vb_cq_extend(struct vb_cq *cq)
{
	struct ibv_cq_ex *ex = &cq->ex;

	ex->start_poll = vb_observed() ? start_poll_observed : start_poll;
	ex->next_poll = vb_observed() ? next_poll_observed : next_poll;
	ex->end_poll = end_poll;
	ex->read_opcode = read_opcode;
	ex->read_vendor_err = read_vendor_err;
	ex->read_byte_len = read_byte_len;
	ex->read_imm_data = read_imm_data;
	ex->read_qp_num = read_qp_num;
	ex->read_src_qp = read_src_qp;
	ex->read_wc_flags = read_wc_flags;
	ex->read_slid = read_slid;
	ex->read_sl = read_sl;
	ex->read_dlid_path_bits = read_dlid_path_bits;
	ex->read_completion_ts = read_time;
	ex->read_completion_wallclock_ns = read_wall_time;
}

static int refuse_next(struct ibv_cq_ex *ex)
{
	return vb_process_refuse_inherited();
}

static int refuse_start(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	return refuse_next(ex);
}

void vb_cq_disown(struct vb_cq *cq)
{
	cq->ex.start_poll = refuse_start;
	cq->ex.next_poll = refuse_next;
}
