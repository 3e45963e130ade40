/* Frames and receipts on a link, whichever queue pairs they belong to. */
#include <stdlib.h>
#include <string.h>

#include "core/receive.h"
#include "drivers/shm/cm.h"
#include "drivers/shm/direct.h"
#include "drivers/shm/link.h"
#include "drivers/shm/qp.h"
#include "drivers/shm/xrc.h"
#include "os/bell.h"
#include "os/clock.h"
#include "os/thread.h"

#define FRAMES_PER_BATCH 32
#define BYTES_PER_BATCH (256U << 10)
#define FRAMES_PER_TURN 8
#define IDLE_PASSES_PER_CLOCK 16
#define PATIENT_PASSES_PER_CLOCK 64
/* Longer than the pauses that interrupts make in a peer that is polling. */
#define PATIENCE (20 * VB_MICROSECOND)
/* Several time slices, in case the program has no core. */
#define LONGEST_HOLD (20 * VB_MILLISECOND)
#define HOLD_TICK (50 * VB_MICROSECOND)
#define STREAM_LAG (VB_MICROSECOND / 2)

struct control {
	struct vb_list node;
	struct shm_frame frame;
	char payload[];
};

void shm_link_ring(struct shm_link *link, uint32_t attention)
{
	if (link->rung_for == attention)
		return;
	link->rung_for = attention;
	shm_node_tell_core();
	vb_bell_ring(link->peer_bell);
}

/* Notes that the frames published since the last call are this queue pair's to hear about. */
void shm_link_track(struct shm_link *link, struct shm_qp *qp)
{
	struct shm_flight *last = &link->flights[(link->flights_begun - 1) % SHM_SLOTS];

	/* One that has just failed needs a flight too, or its refusals would go to the next. */
	if (vb_unlikely(!qp->link))
		qp = NULL;
	if (link->flights_begun == link->flights_ended || last->qp != qp)
		last = &link->flights[link->flights_begun++ % SHM_SLOTS];
	*last = (struct shm_flight){ qp, link->produced };
}

void shm_link_untrack(struct shm_link *link, const struct shm_qp *qp)
{
	for (uint32_t at = link->flights_ended; at != link->flights_begun; at++)
		if (link->flights[at % SHM_SLOTS].qp == qp)
			link->flights[at % SHM_SLOTS].qp = NULL;
}

/* Returns the queue pair that sent the frame at `position`, if it still cares. */
static struct shm_qp *retire_before(struct shm_link *link, uint32_t position)
{
	link->receipted = position;
	for (; link->flights_ended != link->flights_begun; link->flights_ended++) {
		struct shm_flight *flight = &link->flights[link->flights_ended % SHM_SLOTS];

		if (flight->qp)
			shm_requests_retire(flight->qp);
		if (vb_before(position, flight->end))
			return flight->qp;
	}
	return NULL;
}

VB_COLD static void take_verdicts(struct shm_link *link, uint32_t end)
{
	for (uint32_t position = link->receipted; position != end; position++) {
		struct shm_verdict *shared = &link->out->verdicts[position % SHM_SLOTS];
		struct shm_verdict verdict = *(volatile struct shm_verdict *)shared;

		if (!verdict.refusal)
			continue;
		*shared = (struct shm_verdict){ SHM_ACCEPTED, 0 };
		struct shm_qp *qp = retire_before(link, position);

		if (qp)
			shm_requests_refused(qp, verdict);
	}
}

VB_INLINE bool take_receipt(struct shm_link *link, uint32_t receipt)
{
	uint32_t count = (receipt - link->receipted) & SHM_CONSUMED_MASK;
	uint32_t end = link->receipted + count;

	/* One that came in a frame may be older than the last that we looked at. */
	if (count - 1 >= link->produced - link->receipted)
		return false;
	if (vb_unlikely(link->tap))
		shm_tap_receipted(link, end);
	if (vb_unlikely(receipt >> SHM_CONSUMED_BITS != link->refusals_seen)) {
		link->refusals_seen = receipt >> SHM_CONSUMED_BITS;
		take_verdicts(link, end);
	}
	link->data_receipted = end == link->produced ? link->data_produced
						     : link->data_ends[(end - 1) % SHM_SLOTS];
	link->congested = false;
	retire_before(link, end);
	return true;
}

bool shm_link_look(struct shm_link *link)
{
	/* Acquire: the peer has finished with these frames, and its verdicts are written. */
	return take_receipt(link, atomic_load_explicit(&link->out->receipt, memory_order_acquire));
}

static bool try_control(struct shm_link *link, const struct shm_frame *frame, const void *payload)
{
	struct shm_room room = shm_link_reserve(link, frame->length, 0);
	const size_t skip = offsetof(struct shm_frame, kind);

	if (!room.frame)
		return false;
	memcpy((char *)room.frame + skip, (const char *)frame + skip, sizeof(*frame) - skip);
	if (room.size)
		memcpy(room.bytes, payload, room.size);
	shm_link_publish(link, room);
	return true;
}

void shm_link_send_control(struct shm_link *link, struct shm_frame frame, const void *payload)
{
	if (link->broken)
		return;
	if (vb_list_empty(&link->backlog) && try_control(link, &frame, payload)) {
		shm_link_notify(link);
		return;
	}
	struct control *control = malloc(sizeof(*control) + frame.length);

	if (!control) {
		shm_link_break(link, "out of memory");
		return;
	}
	control->frame = frame;
	if (frame.length)
		memcpy(control->payload, payload, frame.length);
	/* The ring may only seem full, and this is no place to look at the receipt. */
	if (vb_list_empty(&link->backlog))
		vb_bell_ring(vb_engine_bell());
	vb_list_append(&link->backlog, &control->node);
}

void shm_link_drop_backlog(struct shm_link *link)
{
	vb_list_each(control, &link->backlog, struct control, node)
		free(control);
	vb_list_init(&link->backlog);
}

void shm_link_serve_waiting(struct shm_link *link)
{
	struct shm_qp *qp;

	vb_list_each(control, &link->backlog, struct control, node) {
		if (!try_control(link, &control->frame, control->payload))
			return;
		vb_list_remove(&control->node);
		free(control);
	}
	/* In short turns, so that a bulk transfer starves nobody. */
	while ((qp = vb_list_first(&link->waiting, struct shm_qp, waiter))) {
		uint32_t before = link->produced;

		vb_list_remove(&qp->waiter);
		shm_qp_pump(qp, FRAMES_PER_TURN);
		if (link->produced == before && link->waiting.prev == &qp->waiter)
			break;
	}
}

VB_INLINE bool carries_bytes(const struct shm_frame *frame)
{
	return frame->kind <= SHM_SEND_WITH_IMM || frame->kind == SHM_SEND_WITH_INV ||
	       frame->kind == SHM_ATOMIC_WRITE || frame->kind == SHM_REPLY ||
	       frame->kind == SHM_DATAGRAM || frame->kind == SHM_MULTICAST ||
	       frame->kind == SHM_CM || frame->kind == SHM_TARGET;
}

VB_INLINE bool locate_bytes(const struct shm_link *link, struct shm_arrival *arrival)
{
	const struct shm_frame *frame = &arrival->frame;

	arrival->bytes = frame->bytes;
	arrival->size = carries_bytes(frame) ? frame->length : 0;
	if (arrival->size <= SHM_INLINE_SIZE)
		return true;
	if (!vb_range_holds(0, SHM_DATA_SIZE, frame->chunk.at, frame->chunk.size))
		return false;
	arrival->bytes = link->in->data + frame->chunk.at;
	arrival->size = frame->chunk.size;
	return true;
}

VB_OUT_OF_LINE static struct shm_verdict deliver(struct shm_link *link, struct shm_arrival *arrival,
						 uint32_t end)
{
	if (!locate_bytes(link, arrival)) {
		shm_link_break(link, "it sent a frame that points outside its ring");
		return (struct shm_verdict){ SHM_OUT_OF_SYNC, 0 };
	}
	switch (arrival->frame.kind) {
	case SHM_DATAGRAM:
		shm_datagram_arrives(link, arrival, end);
		break;
	case SHM_MULTICAST:
		shm_multicast_arrives(link, arrival);
		break;
	case SHM_REPLY:
	case SHM_ABORT:
		shm_reply_arrives(link, arrival);
		break;
	case SHM_GRANT:
		shm_grant_arrives(link, &arrival->frame);
		break;
	case SHM_TARGET:
		shm_news_of_target_arrives(link, arrival);
		break;
	case SHM_CM: {
		VB_UNCANCELLABLE;
		shm_cm_receive(link, arrival);
		break;
	}
	default:
		return shm_request_arrives(link, arrival);
	}
	return (struct shm_verdict){ SHM_ACCEPTED, 0 };
}

VB_COLD static struct shm_verdict deliver_tapped(struct shm_link *link, struct shm_arrival *arrival)
{
	if (locate_bytes(link, arrival))
		shm_tap_arrives(link, arrival);
	struct shm_verdict verdict = deliver(link, arrival, link->consumed + 1);

	shm_tap_judged(link, verdict);
	return verdict;
}

static void publish_receipt(struct shm_link *link)
{
	/* Release: the frames are read, the bytes placed and the verdicts written. */
	atomic_store_explicit(&link->in->receipt, shm_link_receipt(link), memory_order_release);
	link->has_news = true;
}

VB_OUT_OF_LINE static bool may_hold(struct shm_link *link)
{
	uint64_t now = vb_now();

	link->held_since = link->held_since ?: now;
	return now - link->held_since <= LONGEST_HOLD;
}

/*
 * An unreliable message that finds no receive is dropped. A card is slower than the program that
 * reposts them, but a ring is not. So while that program has completions to take, we hold back.
 */
VB_INLINE bool comes_too_soon(struct shm_link *link, const struct shm_frame *frame)
{
	const struct shm_qp *qp = shm_qp_find(frame->to_qpn);

	if (qp && frame->kind != SHM_WRITE && vb_receives_are_unpolled(&qp->core))
		return may_hold(link);
	link->held_since = 0;
	return false;
}

/* Firing is all that it takes: the engine makes a pass whenever it wakes. */
static void look_again(struct vb_timer *timer)
{
}

VB_OUT_OF_LINE static void receive_batch(struct shm_link *link, const struct shm_frame *frame)
{
	/* The line after an awaited answer is likely to be empty, and in the peer's cache. */
	uint32_t end = link->consumed + (link->receipt_due ? 1 : FRAMES_PER_BATCH), bytes = 0;
	struct shm_arrival arrival;

	link->expects_frames = false;
	do {
		struct shm_verdict verdict;

		arrival.frame = *frame;
		arrival.size = 0;
		/* Keeps the compiler from reading the shared frame again after we check the copy.
		 */
		__asm__("" : "+m"(arrival.frame));
		if (link->produced != link->receipted)
			take_receipt(link, arrival.frame.receipt);
		if (vb_unlikely(arrival.frame.kind == SHM_DATAGRAM ||
				(arrival.frame.flags & SHM_UNRELIABLE)) &&
		    comes_too_soon(link, &arrival.frame))
			break;
		if (vb_unlikely(link->tap))
			verdict = deliver_tapped(link, &arrival);
		else if (!shm_small_request_arrives(link, &arrival.frame, end, &verdict))
			verdict = deliver(link, &arrival, end);
		if (vb_unlikely(verdict.refusal)) {
			link->in->verdicts[link->consumed % SHM_SLOTS] = verdict;
			link->refused++;
		}
		link->consumed++;
		if (arrival.size >= SHM_CHUNK / 2) {
			publish_receipt(link);
			bytes += arrival.size;
			if (bytes >= BYTES_PER_BATCH)
				break;
		}
	} while (link->consumed != end && (frame = shm_link_peek(link, 0)));
	publish_receipt(link);
	link->behind = link->consumed == end;
	/* Close behind a stream, we would take each line from its writer just before it is used. */
	if (!frame && (arrival.frame.flags & SHM_STREAMING))
		link->lag_until = vb_now() + STREAM_LAG;
}

bool shm_link_receive(struct shm_link *link)
{
	const struct shm_frame *frame = link->in && !link->broken ? shm_link_peek(link, 0) : NULL;
	uint32_t before = link->consumed;

	if (frame)
		receive_batch(link, frame);
	return link->consumed != before;
}

/* A program may stop polling without notice. Its engine would take a tick or two to find out. */
static void nudge_if_stuck(struct shm_link *link)
{
	if (++link->idle_passes % IDLE_PASSES_PER_CLOCK != 0 || !link->peer)
		return;
	uint64_t now = vb_now();

	if (link->idle_passes == IDLE_PASSES_PER_CLOCK) {
		link->idle_since = now;
	} else if (now - link->idle_since > PATIENCE) {
		uint32_t attention = shm_link_attention(link);

		if ((attention & SHM_ATTENTION_MASK) == VB_POLLED)
			shm_link_ring(link, attention);
		link->expects_frames = false;
		link->idle_passes = 0;
	}
}

/* Looking at the receipt takes its line from the peer, and so delays the very answer we await. */
static bool receipt_can_wait(struct shm_link *link, enum vb_pass pass, bool heard)
{
	/* So does reading the clock, except just after the post. That once catches a slow poller.
	 */
	if (!heard && pass == VB_PASS_PATIENT &&
	    (link->idle_passes++ % PATIENT_PASSES_PER_CLOCK || vb_now() < link->receipt_due))
		return true;
	if (heard || pass == VB_PASS_PATIENT)
		vb_bet_settle(&link->answer_brings_receipt, heard);
	link->receipt_due = 0;
	link->idle_passes = 0;
	return false;
}

/* The same goes for the replies to fetches, which each would wait for that line to come back. */
VB_INLINE bool frames_bring_receipt(const struct shm_link *link, enum vb_pass pass, bool heard)
{
	return link->expects_frames && pass == VB_PASS_PATIENT &&
	       (heard || (link->idle_passes + 1) % PATIENT_PASSES_PER_CLOCK);
}

VB_OUT_OF_LINE bool shm_link_progress(struct shm_link *link, enum vb_pass pass)
{
	if (link->lag_until) {
		/* Counts as work, so that nobody goes to sleep on it. */
		if (vb_now() < link->lag_until)
			return true;
		link->lag_until = 0;
	}
	bool worked = shm_link_receive(link);

	/* To spin instead would take the core from the very program that we wait for. */
	if (pass == VB_PASS_THOROUGH && link->held_since && shm_link_peek(link, 0))
		vb_timer_start(&link->hold, HOLD_TICK, look_again);
	if (link->receipt_due && receipt_can_wait(link, pass, worked))
		return false;
	bool crowded = !vb_list_empty(&link->waiting) || !vb_list_empty(&link->backlog);
	bool in_flight = link->flights_begun != link->flights_ended;

	if (crowded || in_flight) {
		if (!frames_bring_receipt(link, pass, worked))
			worked |= shm_link_look(link);
		if (!vb_list_empty(&link->waiting) || !vb_list_empty(&link->backlog))
			shm_link_serve_waiting(link);
	}
	if (worked && pass == VB_PASS_THOROUGH && link->peer)
		vb_peer_runs_on(shm_link_peer_core(link));
	if (worked)
		link->idle_passes = 0;
	else if (crowded || in_flight || link->expects_frames)
		nudge_if_stuck(link);
	if (worked)
		shm_link_notify(link);
	else
		shm_link_insist(link);
	return worked;
}

/* Middleware polls several queues in turn, so most passes find nothing and must cost little. */
VB_INLINE bool is_quiet(const struct shm_link *link)
{
	return !(link->lag_until | link->receipt_due | link->has_news | link->expects_frames) &&
	       link->flights_begun == link->flights_ended && vb_list_empty(&link->waiting) &&
	       vb_list_empty(&link->backlog) && !(link->in && shm_link_peek(link, 0));
}

bool shm_links_progress(struct vb_source *source, enum vb_pass pass)
{
	bool worked = false;

	vb_list_each(link, &shm_node->links, struct shm_link, node)
		if (!is_quiet(link))
			worked |= shm_link_progress(link, pass);
	return worked;
}
