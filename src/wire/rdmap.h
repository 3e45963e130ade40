/* The headers of DDP (RFC 5041) and RDMAP (RFC 5040 and 7306), which share their first bytes. */
#pragma once

#include <stdbool.h>

#include "wire/bytes.h"

enum vb_rdmap_opcode {
	VB_RDMAP_WRITE = 0,
	VB_RDMAP_READ_REQUEST = 1,
	VB_RDMAP_READ_RESPONSE = 2,
	VB_RDMAP_SEND = 3,
	VB_RDMAP_SEND_INVALIDATE = 4,
	VB_RDMAP_SEND_SOLICITED = 5,
	VB_RDMAP_SEND_SOLICITED_INVALIDATE = 6,
	VB_RDMAP_TERMINATE = 7,
	VB_RDMAP_ATOMIC_REQUEST = 10,
	VB_RDMAP_ATOMIC_RESPONSE = 11,
};

/* Each numbers its messages from 1. */
enum vb_ddp_queue {
	VB_QUEUE_SEND,
	VB_QUEUE_REQUEST, /* Reads and atomics */
	VB_QUEUE_TERMINATE,
	VB_QUEUE_ATOMIC_RESPONSE,
	VB_QUEUES,
};

/* What a Terminate reports: four bits of layer, four of error type, and eight of code. */
enum vb_term {
	VB_TERM_NONE = 0,
	VB_TERM_LOCAL = 0x00ff, /* this type takes any code */
	VB_TERM_STAG = 0x0100,
	VB_TERM_BOUNDS = 0x0101,
	VB_TERM_RIGHTS = 0x0102,
	VB_TERM_STREAM = 0x0103,
	VB_TERM_WRAP = 0x0104,
	VB_TERM_CANNOT_INVALIDATE = 0x0109,
	VB_TERM_PROTECTION = 0x01ff,
	VB_TERM_RDMAP_VERSION = 0x0205,
	VB_TERM_OPCODE = 0x0206,
	VB_TERM_CATASTROPHE = 0x0207,
	VB_TERM_OPERATION = 0x02ff,
	VB_TERM_TAGGED_STAG = 0x1100,
	VB_TERM_TAGGED_BOUNDS = 0x1101,
	VB_TERM_TAGGED_STREAM = 0x1102,
	VB_TERM_TAGGED_WRAP = 0x1103,
	VB_TERM_TAGGED_VERSION = 0x1104,
	VB_TERM_QUEUE = 0x1201,
	VB_TERM_NO_BUFFER = 0x1202,
	VB_TERM_MSN = 0x1203,
	VB_TERM_OFFSET = 0x1204,
	VB_TERM_TOO_LONG = 0x1205,
	VB_TERM_UNTAGGED_VERSION = 0x1206,
	VB_TERM_CRC = 0x2002,
	VB_TERM_IRD = 0x2006,
	VB_TERM_RTR = 0x2007,
};

#define VB_TAGGED_HEADER 14
#define VB_UNTAGGED_HEADER 18

/* One DDP segment. The opcode decides whether it is tagged, and its queue if it is not. */
struct vb_segment {
	enum vb_rdmap_opcode opcode;
	bool last;
	uint32_t stag;	 /* of the sink if tagged, otherwise the one to invalidate */
	uint64_t offset; /* in the sink if tagged, otherwise in the message */
	uint32_t msn;
	const uint8_t *payload; /* these two only when read */
	uint32_t size;
};

static inline bool vb_rdmap_is_tagged(enum vb_rdmap_opcode opcode)
{
	return opcode == VB_RDMAP_WRITE || opcode == VB_RDMAP_READ_RESPONSE;
}

static inline uint32_t vb_rdmap_header_size(enum vb_rdmap_opcode opcode)
{
	return vb_rdmap_is_tagged(opcode) ? VB_TAGGED_HEADER : VB_UNTAGGED_HEADER;
}

enum vb_ddp_queue vb_rdmap_queue(enum vb_rdmap_opcode opcode);
/* Writes the header, and returns where the payload goes. */
uint8_t *vb_segment_put(uint8_t *ulpdu, const struct vb_segment *segment);
/* Checks all that needs no state. A message of fixed size must be whole, and in one segment. */
enum vb_term vb_segment_get(const uint8_t *ulpdu, uint32_t size, struct vb_segment *segment);

#define VB_READ_REQUEST_SIZE 28

struct vb_read_request {
	uint32_t sink_stag;
	uint64_t sink_offset;
	uint32_t size;
	uint32_t source_stag;
	uint64_t source_offset;
};

void vb_read_request_put(uint8_t *payload, const struct vb_read_request *request);
struct vb_read_request vb_read_request_get(const uint8_t *payload);

#define VB_ATOMIC_REQUEST_SIZE 52
#define VB_ATOMIC_RESPONSE_SIZE 12

enum vb_atomic_opcode {
	VB_ATOMIC_FETCH_ADD = 0,
	VB_ATOMIC_COMPARE_SWAP = 2,
};

struct vb_atomic_request {
	enum vb_atomic_opcode opcode;
	uint32_t id, stag;
	uint64_t offset;
	uint64_t data, mask; /* to add or to swap */
	uint64_t compare, compare_mask;
};

struct vb_atomic_response {
	uint32_t id;
	uint64_t original;
};

void vb_atomic_request_put(uint8_t *payload, const struct vb_atomic_request *request);
struct vb_atomic_request vb_atomic_request_get(const uint8_t *payload);
void vb_atomic_response_put(uint8_t *payload, struct vb_atomic_response response);
struct vb_atomic_response vb_atomic_response_get(const uint8_t *payload);

#define VB_TERMINATE_MAX (6 + VB_UNTAGGED_HEADER + VB_READ_REQUEST_SIZE)

struct vb_terminate {
	enum vb_term error;
	/* The ULPDU at fault, or NULL. One that was read has only its header. */
	const uint8_t *culprit;
	uint32_t culprit_size;
	bool from_siw; /* which quotes a wrong MSN */
};

/* Quotes as much of the culprit as the error calls for. Returns the size. */
uint32_t vb_terminate_put(uint8_t *payload, const struct vb_terminate *terminate);
struct vb_terminate vb_terminate_get(const uint8_t *payload, uint32_t size);
/* Whether the culprit is an untagged segment of this message, as far as can be told. */
bool vb_terminate_blames(const struct vb_terminate *terminate, enum vb_ddp_queue queue,
			 uint32_t msn);
const char *vb_term_text(enum vb_term error);
