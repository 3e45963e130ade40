/*
 * Shows a connection to a capture, as TCP segments of one MPA frame or FPDU each. The bytes and the
 * ports are real. The kernel's own segments, acknowledgements and sequence numbers are not known.
 */
#include "drivers/iwarp/conn.h"
#include "os/tcp.h"
#include "wire/bytes.h"
#include "wire/roce.h"

#define TCP_HEADER_SIZE 20
#define LONGEST_SEGMENT 32768U
#define HOP_LIMIT 64
#define WINDOW_SCALE_OPTION 0x0103030eU /* no operation, then a shift of 14 */

enum flags {
	FIN = 0x01,
	SYN = 0x02,
	PUSH = 0x08,
	ACK = 0x10,
};

/* It has no padding, and is the same at both ends. */
struct sender {
	union ibv_gid from, to;
	uint32_t from_port, to_port;
};

static struct sender sender_of(const struct iw_conn *conn, enum iw_direction direction)
{
	const union vb_address *from = direction == IW_OUT ? &conn->local : &conn->remote;
	const union vb_address *to = direction == IW_OUT ? &conn->remote : &conn->local;

	return (struct sender){ vb_address_to_gid(from), vb_address_to_gid(to),
				vb_address_port(from), vb_address_port(to) };
}

static void add_segment(const struct iw_conn *conn, enum iw_direction direction, uint8_t flags,
			const uint8_t *bytes, uint32_t size)
{
	const struct sender sender = sender_of(conn, direction);
	const struct vb_route route = { sender.from, sender.to, .hop_limit = HOP_LIMIT };
	size_t ip_size = vb_ip_header_size(&sender.from);
	size_t header_size = TCP_HEADER_SIZE + (flags & SYN ? sizeof(uint32_t) : 0);
	uint8_t *packet = vb_tap->add(VB_MEDIUM_IP, ip_size + header_size + size);
	uint8_t *tcp = packet + ip_size;

	memset(tcp, 0, header_size);
	vb_put_be16(tcp, (uint16_t)sender.from_port);
	vb_put_be16(tcp + 2, (uint16_t)sender.to_port);
	/* The SYN has the number zero. */
	vb_put_be32(tcp + 4, flags & SYN ? 0 : 1 + conn->tap.passed[direction]);
	vb_put_be32(tcp + 8, flags & ACK ? 1 + conn->tap.passed[!direction] : 0);
	tcp[12] = (uint8_t)(header_size / 4 << 4);
	tcp[13] = flags;
	vb_put_be16(tcp + 14, UINT16_MAX);
	if (flags & SYN)
		vb_put_be32(tcp + TCP_HEADER_SIZE, WINDOW_SCALE_OPTION);
	if (size)
		memcpy(tcp + header_size, bytes, size);
	vb_ip_seal(packet, &route, IPPROTO_TCP, 0, header_size + size);
}

static bool is_ours_to_show(struct iw_conn *conn, enum iw_direction direction)
{
	const struct sender sender = sender_of(conn, direction);

	if (conn->tap.decided[direction])
		return conn->tap.shows[direction];
	conn->tap.decided[direction] = true;
	if (direction == IW_OUT)
		vb_tap->announce(&sender, sizeof(sender));
	conn->tap.shows[direction] =
		direction == IW_OUT || !vb_tap->is_announced(&sender, sizeof(sender));
	return conn->tap.shows[direction];
}

static void add_bytes(struct iw_conn *conn, enum iw_direction direction, const uint8_t *bytes,
		      uint32_t size)
{
	bool shows = is_ours_to_show(conn, direction);

	if (shows && !conn->tap.decided[!direction] && !conn->tap.passed[direction]) {
		add_segment(conn, direction, SYN, NULL, 0);
		add_segment(conn, !direction, SYN | ACK, NULL, 0);
		add_segment(conn, direction, ACK, NULL, 0);
	}
	for (uint32_t piece; size; size -= piece, bytes += piece) {
		piece = MIN(size, LONGEST_SEGMENT);
		if (shows)
			add_segment(conn, direction, PUSH | ACK, bytes, piece);
		conn->tap.passed[direction] += piece;
	}
}

void iw_tap_bytes(struct iw_conn *conn, enum iw_direction direction, const uint8_t *bytes,
		  size_t size)
{
	add_bytes(conn, direction, bytes, (uint32_t)size);
	vb_tap->flush();
}

bool iw_tap_start_frame(struct iw_conn *conn, const uint8_t *frame, size_t size)
{
	struct sockaddr_storage local;
	int error = vb_tcp_connected_from(conn->watch.fd, &local);

	/* Sending will tell what else is wrong. */
	if (error)
		return error != -EAGAIN;
	/* A request that is tried again has a new connection. */
	if (conn->phase == IW_DIALING)
		conn->tap = (struct iw_tap){ 0 };
	vb_address_read(&conn->local, (struct sockaddr *)&local);
	iw_tap_bytes(conn, IW_OUT, frame, size);
	return true;
}

void iw_tap_output(struct iw_conn *conn)
{
	const struct iw_buffer *output = &conn->tx.output;

	for (uint32_t size; conn->tap.output_shown < output->end; conn->tap.output_shown += size) {
		const uint8_t *fpdu = output->bytes + conn->tap.output_shown;

		size = vb_fpdu_size(vb_fpdu_ulpdu_size(fpdu));
		add_bytes(conn, IW_OUT, fpdu, size);
	}
	vb_tap->flush();
}

void iw_tap_end(struct iw_conn *conn, enum iw_direction direction)
{
	if (!conn->tap.shows[direction])
		return;
	add_segment(conn, direction, FIN | ACK, NULL, 0);
	conn->tap.shows[direction] = false;
	vb_tap->flush();
}
