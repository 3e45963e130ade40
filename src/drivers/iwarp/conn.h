/* One TCP connection, from its first byte to its last. It may outlive its id and its queue pair. */
#pragma once

#include "cm/driver.h"
#include "core/tap.h"
#include "core/traffic.h"
#include "core/watch.h"
#include "util/bet.h"
#include "wire/mpa.h"
#include "wire/rdmap.h"

/* About this much goes to or comes from the kernel in one call. */
#define IW_BATCH (256U << 10)
/* A batch may run over by one FPDU, and a Terminate may follow that. */
#define IW_BUFFER_SIZE (IW_BATCH + 2 * VB_FPDU_MAX)
/* How much a connection sends before it makes way, while others are busy and while none is. */
#define IW_SHORT_TURN (IW_BATCH / 2)
#define IW_LONG_TURN (8 * IW_BATCH)

enum iw_phase {
	IW_IDLE, /* there is no socket yet */
	/* In these the socket is a watch of the engine's. */
	IW_DIALING,
	IW_ASKING,   /* our MPA request is out */
	IW_STRANGER, /* its MPA request has yet to come */
	IW_OFFERED,  /* to the program */
	/* In these it carries traffic. */
	IW_STREAMING,
	IW_CLOSING, /* we have closed our half, and the queue pair is in SQD */
	IW_ENDED,   /* the queue pair is gone; what was written is still on its way */
	IW_CLOSED,  /* there is no socket */
};

/* Bytes from `start` to `end` wait to be parsed, or to be written. */
struct iw_buffer {
	uint8_t *bytes; /* NULL while none do */
	uint32_t start, end;
};

struct iw_receiver {
	struct iw_buffer input;
	uint32_t messages[VB_QUEUES]; /* that have ended */
	uint32_t send_offset, read_offset;
	enum vb_rdmap_opcode send_opcode;
	bool heard;		/* any FPDU at all */
	bool awaits_rtr_reply;	/* to a Read that is no work request's */
	bool may_hear_rtr_send; /* which takes no receive */
	uint32_t writes;
};

struct iw_transmitter {
	struct iw_buffer output;
	uint32_t messages[VB_QUEUES];
	uint32_t offset;  /* into the request that is being framed */
	uint32_t written; /* requests that the kernel has whole; it may trail sq.done */
	uint32_t handed;  /* bytes, to the kernel; a request's mark is where it ends among them */
	uint32_t longest_ulpdu;
	enum vb_mpa_rtr empty_message; /* one that is due */
	bool held;		       /* until the peer's first FPDU */
	bool replies_first;
	bool spoken, running, blocked;
	bool awaits_departure; /* the socket is writable once `awaited_mark` is on the network */
	uint32_t awaited_mark;
	bool stopped; /* nothing more is framed */
	bool cut;     /* not even a Terminate can follow */
	bool shut;
	uint64_t shut_after;
	struct vb_timer shutter;
};

struct iw_pace {
	uint64_t hurried_until, deferred_at;
	uint64_t weight; /* of what is deferred */
	unsigned int burst, deferred;
	bool write_came_unpolled;
	struct vb_bet more_comes, answer_comes;
};

enum iw_direction {
	IW_OUT,
	IW_IN,
};

/* For a capture. */
struct iw_tap {
	uint32_t passed[2]; /* bytes, by direction */
	bool decided[2], shows[2];
	uint32_t output_shown;
};

struct iw_conn {
	struct vb_list node;
	enum iw_phase phase;
	struct vb_cm_id *id;
	struct vb_qp *qp;
	struct vb_watch watch;
	struct vb_traffic traffic;
	struct vb_timer timer;
	unsigned int rounds; /* of the timer */
	bool crc, may_be_siw;
	int error; /* why the stream broke, as a negative errno */

	struct iw_receiver rx;
	struct iw_transmitter tx;
	struct iw_pace pace;
	/* For the Terminate, should the queue pair go into error now. */
	struct vb_terminate blame;

	struct vb_list among_strangers;
	union vb_address local, remote;
	struct vb_mpa_start request; /* ours or the peer's */
	uint8_t frame[VB_MPA_START_MAX];
	size_t frame_size;
	struct iw_tap tap;
};

struct iw_qp {
	struct vb_qp core;
	struct iw_conn *conn;
	RB_ENTRY(iw_qp) by_number;
};

static inline struct iw_qp *iw_qp_of(struct vb_qp *qp)
{
	return vb_container_of(qp, struct iw_qp, core);
}

/* buffer.c */

/* Gives it bytes unless it has some. Returns false if memory has run out. */
bool iw_buffer_borrow(struct iw_buffer *buffer);
void iw_buffer_return(struct iw_buffer *buffer);
void iw_buffers_free(void);
void iw_buffers_forget(void);

/* conn.c */

/* Makes a connection that has no socket yet. */
struct iw_conn *iw_conn_create(void);
/* Gives it one, to be set up. On failure the socket is closed. */
int iw_conn_watch(struct iw_conn *conn, int socket, enum iw_phase phase);
void iw_conn_attach(struct iw_conn *conn, struct vb_qp *qp);
/* Turns the socket to traffic. If that fails, it is closed. */
int iw_conn_stream(struct iw_conn *conn, bool crc);
/* Puts the queue pair into error, and tells the id. Closes the socket only during set-up. */
void iw_conn_end(struct iw_conn *conn, int status);
/* Frees the connection too, unless an id holds it. Not for use within its own traffic. */
void iw_conn_close(struct iw_conn *conn);
void iw_qp_moved(struct vb_qp *qp, enum ibv_qp_state from);
/* Waits while the peers are taking what was written, and then closes every socket. */
void iw_conns_finish(void);
void iw_conns_forget(void);

/* handshake.c */

extern const struct vb_cm_protocol iw_protocol;

void iw_handshake_ready(struct vb_watch *watch, unsigned int events);
void iw_handshake_greet(struct iw_conn *conn);
void iw_handshake_heard(struct iw_conn *conn);

/* siw.c */

/* The peer's MPA request or reply tells whether the rest is needed. */
void iw_siw_suspect(struct iw_conn *conn, const struct vb_mpa_start *start);
/* We have the reply to our request. */
void iw_siw_replied(struct iw_conn *conn);
/* Bytes have come from the peer. */
void iw_siw_spoke(struct iw_conn *conn);
/* Work was posted while the peer has yet to send first. */
void iw_siw_holds_work(struct iw_conn *conn);
/* Whether closing our half must wait, in which case iw_transmit is called again. */
bool iw_siw_delays_closing(struct iw_conn *conn);

/* receive.c */

/* Returns how many bytes came, zero at the end of the stream, or a negative errno. */
ssize_t iw_receive(struct iw_conn *conn);

/* transmit.c */

/* Sends what it can, and returns whether that was anything. */
bool iw_transmit(struct iw_conn *conn);
/* The same, but begins no batch once this much has gone. The rest goes in later passes. */
bool iw_transmit_up_to(struct iw_conn *conn, uint32_t size);
void iw_frame_terminate(struct iw_conn *conn, const struct vb_terminate *terminate);

/* complete.c */

/* The kernel has taken this many more bytes. */
void iw_note_written(struct iw_conn *conn, uint32_t size);
void iw_complete_departed(struct iw_conn *conn);
/* Asks for POLLOUT if there is a reason to. It must be undone before the next write. */
void iw_await_socket(struct iw_conn *conn);
void iw_stop_awaiting_departure(struct iw_conn *conn);

/* pace.c */

void iw_pace_posted(struct vb_qp *qp);
bool iw_pace_transmit(struct iw_conn *conn, bool in_pass);
void iw_pace_heard_write(struct iw_conn *conn, enum vb_pass pass);

/* tap.c, only while vb_tapped() */

VB_COLD void iw_tap_bytes(struct iw_conn *conn, enum iw_direction direction, const uint8_t *bytes,
			  size_t size);
/* Our MPA request or reply is about to go. Returns false if it must wait for the connection. */
VB_COLD bool iw_tap_start_frame(struct iw_conn *conn, const uint8_t *frame, size_t size);
/* So are the FPDUs in the output buffer, which has no holes. */
VB_COLD void iw_tap_output(struct iw_conn *conn);
VB_COLD void iw_tap_end(struct iw_conn *conn, enum iw_direction direction);

/* terminate.c */

/* Ends the connection over something that breaks the protocol, and not a rule of the verbs. */
VB_COLD void iw_refuse(struct iw_conn *conn, enum vb_term error);
/* Tells the peer why the queue pair is going into error, if it is for a cause. */
void iw_terminate_send(struct iw_conn *conn);
VB_COLD void iw_terminate_arrives(struct iw_conn *conn, const struct vb_segment *segment);
