/*
 * When to call the kernel, which costs as much as a hundred posts. A lone request goes at once. A
 * burst waits in the send queue for the next pass, and goes in one call.
 */
#include "core/send.h"
#include "drivers/iwarp/conn.h"
#include "os/clock.h"

#define POSTS_OF_A_BURST 2
#define LONGEST_GAP (50 * VB_MICROSECOND)
#define LONGEST_WAIT (200 * VB_MICROSECOND)
/* Counted for each request besides its bytes, so that the first of many does not wait long. */
#define REQUEST_WEIGHT 1024
#define LINGER (40 * VB_MICROSECOND)
#define LONGEST_LINGERED (64U << 10)
#define TURNS_UNTIL_ALONE 16

static bool lingering;
/* Only compared, so they may be gone. */
static const struct iw_conn *last_to_post, *last_to_have_turn;
static uint64_t turns_in_a_row;

/* A post with nothing ahead of it gets a long turn too, since the program may never poll. */
static uint32_t take_turn(const struct iw_conn *conn, bool in_pass)
{
	turns_in_a_row = conn == last_to_have_turn ? turns_in_a_row + 1 : 0;
	last_to_have_turn = conn;
	if (turns_in_a_row >= TURNS_UNTIL_ALONE || (!in_pass && !conn->traffic.in_line))
		return IW_LONG_TURN;
	return IW_SHORT_TURN;
}

bool iw_pace_transmit(struct iw_conn *conn, bool in_pass)
{
	const uint32_t turn = take_turn(conn, in_pass);
	struct iw_pace *pace = &conn->pace;
	const struct vb_qp *qp = conn->qp;
	unsigned int deferred = pace->deferred;

	pace->deferred = 0;
	if (!qp || qp->sent == qp->sq.posted)
		return iw_transmit_up_to(conn, turn);
	uint64_t start = vb_now();

	/* Waiting has paid if it saved a call, or if the batch filled. */
	if (deferred)
		vb_bet_settle(&pace->more_comes, (deferred > 1 || !pace->weight) &&
							 start - pace->deferred_at < LONGEST_WAIT);
	if (!iw_transmit_up_to(conn, turn))
		return false;
	uint64_t end = vb_now();

	/* A program that is back sooner than any answer could be is waiting for none. */
	pace->hurried_until = end + MIN((end - start) / 2, LONGEST_GAP);
	return true;
}

static bool begins_batch(struct iw_conn *conn)
{
	struct iw_pace *pace = &conn->pace;
	uint64_t now = vb_now();

	pace->burst = now < pace->hurried_until ? MIN(pace->burst + 1, POSTS_OF_A_BURST) : 0;
	if (pace->burst < POSTS_OF_A_BURST || !vb_bet_place(&pace->more_comes))
		return false;
	pace->deferred_at = now;
	pace->weight = 0;
	vb_traffic_defer(&conn->traffic);
	return true;
}

void iw_pace_heard_write(struct iw_conn *conn, enum vb_pass pass)
{
	conn->pace.write_came_unpolled = lingering || pass == VB_PASS_THOROUGH;
}

/*
 * A program that answers a Write without having polled is spinning on its memory, and will again.
 * Staying a moment for the next Write saves waking the engine, which may find no core.
 */
static void await_answer(struct iw_conn *conn)
{
	struct iw_pace *pace = &conn->pace;
	enum vb_attention before = vb_linger_begin();
	uint64_t deadline = vb_now() + LINGER;

	lingering = true;
	while (!pace->write_came_unpolled && conn->qp && vb_now() < deadline)
		vb_progress(VB_PASS_PATIENT);
	lingering = false;
	vb_bet_settle(&pace->answer_comes, pace->write_came_unpolled);
	vb_linger_end(before);
}

static void converse(struct iw_conn *conn, bool alone)
{
	struct iw_pace *pace = &conn->pace;

	pace->write_came_unpolled = false;
	if (alone && vb_bet_place(&pace->answer_comes))
		await_answer(conn);
	if (pace->write_came_unpolled)
		pace->hurried_until = 0;
	else
		vb_program_may_sleep();
}

void iw_pace_posted(struct vb_qp *qp)
{
	const struct vb_send *newest = vb_send_at(qp, qp->sq.posted - 1);
	struct iw_conn *conn = iw_qp_of(qp)->conn;

	/* Only while the process exits. */
	if (vb_unlikely(!conn))
		return;
	struct iw_pace *pace = &conn->pace;
	bool alone = last_to_post == conn;

	last_to_post = conn;
	if (vb_unlikely(conn->tx.held))
		iw_siw_holds_work(conn);
	if (conn->tx.held)
		return;
	if (pace->deferred || conn->tx.blocked || begins_batch(conn)) {
		pace->deferred += !conn->tx.blocked;
		pace->weight += newest->length + REQUEST_WEIGHT;
		if (pace->weight < IW_BATCH)
			return;
		/* A program that posts this much is as good as polling, and needs no engine. */
		pace->weight = 0;
		vb_program_polls();
		return;
	}
	iw_pace_transmit(conn, false);
	if (pace->write_came_unpolled && newest->opcode == IBV_WR_RDMA_WRITE && conn->qp)
		converse(conn, alone && newest->length <= LONGEST_LINGERED);
}
