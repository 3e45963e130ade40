/*
 * Frames count messages and have no acknowledgements, so this follows each connection to number its
 * packets, and turns verdicts into ACKs and NAKs. Both ends see the same frames, and so agree.
 */
#include "drivers/shm/tap.h"

#include <search.h>
#include <stdlib.h>

#include "cm/ib_mad.h"
#include "core/multicast.h"
#include "core/responder.h"
#include "core/tap.h"
#include "drivers/shm/qp.h"
#include "wire/ib.h"
#include "wire/lrh.h"

/* More than can be on their way: a ring full, and the Reads that await replies. */
#define MESSAGES_KEPT (2 * SHM_SLOTS)
#define FIRST_LID 1
#define LARGEST_MTU 4096U

/* The requests of one queue pair to another. */
struct flow {
	struct flow_name {
		uint32_t from_qpn, to_qpn, is_outbound;
	} name;
	struct vb_ib_route route;
	uint32_t mtu;
	uint32_t first_message, message, psn; /* the last two are the next ones */
	struct {
		uint32_t psn : 24;
		uint32_t is_atomic : 1;
	} starts[MESSAGES_KEPT];
};

/* What it takes to answer a frame. */
struct request {
	const struct flow *flow; /* NULL if the frame gets no answer */
	uint32_t first_psn, last_psn, msn;
	bool wants_ack;
};

struct shm_tap {
	void *flows;
	bool has_asked, peer_shows;
	uint32_t datagram_psn;
	struct request arrived, sent[SHM_SLOTS];
};

bool shm_tap_open(struct shm_link *link)
{
	if (!vb_tapped())
		return true;
	vb_tap->announce(&shm_node->number, sizeof(shm_node->number));
	link->tap = calloc(1, sizeof(*link->tap));
	return link->tap;
}

void shm_tap_close(struct shm_link *link)
{
	if (link->tap)
		tdestroy(link->tap->flows, free);
	free(link->tap);
}

/* Ask only once the peer has done something: it has announced itself by then, if it ever will. */
static bool peer_shows(struct shm_link *link)
{
	struct shm_tap *tap = link->tap;

	if (!tap->has_asked)
		tap->peer_shows = vb_tap->is_announced(&link->peer_node, sizeof(link->peer_node));
	tap->has_asked = true;
	return tap->peer_shows;
}

static void add(const struct vb_ib_route *route, struct vb_ib_packet packet, const void *payload)
{
	size_t size = vb_ib_size(packet.opcode, packet.size), whole = vb_lrh_size(route, size);
	uint8_t *bytes = vb_tap->add(VB_MEDIUM_INFINIBAND, whole);

	packet.pkey = VB_DEFAULT_PKEY;
	uint8_t *room = vb_ib_build(vb_lrh_wrap(bytes, route, size), &packet);

	if (payload)
		memcpy(room, payload, packet.size);
	vb_lrh_seal(bytes, whole);
}

static int compare_names(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct flow_name));
}

static uint32_t mtu_bytes(unsigned int code)
{
	return code >= IBV_MTU_256 && code < IBV_MTU_4096 ? vb_mtu_bytes(code) : LARGEST_MTU;
}

/* UC has no sync frames, so all that is known of it comes from our own queue pair. */
static void start_flow(struct flow *flow)
{
	bool outbound = flow->name.is_outbound;
	const struct shm_qp *qp = shm_qp_find(outbound ? flow->name.from_qpn : flow->name.to_qpn);
	uint16_t ours = qp ? qp->core.device->port.lid : FIRST_LID;
	uint16_t theirs = qp ? qp->core.attr.ah_attr.dlid : FIRST_LID;

	flow->route.source = outbound ? ours : theirs;
	flow->route.destination = outbound ? theirs : ours;
	flow->mtu = mtu_bytes(qp ? qp->core.attr.path_mtu : 0);
	if (qp)
		flow->psn = outbound ? qp->core.attr.sq_psn : qp->core.attr.rq_psn;
	flow->first_message = flow->message = flow->psn;
}

/* Returns NULL if there is no memory. */
static struct flow *flow_named(struct shm_tap *tap, struct flow_name name)
{
	struct flow **found = tfind(&name, &tap->flows, compare_names);
	struct flow *flow = found ? NULL : calloc(1, sizeof(*flow));

	if (!flow)
		return found ? *found : NULL;
	flow->name = name;
	start_flow(flow);
	if (tsearch(flow, &tap->flows, compare_names))
		return flow;
	free(flow);
	return NULL;
}

static void synchronise(struct flow *flow, const struct shm_frame *frame)
{
	uint32_t back = flow->message - frame->psn;

	if (back <= MIN(flow->message - flow->first_message, MESSAGES_KEPT - 1) &&
	    flow->message != flow->first_message)
		flow->psn = back ? flow->starts[frame->psn % MESSAGES_KEPT].psn : flow->psn;
	else
		flow->psn = flow->first_message = frame->psn;
	flow->message = frame->psn;
	flow->mtu = mtu_bytes(frame->sync.mtu);
	flow->route.source = frame->sync.from_lid;
	flow->route.destination = frame->sync.to_lid;
}

static uint32_t packets_for(const struct flow *flow, uint32_t length)
{
	return length ? (length - 1) / flow->mtu + 1 : 1;
}

static uint8_t opcode_of(const struct shm_frame *frame, bool first, bool last)
{
	enum {
		MIDDLE,
		FIRST,
		LAST,
		ONLY
	};
#define OPCODES(name, end)                                                                         \
	{                                                                                          \
		[MIDDLE] = VB_IB_##name##_MIDDLE, [FIRST] = VB_IB_##name##_FIRST,                  \
		[LAST] = VB_IB_##name##_LAST##end, [ONLY] = VB_IB_##name##_ONLY##end               \
	}
	static const uint8_t opcodes[][ONLY + 1] = {
		[SHM_WRITE] = OPCODES(WRITE, ),
		[SHM_WRITE_WITH_IMM] = OPCODES(WRITE, _IMMEDIATE),
		[SHM_SEND] = OPCODES(SEND, ),
		[SHM_SEND_WITH_IMM] = OPCODES(SEND, _IMMEDIATE),
		[SHM_SEND_WITH_INV] = OPCODES(SEND, _INVALIDATE),
		[SHM_ATOMIC_WRITE] = OPCODES(WRITE, ),
		[SHM_REPLY] = OPCODES(READ_RESPONSE, ),
	};
#undef OPCODES
	uint8_t opcode = opcodes[frame->kind][(first ? FIRST : 0) | (last ? LAST : 0)];
	bool unreliable = (frame->flags & SHM_UNRELIABLE) && opcode < VB_IB_READ_REQUEST;

	return opcode | (unreliable ? VB_IB_UC : VB_IB_RC);
}

/* A frame with bytes holds whole packets, because a chunk is a multiple of any MTU. */
static void add_packets(const struct flow *flow, const struct vb_ib_route *route,
			struct vb_ib_packet packet, const struct shm_arrival *piece)
{
	const struct shm_frame *frame = &piece->frame;
	uint32_t done = 0;

	do {
		packet.size = MIN(piece->size - done, flow->mtu);
		bool last = frame->offset + done + packet.size == frame->length;

		packet.opcode = opcode_of(frame, frame->offset + done == 0, last);
		packet.solicited = last && (frame->flags & SHM_SOLICITED);
		packet.ack_request =
			last && frame->kind != SHM_REPLY && !(frame->flags & SHM_UNRELIABLE);
		add(route, packet, piece->bytes + done);
		packet.psn++;
		done += packet.size;
	} while (done < piece->size);
}

static void add_request(const struct flow *flow, const struct shm_arrival *piece, uint32_t psn)
{
	const struct shm_frame *frame = &piece->frame;
	bool swaps = frame->kind == SHM_COMPARE_SWAP;
	struct vb_ib_packet packet = {
		.opcode = frame->kind == SHM_READ ? VB_IB_READ_REQUEST
			  : swaps		  ? VB_IB_COMPARE_SWAP
						  : VB_IB_FETCH_ADD,
		.qpn = frame->to_qpn,
		.psn = psn,
		.key = frame->key,
		.length = frame->length,
		.immediate = frame->immediate,
		.invalidated_key = frame->immediate,
		.address = frame->address,
		.swap_add = swaps ? frame->atomic.swap : frame->atomic.compare_add,
		.compare = swaps ? frame->atomic.compare_add : 0,
	};

	if (frame->kind >= SHM_READ && frame->kind <= SHM_FETCH_ADD)
		add(&flow->route, packet, NULL);
	else if (frame->kind != SHM_FLUSH) /* for which the codec has no packet */
		add_packets(flow, &flow->route, packet, piece);
}

static struct request follow_request(struct flow *flow, const struct shm_arrival *piece, bool shows)
{
	const struct shm_frame *frame = &piece->frame;
	bool fetches = frame->kind >= SHM_READ && frame->kind <= SHM_FETCH_ADD;
	bool last = fetches || frame->offset + piece->size == frame->length;
	struct request request = {
		.flow = frame->flags & SHM_UNRELIABLE ? NULL : flow,
		.first_psn = flow->psn + frame->offset / flow->mtu,
		.last_psn = flow->psn + packets_for(flow, frame->length) - 1,
		.msn = flow->message - flow->first_message,
		.wants_ack = last && !fetches,
	};

	if (shows)
		add_request(flow, piece, request.first_psn);
	if (last) {
		flow->starts[flow->message % MESSAGES_KEPT].psn = flow->psn & VB_PSN_MASK;
		flow->starts[flow->message++ % MESSAGES_KEPT].is_atomic =
			fetches && frame->kind != SHM_READ;
		flow->psn = request.last_psn + 1;
	}
	return request;
}

static struct vb_ib_route route_back(const struct flow *flow)
{
	return (struct vb_ib_route){ .source = flow->route.destination,
				     .destination = flow->route.source };
}

static uint8_t nak_for(unsigned int fault)
{
	enum ibv_wc_status status = fault < VB_FAULTS ? vb_fault_status(fault) : IBV_WC_REM_OP_ERR;

	if (status == IBV_WC_REM_ACCESS_ERR)
		return VB_IB_NAK_ACCESS;
	return status == IBV_WC_REM_INV_REQ_ERR ? VB_IB_NAK_INVALID_REQUEST : VB_IB_NAK_OPERATION;
}

static void add_reply(const struct flow *flow, const struct shm_arrival *piece)
{
	const struct shm_frame *frame = &piece->frame;
	const struct vb_ib_route route = route_back(flow);
	struct vb_ib_packet packet = {
		.opcode = VB_IB_ACKNOWLEDGE,
		.syndrome = VB_IB_ACK_WITHOUT_CREDITS,
		.qpn = frame->to_qpn,
		.psn = flow->starts[frame->psn % MESSAGES_KEPT].psn + frame->offset / flow->mtu,
		.msn = frame->psn - flow->first_message + 1,
	};

	if (frame->kind == SHM_ABORT) {
		packet.syndrome = nak_for(frame->key);
		if (frame->key)
			add(&route, packet, NULL);
	} else if (!flow->starts[frame->psn % MESSAGES_KEPT].is_atomic) {
		add_packets(flow, &route, packet, piece);
	} else if (piece->size == sizeof(packet.original)) {
		packet.opcode = VB_IB_ATOMIC_ACKNOWLEDGE;
		memcpy(&packet.original, piece->bytes, piece->size);
		add(&route, packet, NULL);
	}
}

/* A card would stay silent about the other refusals. */
static void add_answer(const struct request *request, struct shm_verdict verdict)
{
	struct vb_ib_packet packet = { .opcode = VB_IB_ACKNOWLEDGE,
				       .psn = request->first_psn,
				       .msn = request->msn };

	if (!request->flow)
		return;
	if (verdict.refusal == SHM_NOT_READY) {
		packet.syndrome = VB_IB_RNR_NAK | (verdict.detail & VB_IB_SYNDROME_CODE);
	} else if (verdict.refusal == SHM_FAULT) {
		packet.syndrome = nak_for(verdict.detail);
	} else if (!verdict.refusal && request->wants_ack) {
		packet.syndrome = VB_IB_ACK_WITHOUT_CREDITS;
		packet.psn = request->last_psn;
		packet.msn++;
	} else {
		return;
	}
	const struct vb_ib_route route = route_back(request->flow);

	packet.qpn = request->flow->name.from_qpn;
	add(&route, packet, NULL);
}

static void add_datagram(struct shm_tap *tap, const struct shm_arrival *piece)
{
	const struct shm_frame *frame = &piece->frame;
	uint32_t lead = frame->kind == SHM_MULTICAST ? sizeof(union ibv_gid) : 0;
	struct vb_ib_route route = {
		.source = frame->route.from_lid,
		.destination = frame->route.to_lid,
		.service_level = frame->route.sl,
		.is_global = frame->flags & SHM_HAS_GRH,
		.class_and_flow = frame->offset,
		.hop_limit = frame->route.hop_limit,
		.source_gid = shm_gid(frame->route.from_lid, frame->route.from_gid),
		.destination_gid = shm_gid(frame->route.to_lid, frame->route.to_gid),
	};
	const struct vb_ib_packet packet = {
		.opcode = VB_IB_UD | (frame->flags & SHM_HAS_IMMEDIATE ? VB_IB_SEND_ONLY_IMMEDIATE
								       : VB_IB_SEND_ONLY),
		.solicited = frame->flags & SHM_SOLICITED,
		.qpn = frame->to_qpn,
		.psn = tap->datagram_psn++,
		.size = piece->size - lead,
		.qkey = frame->key,
		.source_qpn = frame->from_qpn,
		.immediate = frame->immediate,
	};

	if (packet.size > LARGEST_MTU)
		return;
	memcpy(&route.destination_gid, piece->bytes, lead);
	add(&route, packet, piece->bytes + lead);
}

/* The connection manager uses the first device at both ends. */
static void add_mad(struct shm_tap *tap, const struct shm_arrival *piece)
{
	const struct vb_route gids = { .source = shm_gid(FIRST_LID, 0),
				       .destination = shm_gid(FIRST_LID, 0) };
	struct vb_ib_message message;
	uint8_t mad[VB_MAD_SIZE];

	if (piece->size != sizeof(message))
		return;
	memcpy(&message, piece->bytes, sizeof(message));
	if (message.kind < VB_IB_REQ || message.kind > VB_IB_SIDR_REP)
		return;
	vb_ib_mad_encode(mad, &message, &gids);
	add(&(struct vb_ib_route){ .source = FIRST_LID, .destination = FIRST_LID },
	    (struct vb_ib_packet){ .opcode = VB_IB_UD | VB_IB_SEND_ONLY,
				   .qpn = VB_MAD_QPN,
				   .psn = tap->datagram_psn++,
				   .size = sizeof(mad),
				   .qkey = VB_MAD_QKEY,
				   .source_qpn = VB_MAD_QPN },
	    mad);
}

static bool is_request(uint8_t kind)
{
	return kind <= SHM_FETCH_ADD || kind == SHM_SEND_WITH_INV || kind == SHM_FLUSH ||
	       kind == SHM_ATOMIC_WRITE;
}

static struct request follow(struct shm_tap *tap, const struct shm_arrival *piece, bool outbound,
			     bool shows)
{
	const struct shm_frame *frame = &piece->frame;
	const struct flow_name own = { frame->from_qpn, frame->to_qpn, outbound };
	const struct flow_name opposite = { frame->to_qpn, frame->from_qpn, !outbound };
	struct request request = { 0 };
	struct flow *flow;

	if (is_request(frame->kind) && (flow = flow_named(tap, own)))
		request = follow_request(flow, piece, shows);
	else if (frame->kind == SHM_SYNC && (flow = flow_named(tap, own)))
		synchronise(flow, frame);
	else if (!shows)
		return request;
	else if ((frame->kind == SHM_REPLY || frame->kind == SHM_ABORT) &&
		 (flow = flow_named(tap, opposite)))
		add_reply(flow, piece);
	else if (frame->kind == SHM_DATAGRAM || frame->kind == SHM_MULTICAST)
		add_datagram(tap, piece);
	else if (frame->kind == SHM_CM)
		add_mad(tap, piece);
	vb_tap->flush();
	return request;
}

void shm_tap_sending(struct shm_link *link, const struct shm_frame *frame, const char *bytes,
		     uint32_t size)
{
	link->tap->sent[link->produced % SHM_SLOTS] =
		follow(link->tap, &(struct shm_arrival){ *frame, bytes, size }, true, true);
}

void shm_tap_receipted(struct shm_link *link, uint32_t end)
{
	if (peer_shows(link))
		return;
	for (uint32_t at = link->receipted; at != end; at++)
		add_answer(&link->tap->sent[at % SHM_SLOTS],
			   *(volatile struct shm_verdict *)&link->out->verdicts[at % SHM_SLOTS]);
	vb_tap->flush();
}

void shm_tap_arrives(struct shm_link *link, const struct shm_arrival *arrival)
{
	link->tap->arrived = follow(link->tap, arrival, false, !peer_shows(link));
}

void shm_tap_judged(struct shm_link *link, struct shm_verdict verdict)
{
	add_answer(&link->tap->arrived, verdict);
	link->tap->arrived.flow = NULL;
	vb_tap->flush();
}
