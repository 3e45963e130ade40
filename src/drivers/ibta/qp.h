/* A queue pair on a link. qp.c schedules its work; the other files are its roles. */
#pragma once

#include "core/send.h"
#include "drivers/ibta/node.h"
#include "util/bet.h"

#define IBTA_MOST_FETCHES 16 /* the device's max_qp_rd_atom */
#define IBTA_SHORT_SPAN 8    /* packets that a Read request asks for after a loss */
/* With a smaller window, loss is to be expected: every packet asks for an ack, and soon. */
#define IBTA_FEW_PACKETS 32

/* PSNs run freely here, and lose their top byte on the wire. */
struct ibta_requester {
	/* oldest <= acked <= psn <= top */
	uint32_t oldest;  /* of the first packet of the request at sq.done */
	uint32_t acked;	  /* the first that is not */
	uint32_t psn;	  /* the next to send */
	uint32_t top;	  /* the first that was never sent */
	uint32_t index;	  /* packets already sent of the request at `sent` */
	uint32_t window;  /* in packets; it shrinks after a loss */
	uint32_t charge;  /* against the peer's window */
	uint32_t unasked; /* the cost of what was sent since the last request for an ack */

	/* The latest Read and atomic requests, of which a long Read makes several. */
	uint64_t fetches;
	uint32_t fetch_ends[IBTA_MOST_FETCHES];

	bool paused;	 /* by an RNR NAK */
	bool probing;	 /* only one packet may be in flight */
	bool in_doubt;	 /* that packet asks whether anyone listens, and waits for no turn */
	bool recovering; /* it has gone back, and has had no answer since */
	bool heard;	 /* ever */
	bool progressed; /* since the timer started */
	unsigned int retries, rnr_retries;
	uint64_t timed_at, round_trip;
	uint64_t interval, silence;
	struct vb_timer timer;
};

struct ibta_responder {
	uint32_t psn; /* expected */
	uint32_t msn;
	uint16_t message; /* VB_IB_SEND or VB_IB_WRITE while one is arriving */
	uint32_t offset;
	struct vb_access target;

	bool owes;	  /* `syndrome`, as soon as the answers before it are out */
	uint8_t syndrome; /* of that ack or NAK */
	bool nak_given;	  /* so packets that are ahead get no other */
	uint8_t refusal;  /* the NAK that ended the queue pair */

	/* Beside the core's replies, which stay in their ring until they are overwritten. */
	struct ibta_answer {
		uint32_t psn, packets, msn;
		uint32_t srq_number; /* with XRC */
		uint32_t from, to;   /* the packets that were last asked for */
	} answers[IBTA_MOST_FETCHES];
	uint32_t unsent; /* a bit for each */
	bool answering;
};

/* While two programs answer each other, an ack waits to share the answer's system call. */
struct ibta_conversation {
	bool posted; /* since the last ack */
	bool holding;
	unsigned int rounds, passes;
	uint32_t msn; /* in the last ack */
	struct vb_bet answer_comes;
	struct vb_timer timer;
};

struct ibta_qp {
	struct vb_qp core;
	struct ibta_node *node;
	/* These four are set for a connected queue pair from RTR until RESET. */
	struct ibta_path path;
	struct ibta_peer *peer;
	uint32_t mtu;
	uint32_t read_span; /* the most packets that one Read request asks for */
	bool reused;	    /* it has had a peer, and has been reset since */

	struct vb_list job;  /* on the node's `due` or `later` */
	struct vb_list turn; /* on the peer's `waiting` */
	struct ibta_requester tx;
	struct ibta_responder rx;
	struct ibta_conversation talk;
};

static inline struct ibta_qp *ibta_qp_of(struct vb_qp *qp)
{
	return vb_container_of(qp, struct ibta_qp, core);
}

static inline enum vb_ib_service ibta_service(const struct ibta_qp *qp)
{
	enum ibv_qp_type type = qp->core.ibv.qp_type;

	if (type == IBV_QPT_RC)
		return VB_IB_RC;
	return type == IBV_QPT_UC ? VB_IB_UC : type == IBV_QPT_UD ? VB_IB_UD : VB_IB_XRC;
}

static inline bool ibta_places(const struct vb_send *send)
{
	return send->opcode == VB_WR_FLUSH || send->opcode == IBV_WR_ATOMIC_WRITE;
}

/* No ack completes these, and they count against max_rd_atomic. */
static inline bool ibta_needs_answer(const struct vb_send *send)
{
	return vb_send_fetches(send) || ibta_places(send);
}

/* The MTU is a power of two. */
static inline uint32_t ibta_packets(const struct ibta_qp *qp, uint32_t length)
{
	return length ? ((length - 1) >> __builtin_ctz(qp->mtu)) + 1 : 1;
}

/* The payload of one packet of a message. */
static inline uint32_t ibta_payload_size(const struct ibta_qp *qp, uint32_t length, uint32_t index)
{
	return MIN(qp->mtu, length - index * qp->mtu);
}

static inline void ibta_address(const struct ibta_qp *qp, struct vb_ib_packet *packet, uint32_t psn)
{
	packet->solicited = packet->ack_request = false;
	packet->pkey = VB_DEFAULT_PKEY;
	packet->qpn = qp->core.attr.dest_qp_num;
	packet->psn = psn;
	packet->size = 0;
}

/* qp.c */
int ibta_qp_prepare(struct vb_qp *core, const struct ibv_qp_attr *attr, int mask);
void ibta_qp_moved(struct vb_qp *core, enum ibv_qp_state from);
void ibta_qp_transmit(struct vb_qp *core);
void ibta_qp_due(struct ibta_qp *qp);
void ibta_qp_later(struct ibta_qp *qp);
/* Does the work that is due, and sends the batch. Every way into the transport ends with it. */
void ibta_finish(struct ibta_node *node, enum vb_pass pass);

/* requester.c */
void ibta_requests_send(struct ibta_qp *qp);
void ibta_unreliable_send(struct ibta_qp *qp);
/* Gives back that much of the queue pair's share of the peer's window. */
void ibta_requests_refund(struct ibta_qp *qp, uint32_t amount);
/* Fills in the opcode's operation, and the fields that a Send has on any service. */
void ibta_request_describe(const struct vb_send *send, bool first, bool last,
			   struct vb_ib_packet *packet);

/* completer.c */
void ibta_response_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet);
/* Makes the first packet that is not acknowledged the next to be sent. */
void ibta_requests_rewind(struct ibta_qp *qp);

/* retry.c */
extern bool ibta_has_seen_loss; /* ever, in this process */
/* How often to send a packet that nobody will be left to repeat. */
int ibta_copies_of_last_word(void);
void ibta_retry_reset(struct ibta_qp *qp, uint32_t psn);
void ibta_retry_watch(struct ibta_qp *qp);
void ibta_retry_progress(struct ibta_qp *qp);
VB_COLD void ibta_retry_after_gap(struct ibta_qp *qp);
VB_COLD void ibta_retry_after_rnr(struct ibta_qp *qp, uint8_t timer_code);

/* responder.c */
void ibta_request_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet);
void ibta_unreliable_arrives(struct ibta_qp *qp, const struct vb_ib_packet *packet);

/* answers.c */
void ibta_answer_queue(struct ibta_qp *qp, struct vb_reply *reply, uint32_t packets);
/* For a duplicate request. Returns false if it matches none that is remembered. */
bool ibta_answer_repeat(struct ibta_qp *qp, const struct vb_ib_packet *packet, uint32_t psn);
/* Sends about a window of them at most. */
void ibta_answers_send(struct ibta_qp *qp);

/* ack.c */
void ibta_ack_owe(struct ibta_qp *qp);
VB_COLD void ibta_nak(struct ibta_qp *qp, uint8_t syndrome);
/* For a fault that has put the queue pair into error. */
VB_COLD void ibta_nak_fault(struct ibta_qp *qp, uint32_t psn, enum vb_fault fault);
/* Sends what is owed, unless answers must go first. */
void ibta_ack_send(struct ibta_qp *qp);
/* The queue pair or its process is going, and cannot be asked again. */
void ibta_ack_last(struct ibta_qp *qp);
void ibta_ack_send_or_hold(struct ibta_qp *qp, enum vb_pass pass);
/* The program has posted a request, which takes along the ack that was held for it. */
void ibta_ack_join_request(struct ibta_qp *qp);

/* datagram.c */
void ibta_datagrams_send(struct ibta_qp *qp);
void ibta_datagram_arrives(struct ibta_qp *qp, const struct vb_route *route,
			   const struct vb_ib_packet *packet);
