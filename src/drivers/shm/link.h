/*
 * A link joins two processes: a ring each way, and sockets that tell of the other's death.
 * link.c makes and ends links; traffic.c moves frames over them.
 */
#pragma once

#include "drivers/shm/node.h"
#include "drivers/shm/tap.h"
#include "util/bet.h"
#include "util/number.h"

/* A run of frames that one queue pair sent, and for which it awaits the receipt. */
struct shm_flight {
	struct shm_qp *qp; /* NULL once it no longer cares */
	uint32_t end;
};

struct shm_link {
	struct vb_list node;
	struct shm_tap *tap; /* only for a capture */

	struct shm_ring *in; /* NULL until the peer's hello comes, as is its status */
	uint32_t consumed, refused;
	uint32_t requests_heard, writes_heard;
	uint64_t lag_until, held_since;
	struct vb_timer hold;
	bool behind; /* the last batch was full */

	struct shm_ring *out;
	uint32_t produced, receipted, refusals_seen;
	uint32_t data_produced, data_receipted;
	uint32_t burst_start;
	bool streaming;
	uint32_t flights_begun, flights_ended;
	struct vb_list waiting; /* queue pairs that found the ring full */
	struct vb_list backlog; /* and control frames that did */

	const struct shm_status *peer;
	int peer_bell;
	uint32_t rung_for;
	bool has_news; /* that the peer may have to be woken for */
	bool expects_frames;
	unsigned int idle_passes;
	uint64_t idle_since;

	uint32_t requests_answered;
	uint64_t receipt_due; /* until then, an answer is expected to bring it */
	struct vb_bet answer_brings_receipt;
	bool congested; /* datagrams that find the ring full are dropped */

	struct shm_direct {
		pid_t pid; /* zero if direct writes cannot be used */
		uint64_t landmark;
		bool forbidden, granted;
		uint32_t heard, last_rung_for;
		unsigned int burst, doubts;
		uint64_t last_end;
		struct vb_bet answer_comes;
	} direct;

	uint32_t peer_node;
	bool broken;
	struct vb_list members; /* connected queue pairs */
	struct vb_list sockets;

	uint32_t data_ends[SHM_SLOTS];
	struct shm_flight flights[SHM_SLOTS];
};

VB_COLD int shm_link_make(uint32_t node, struct shm_link **link);
void shm_link_answer(struct vb_claim *claim, int socket);
/* Gives up on a peer. The link is lost later, outside any other work. */
VB_COLD void shm_link_break(struct shm_link *link, const char *why);
void shm_links_close(void);

bool shm_links_progress(struct vb_source *source, enum vb_pass pass);
bool shm_link_progress(struct shm_link *link, enum vb_pass pass);
/* Consumes a batch of frames. */
bool shm_link_receive(struct shm_link *link);
/* Acts on the latest receipt. This completes requests, so never call it from within one. */
bool shm_link_look(struct shm_link *link);
/* Gives the ring's free space to those who wait for it. */
void shm_link_serve_waiting(struct shm_link *link);
/* Sends a frame now or as soon as there is room. Safe from anywhere. */
void shm_link_send_control(struct shm_link *link, struct shm_frame frame, const void *payload);
void shm_link_drop_backlog(struct shm_link *link);
void shm_link_track(struct shm_link *link, struct shm_qp *qp);
void shm_link_untrack(struct shm_link *link, const struct shm_qp *qp);
void shm_link_ring(struct shm_link *link, uint32_t attention);

/* Finds or makes the link to a node, which need not be awake. Gives -ECONNREFUSED if it is dead. */
VB_INLINE int shm_link_get(uint32_t node, struct shm_link **link)
{
	*link = node <= SHM_LAST_NODE ? shm_node->link_to[node] : NULL;
	return vb_likely(*link) ? 0 : shm_link_make(node, link);
}

VB_INLINE uint32_t shm_link_attention(const struct shm_link *link)
{
	return atomic_load_explicit(&link->peer->attention, memory_order_relaxed);
}

static inline int shm_link_peer_core(const struct shm_link *link)
{
	return atomic_load_explicit(&link->peer->core, memory_order_relaxed);
}

VB_INLINE void shm_link_ring_if_asleep(struct shm_link *link)
{
	uint32_t attention = shm_link_attention(link);

	if (vb_unlikely((attention & SHM_ATTENTION_MASK) == VB_ASLEEP))
		shm_link_ring(link, attention);
}

/* Makes certain that the peer notices what we have written. */
VB_INLINE void shm_link_insist(struct shm_link *link)
{
	if (!link->has_news || vb_unlikely(!link->peer))
		return;
	link->has_news = false;
	/* Pairs with the engine's fence: either we see VB_ASLEEP, or its last pass sees our news.
	 */
	atomic_thread_fence(memory_order_seq_cst);
	shm_link_ring_if_asleep(link);
}

/* The fence is dear, so it is left to our next idle pass whenever one is sure to come. */
VB_INLINE void shm_link_notify(struct shm_link *link)
{
	if (vb_unlikely(shm_node->attention == VB_ASLEEP))
		shm_link_insist(link);
	else if (link->has_news && vb_likely(link->peer))
		shm_link_ring_if_asleep(link);
}

VB_INLINE uint32_t shm_link_receipt(const struct shm_link *link)
{
	return link->refused << SHM_CONSUMED_BITS | (link->consumed & SHM_CONSUMED_MASK);
}

/* Room for one frame and its bytes. Nothing is taken until it is published. */
struct shm_room {
	struct shm_frame *frame; /* NULL if the ring is full */
	char *bytes;
	uint32_t size;
	uint32_t data_end;
	bool chunked; /* the bytes are in the ring's data, not in the frame */
};

/* Small enough that the two cores' copies overlap, large enough that they run at full speed. */
#define SHM_CHUNK (32U << 10)
#define SHM_STREAM_DEPTH 16
#define SHM_PREFETCH_NEAR 8
#define SHM_PREFETCH_FAR 32
#define SHM_READ_AHEAD 6

VB_INLINE struct shm_room shm_link_reserve(struct shm_link *link, uint32_t length, uint32_t offset)
{
	struct shm_frame *frame = &link->out->frames[link->produced % SHM_SLOTS];

	if (vb_unlikely(link->produced - link->receipted == SHM_SLOTS))
		return (struct shm_room){ 0 };
	if (length <= SHM_INLINE_SIZE)
		return (struct shm_room){ frame, frame->bytes, length, link->data_produced, false };

	/* A link that is seldom full then touches few pages. */
	if (link->produced == link->receipted)
		link->data_produced = link->data_receipted = 0;

	uint32_t size = MIN(length - offset, SHM_CHUNK), start = link->data_produced;

	if (start % SHM_DATA_SIZE + size > SHM_DATA_SIZE)
		start += SHM_DATA_SIZE - start % SHM_DATA_SIZE;
	uint32_t end = start + roundup(size, VB_CACHE_LINE);

	if (end - link->data_receipted > SHM_DATA_SIZE)
		return (struct shm_room){ 0 };
	return (struct shm_room){ frame, link->out->data + start % SHM_DATA_SIZE, size, end, true };
}

VB_INLINE void shm_link_prefetch(const struct shm_link *link, uint32_t ahead)
{
	vb_prefetch_to_write(&link->out->frames[(link->produced + ahead) % SHM_SLOTS]);
}

/*
 * Returns the flag for the next frame, if it is part of a stream rather than of a conversation.
 * A stream stays one when its window drains, unless what follows is short.
 */
VB_INLINE uint8_t shm_link_stream(struct shm_link *link)
{
	if (link->produced == link->receipted) {
		link->streaming = link->produced - link->burst_start >= SHM_STREAM_DEPTH;
		link->burst_start = link->produced;
	} else if (link->produced - link->receipted >= SHM_STREAM_DEPTH) {
		link->streaming = true;
	}
	if (!link->streaming)
		return 0;
	/*
	 * Stores drain in order, so misses must overlap. The consumer has had the far line since
	 * the last lap, and its processor keeps fetching the near ones back ahead of time.
	 */
	shm_link_prefetch(link, SHM_PREFETCH_FAR);
	if (link->produced % (SHM_PREFETCH_NEAR / 2) == 0 || link->produced == link->receipted)
		for (uint32_t ahead = 1; ahead <= SHM_PREFETCH_NEAR; ahead++)
			shm_link_prefetch(link, ahead);
	return SHM_STREAMING;
}

/* The caller has filled in the bytes, and all of the frame that its kind uses. */
VB_INLINE void shm_link_publish(struct shm_link *link, struct shm_room room)
{
	if (room.chunked) {
		room.frame->chunk.at = (uint32_t)(room.bytes - link->out->data);
		room.frame->chunk.size = room.size;
	}
	room.frame->receipt = shm_link_receipt(link);
	if (vb_unlikely(link->tap))
		shm_tap_sending(link, room.frame, room.bytes, room.size);
	link->data_ends[link->produced % SHM_SLOTS] = link->data_produced = room.data_end;
	/* Release: the consumer reads nothing of a frame, or its bytes, before it sees the stamp.
	 */
	__atomic_store_n(&room.frame->stamp, (uint16_t)++link->produced, __ATOMIC_RELEASE);
	link->has_news = true;
	if (room.chunked && room.size == SHM_CHUNK)
		shm_link_notify(link);
}

/* The frame that lies this far beyond the last one consumed, if it has been published. */
VB_INLINE const struct shm_frame *shm_link_peek(const struct shm_link *link, uint32_t ahead)
{
	uint32_t position = link->consumed + ahead;
	const struct shm_frame *frame = &link->in->frames[position % SHM_SLOTS];

	/* Acquire: pairs with the release in shm_link_publish. */
	return __atomic_load_n(&frame->stamp, __ATOMIC_ACQUIRE) == (uint16_t)(position + 1) ? frame
											    : NULL;
}

/* Whether it is part of a stream and needs nothing special. UCX solicits with every message. */
VB_INLINE bool shm_only_streams(const struct shm_frame *frame)
{
	return (frame->flags & ~SHM_SOLICITED) == SHM_STREAMING;
}

/* Moves on to the next frame of a stream. Only when far behind it are later ones worth fetching. */
VB_INLINE void shm_link_follow_stream(struct shm_link *link)
{
	link->consumed++;
	if (link->behind)
		__builtin_prefetch(
			&link->in->frames[(link->consumed + SHM_READ_AHEAD) % SHM_SLOTS]);
}

/* A frame that has been copied out of the ring and whose bytes are known to lie within it. */
struct shm_arrival {
	struct shm_frame frame;
	const char *bytes;
	uint32_t size;
};
