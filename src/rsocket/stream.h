/*
 * A byte stream each way over one queue pair. Bytes go by RDMA Write into the peer's ring, and a
 * Send announces them; a few ride in the Send itself. Every Send also says how much room its
 * sender has made, so nothing is ever sent that the peer cannot take.
 *
 * Nothing here blocks. What cannot be done yet gives -EAGAIN.
 */
#pragma once

#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <sys/types.h>

#define RS_MESSAGES 256 /* receives on each side */
#define RS_MESSAGE_SIZE 128
#define RS_GREETING_SIZE 20
#define RS_MAPPINGS 128

struct rs_ring {
	uint8_t *bytes;
	uint32_t size;	     /* a power of two */
	uint32_t head, tail; /* bytes ever put in, and ever taken out */
};

struct rs_mapping {
	uint64_t offset, length, address;
	uint32_t rkey;
	struct ibv_mr *mr; /* of one of ours that the peer may write */
};

struct rs_mappings {
	struct rs_mapping all[RS_MAPPINGS];
	unsigned int count;
};

struct rs_stream {
	struct rdma_cm_id *id;
	struct ibv_cq *cq;
	struct ibv_mr *local_mr, *ring_mr;
	uint8_t (*inbox)[RS_MESSAGE_SIZE];

	struct rs_ring in;
	struct rs_ring out;    /* holds bytes until their Write completes */
	struct rs_ring remote; /* `bytes` is the peer's address */
	uint32_t remote_key;
	unsigned int in_flight;
	uint32_t messages_sent, messages_freed; /* the second by the peer */
	uint32_t messages_heard, heard_told,
		tail_told; /* and what the peer knows of our progress */
	struct rs_mappings ours, theirs;

	bool open;	 /* messages may be sent */
	bool end_is_due; /* the program has shut its side */
	bool end_is_sent;
	bool peer_ended;
	bool broken;  /* the connection must be ended */
	bool flushed; /* and nothing more will arrive */
};

/* Gives the id a queue pair. Sizes are powers of two. The CQ's context is `owner`. */
int rs_stream_create(struct rdma_cm_id *id, struct ibv_comp_channel *channel, void *owner,
		     uint32_t send_size, uint32_t receive_size, struct rs_stream **created);
void rs_stream_destroy(struct rs_stream *stream);
/* The two sides exchange these as private data. */
void rs_stream_greet(const struct rs_stream *stream, uint8_t greeting[RS_GREETING_SIZE]);
int rs_stream_hear_greeting(struct rs_stream *stream, const struct rdma_conn_param *param);

/* Takes in completions, and sends what is owed. Returns whether there were any. */
bool rs_stream_progress(struct rs_stream *stream);
bool rs_stream_is_writable(const struct rs_stream *stream);
bool rs_stream_is_drained(const struct rs_stream *stream);
/* These move at least one byte of at least one, and return how many. */
ssize_t rs_stream_send(struct rs_stream *stream, const void *data, size_t size);
ssize_t rs_stream_write_mapped(struct rs_stream *stream, const void *data, size_t size,
			       uint64_t offset);
/* Copies bytes from `skip` past the oldest, without taking them. May return zero. */
size_t rs_stream_peek(const struct rs_stream *stream, void *data, size_t size, size_t skip);
void rs_stream_consume(struct rs_stream *stream, size_t size);
void rs_stream_end(struct rs_stream *stream);
/* Tells the peer of a mapping, or with no length, that the one at its offset is gone. */
int rs_stream_announce(struct rs_stream *stream, const struct rs_mapping *mapping);

static inline uint32_t rs_ring_used(const struct rs_ring *ring)
{
	return ring->head - ring->tail;
}
