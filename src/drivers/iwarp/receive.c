/*
 * From the stream to the core. Only whole FPDUs are looked at, so any split of the stream is the
 * same, and nothing is placed before its CRC has been checked.
 */
#include "core/receive.h"

#include <errno.h>

#include "core/responder.h"
#include "core/send.h"
#include "drivers/iwarp/conn.h"
#include "os/tcp.h"

static void take_write(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_access target = { segment->offset, segment->size, segment->stag,
				    IBV_ACCESS_REMOTE_WRITE };

	/* An empty one names no memory (RFC 5041, 5.2). */
	if (!segment->size)
		return;
	if (!vb_responder_write(conn->qp, target, 0, segment->payload, segment->size))
		vb_qp_count_arrival(conn->qp, segment->size, segment->last);
	conn->rx.writes += segment->last;
}

static void finish_send(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct ibv_wc arrival = { .opcode = IBV_WC_RECV, .byte_len = conn->rx.send_offset };

	if (segment->opcode == VB_RDMAP_SEND_INVALIDATE ||
	    segment->opcode == VB_RDMAP_SEND_SOLICITED_INVALIDATE) {
		if (vb_responder_invalidate(conn->qp, segment->stag))
			return;
		arrival.wc_flags = IBV_WC_WITH_INV;
		arrival.invalidated_rkey = segment->stag;
	}
	conn->rx.send_offset = 0;
	vb_receive_complete(conn->qp, arrival, segment->opcode >= VB_RDMAP_SEND_SOLICITED);
}

static enum vb_term take_send(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct iw_receiver *rx = &conn->rx;
	struct vb_qp *qp = conn->qp;

	if (segment->offset != rx->send_offset)
		return VB_TERM_OFFSET;
	if (segment->offset + segment->size > qp->max_message)
		return VB_TERM_TOO_LONG;
	if (qp->receiving && segment->opcode != rx->send_opcode)
		return VB_TERM_OPCODE;
	if (vb_unlikely(rx->may_hear_rtr_send) && segment->opcode == VB_RDMAP_SEND &&
	    segment->last && !segment->size)
		return VB_TERM_NONE;
	rx->send_opcode = segment->opcode;
	if (!vb_receive_claim(qp)) {
		vb_responder_refuse(qp, VB_FAULT_NO_RECEIVE,
				    "a send found no receive posted, and iWARP does not retry");
	} else if (!vb_receive_place(qp, rx->send_offset, segment->payload, segment->size)) {
		rx->send_offset += segment->size;
		if (segment->last)
			finish_send(conn, segment);
	}
	return VB_TERM_NONE;
}

static void take_read_request(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_read_request request = vb_read_request_get(segment->payload);
	struct vb_access source = { request.source_offset, request.size, request.source_stag,
				    IBV_ACCESS_REMOTE_READ };
	struct vb_reply *reply;

	if (!vb_responder_accept_read(conn->qp, source, &reply)) {
		reply->tag = request.sink_stag;
		reply->sink = request.sink_offset;
	}
}

static enum vb_term take_atomic_request(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_atomic_request request = vb_atomic_request_get(segment->payload);
	struct vb_atomic atomic = { .key = request.stag, .address = request.offset };
	struct vb_reply *reply;

	if (request.opcode == VB_ATOMIC_FETCH_ADD) {
		atomic.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
		atomic.compare_add = request.data;
		atomic.field_ends = request.mask;
	} else if (request.opcode == VB_ATOMIC_COMPARE_SWAP) {
		atomic.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
		atomic.compare_add = request.compare;
		atomic.not_compared = ~request.compare_mask;
		atomic.swap = request.data;
		atomic.not_swapped = ~request.mask;
	} else {
		return VB_TERM_OPCODE;
	}
	if (!vb_responder_atomic(conn->qp, &atomic, &reply))
		reply->tag = request.id;
	return VB_TERM_NONE;
}

/* Whatever was written before it has completed, so this can only be a Read or an atomic. */
static struct vb_send *awaited_fetch(const struct iw_conn *conn)
{
	return vb_before(conn->qp->sq.done, conn->tx.written) ? vb_send_oldest(conn->qp) : NULL;
}

static void finish_fetch(struct iw_conn *conn, const struct vb_send *send)
{
	conn->rx.read_offset = 0;
	vb_send_complete(conn->qp, send);
	iw_complete_departed(conn);
}

static enum vb_term take_read_response(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_send *send = awaited_fetch(conn);
	struct iw_receiver *rx = &conn->rx;

	if (rx->awaits_rtr_reply && !segment->size && segment->last) {
		rx->awaits_rtr_reply = false;
		return VB_TERM_NONE;
	}
	if (!send || send->opcode != IBV_WR_RDMA_READ)
		return VB_TERM_OPCODE;
	uint32_t left = send->length - rx->read_offset;

	if (segment->size > left || (segment->last && segment->size != left))
		return VB_TERM_TAGGED_BOUNDS;
	if (segment->size && segment->stag != send->sge->lkey)
		return VB_TERM_TAGGED_STAG;
	if (segment->size && segment->offset != send->sge->addr + rx->read_offset)
		return VB_TERM_TAGGED_BOUNDS;
	if (!vb_send_scatter(conn->qp, send, rx->read_offset, segment->payload, segment->size))
		return VB_TERM_NONE;
	rx->read_offset += segment->size;
	if (segment->last)
		finish_fetch(conn, send);
	return VB_TERM_NONE;
}

static enum vb_term take_atomic_response(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_atomic_response response = vb_atomic_response_get(segment->payload);
	struct vb_send *send = awaited_fetch(conn);

	if (!send || !vb_send_is_atomic(send))
		return VB_TERM_OPCODE;
	if (response.id != send->psn)
		return VB_TERM_CATASTROPHE;
	if (vb_send_scatter(conn->qp, send, 0, &response.original, sizeof(response.original)))
		finish_fetch(conn, send);
	return VB_TERM_NONE;
}

/* Returns a breach of the protocol. The core deals with what breaks a rule of the verbs. */
static enum vb_term take_segment(struct iw_conn *conn, const struct vb_segment *segment)
{
	if (segment->opcode == VB_RDMAP_TERMINATE) {
		iw_terminate_arrives(conn, segment);
		return VB_TERM_NONE;
	}
	if (!vb_rdmap_is_tagged(segment->opcode)) {
		uint32_t *messages = &conn->rx.messages[vb_rdmap_queue(segment->opcode)];

		if (segment->msn != *messages + 1)
			return VB_TERM_MSN;
		*messages += segment->last;
	}
	switch (segment->opcode) {
	case VB_RDMAP_WRITE:
		take_write(conn, segment);
		return VB_TERM_NONE;
	case VB_RDMAP_READ_REQUEST:
		take_read_request(conn, segment);
		return VB_TERM_NONE;
	case VB_RDMAP_READ_RESPONSE:
		return take_read_response(conn, segment);
	case VB_RDMAP_ATOMIC_REQUEST:
		return take_atomic_request(conn, segment);
	case VB_RDMAP_ATOMIC_RESPONSE:
		return take_atomic_response(conn, segment);
	default:
		return take_send(conn, segment);
	}
}

/* Where the socket has room, a Read sees no later change, and none follows one that is refused. */
static bool must_answer_before(const struct vb_qp *qp, enum vb_rdmap_opcode opcode)
{
	const struct vb_reply *reply = vb_responder_next_reply(qp);

	return reply && !reply->atomic && opcode != VB_RDMAP_READ_REQUEST &&
	       opcode != VB_RDMAP_READ_RESPONSE;
}

static void take_fpdu(struct iw_conn *conn, const uint8_t *fpdu)
{
	const uint8_t *ulpdu = fpdu + VB_FPDU_PREFIX;
	uint32_t size = vb_fpdu_ulpdu_size(fpdu);
	struct vb_segment segment;
	enum vb_term error = conn->crc && !vb_fpdu_crc_holds(fpdu)
				     ? VB_TERM_CRC
				     : vb_segment_get(ulpdu, size, &segment);

	if (vb_unlikely(!conn->rx.heard) && (error || segment.opcode != VB_RDMAP_TERMINATE))
		iw_handshake_heard(conn);
	if (!error && must_answer_before(conn->qp, segment.opcode)) {
		iw_transmit(conn);
		if (!conn->qp)
			return;
	}
	conn->blame.culprit = ulpdu;
	conn->blame.culprit_size = size;
	if (!error)
		error = take_segment(conn, &segment);
	if (vb_unlikely(error))
		iw_refuse(conn, error);
	conn->blame.culprit = NULL;
	conn->rx.may_hear_rtr_send = false;
}

static void keep_rest(struct iw_buffer *input)
{
	uint32_t rest = input->end - input->start;

	if (rest && input->start < IW_BATCH)
		return;
	memmove(input->bytes, input->bytes + input->start, rest);
	input->start = 0;
	input->end = rest;
}

static ssize_t receive_batch(struct iw_conn *conn)
{
	struct iw_buffer *input = &conn->rx.input;
	ssize_t size = vb_tcp_receive(conn->traffic.fd, input->bytes + input->end,
				      IW_BUFFER_SIZE - input->end);

	/* What came may be an answer, or the end. Either must find what went before it complete. */
	if (size != -EAGAIN)
		iw_complete_departed(conn);
	if (size <= 0)
		return size;
	input->end += (uint32_t)size;
	iw_siw_spoke(conn);
	while (conn->qp && input->end - input->start >= VB_FPDU_PREFIX) {
		const uint8_t *fpdu = input->bytes + input->start;
		uint32_t fpdu_size = vb_fpdu_size(vb_fpdu_ulpdu_size(fpdu));

		if (input->end - input->start < fpdu_size)
			break;
		input->start += fpdu_size;
		if (vb_tapped())
			iw_tap_bytes(conn, IW_IN, fpdu, fpdu_size);
		take_fpdu(conn, fpdu);
	}
	keep_rest(input);
	return size;
}

ssize_t iw_receive(struct iw_conn *conn)
{
	struct iw_buffer *input = &conn->rx.input;
	ssize_t size = iw_buffer_borrow(input) ? receive_batch(conn) : -ENOMEM;

	if (input->start == input->end)
		iw_buffer_return(input);
	return size;
}
