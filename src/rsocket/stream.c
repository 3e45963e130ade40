#include "rsocket/stream.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "util/compiler.h"
#include "util/number.h"
#include "wire/bytes.h"

#define MAGIC 0x76627231  /* "vbr1" */
#define CHUNK (64U << 10) /* so that the reader copies while the writer still does */
/* Kept back from data, for the end of the stream and for returning receives. */
#define SPARE_MESSAGES 8
#define BATCH 32
#define SEND_MARK (UINT64_C(1) << 32) /* in a wr_id, above the bytes that it frees */

enum kind {
	NEWS,
	BYTES,
	WRITTEN,
	MAPPING,
	END
};

/* Where the fields are. All are big-endian. */
enum {
	KIND = 0,
	LENGTH = 4,
	TAIL = 8,
	HEARD = 12,
	BODY = 16
};
enum {
	MAP_OFFSET = 0,
	MAP_LENGTH = 8,
	MAP_ADDRESS = 16,
	MAP_KEY = 24,
	MAP_SIZE = 28
};
enum {
	RING_SIZE = 4,
	RING_ADDRESS = 8,
	RING_KEY = 16
};

static int post_receive(struct rs_stream *stream, uint64_t slot)
{
	struct ibv_sge sge = { (uintptr_t)stream->inbox[slot], RS_MESSAGE_SIZE,
			       stream->local_mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 }, *bad;

	return -ibv_post_recv(stream->id->qp, &wr, &bad);
}

static int populate(struct rs_stream *stream, struct ibv_comp_channel *channel, void *owner)
{
	const size_t local_size = stream->out.size + RS_MESSAGES * RS_MESSAGE_SIZE;
	struct rdma_cm_id *id = stream->id;

	stream->out.bytes = malloc(local_size);
	stream->in.bytes = malloc(stream->in.size);
	if (!stream->out.bytes || !stream->in.bytes)
		return -ENOMEM;
	stream->inbox = (void *)(stream->out.bytes + stream->out.size);
	stream->local_mr =
		ibv_reg_mr(id->pd, stream->out.bytes, local_size, IBV_ACCESS_LOCAL_WRITE);
	stream->ring_mr = ibv_reg_mr(id->pd, stream->in.bytes, stream->in.size,
				     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	/* A flush completes every request, signaled or not. */
	stream->cq = ibv_create_cq(id->verbs, 3 * RS_MESSAGES, owner, channel, 0);

	struct ibv_qp_init_attr attr = {
		.send_cq = stream->cq,
		.recv_cq = stream->cq,
		.cap = { 2 * RS_MESSAGES, RS_MESSAGES, 1, 1, RS_MESSAGE_SIZE },
		.qp_type = IBV_QPT_RC,
	};
	int error = 0;

	if (!stream->local_mr || !stream->ring_mr || !stream->cq || rdma_create_qp(id, NULL, &attr))
		return -errno;
	for (uint64_t slot = 0; slot < RS_MESSAGES && !error; slot++)
		error = post_receive(stream, slot);
	return error;
}

int rs_stream_create(struct rdma_cm_id *id, struct ibv_comp_channel *channel, void *owner,
		     uint32_t send_size, uint32_t receive_size, struct rs_stream **created)
{
	struct rs_stream *stream = calloc(1, sizeof(*stream));

	if (!stream)
		return -ENOMEM;
	stream->id = id;
	stream->out.size = send_size;
	stream->in.size = receive_size;
	int error = populate(stream, channel, owner);

	if (error)
		rs_stream_destroy(stream);
	else
		*created = stream;
	return error;
}

static void deregister(struct ibv_mr *mr)
{
	if (mr)
		ibv_dereg_mr(mr);
}

void rs_stream_destroy(struct rs_stream *stream)
{
	if (stream->id->qp)
		rdma_destroy_qp(stream->id);
	if (stream->cq)
		ibv_destroy_cq(stream->cq);
	for (unsigned int i = 0; i < stream->ours.count; i++)
		deregister(stream->ours.all[i].mr);
	deregister(stream->local_mr);
	deregister(stream->ring_mr);
	free(stream->out.bytes);
	free(stream->in.bytes);
	free(stream);
}

void rs_stream_greet(const struct rs_stream *stream, uint8_t greeting[RS_GREETING_SIZE])
{
	vb_put_be32(greeting, MAGIC);
	vb_put_be32(greeting + RING_SIZE, stream->in.size);
	vb_put_be64(greeting + RING_ADDRESS, (uintptr_t)stream->in.bytes);
	vb_put_be32(greeting + RING_KEY, stream->ring_mr->rkey);
}

int rs_stream_hear_greeting(struct rs_stream *stream, const struct rdma_conn_param *param)
{
	const uint8_t *greeting = param->private_data;

	if (param->private_data_len < RS_GREETING_SIZE || vb_get_be32(greeting) != MAGIC)
		return -EPROTO;
	stream->remote.size = vb_get_be32(greeting + RING_SIZE);
	stream->remote.bytes = (uint8_t *)(uintptr_t)vb_get_be64(greeting + RING_ADDRESS);
	stream->remote_key = vb_get_be32(greeting + RING_KEY);
	return __builtin_popcount(stream->remote.size) == 1 ? 0 : -EPROTO;
}

static uint32_t room_in(const struct rs_ring *ring)
{
	return ring->size - rs_ring_used(ring);
}

static uint32_t until_wrap(const struct rs_ring *ring, uint32_t position)
{
	return ring->size - (position & (ring->size - 1));
}

static uint8_t *byte_at(const struct rs_ring *ring, uint32_t position)
{
	return (uint8_t *)((uintptr_t)ring->bytes + (position & (ring->size - 1)));
}

static bool may_post(const struct rs_stream *stream, unsigned int spare)
{
	return stream->open && !stream->broken && stream->in_flight + spare < RS_MESSAGES &&
	       stream->messages_sent - stream->messages_freed + spare < RS_MESSAGES;
}

/* Only the last of a chain is signaled, and it frees the `staged` bytes. */
static void post(struct rs_stream *stream, struct ibv_send_wr *first, uint32_t staged)
{
	struct ibv_send_wr *last = first->next ? first->next : first, *bad;

	first->wr_id = SEND_MARK;
	last->wr_id = SEND_MARK | staged;
	last->send_flags |= IBV_SEND_SIGNALED;
	stream->in_flight++;
	stream->broken |= ibv_post_send(stream->id->qp, first, &bad) != 0;
}

/* A WRITTEN message has no body, and follows `write`. */
static void send_message(struct rs_stream *stream, enum kind kind, const void *body,
			 uint32_t length, struct ibv_send_wr *write)
{
	uint8_t message[RS_MESSAGE_SIZE];
	struct ibv_sge sge = { (uintptr_t)message, BODY + (body ? length : 0), 0 };
	struct ibv_send_wr send = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE
	};

	stream->tail_told = stream->in.tail;
	stream->heard_told = stream->messages_heard;
	stream->messages_sent++;
	vb_put_be32(message + KIND, kind);
	vb_put_be32(message + LENGTH, length);
	vb_put_be32(message + TAIL, stream->tail_told);
	vb_put_be32(message + HEARD, stream->heard_told);
	if (body)
		memcpy(message + BODY, body, length);
	if (write)
		write->next = &send;
	post(stream, write ? write : &send, write ? length : 0);
}

static void send_what_is_owed(struct rs_stream *stream)
{
	if (stream->end_is_due && !stream->end_is_sent && may_post(stream, 0)) {
		send_message(stream, END, NULL, 0, NULL);
		stream->end_is_sent = true;
	}
	if (stream->messages_heard - stream->heard_told >= RS_MESSAGES / 2
		    ? may_post(stream, 0)
		    : stream->in.tail - stream->tail_told >= stream->in.size / 4 &&
			      !stream->peer_ended && may_post(stream, SPARE_MESSAGES / 2))
		send_message(stream, NEWS, NULL, 0, NULL);
}

static bool take_mapping(struct rs_mappings *mappings, const uint8_t *body)
{
	const struct rs_mapping mapping = {
		.offset = vb_get_be64(body + MAP_OFFSET),
		.length = vb_get_be64(body + MAP_LENGTH),
		.address = vb_get_be64(body + MAP_ADDRESS),
		.rkey = vb_get_be32(body + MAP_KEY),
	};

	for (unsigned int i = mappings->count; i--;)
		if (mappings->all[i].offset == mapping.offset)
			mappings->all[i] = mappings->all[--mappings->count];
	if (mapping.length && mappings->count == RS_MAPPINGS)
		return false;
	if (mapping.length)
		mappings->all[mappings->count++] = mapping;
	return true;
}

/* Returns whether the message made sense. */
static bool take_message(struct rs_stream *stream, const uint8_t *message, uint32_t size)
{
	uint32_t kind = vb_get_be32(message + KIND), length = vb_get_be32(message + LENGTH);
	uint32_t tail = vb_get_be32(message + TAIL), heard = vb_get_be32(message + HEARD);
	struct rs_ring *in = &stream->in;

	if (size < BODY || size - BODY != (kind == WRITTEN ? 0 : length) ||
	    tail - stream->remote.tail > rs_ring_used(&stream->remote) ||
	    heard - stream->messages_freed > stream->messages_sent - stream->messages_freed)
		return false;
	stream->remote.tail = tail;
	stream->messages_freed = heard;
	stream->messages_heard++;
	stream->peer_ended |= kind == END;
	if (kind == MAPPING)
		return length == MAP_SIZE && take_mapping(&stream->theirs, message + BODY);
	if (kind != BYTES && kind != WRITTEN)
		return kind == NEWS || kind == END;
	if (length > MIN(room_in(in), until_wrap(in, in->head)))
		return false;
	if (kind == BYTES)
		memcpy(byte_at(in, in->head), message + BODY, length);
	in->head += length;
	return true;
}

static bool complete(struct rs_stream *stream, const struct ibv_wc *wc)
{
	bool is_receive = !(wc->wr_id & SEND_MARK);

	if (wc->status != IBV_WC_SUCCESS) {
		stream->flushed |= is_receive;
		return false;
	}
	if (is_receive) {
		stream->flushed = stream->flushed ||
				  !take_message(stream, stream->inbox[wc->wr_id], wc->byte_len);
		return !stream->flushed && !post_receive(stream, wc->wr_id);
	}
	stream->in_flight--;
	stream->out.tail += (uint32_t)wc->wr_id;
	return true;
}

bool rs_stream_progress(struct rs_stream *stream)
{
	struct ibv_wc wc[BATCH];
	bool any = false;
	int count;

	do {
		count = ibv_poll_cq(stream->cq, BATCH, wc);
		any |= count > 0;
		stream->flushed |= count < 0;
		stream->broken |= count < 0;
		for (int i = 0; i < count; i++)
			stream->broken |= !complete(stream, &wc[i]);
	} while (count == BATCH);
	send_what_is_owed(stream);
	return any;
}

bool rs_stream_is_writable(const struct rs_stream *stream)
{
	return may_post(stream, SPARE_MESSAGES) && room_in(&stream->out) &&
	       room_in(&stream->remote);
}

bool rs_stream_is_drained(const struct rs_stream *stream)
{
	return stream->broken || (!stream->in_flight && stream->end_is_due == stream->end_is_sent);
}

/* Copies what fits into the outgoing ring, and returns the Write that takes it from there. */
static struct ibv_send_wr stage(struct rs_stream *stream, struct ibv_sge *sge, const void *data,
				size_t size, uint64_t address, uint32_t rkey)
{
	struct rs_ring *out = &stream->out;
	uint32_t length =
		(uint32_t)MIN(MIN(size, CHUNK), MIN(room_in(out), until_wrap(out, out->head)));

	*sge = (struct ibv_sge){ (uintptr_t)memcpy(byte_at(out, out->head), data, length), length,
				 stream->local_mr->lkey };
	out->head += length;
	return (struct ibv_send_wr){ .sg_list = sge,
				     .num_sge = 1,
				     .opcode = IBV_WR_RDMA_WRITE,
				     .wr.rdma = { address, rkey } };
}

ssize_t rs_stream_send(struct rs_stream *stream, const void *data, size_t size)
{
	struct rs_ring *remote = &stream->remote;

	if (!rs_stream_is_writable(stream))
		return -EAGAIN;
	struct ibv_sge sge = { .length =
				       (uint32_t)MIN(size, MIN(room_in(remote),
							       until_wrap(remote, remote->head))) };

	if (sge.length <= RS_MESSAGE_SIZE - BODY) {
		send_message(stream, BYTES, data, sge.length, NULL);
	} else {
		struct ibv_send_wr write =
			stage(stream, &sge, data, sge.length,
			      (uintptr_t)byte_at(remote, remote->head), stream->remote_key);

		send_message(stream, WRITTEN, NULL, sge.length, &write);
	}
	remote->head += sge.length;
	return sge.length;
}

ssize_t rs_stream_write_mapped(struct rs_stream *stream, const void *data, size_t size,
			       uint64_t offset)
{
	for (unsigned int i = 0; i < stream->theirs.count; i++) {
		const struct rs_mapping *mapping = &stream->theirs.all[i];
		uint64_t within = offset - mapping->offset;
		struct ibv_sge sge;

		if (within >= mapping->length)
			continue;
		if (!may_post(stream, SPARE_MESSAGES) || !room_in(&stream->out))
			return -EAGAIN;
		struct ibv_send_wr write =
			stage(stream, &sge, data, MIN(size, mapping->length - within),
			      mapping->address + within, mapping->rkey);

		post(stream, &write, sge.length);
		return sge.length;
	}
	return -EINVAL;
}

size_t rs_stream_peek(const struct rs_stream *stream, void *data, size_t size, size_t skip)
{
	const struct rs_ring *in = &stream->in;
	/* Another thread may have taken the bytes that a waiting peek had seen. */
	uint32_t start = in->tail + (uint32_t)MIN(skip, rs_ring_used(in));
	size_t length = MIN(size, in->head - start), first = MIN(length, until_wrap(in, start));

	if (length) {
		memcpy(data, byte_at(in, start), first);
		memcpy((char *)data + first, in->bytes, length - first);
	}
	return length;
}

void rs_stream_consume(struct rs_stream *stream, size_t size)
{
	stream->in.tail += (uint32_t)size;
	send_what_is_owed(stream);
}

void rs_stream_end(struct rs_stream *stream)
{
	stream->end_is_due = true;
	send_what_is_owed(stream);
}

int rs_stream_announce(struct rs_stream *stream, const struct rs_mapping *mapping)
{
	uint8_t body[MAP_SIZE];

	if (!may_post(stream, SPARE_MESSAGES))
		return -EAGAIN;
	vb_put_be64(body + MAP_OFFSET, mapping->offset);
	vb_put_be64(body + MAP_LENGTH, mapping->length);
	vb_put_be64(body + MAP_ADDRESS, mapping->address);
	vb_put_be32(body + MAP_KEY, mapping->rkey);
	send_message(stream, MAPPING, body, sizeof(body), NULL);
	return 0;
}
