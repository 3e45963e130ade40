/* A TCP stream of MPA, DDP and RDMAP, from a client or a server, cut at any byte. */
#include <netinet/tcp.h>
#include <unistd.h>

#include "core/send.h"
#include "drivers/iwarp/conn.h"
#include "manager.h"

#define HOST_PORT 7471
#define PEER_PORT 7472
#define LONGEST_HEADERS (VB_UNTAGGED_HEADER + VB_ATOMIC_REQUEST_SIZE)

static struct rdma_event_channel *channel;
static struct rdma_cm_id *listener;
static int peer_listener;

static struct {
	int socket;
	struct rdma_cm_id *id;
	uint32_t messages[VB_QUEUES];
	size_t size;
} peer;

static uint8_t output[4 * VB_FPDU_MAX];

static void start(void)
{
	host_start("iwarp");
	channel = rdma_create_event_channel();
	check(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	check(!rdma_bind_addr(listener, manager_address("127.0.0.1", HOST_PORT)));
	check(!rdma_listen(listener, 1));
	peer_listener = socket(AF_INET, SOCK_STREAM, 0);
	check(!bind(peer_listener, manager_address("127.0.0.1", PEER_PORT),
		    sizeof(struct sockaddr_in)));
	check(!listen(peer_listener, 1));
}

/* The peer looks into the connection for what it could have learnt from the host's stream. */
static const struct iw_conn *connection(void)
{
	return host.qp_count ? iw_qp_of(vb_qp_of(host.qps[0].qp))->conn : NULL;
}

static struct rdma_conn_param *take_param(struct input *in)
{
	static struct rdma_conn_param param;

	param.responder_resources = param.initiator_depth = 4 - take_below(in, 5);
	return &param;
}

static void answer_events(struct input *in)
{
	struct rdma_cm_event event;

	while (manager_event(channel, &event)) {
		if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED)
			check(!rdma_resolve_route(event.id, 1000));
		if (event.event != RDMA_CM_EVENT_CONNECT_REQUEST &&
		    event.event != RDMA_CM_EVENT_ROUTE_RESOLVED)
			continue;
		peer.id = event.id;
		host_add_cm_qp(in, peer.id);
		if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED)
			check(!rdma_connect(peer.id, take_param(in)));
		else if (take_chance(in, 32))
			rdma_reject(peer.id, NULL, 0);
		else
			rdma_accept(peer.id, take_param(in));
	}
}

static void flush(struct input *in)
{
	size_t size = take_chance(in, 8) ? take_below(in, peer.size + 1) : peer.size;

	if (size)
		send(peer.socket, output, size, MSG_NOSIGNAL | MSG_DONTWAIT);
	memmove(output, output + size, peer.size -= size);
	host_pump();
	answer_events(in);
}

/* The host's own buffer is too large for AddressSanitizer to see a parser leave its FPDU. */
static void parse_alone(const uint8_t *ulpdu, uint32_t size)
{
	uint8_t *copy = exact_copy(ulpdu, size);
	struct vb_segment segment;

	if (!vb_segment_get(copy, size, &segment)) {
		touch(segment.payload, segment.size);
		if (segment.opcode == VB_RDMAP_TERMINATE) {
			struct vb_terminate terminate =
				vb_terminate_get(segment.payload, segment.size);

			vb_terminate_blames(&terminate, VB_QUEUE_SEND, 1);
			check(vb_term_text(terminate.error));
		}
	}
	free(copy);
}

static void add(struct input *in, struct vb_segment segment)
{
	uint8_t *fpdu = output + peer.size, *ulpdu = fpdu + VB_FPDU_PREFIX;

	if (peer.size + VB_FPDU_MAX > sizeof(output))
		return;
	if (!vb_rdmap_is_tagged(segment.opcode)) {
		uint32_t *messages = &peer.messages[vb_rdmap_queue(segment.opcode)];

		segment.msn = *messages + 1;
		*messages += segment.last;
	}
	uint16_t size = take_near(in, vb_rdmap_header_size(segment.opcode) + segment.size);

	memset(ulpdu, 1, size);

	uint8_t *payload = vb_segment_put(ulpdu, &segment);

	if (segment.payload)
		memcpy(payload, segment.payload, segment.size);
	damage(in, ulpdu, segment.payload ? MIN(size, LONGEST_HEADERS) : (size_t)(payload - ulpdu));
	parse_alone(ulpdu, size);
	peer.size += vb_fpdu_seal(fpdu, size, true);
	if (take_chance(in, 16))
		damage(in, fpdu, output + peer.size - fpdu);
}

static void add_message(struct input *in, enum vb_rdmap_opcode opcode, struct aim aim)
{
	struct vb_segment segment = { .opcode = opcode, .stag = aim.key };

	segment.offset = vb_rdmap_is_tagged(opcode) ? aim.address : 0;
	do {
		segment.last = !take_chance(in, 3);
		segment.size = segment.last ? aim.length : take_below(in, aim.length + 1);
		add(in, segment);
		segment.offset += segment.size;
		aim.length -= segment.size;
		if (!segment.last && take_chance(in, 8)) {
			flush(in);
			host_act(in);
		}
	} while (!segment.last);
}

static void add_whole(struct input *in, enum vb_rdmap_opcode opcode, const uint8_t *payload,
		      uint32_t size)
{
	add(in, (struct vb_segment){
			.opcode = opcode, .last = true, .payload = payload, .size = size });
}

static void add_read_request(struct input *in)
{
	struct aim aim = arena_aim(in, take_length(in));
	uint8_t payload[VB_READ_REQUEST_SIZE];

	if (take_chance(in, 64))
		aim = arena_zone(ZONE_BULK);
	vb_read_request_put(payload, &(struct vb_read_request){ 1, 0, take_near(in, aim.length),
								aim.key, aim.address });
	add_whole(in, VB_RDMAP_READ_REQUEST, payload, sizeof(payload));
}

static void add_atomic_request(struct input *in)
{
	struct aim aim = arena_aim(in, 8);
	struct vb_atomic_request request = { .stag = aim.key, .offset = aim.address, .data = 1 };
	uint8_t payload[VB_ATOMIC_REQUEST_SIZE];

	request.opcode = take_chance(in, 2) ? VB_ATOMIC_COMPARE_SWAP : VB_ATOMIC_FETCH_ADD;
	vb_atomic_request_put(payload, &request);
	add_whole(in, VB_RDMAP_ATOMIC_REQUEST, payload, sizeof(payload));
}

static void add_response(struct input *in)
{
	const struct iw_conn *conn = connection();
	const struct vb_send *oldest = conn ? vb_send_oldest(conn->qp) : NULL;
	uint8_t payload[VB_ATOMIC_RESPONSE_SIZE];

	if (conn && (conn->rx.awaits_rtr_reply || take_chance(in, 64))) {
		add_message(in, VB_RDMAP_READ_RESPONSE, (struct aim){ 0 });
	} else if (oldest && vb_send_is_atomic(oldest)) {
		vb_atomic_response_put(payload, (struct vb_atomic_response){ oldest->psn, 1 });
		add_whole(in, VB_RDMAP_ATOMIC_RESPONSE, payload, sizeof(payload));
	} else if (oldest && oldest->opcode == IBV_WR_RDMA_READ) {
		add_message(in, VB_RDMAP_READ_RESPONSE,
			    (struct aim){ oldest->sge->addr, oldest->sge->lkey, oldest->length });
	}
}

static void add_terminate(struct input *in)
{
	uint8_t payload[VB_TERMINATE_MAX], culprit[LONGEST_HEADERS] = { 0 };
	struct vb_segment blamed = { .opcode = take_below(in, VB_RDMAP_TERMINATE), .last = true };
	struct vb_terminate terminate = { .culprit = culprit, .culprit_size = sizeof(culprit) };

	blamed.msn = take_below(in, 4);
	vb_segment_put(culprit, &blamed);
	terminate.error = take(in, 2) & 0x330f;
	add_whole(in, VB_RDMAP_TERMINATE, payload, vb_terminate_put(payload, &terminate));
}

static void add_start(struct input *in, enum vb_mpa_kind kind)
{
	static const uint8_t data[VB_MPA_PRIVATE_MAX];
	struct vb_mpa_start frame = { .kind = kind, .revision = 2, .private_data = data };

	frame.enhanced = !take_chance(in, 8);
	frame.peer_to_peer = !take_chance(in, 4);
	frame.crc = take_chance(in, 2);
	frame.rtr = take_chance(in, 2) ? take_below(in, 8) : VB_MPA_RTR_WRITE;
	frame.ird = frame.ord = 4;
	frame.private_size = take_chance(in, 8) ? take_below(in, VB_MPA_PRIVATE_MAX - 4) : 0;
	peer.size = vb_mpa_start_put(output, &frame);
	damage(in, output, VB_MPA_START_HEADER + 4);
}

static void meet(struct input *in)
{
	bool serves = take_chance(in, 2);

	if (serves) {
		check(!rdma_create_id(channel, &peer.id, NULL, RDMA_PS_TCP));
		check(!rdma_resolve_addr(peer.id, NULL, manager_address("127.0.0.1", PEER_PORT),
					 1000));
		answer_events(in);
		peer.socket = accept(peer_listener, NULL, NULL);
	} else {
		peer.socket = socket(AF_INET, SOCK_STREAM, 0);
		check(!connect(peer.socket, manager_address("127.0.0.1", HOST_PORT),
			       sizeof(struct sockaddr_in)));
	}
	check(!setsockopt(peer.socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	/* Closing then resets, which leaves no port in TIME_WAIT. */
	check(!setsockopt(peer.socket, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 0 },
			  sizeof(struct linger)));
	add_start(in, serves ? VB_MPA_REPLY : VB_MPA_REQUEST);
	flush(in);
}

static void end_somehow(struct input *in)
{
	unsigned int choice = take_below(in, 4);

	if (choice < 2)
		add_terminate(in);
	else if (choice == 2)
		shutdown(peer.socket, SHUT_WR);
	else if (peer.id)
		rdma_disconnect(peer.id);
}

static void step(struct input *in)
{
	static const enum vb_rdmap_opcode opcodes[] = {
		VB_RDMAP_WRITE, VB_RDMAP_WRITE,		 VB_RDMAP_WRITE,	  VB_RDMAP_SEND,
		VB_RDMAP_SEND,	VB_RDMAP_SEND_SOLICITED, VB_RDMAP_SEND_INVALIDATE
	};
	unsigned int choice = take_below(in, 32);
	enum vb_rdmap_opcode opcode;

	if (choice < 8) {
		opcode = take_from(in, opcodes);
		add_message(in, opcode, arena_aim(in, take_length(in)));
	} else if (choice < 11) {
		add_read_request(in);
	} else if (choice < 13) {
		add_atomic_request(in);
	} else if (choice < 18) {
		add_response(in);
	} else if (choice < 31) {
		host_act(in);
	} else {
		end_somehow(in);
	}
}

static void run(struct input *in)
{
	peer = (typeof(peer)){ 0 };
	host_open();
	meet(in);
	while (in->size) {
		step(in);
		if (!take_chance(in, 4))
			flush(in);
	}
	flush(in);
	host_stop();
	if (peer.id) {
		rdma_destroy_qp(peer.id);
		check(!rdma_destroy_id(peer.id));
	}
	close(peer.socket);
	host_close();
}

FUZZ_TARGET("iwarp", start, run, GOAL_TRAFFIC | GOAL_ACCEPTED);
