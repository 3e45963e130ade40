/*
 * The ring needs a core at the target. Where none is to be had, the writer uses the kernel.
 *
 * It may do so only under a grant, which the target gives after a write with the same key and
 * queue pair has come by the ring and passed the usual checks. Anything that could change their
 * outcome revokes it. Any doubt or failure sends the write by the ring instead.
 */
#include "drivers/shm/direct.h"

#include <errno.h>
#include <sched.h>

#include "core/log.h"
#include "core/receive.h"
#include "os/clock.h"
#include "os/process.h"
#include "os/thread.h"

#define LONGEST_DIRECT (16U << 20)
#define BURST_GAP VB_MICROSECOND
/* Well within the ring, so that an answer that is missed does not stall its sender too. */
#define LONGEST_LINGERED (SHM_DATA_SIZE / 4)
#define LINGER (4 * VB_MICROSECOND)
/* Time to notice that the peer is not polling, wake its engine, and hear from its program. */
#define LINGER_FOR_ENGINE (80 * VB_MICROSECOND)
#define LINGER_BYTES_PER_NS 2

enum {
	LANDMARK,
	PAYLOAD
};

static struct shm_kept_grant *grant_slot(struct shm_qp *qp, uint32_t key)
{
	return &qp->grants[(key >> 8) % SHM_GRANTS_KEPT];
}

void shm_direct_grant(struct shm_qp *qp, uint32_t key)
{
	const struct vb_region *region = vb_region_find(key);
	struct shm_link *link = qp->link;

	if (!link->direct.pid || qp->rx.longest != UINT32_MAX)
		return;
	struct shm_frame frame = {
		.key = key,
		.address = region->iova,
		.offset = qp->core.srq ? qp->core.srq->number : 0,
		.grant = { region->length, (uintptr_t)region->memory,
			   atomic_load_explicit(&link->in->grant_epoch, memory_order_relaxed) },
	};

	link->direct.granted = qp->rx.granted = true;
	shm_qp_address(qp, &frame, SHM_GRANT);
	shm_link_send_control(link, frame, NULL);
}

void shm_grant_arrives(struct shm_link *link, const struct shm_frame *frame)
{
	struct shm_qp *qp = shm_qp_addressed(link, frame);

	if (qp)
		*grant_slot(qp, frame->key) =
			(struct shm_kept_grant){ frame->key, frame->offset, frame->address,
						 frame->grant };
}

void shm_direct_revoke(struct shm_link *link)
{
	struct shm_ring *in = link->in;

	if (!link->direct.granted)
		return;
	link->direct.granted = false;
	/* Both sequentially consistent: the writer sees the new epoch, or we see it in its call. */
	atomic_fetch_add(&in->grant_epoch, 1);
	uint32_t steps = atomic_load(&in->direct_steps);

	if (steps % 2 == 0)
		return;
	/* A writer that is stopped short of the kernel finds nothing to write when it resumes. */
	in->direct_target[PAYLOAD].iov_len = 0;
	/* That store must be visible before we trust what the kernel says of the writer. */
	atomic_thread_fence(memory_order_seq_cst);
	while (atomic_load(&in->direct_steps) == steps &&
	       vb_thread_may_be_writing(link->direct.pid, in->direct_thread))
		sched_yield();
}

/*
 * A first byte goes to the target's landmark page. If the process has exec'd, or its number has
 * passed to another, that page is missing and the kernel stops there.
 */
static ssize_t call_kernel(struct shm_link *link, const struct shm_grant *grant, uint64_t target,
			   struct iovec *from, size_t count, uint32_t length)
{
	struct shm_ring *out = link->out;
	ssize_t written = 0;

	out->direct_target[LANDMARK] =
		(struct iovec){ (void *)(uintptr_t)link->direct.landmark, 1 };
	out->direct_target[PAYLOAD] = (struct iovec){ (void *)(uintptr_t)target, length };
	atomic_store_explicit(&out->direct_thread, vb_thread_id(), memory_order_relaxed);
	/* Pairs with shm_direct_revoke. */
	atomic_fetch_add(&out->direct_steps, 1);
	if (atomic_load(&out->grant_epoch) == grant->epoch)
		written = vb_process_write(link->direct.pid, from, count,
					   (const struct iovec *)(uintptr_t)out->direct_target, 2);
	atomic_fetch_add(&out->direct_steps, 1);
	return written;
}

static bool write_directly(struct shm_qp *qp, struct vb_send *send, struct shm_kept_grant *kept)
{
	uint64_t target = kept->grant.memory + (send->remote_address - kept->iova);
	struct shm_link *link = qp->link;
	char mark = 0;
	struct iovec from[VB_MAX_SGE + 2] = { { &mark, 1 } };
	size_t count;

	if (!vb_send_list(&qp->core, send, 0, send->length, &from[1], &count))
		return false;
	/* The end is a piece of its own, so that it lands last: a whole word if it can be. */
	struct iovec *last = &from[count];
	size_t end = last->iov_len >= 8 && (target + send->length) % 8 == 0 ? 8 : 1;

	last->iov_len -= end;
	last[1] = (struct iovec){ (char *)last->iov_base + last->iov_len, end };

	ssize_t written = call_kernel(link, &kept->grant, target, from, count + 2, send->length);

	if (written == (ssize_t)send->length + 1)
		return true;
	*kept = (struct shm_kept_grant){ 0 };
	if (written < 0 && written != -EFAULT) {
		vb_log_debug("writes go by the ring alone: process_vm_writev: %s",
			     strerror((int)-written));
		link->direct.forbidden = true;
	}
	return false;
}

static struct shm_kept_grant *grant_for(struct shm_qp *qp, const struct vb_send *send)
{
	struct shm_kept_grant *kept = grant_slot(qp, send->key);
	uint32_t epoch = atomic_load_explicit(&qp->link->out->grant_epoch, memory_order_relaxed);

	if (kept->key != send->key ||
	    (shm_qp_is_xrc_sender(qp) && kept->srq_number != send->srq_number) ||
	    kept->grant.epoch != epoch ||
	    !vb_range_holds(kept->iova, kept->grant.length, send->remote_address, send->length))
		return NULL;
	return kept;
}

static void write_all_directly(struct shm_qp *qp)
{
	struct vb_qp *core = &qp->core;
	struct vb_send *send;

	/* Only when all earlier work has been placed, so that nothing is overtaken. */
	while (qp->link && core->sq.done == core->sent && !qp->tx.offset && qp->tx.synced &&
	       (send = vb_send_next(core)) && send->opcode == IBV_WR_RDMA_WRITE &&
	       send->length - 1 < LONGEST_DIRECT) {
		struct shm_kept_grant *kept = grant_for(qp, send);

		if (!kept || !write_directly(qp, send, kept))
			break;
		vb_send_advance(core, send);
		vb_send_complete(core, send);
	}
}

/*
 * In a conversation both programs spin, so an engine can run only by displacing one of them. The
 * displaced one still looks attentive, and believing that would keep the engines running.
 */
static bool peer_is_attentive(struct shm_link *link, bool conversing)
{
	struct shm_direct *direct = &link->direct;

	if (direct->last_rung_for != link->rung_for) {
		direct->last_rung_for = link->rung_for;
		direct->doubts = SHM_FEW_WRITES;
	}
	if (conversing && direct->doubts) {
		direct->doubts--;
		return false;
	}
	return atomic_load_explicit(&link->peer->awaiting, memory_order_relaxed) ||
	       (!conversing && (shm_link_attention(link) & SHM_ATTENTION_MASK) == VB_SERVING);
}

static bool can_write_directly(const struct shm_link *link)
{
	return link->direct.pid && !link->direct.forbidden;
}

static void write_somehow(struct shm_qp *qp, bool conversing)
{
	struct shm_link *link = qp->link;
	struct shm_direct *direct = &link->direct;

	if (can_write_directly(link) && !peer_is_attentive(link, conversing)) {
		/* Write after write with no answer is worth waking the peer's engine for. */
		bool hurried = !conversing && vb_now() - direct->last_end < BURST_GAP;

		direct->burst = hurried ? direct->burst + 1 : 0;
		if (direct->burst < SHM_FEW_WRITES) {
			/* The grant, and the receipts for earlier work, may be waiting. */
			shm_link_progress(link, VB_PASS_THOROUGH);
			write_all_directly(qp);
			direct->last_end = vb_now();
			qp->tx.hints |= SHM_WANTS_GRANT;
		}
	}
	if (qp->link && qp->core.sent != qp->core.sq.posted)
		shm_transmit_by_ring(qp);
	qp->tx.hints = 0;
}

/* Both ways of hearing a write, as one count. */
static uint32_t writes_heard(const struct shm_link *link)
{
	return link->writes_heard +
	       (atomic_load_explicit(&link->in->direct_steps, memory_order_relaxed) + 1) / 2;
}

/* Until a write comes, or traffic stops, or one as long as ours would have come. */
static void linger(struct shm_link *link, uint32_t heard, uint32_t length)
{
	uint64_t now = vb_now(), last_work = now;
	uint64_t patience = can_write_directly(link) ? LINGER : LINGER_FOR_ENGINE;
	uint64_t deadline = now + patience + length / LINGER_BYTES_PER_NS;
	bool shares_core = shm_link_peer_core(link) == vb_thread_core();

	while (now < MIN(last_work + patience, deadline)) {
		/* Once back in the program we would spin, and keep the peer out for a time slice.
		 */
		if (shares_core)
			sched_yield();
		bool worked = vb_progress(VB_PASS_PATIENT);

		if (writes_heard(link) != heard)
			return;
		now = vb_now();
		last_work = worked ? now : last_work;
	}
}

/*
 * When two programs answer each other's writes, each spins on memory and the ring has nobody to
 * empty it. Staying in the library for a moment lets the answer come by the ring after all.
 */
void shm_transmit_lone_writes(struct shm_qp *qp)
{
	struct shm_link *link = qp->link;
	struct shm_direct *direct = &link->direct;
	uint32_t length = vb_send_at(&qp->core, qp->core.sq.posted - 1)->length;
	uint32_t heard = writes_heard(link);
	bool conversing = heard != direct->heard;

	direct->heard = heard;
	if (!conversing || length > LONGEST_LINGERED || !vb_bet_place(&direct->answer_comes)) {
		write_somehow(qp, conversing);
		return;
	}
	enum vb_attention before = vb_linger_begin();

	qp->tx.hints = SHM_LINGERS;
	write_somehow(qp, conversing);
	linger(link, heard, length);
	vb_bet_settle(&direct->answer_comes, writes_heard(link) != heard);
	vb_linger_end(before);
}
