/* The core's faults as Terminate messages, and back. */
#include <stdio.h>

#include "core/responder.h"
#include "core/send.h"
#include "drivers/iwarp/conn.h"

/* DDP checks where a Write goes. RDMAP checks its right, and all of a Read or an atomic. */
static const struct {
	enum vb_term error, in_a_write;
} errors[VB_FAULTS] = {
	[VB_NO_FAULT] = { .error = VB_TERM_LOCAL },
	[VB_FAULT_NO_RECEIVE] = { .error = VB_TERM_NO_BUFFER },
	[VB_FAULT_KEY] = { VB_TERM_STAG, VB_TERM_TAGGED_STAG },
	[VB_FAULT_PD] = { VB_TERM_STREAM, VB_TERM_TAGGED_STREAM },
	[VB_FAULT_RIGHT] = { .error = VB_TERM_RIGHTS },
	[VB_FAULT_RANGE] = { VB_TERM_BOUNDS, VB_TERM_TAGGED_BOUNDS },
	[VB_FAULT_UNMAPPED] = { .error = VB_TERM_PROTECTION },
	[VB_FAULT_NOT_ENABLED] = { .error = VB_TERM_OPCODE },
	[VB_FAULT_MISALIGNED] = { .error = VB_TERM_CATASTROPHE },
	[VB_FAULT_TOO_MANY_READS] = { .error = VB_TERM_NO_BUFFER },
	[VB_FAULT_TOO_LONG] = { .error = VB_TERM_TOO_LONG },
	[VB_FAULT_MALFORMED] = { .error = VB_TERM_OPERATION },
	[VB_FAULT_RECEIVE_BUFFER] = { .error = VB_TERM_LOCAL },
};

static bool wraps(uint64_t offset, uint32_t size)
{
	return size && offset + (size - 1) < offset;
}

static enum vb_term error_of(enum vb_fault fault, const struct vb_terminate *blame)
{
	struct vb_segment culprit;

	if (!blame->culprit || vb_segment_get(blame->culprit, blame->culprit_size, &culprit))
		return errors[fault].error;
	if (fault == VB_FAULT_RANGE && culprit.opcode == VB_RDMAP_READ_REQUEST) {
		struct vb_read_request request = vb_read_request_get(culprit.payload);

		return wraps(request.source_offset, request.size) ? VB_TERM_WRAP : VB_TERM_BOUNDS;
	}
	if (fault == VB_FAULT_RANGE && wraps(culprit.offset, culprit.size))
		return VB_TERM_TAGGED_WRAP;
	if (culprit.opcode == VB_RDMAP_WRITE && errors[fault].in_a_write)
		return errors[fault].in_a_write;
	if (!vb_rdmap_is_tagged(culprit.opcode) &&
	    vb_rdmap_queue(culprit.opcode) == VB_QUEUE_SEND && fault == VB_FAULT_KEY)
		return VB_TERM_CANNOT_INVALIDATE;
	return errors[fault].error;
}

void iw_refuse(struct iw_conn *conn, enum vb_term error)
{
	conn->blame.error = error;
	vb_responder_refuse(conn->qp, VB_FAULT_MALFORMED, "%s sent %s",
			    vb_address_text(&conn->remote).text, vb_term_text(error));
}

void iw_terminate_send(struct iw_conn *conn)
{
	struct vb_terminate terminate = conn->blame;
	const struct vb_qp *qp = conn->qp;

	if (conn->phase != IW_STREAMING || !qp->cause[0])
		return;
	/* Requests before the one at fault are answered, as far as the socket has room. */
	if (qp->fault)
		iw_transmit(conn);
	if (!terminate.error)
		terminate.error = error_of(qp->fault, &terminate);
	if (!conn->tx.cut && !conn->tx.held)
		iw_frame_terminate(conn, &terminate);
}

static enum ibv_wc_status status_of(enum vb_term error)
{
	if (error >> 8 == VB_TERM_STAG >> 8)
		return IBV_WC_REM_ACCESS_ERR;
	return error == VB_TERM_LOCAL ? IBV_WC_REM_OP_ERR : IBV_WC_REM_INV_REQ_ERR;
}

/* A Send or a Write has completed long since, so only a Read or an atomic can take the blame. */
void iw_terminate_arrives(struct iw_conn *conn, const struct vb_segment *segment)
{
	struct vb_terminate terminate = vb_terminate_get(segment->payload, segment->size);
	struct vb_qp *qp = conn->qp;
	struct vb_send *oldest = vb_send_oldest(qp);
	char cause[VB_CAUSE_MAX];

	conn->tx.cut = conn->tx.stopped = true;
	(void)snprintf(cause, sizeof(cause), "its peer at %s sent Terminate %#06x, for %s",
		       vb_address_text(&conn->remote).text, terminate.error,
		       vb_term_text(terminate.error));
	if (oldest && vb_send_fetches(oldest) &&
	    vb_terminate_blames(&terminate, VB_QUEUE_REQUEST, oldest->psn))
		vb_send_fail(qp, oldest, status_of(terminate.error), "rkey %#x: %s", oldest->key,
			     cause);
	else
		vb_qp_fail(qp, IBV_EVENT_QP_FATAL, "%s", cause);
}
