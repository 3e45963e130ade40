/* A connection's life once it is set up, and the ways in which it ends. */
#include "drivers/iwarp/conn.h"

#include <errno.h>
#include <stdlib.h>

#include "core/lock.h"
#include "core/log.h"
#include "core/process.h"
#include "core/responder.h"
#include "os/clock.h"
#include "os/tcp.h"
#include "os/thread.h"

/* For the peer to close its half after ours. */
#define CLOSE_PATIENCE VB_SECOND
/* For a peer that has yet to take what was written. */
#define LINGER_ROUNDS 60
#define EXIT_PATIENCE (250 * VB_MILLISECOND)
#define EXIT_NAP (100 * VB_MICROSECOND)

static struct vb_list conns = VB_LIST_INIT(conns);

struct iw_conn *iw_conn_create(void)
{
	struct iw_conn *conn = calloc(1, sizeof(*conn));

	if (conn)
		vb_list_append(&conns, &conn->node);
	return conn;
}

int iw_conn_watch(struct iw_conn *conn, int socket, enum iw_phase phase)
{
	int error = vb_watch_open(&conn->watch, socket, phase == IW_DIALING ? POLLOUT : POLLIN,
				  iw_handshake_ready);

	if (!error)
		conn->phase = phase;
	return error;
}

void iw_conn_attach(struct iw_conn *conn, struct vb_qp *qp)
{
	conn->qp = qp;
	iw_qp_of(qp)->conn = conn;
}

static void detach(struct iw_conn *conn)
{
	if (conn->qp)
		iw_qp_of(conn->qp)->conn = NULL;
	conn->qp = NULL;
}

static void close_socket(struct iw_conn *conn)
{
	if (conn->phase > IW_IDLE && conn->phase < IW_STREAMING)
		vb_watch_close(&conn->watch);
	else if (conn->phase >= IW_STREAMING && conn->phase < IW_CLOSED)
		vb_traffic_close(&conn->traffic);
	conn->phase = IW_CLOSED;
	vb_timer_stop(&conn->timer);
	vb_timer_stop(&conn->tx.shutter);
	vb_list_remove(&conn->among_strangers);
	iw_buffer_return(&conn->rx.input);
	iw_buffer_return(&conn->tx.output);
}

void iw_conn_close(struct iw_conn *conn)
{
	vb_assert_locked();
	close_socket(conn);
	detach(conn);
	if (conn->id)
		return;
	vb_list_remove(&conn->node);
	free(conn);
}

static uint32_t undelivered(const struct iw_conn *conn)
{
	return conn->tx.output.end - conn->tx.output.start +
	       vb_tcp_unacknowledged(conn->traffic.fd);
}

/* Closing resets the connection if more arrives, and that would drop what is undelivered. */
static void linger(struct vb_timer *timer)
{
	struct iw_conn *conn = vb_container_of(timer, struct iw_conn, timer);

	if (++conn->rounds < LINGER_ROUNDS && undelivered(conn))
		vb_timer_start(timer, CLOSE_PATIENCE, linger);
	else
		iw_conn_close(conn);
}

static void wind_down(struct iw_conn *conn)
{
	detach(conn);
	if (conn->phase < IW_STREAMING) {
		close_socket(conn);
	} else if (conn->phase < IW_ENDED) {
		conn->phase = IW_ENDED;
		conn->rounds = 0;
		vb_timer_start(&conn->timer, CLOSE_PATIENCE, linger);
		conn->tx.stopped = true;
		iw_transmit(conn);
	}
}

void iw_conn_end(struct iw_conn *conn, int status)
{
	struct vb_qp *qp = conn->qp;

	if (conn->phase >= IW_ENDED)
		return;
	wind_down(conn);
	if (qp && qp->state != IBV_QPS_ERR && qp->state != IBV_QPS_RESET)
		vb_qp_move(qp, IBV_QPS_ERR);
	if (!conn->id)
		return;
	if (conn->id->state >= VB_CM_CONNECTED)
		vb_cm_disconnected(conn->id, status);
	else
		vb_cm_failed(conn->id, RDMA_CM_EVENT_CONNECT_ERROR, status ? status : -ECONNRESET,
			     NULL, 0);
}

/* The stream has ended. A peer that resets it may only have exited with bytes unread. */
static void lose(struct iw_conn *conn, int error)
{
	const struct iw_buffer *input = &conn->rx.input;
	struct vb_qp *qp = conn->qp;

	if (!conn->error)
		conn->error = error;
	if (conn->error == -EPIPE || (!conn->error && input->start != input->end))
		conn->error = -ECONNRESET;
	conn->tx.cut = conn->tx.stopped = true;
	if (qp && conn->error && conn->error != -ECONNRESET)
		vb_qp_fail(qp, IBV_EVENT_QP_FATAL, "its connection to %s broke: %s",
			   vb_address_text(&conn->remote).text, strerror(-conn->error));
	iw_conn_end(conn, conn->error);
	iw_conn_close(conn);
}

static bool serve(struct vb_traffic *traffic, unsigned int events, enum vb_pass pass)
{
	struct iw_conn *conn = vb_container_of(traffic, struct iw_conn, traffic);
	uint32_t writes = conn->rx.writes;
	ssize_t size = -EAGAIN;

	if (events & ~(unsigned int)POLLOUT) {
		if (conn->qp)
			size = iw_receive(conn);
		else if (!vb_tcp_discard(traffic->fd))
			size = 0;
		if (size <= 0 && size != -EAGAIN) {
			if (vb_tapped())
				iw_tap_end(conn, IW_IN);
			lose(conn, (int)size);
			return true;
		}
		if (size < 0 && !(events & POLLOUT))
			return false;
	}
	if (conn->rx.writes != writes)
		iw_pace_heard_write(conn, pass);
	if (events & POLLOUT) {
		conn->tx.blocked = false;
		iw_complete_departed(conn);
	}
	if (size >= IW_SHORT_TURN)
		vb_traffic_make_way(traffic);
	return iw_pace_transmit(conn, true) || size > 0;
}

int iw_conn_stream(struct iw_conn *conn, bool crc)
{
	int socket = vb_watch_detach(&conn->watch);
	bool far = !vb_address_is_local(&conn->remote);

	vb_timer_stop(&conn->timer);
	conn->crc = crc;
	/* A card may need each FPDU to fit a TCP segment. On this host there is none. */
	conn->tx.longest_ulpdu =
		far ? vb_mpa_longest_ulpdu(vb_tcp_segment_size(socket)) : VB_ULPDU_MAX;
	int error = vb_traffic_open(&conn->traffic, socket, POLLIN, serve);

	conn->phase = error ? IW_CLOSED : IW_STREAMING;
	if (error) {
		close_socket(conn);
		detach(conn);
	}
	return error;
}

static void give_up_closing(struct vb_timer *timer)
{
	iw_conn_end(vb_container_of(timer, struct iw_conn, timer), 0);
}

/* Work that is unfinished in either direction makes it an abort. */
static void begin_closing(struct iw_conn *conn)
{
	const struct vb_qp *qp = conn->qp;

	if (qp->sq.done != qp->sq.posted || vb_responder_next_reply(qp)) {
		iw_conn_end(conn, 0);
		return;
	}
	conn->phase = IW_CLOSING;
	conn->tx.stopped = true;
	vb_timer_start(&conn->timer, CLOSE_PATIENCE, give_up_closing);
	iw_transmit(conn);
}

void iw_qp_moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	struct iw_conn *conn = iw_qp_of(qp)->conn;

	if (!conn)
		return;
	if (qp->state == IBV_QPS_SQD && conn->phase == IW_STREAMING) {
		begin_closing(conn);
	} else if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_RESET) {
		iw_terminate_send(conn);
		iw_conn_end(conn, conn->error ? conn->error : qp->cause[0] ? -ECONNRESET : 0);
	}
}

/* Returns how much is still on its way. */
static uint64_t drain_all(void)
{
	uint64_t total = 0;

	vb_list_each(conn, &conns, struct iw_conn, node) {
		if (conn->phase != IW_ENDED)
			continue;
		conn->tx.blocked = false;
		iw_transmit(conn);
		bool open = vb_tcp_discard(conn->traffic.fd);
		/* The FIN counts as a byte, once it is queued. */
		uint32_t left = undelivered(conn) + !conn->tx.shut;

		if (open && (left > 1 || !conn->tx.shut))
			total += left;
		else
			close_socket(conn);
	}
	return total;
}

void iw_conns_finish(void)
{
	uint64_t least = UINT64_MAX, deadline = VB_NEVER;

	vb_progress(VB_PASS_THOROUGH);
	/* With no flush and no event: the threads of a program that is exiting would act on them.
	 */
	vb_list_each(conn, &conns, struct iw_conn, node)
		wind_down(conn);
	for (uint64_t left; (left = drain_all()) && vb_now() < deadline; vb_thread_nap(EXIT_NAP)) {
		if (left < least)
			deadline = vb_now() + EXIT_PATIENCE;
		least = MIN(least, left);
	}
	vb_list_each(conn, &conns, struct iw_conn, node)
		iw_conn_close(conn);
	iw_buffers_free();
}

void iw_conns_forget(void)
{
	vb_list_each(conn, &conns, struct iw_conn, node)
		vb_process_abandon(conn);
	vb_list_init(&conns);
	iw_buffers_forget();
}
