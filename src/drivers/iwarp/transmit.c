/*
 * From the core to the stream, in batches.
 *
 * The output buffer is an image of the stream with holes, for long payloads, which the kernel takes
 * straight from the program's memory. Holes that it does not reach are filled at once, so that no
 * pointer into that memory outlives the call. Memory is probed before it becomes a hole, because a
 * fault in the middle of an FPDU leaves no way to send a Terminate.
 */
#include <errno.h>

#include "core/responder.h"
#include "core/send.h"
#include "drivers/iwarp/conn.h"
#include "os/tcp.h"

/* Shorter payloads are quicker to copy than to point at. */
#define SHORTEST_HOLE 4096
#define MOST_HOLES (IW_BATCH / SHORTEST_HOLE + VB_MAX_SGE)
/* Some cards give the STag zero a meaning, even in an empty message. */
#define NO_STAG 1

/* Whose bytes an FPDU carries: those of a request or of a reply, from `offset` on. */
struct origin {
	bool is_reply;
	uint32_t index, offset;
};

struct hole {
	struct iovec memory;
	uint32_t at, fpdu_at;
	struct origin origin;
};

struct batch {
	size_t hole_count;
	struct hole holes[MOST_HOLES];
};

static uint8_t *begin_fpdu(struct iw_conn *conn, struct vb_segment segment)
{
	struct iw_transmitter *tx = &conn->tx;

	if (!vb_rdmap_is_tagged(segment.opcode)) {
		uint32_t *messages = &tx->messages[vb_rdmap_queue(segment.opcode)];

		segment.msn = *messages + 1;
		*messages += segment.last;
	}
	return vb_segment_put(tx->output.bytes + tx->output.end + VB_FPDU_PREFIX, &segment);
}

static uint8_t *begin_whole(struct iw_conn *conn, enum vb_rdmap_opcode opcode)
{
	return begin_fpdu(conn, (struct vb_segment){ .opcode = opcode, .last = true });
}

static void end_fpdu(struct iw_conn *conn, const uint8_t *payload_end)
{
	struct iw_buffer *output = &conn->tx.output;
	uint8_t *fpdu = output->bytes + output->end;

	output->end +=
		vb_fpdu_seal(fpdu, (uint32_t)(payload_end - fpdu) - VB_FPDU_PREFIX, conn->crc);
}

/* Cuts at whole words, so that a message's last word lands in one piece. */
static uint32_t next_size(const struct iw_conn *conn, enum vb_rdmap_opcode opcode, uint32_t left)
{
	return MIN(left, (conn->tx.longest_ulpdu - vb_rdmap_header_size(opcode)) & ~7U);
}

/* A CRC is taken of a copy, because the program may be changing the original. */
static bool leaves_hole(const struct iw_conn *conn, uint32_t size)
{
	return size >= SHORTEST_HOLE && !conn->crc;
}

static void add_hole(struct iw_conn *conn, struct batch *batch, const uint8_t *at,
		     struct iovec memory, struct origin origin)
{
	const struct iw_buffer *output = &conn->tx.output;

	batch->holes[batch->hole_count++] =
		(struct hole){ memory, (uint32_t)(at - output->bytes), output->end, origin };
}

static void frame_read_request(struct iw_conn *conn, struct vb_read_request request)
{
	uint8_t *payload = begin_whole(conn, VB_RDMAP_READ_REQUEST);

	vb_read_request_put(payload, &request);
	end_fpdu(conn, payload + VB_READ_REQUEST_SIZE);
}

static void frame_atomic_request(struct iw_conn *conn, const struct vb_send *send)
{
	uint8_t *payload = begin_whole(conn, VB_RDMAP_ATOMIC_REQUEST);
	bool adds = send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
	struct vb_atomic_request request = {
		.opcode = adds ? VB_ATOMIC_FETCH_ADD : VB_ATOMIC_COMPARE_SWAP,
		.id = send->psn,
		.stag = send->key,
		.offset = send->remote_address,
		.data = adds ? send->compare_add : send->swap,
		.mask = adds ? 0 : UINT64_MAX,
		.compare = adds ? 0 : send->compare_add,
		.compare_mask = UINT64_MAX,
	};

	vb_atomic_request_put(payload, &request);
	end_fpdu(conn, payload + VB_ATOMIC_REQUEST_SIZE);
}

/* These return whether the request is now framed to its end. */
static bool frame_fetch(struct iw_conn *conn, struct vb_send *send)
{
	struct iovec sink[VB_MAX_SGE];
	size_t count;

	if (!vb_send_list(conn->qp, send, 0, send->length, sink, &count))
		return false;
	send->psn = conn->tx.messages[VB_QUEUE_REQUEST] + 1;
	if (vb_send_is_atomic(send))
		frame_atomic_request(conn, send);
	else
		frame_read_request(conn, (struct vb_read_request){
						 .sink_stag = count ? send->sge->lkey : NO_STAG,
						 .sink_offset = count ? send->sge->addr : 0,
						 .size = send->length,
						 .source_stag = send->key,
						 .source_offset = send->remote_address,
					 });
	return true;
}

static struct vb_segment segment_of(const struct vb_send *send, uint32_t offset)
{
	bool solicits = send->flags & IBV_SEND_SOLICITED;
	struct vb_segment segment = { .offset = offset };

	if (send->opcode == IBV_WR_RDMA_WRITE) {
		segment.opcode = VB_RDMAP_WRITE;
		segment.stag = send->key;
		segment.offset += send->remote_address;
	} else if (send->opcode == IBV_WR_SEND_WITH_INV) {
		segment.opcode =
			solicits ? VB_RDMAP_SEND_SOLICITED_INVALIDATE : VB_RDMAP_SEND_INVALIDATE;
		segment.stag = send->key_to_invalidate;
	} else {
		segment.opcode = solicits ? VB_RDMAP_SEND_SOLICITED : VB_RDMAP_SEND;
	}
	return segment;
}

static bool point_at_send(struct iw_conn *conn, struct batch *batch, struct vb_send *send,
			  uint8_t *payload, uint32_t size)
{
	struct origin origin = { .index = conn->qp->sent, .offset = conn->tx.offset };
	struct iovec pieces[VB_MAX_SGE];
	size_t count;

	if (!vb_send_list(conn->qp, send, origin.offset, size, pieces, &count))
		return false;
	for (size_t i = 0; i < count; i++)
		if (!vb_guarded_readable(pieces[i].iov_base, pieces[i].iov_len))
			return vb_send_gather(conn->qp, send, origin.offset, payload, size);
	for (size_t i = 0; i < count; i++) {
		add_hole(conn, batch, payload, pieces[i], origin);
		payload += pieces[i].iov_len;
		origin.offset += (uint32_t)pieces[i].iov_len;
	}
	return true;
}

static bool frame_data(struct iw_conn *conn, struct batch *batch, struct vb_send *send)
{
	struct iw_transmitter *tx = &conn->tx;
	struct vb_segment segment = segment_of(send, tx->offset);
	uint32_t size = next_size(conn, segment.opcode, send->length - tx->offset);

	segment.last = tx->offset + size == send->length;
	uint8_t *payload = begin_fpdu(conn, segment);

	if (leaves_hole(conn, size) ? !point_at_send(conn, batch, send, payload, size)
				    : !vb_send_gather(conn->qp, send, tx->offset, payload, size))
		return false;
	end_fpdu(conn, payload + size);
	tx->offset = segment.last ? 0 : tx->offset + size;
	return segment.last;
}

static void frame_request(struct iw_conn *conn, struct batch *batch, struct vb_send *send)
{
	if (vb_send_fetches(send) ? !frame_fetch(conn, send) : !frame_data(conn, batch, send))
		return;
	send->mark = conn->tx.handed + conn->tx.output.end;
	vb_send_advance(conn->qp, send);
	conn->tx.replies_first = true;
}

/* The Terminate quotes the request, as far as it has yet to be answered (RFC 5040, 4.8). */
VB_COLD static void deny_read(struct iw_conn *conn, struct origin origin)
{
	struct vb_qp *qp = conn->qp;
	const struct vb_reply *reply = &qp->replies[origin.index & qp->reply_mask];
	uint8_t ulpdu[VB_UNTAGGED_HEADER + VB_READ_REQUEST_SIZE];
	struct vb_segment segment = { .opcode = VB_RDMAP_READ_REQUEST,
				      .last = true,
				      .msn = origin.index + 1 };
	struct vb_read_request request = {
		.sink_stag = reply->tag,
		.sink_offset = reply->sink + origin.offset,
		.size = (uint32_t)reply->source.length - origin.offset,
		.source_stag = reply->source.key,
		.source_offset = reply->source.address + origin.offset,
	};
	struct vb_terminate earlier = conn->blame;

	vb_read_request_put(vb_segment_put(ulpdu, &segment), &request);
	conn->blame.culprit = ulpdu;
	conn->blame.culprit_size = sizeof(ulpdu);
	conn->tx.stopped = true;
	if (qp->state != IBV_QPS_ERR)
		vb_responder_deny(qp, reply->source);
	conn->blame = earlier;
}

static bool frame_read_response(struct iw_conn *conn, struct batch *batch, struct vb_reply *reply)
{
	struct origin origin = { true, conn->qp->replies_done, reply->sent };
	uint32_t left = (uint32_t)reply->source.length - reply->sent;
	uint32_t size = next_size(conn, VB_RDMAP_READ_RESPONSE, left);
	char *memory = vb_responder_resolve(conn->qp, reply->source);
	uint8_t *payload = begin_fpdu(conn, (struct vb_segment){
						    .opcode = VB_RDMAP_READ_RESPONSE,
						    .last = size == left,
						    .stag = reply->tag,
						    .offset = reply->sink + reply->sent,
					    });

	if (memory && leaves_hole(conn, size) && vb_guarded_readable(memory + reply->sent, size)) {
		add_hole(conn, batch, payload, (struct iovec){ memory + reply->sent, size },
			 origin);
	} else if (size && (!memory || !vb_guarded_copy(payload, memory + reply->sent, size))) {
		deny_read(conn, origin);
		return false;
	}
	end_fpdu(conn, payload + size);
	reply->sent += size;
	return size == left;
}

static void frame_reply(struct iw_conn *conn, struct batch *batch, struct vb_reply *reply)
{
	if (reply->atomic) {
		uint8_t *payload = begin_whole(conn, VB_RDMAP_ATOMIC_RESPONSE);

		vb_atomic_response_put(payload,
				       (struct vb_atomic_response){ reply->tag, reply->original });
		end_fpdu(conn, payload + VB_ATOMIC_RESPONSE_SIZE);
	} else if (!frame_read_response(conn, batch, reply)) {
		return;
	}
	conn->qp->replies_done++;
	conn->tx.replies_first = false;
}

static void frame_empty_message(struct iw_conn *conn)
{
	struct vb_segment write = { .opcode = VB_RDMAP_WRITE, .last = true, .stag = NO_STAG };
	struct vb_read_request read = { .sink_stag = NO_STAG, .source_stag = NO_STAG };

	if (conn->tx.empty_message == VB_MPA_RTR_READ)
		frame_read_request(conn, read);
	else if (conn->tx.empty_message == VB_MPA_RTR_SEND)
		end_fpdu(conn, begin_whole(conn, VB_RDMAP_SEND));
	else
		end_fpdu(conn, begin_fpdu(conn, write));
	conn->tx.empty_message = 0;
}

void iw_frame_terminate(struct iw_conn *conn, const struct vb_terminate *terminate)
{
	if (!iw_buffer_borrow(&conn->tx.output))
		return;
	uint8_t *payload = begin_whole(conn, VB_RDMAP_TERMINATE);

	end_fpdu(conn, payload + vb_terminate_put(payload, terminate));
	conn->tx.shut_after = 0;
}

/* Requests and replies take turns by whole messages: two tagged ones must not interleave. */
static void fill_batch(struct iw_conn *conn, struct batch *batch)
{
	struct iw_transmitter *tx = &conn->tx;

	while (!tx->stopped && !tx->held && tx->output.end < IW_BATCH &&
	       batch->hole_count + VB_MAX_SGE <= MOST_HOLES) {
		struct vb_reply *reply = tx->offset ? NULL : vb_responder_next_reply(conn->qp);
		struct vb_send *send = conn->rx.awaits_rtr_reply ? NULL : vb_send_next(conn->qp);

		if (vb_unlikely(tx->empty_message) && !tx->offset && !reply)
			frame_empty_message(conn);
		else if (reply && (reply->sent || tx->replies_first || !send))
			frame_reply(conn, batch, reply);
		else if (send)
			frame_request(conn, batch, send);
		else
			break;
	}
}

static ssize_t write_batch(struct iw_conn *conn, const struct batch *batch)
{
	const struct iw_buffer *output = &conn->tx.output;
	struct iovec pieces[2 * MOST_HOLES + 1];
	size_t count = 0, at = output->start;

	for (const struct hole *hole = batch->holes; hole < batch->holes + batch->hole_count;
	     hole++) {
		pieces[count++] = (struct iovec){ output->bytes + at, hole->at - at };
		pieces[count++] = hole->memory;
		at = hole->at + hole->memory.iov_len;
	}
	pieces[count++] = (struct iovec){ output->bytes + at, output->end - at };
	return vb_tcp_send(conn->traffic.fd, pieces, count);
}

/* The hole's memory went after it was probed. The stream ends before its FPDU, if that has not
 * begun. */
VB_COLD static void abandon_from(struct iw_conn *conn, const struct hole *hole)
{
	struct iw_transmitter *tx = &conn->tx;
	struct origin origin = hole->origin;

	tx->stopped = true;
	tx->cut = hole->fpdu_at < tx->output.start;
	tx->output.end = MAX(hole->fpdu_at, tx->output.start);
	if (!conn->qp)
		return;
	if (origin.is_reply) {
		deny_read(conn, origin);
		return;
	}
	struct vb_send *send = vb_send_at(conn->qp, origin.index);
	const struct ibv_sge *sge = send->sge;

	for (; origin.offset >= sge->length; sge++)
		origin.offset -= sge->length;
	vb_send_rewind(conn->qp, origin.index);
	vb_send_deny(conn->qp, send, sge);
}

static void fill_holes(struct iw_conn *conn, const struct batch *batch)
{
	const struct iw_buffer *output = &conn->tx.output;

	for (const struct hole *hole = batch->holes; hole < batch->holes + batch->hole_count;
	     hole++) {
		size_t taken = MAX(output->start, hole->at) - hole->at;

		if (taken < hole->memory.iov_len &&
		    !vb_guarded_copy(output->bytes + hole->at + taken,
				     (char *)hole->memory.iov_base + taken,
				     hole->memory.iov_len - taken)) {
			abandon_from(conn, hole);
			return;
		}
	}
}

/* The receiver ends the connection, once it has taken what came before. */
VB_COLD static void break_off(struct iw_conn *conn, int error)
{
	vb_tcp_stop_receiving(conn->traffic.fd);
	conn->error = error;
	conn->tx.cut = conn->tx.stopped = true;
	conn->tx.output.end = conn->tx.output.start;
}

/* Returns false if there was nothing to send. */
static bool send_batch(struct iw_conn *conn)
{
	struct iw_transmitter *tx = &conn->tx;
	struct batch batch;

	batch.hole_count = 0;
	if (tx->output.start == tx->output.end) {
		tx->output.start = tx->output.end = conn->tap.output_shown = 0;
		fill_batch(conn, &batch);
		if (!tx->output.end)
			return false;
	}
	if (vb_tapped()) {
		fill_holes(conn, &batch);
		batch.hole_count = 0;
		iw_tap_output(conn);
	}
	iw_stop_awaiting_departure(conn);
	ssize_t size = write_batch(conn, &batch);

	if (size < 0 && size != -EAGAIN && size != -EFAULT) {
		break_off(conn, (int)size);
		return false;
	}
	tx->spoken = true;
	tx->output.start += (uint32_t)MAX(size, 0);
	tx->blocked = tx->output.start != tx->output.end;
	if (tx->blocked)
		fill_holes(conn, &batch);
	iw_note_written(conn, (uint32_t)MAX(size, 0));
	return true;
}

bool iw_transmit_up_to(struct iw_conn *conn, uint32_t size)
{
	struct iw_transmitter *tx = &conn->tx;
	const uint32_t start = tx->handed;
	bool sent = false;

	/* A fault in the middle of a batch comes back here, to send its Terminate. */
	if (tx->running || tx->shut)
		return false;
	if (!iw_buffer_borrow(&tx->output) && !tx->stopped)
		break_off(conn, -ENOMEM);
	tx->running = true;
	while (!tx->blocked && tx->handed - start < size && send_batch(conn))
		sent = true;
	tx->running = false;
	if (tx->output.start == tx->output.end)
		iw_buffer_return(&tx->output);

	if (tx->handed - start >= size) {
		vb_traffic_make_way(&conn->traffic);
	} else if (conn->phase != IW_STREAMING && !tx->blocked && !iw_siw_delays_closing(conn)) {
		if (vb_tapped())
			iw_tap_end(conn, IW_OUT);
		vb_tcp_stop_sending(conn->traffic.fd);
		tx->shut = true;
	}
	iw_await_socket(conn);
	return sent;
}

bool iw_transmit(struct iw_conn *conn)
{
	return iw_transmit_up_to(conn, IW_LONG_TURN);
}
