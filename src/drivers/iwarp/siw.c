/* What is done only for the sake of Linux siw. */
#include "core/log.h"
#include "drivers/iwarp/conn.h"
#include "os/clock.h"

#define FIRST_NUDGE (20 * VB_MILLISECOND)
#define NUDGES 4
#define FIRST_SEND_PATIENCE (2 * VB_SECOND)
#define TIME_TO_COMPLETE (50 * VB_MILLISECOND)

/* siw never names a Send as its ready-to-receive message. */
void iw_siw_suspect(struct iw_conn *conn, const struct vb_mpa_start *start)
{
	conn->may_be_siw = !(start->rtr & VB_MPA_RTR_SEND);
}

/*
 * siw replies before it listens for data, and overlooks what comes in between until more does. An
 * empty Write is more, and means nothing to any peer.
 */
static void nudge(struct vb_timer *timer)
{
	struct iw_conn *conn = vb_container_of(timer, struct iw_conn, timer);

	if (conn->rx.heard)
		return;
	if (++conn->rounds < NUDGES)
		vb_timer_start(timer, FIRST_NUDGE << 2 * conn->rounds, nudge);
	if (conn->tx.spoken) {
		conn->tx.empty_message = VB_MPA_RTR_WRITE;
		iw_transmit(conn);
	}
}

void iw_siw_replied(struct iw_conn *conn)
{
	if (conn->may_be_siw)
		vb_timer_start(&conn->timer, FIRST_NUDGE, nudge);
}

/*
 * A card waits for ever. siw's server does not wait at all, and its client, whose set-up is
 * enhanced but not peer-to-peer, relies on that.
 */
static void tire_of_holding(struct vb_timer *timer)
{
	struct iw_conn *conn = vb_container_of(timer, struct iw_conn, timer);

	conn->tx.held = !conn->request.enhanced;
	vb_log_error("%s: QP %#x: %s, unless the client asks for peer-to-peer mode",
		     conn->qp->device->ibv.name, conn->qp->ibv.qp_num,
		     conn->tx.held ? "its work waits; an iWARP server may not send first"
				   : "the server sends first, late; an iWARP card would not");
	iw_transmit(conn);
}

void iw_siw_holds_work(struct iw_conn *conn)
{
	if (!vb_timer_running(&conn->timer) && !conn->rounds++)
		vb_timer_start(&conn->timer, FIRST_SEND_PATIENCE, tire_of_holding);
}

/*
 * Having handed a Send or a Write to TCP, siw looks whether its peer has closed, and if so fails
 * the request. A peer that takes the message and closes at once can be that quick.
 */
void iw_siw_spoke(struct iw_conn *conn)
{
	if (conn->may_be_siw && conn->phase == IW_STREAMING)
		conn->tx.shut_after = vb_now() + TIME_TO_COMPLETE;
}

static void close_now(struct vb_timer *timer)
{
	iw_transmit(vb_container_of(timer, struct iw_conn, tx.shutter));
}

bool iw_siw_delays_closing(struct iw_conn *conn)
{
	struct iw_transmitter *tx = &conn->tx;
	uint64_t now = vb_now();

	if (tx->cut || now >= tx->shut_after)
		return false;
	vb_timer_start(&tx->shutter, tx->shut_after - now, close_now);
	return true;
}
