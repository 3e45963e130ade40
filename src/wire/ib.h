/* InfiniBand transport packets, from the base transport header (BTH) to the room for the ICRC. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "wire/bytes.h"

#define VB_BTH_SIZE 12
#define VB_DETH_SIZE 8
#define VB_ICRC_SIZE 4
#define VB_BTH_QPN_AT 5
#define VB_BTH_PSN_AT 9
#define VB_PSN_MASK 0xffffffU
/* The most that a packet with a payload adds to it: XRC's Write Only with Immediate. */
#define VB_IB_OVERHEAD (VB_BTH_SIZE + 24 + VB_ICRC_SIZE)

/* An opcode is a service plus an operation. */
enum vb_ib_service {
	VB_IB_RC = 0x00,
	VB_IB_UC = 0x20,
	VB_IB_UD = 0x60,
	VB_IB_XRC = 0xa0,
	VB_IB_SERVICE_MASK = 0xe0,
};

enum vb_ib_operation {
	VB_IB_SEND_FIRST,
	VB_IB_SEND_MIDDLE,
	VB_IB_SEND_LAST,
	VB_IB_SEND_LAST_IMMEDIATE,
	VB_IB_SEND_ONLY,
	VB_IB_SEND_ONLY_IMMEDIATE,
	VB_IB_WRITE_FIRST,
	VB_IB_WRITE_MIDDLE,
	VB_IB_WRITE_LAST,
	VB_IB_WRITE_LAST_IMMEDIATE,
	VB_IB_WRITE_ONLY,
	VB_IB_WRITE_ONLY_IMMEDIATE,
	VB_IB_READ_REQUEST,
	VB_IB_READ_RESPONSE_FIRST,
	VB_IB_READ_RESPONSE_MIDDLE,
	VB_IB_READ_RESPONSE_LAST,
	VB_IB_READ_RESPONSE_ONLY,
	VB_IB_ACKNOWLEDGE,
	VB_IB_ATOMIC_ACKNOWLEDGE,
	VB_IB_COMPARE_SWAP,
	VB_IB_FETCH_ADD,
	VB_IB_SEND_LAST_INVALIDATE = 0x16,
	VB_IB_SEND_ONLY_INVALIDATE,
	VB_IB_FLUSH = 0x1c,
	VB_IB_ATOMIC_WRITE,
};

/* What an opcode means, and which headers follow the BTH. An unknown opcode has no trait. */
enum vb_ib_trait {
	VB_IB_FIRST = 1 << 0,
	VB_IB_LAST = 1 << 1,
	VB_IB_SEND = 1 << 2,
	VB_IB_WRITE = 1 << 3,
	VB_IB_READ = 1 << 4,
	VB_IB_ATOMIC = 1 << 5,
	VB_IB_RESPONSE = 1 << 6,
	VB_IB_PAYLOAD = 1 << 7,
	VB_IB_DETH = 1 << 8,
	VB_IB_RETH = 1 << 9,
	VB_IB_ATOMIC_ETH = 1 << 10,
	VB_IB_AETH = 1 << 11,
	VB_IB_ATOMIC_ACK_ETH = 1 << 12,
	VB_IB_IMMEDIATE = 1 << 13,
	VB_IB_IETH = 1 << 14,
	VB_IB_FETH = 1 << 15,
	VB_IB_XRCETH = 1 << 16,
	VB_IB_PLACES =
		1 << 17, /* a flush or an atomic write, which an empty Read response answers */
};

/* An AETH's syndrome is one of these kinds plus a code of five bits. */
enum vb_ib_syndrome {
	VB_IB_ACK = 0x00,
	VB_IB_RNR_NAK = 0x20,
	VB_IB_NAK = 0x60,
	VB_IB_SYNDROME_KIND = 0x60,
	VB_IB_SYNDROME_CODE = 0x1f,

	VB_IB_ACK_WITHOUT_CREDITS = VB_IB_ACK | 0x1f,
	VB_IB_NAK_SEQUENCE = VB_IB_NAK,
	VB_IB_NAK_INVALID_REQUEST,
	VB_IB_NAK_ACCESS,
	VB_IB_NAK_OPERATION,
};

/* Only the fields of the opcode's headers are read or written. */
struct vb_ib_packet {
	uint8_t opcode;
	bool solicited, ack_request;
	uint8_t syndrome;
	uint16_t pkey;
	uint8_t placement, level; /* of a flush */
	uint32_t traits;	  /* set by parsing */
	uint32_t qpn, psn;
	uint32_t size; /* of the payload, without its padding */
	uint32_t msn;
	uint32_t qkey, source_qpn;
	uint32_t srq_number;
	uint32_t key, length;
	uint32_t immediate; /* in the wire's byte order, as the verbs have it */
	uint32_t invalidated_key;
	uint64_t address;
	uint64_t swap_add, compare, original;
	const uint8_t *payload; /* set by parsing */
};

unsigned int vb_ib_traits(uint8_t opcode);
/* The packet's size on the wire. */
size_t vb_ib_size(uint8_t opcode, uint32_t payload_size);
/* Writes the headers and the padding, and returns where the payload goes. */
uint8_t *vb_ib_build(uint8_t *bytes, const struct vb_ib_packet *packet);
/* Returns false if the size or the version is wrong. Of an unknown opcode it reads only the BTH. */
bool vb_ib_parse(const uint8_t *bytes, size_t size, struct vb_ib_packet *packet);

static inline void vb_ib_request_ack(uint8_t *bytes)
{
	bytes[VB_BTH_PSN_AT - 1] |= 0x80;
}

/* How far `psn` is ahead of `reference`, of which only the low 24 bits count. */
static inline int32_t vb_psn_distance(uint32_t psn, uint32_t reference)
{
	return (int32_t)((psn - reference) << 8) >> 8;
}
