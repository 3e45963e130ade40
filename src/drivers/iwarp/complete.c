/*
 * When a Send or a Write is done: once the kernel has put it on the network, and no Read is before
 * it.
 *
 * That the kernel has it is not enough. If the process dies and the peer sends more, the kernel
 * resets the connection and drops what it holds. Waiting for the acknowledgement would add a round
 * trip, and often the peer's delay of 40 ms.
 */
#include "core/send.h"
#include "drivers/iwarp/conn.h"
#include "os/tcp.h"

/* The oldest request, if only the kernel's sending can be keeping it. */
static const struct vb_send *oldest_written(const struct iw_conn *conn)
{
	const struct vb_qp *qp = conn->qp;

	if (!qp || qp->state == IBV_QPS_ERR || !vb_before(qp->sq.done, conn->tx.written))
		return NULL;
	const struct vb_send *oldest = vb_send_oldest(qp);

	return vb_send_fetches(oldest) ? NULL : oldest;
}

static uint32_t bytes_behind(const struct iw_conn *conn, const struct vb_send *send)
{
	return conn->tx.handed - send->mark;
}

void iw_complete_departed(struct iw_conn *conn)
{
	const struct vb_send *oldest = oldest_written(conn);
	uint32_t unsent = oldest ? vb_tcp_unsent(conn->traffic.fd) : 0;

	for (; oldest && bytes_behind(conn, oldest) >= unsent; oldest = oldest_written(conn))
		vb_send_complete(conn->qp, oldest);
}

void iw_note_written(struct iw_conn *conn, uint32_t size)
{
	struct iw_transmitter *tx = &conn->tx;
	const struct vb_qp *qp = conn->qp;

	tx->handed += size;
	/* The core has completed binds and invalidations by itself. */
	if (qp && vb_before(tx->written, qp->sq.done))
		tx->written = qp->sq.done;
	while (qp && tx->written != qp->sent &&
	       !vb_before(tx->handed, vb_send_at(qp, tx->written)->mark))
		tx->written++;
	iw_complete_departed(conn);
}

void iw_stop_awaiting_departure(struct iw_conn *conn)
{
	if (conn->tx.awaits_departure)
		vb_tcp_unlimit_unsent(conn->traffic.fd);
	conn->tx.awaits_departure = false;
}

void iw_await_socket(struct iw_conn *conn)
{
	struct iw_transmitter *tx = &conn->tx;
	const struct vb_send *oldest = tx->blocked ? NULL : oldest_written(conn);

	if (oldest && (!tx->awaits_departure || tx->awaited_mark != oldest->mark)) {
		vb_tcp_limit_unsent(conn->traffic.fd, bytes_behind(conn, oldest));
		tx->awaits_departure = true;
		tx->awaited_mark = oldest->mark;
	}
	vb_traffic_change(&conn->traffic, oldest || tx->blocked ? POLLIN | POLLOUT : POLLIN);
}
