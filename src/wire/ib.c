#include "wire/ib.h"

#define SOLICITED 0x80
#define MIGRATED 0x40
#define PAD_SHIFT 4
#define VERSION_MASK 0x0f
#define ACK_REQUEST 0x80000000U

#define RETH_SIZE 16
#define ATOMIC_ETH_SIZE 28
#define WORD 4
#define LEVEL_SHIFT 4
#define LEVEL_MASK 3
#define PLACEMENT_MASK 0x0f

#define ONLY (VB_IB_FIRST | VB_IB_LAST)
#define SEND (VB_IB_SEND | VB_IB_PAYLOAD)
#define WRITE (VB_IB_WRITE | VB_IB_PAYLOAD)
#define READ_RESPONSE (VB_IB_READ | VB_IB_RESPONSE | VB_IB_PAYLOAD)
#define ACKNOWLEDGE (VB_IB_RESPONSE | ONLY | VB_IB_AETH)

#define HEADERS_SIZE(traits)                                                                       \
	(VB_BTH_SIZE + VB_DETH_SIZE * !!(VB_IB_DETH & (traits)) +                                  \
	 WORD * !!(VB_IB_XRCETH & (traits)) + WORD * !!(VB_IB_FETH & (traits)) +                   \
	 RETH_SIZE * !!(VB_IB_RETH & (traits)) +                                                   \
	 ATOMIC_ETH_SIZE * !!(VB_IB_ATOMIC_ETH & (traits)) +                                       \
	 2 * WORD * !!(VB_IB_ATOMIC_ACK_ETH & (traits)) + WORD * !!(VB_IB_AETH & (traits)) +       \
	 WORD * !!((VB_IB_IMMEDIATE | VB_IB_IETH) & (traits)))

#define ROW(opcode, traits) [opcode] = { traits, HEADERS_SIZE(traits) }
/* XRC has all that RC has, and its requests name an SRQ. */
#define RC(operation, traits)                                                                      \
	ROW(VB_IB_RC | VB_IB_##operation, traits),                                                 \
		ROW(VB_IB_XRC | VB_IB_##operation,                                                 \
		    (traits) | (VB_IB_RESPONSE & (traits) ? 0 : VB_IB_XRCETH))
#define RC_UC(operation, traits) RC(operation, traits), ROW(VB_IB_UC | VB_IB_##operation, traits)
#define RC_UC_UD(operation, traits)                                                                \
	RC_UC(operation, traits), ROW(VB_IB_UD | VB_IB_##operation, (traits) | VB_IB_DETH)

static const struct {
	uint32_t traits, headers_size;
} opcodes[UINT8_MAX + 1] = {
	RC_UC(SEND_FIRST, SEND | VB_IB_FIRST),
	RC_UC(SEND_MIDDLE, SEND),
	RC_UC(SEND_LAST, SEND | VB_IB_LAST),
	RC_UC(SEND_LAST_IMMEDIATE, SEND | VB_IB_LAST | VB_IB_IMMEDIATE),
	RC_UC_UD(SEND_ONLY, SEND | ONLY),
	RC_UC_UD(SEND_ONLY_IMMEDIATE, SEND | ONLY | VB_IB_IMMEDIATE),
	RC_UC(WRITE_FIRST, WRITE | VB_IB_FIRST | VB_IB_RETH),
	RC_UC(WRITE_MIDDLE, WRITE),
	RC_UC(WRITE_LAST, WRITE | VB_IB_LAST),
	RC_UC(WRITE_LAST_IMMEDIATE, WRITE | VB_IB_LAST | VB_IB_IMMEDIATE),
	RC_UC(WRITE_ONLY, WRITE | ONLY | VB_IB_RETH),
	RC_UC(WRITE_ONLY_IMMEDIATE, WRITE | ONLY | VB_IB_RETH | VB_IB_IMMEDIATE),
	RC(READ_REQUEST, VB_IB_READ | ONLY | VB_IB_RETH),
	RC(READ_RESPONSE_FIRST, READ_RESPONSE | VB_IB_FIRST | VB_IB_AETH),
	RC(READ_RESPONSE_MIDDLE, READ_RESPONSE),
	RC(READ_RESPONSE_LAST, READ_RESPONSE | VB_IB_LAST | VB_IB_AETH),
	RC(READ_RESPONSE_ONLY, READ_RESPONSE | ONLY | VB_IB_AETH),
	RC(ACKNOWLEDGE, ACKNOWLEDGE),
	RC(ATOMIC_ACKNOWLEDGE, ACKNOWLEDGE | VB_IB_ATOMIC | VB_IB_ATOMIC_ACK_ETH),
	RC(COMPARE_SWAP, VB_IB_ATOMIC | ONLY | VB_IB_ATOMIC_ETH),
	RC(FETCH_ADD, VB_IB_ATOMIC | ONLY | VB_IB_ATOMIC_ETH),
	RC(SEND_LAST_INVALIDATE, SEND | VB_IB_LAST | VB_IB_IETH),
	RC(SEND_ONLY_INVALIDATE, SEND | ONLY | VB_IB_IETH),
	RC(FLUSH, VB_IB_PLACES | ONLY | VB_IB_FETH | VB_IB_RETH),
	RC(ATOMIC_WRITE, VB_IB_PLACES | ONLY | VB_IB_RETH | VB_IB_PAYLOAD),
};

unsigned int vb_ib_traits(uint8_t opcode)
{
	return opcodes[opcode].traits;
}

static uint32_t padding(uint32_t size)
{
	return -size % WORD;
}

size_t vb_ib_size(uint8_t opcode, uint32_t payload_size)
{
	return (size_t)opcodes[opcode].headers_size + payload_size + padding(payload_size) +
	       VB_ICRC_SIZE;
}

uint8_t *vb_ib_build(uint8_t *bytes, const struct vb_ib_packet *packet)
{
	unsigned int traits = opcodes[packet->opcode].traits, pad = padding(packet->size);
	uint8_t *at = bytes + VB_BTH_SIZE;

	bytes[0] = packet->opcode;
	bytes[1] = (uint8_t)((packet->solicited ? SOLICITED : 0) | MIGRATED | pad << PAD_SHIFT);
	vb_put_be16(bytes + 2, packet->pkey);
	vb_put_be32(bytes + 4, packet->qpn & VB_PSN_MASK);
	vb_put_be32(bytes + 8,
		    (packet->ack_request ? ACK_REQUEST : 0) | (packet->psn & VB_PSN_MASK));
	if (traits & VB_IB_XRCETH) {
		vb_put_be32(at, packet->srq_number & VB_PSN_MASK);
		at += WORD;
	}
	if (traits & VB_IB_FETH) {
		vb_put_be32(at, (uint32_t)packet->level << LEVEL_SHIFT | packet->placement);
		at += WORD;
	}
	if (traits & VB_IB_DETH) {
		vb_put_be32(at, packet->qkey);
		vb_put_be32(at + 4, packet->source_qpn);
		at += VB_DETH_SIZE;
	}
	if (traits & (VB_IB_RETH | VB_IB_ATOMIC_ETH)) {
		vb_put_be64(at, packet->address);
		vb_put_be32(at + 8, packet->key);
	}
	if (traits & VB_IB_RETH) {
		vb_put_be32(at + 12, packet->length);
		at += RETH_SIZE;
	}
	if (traits & VB_IB_ATOMIC_ETH) {
		vb_put_be64(at + 12, packet->swap_add);
		vb_put_be64(at + 20, packet->compare);
	}
	if (traits & VB_IB_AETH)
		vb_put_be32(at, (uint32_t)packet->syndrome << 24 | (packet->msn & VB_PSN_MASK));
	if (traits & VB_IB_ATOMIC_ACK_ETH)
		vb_put_be64(at + WORD, packet->original);
	if (traits & VB_IB_IMMEDIATE)
		memcpy(at, &packet->immediate, WORD);
	if (traits & VB_IB_IETH)
		vb_put_be32(at, packet->invalidated_key);

	uint8_t *payload = bytes + opcodes[packet->opcode].headers_size;

	if (pad)
		memset(payload + packet->size + pad - WORD, 0, WORD);
	return payload;
}

static void parse_extensions(const uint8_t *at, struct vb_ib_packet *packet)
{
	unsigned int traits = packet->traits;

	if (traits & VB_IB_XRCETH) {
		packet->srq_number = vb_get_be24(at + 1);
		at += WORD;
	}
	if (traits & VB_IB_FETH) {
		packet->level = at[3] >> LEVEL_SHIFT & LEVEL_MASK;
		packet->placement = at[3] & PLACEMENT_MASK;
		at += WORD;
	}
	if (traits & VB_IB_DETH) {
		packet->qkey = vb_get_be32(at);
		packet->source_qpn = vb_get_be24(at + 5);
		at += VB_DETH_SIZE;
	}
	if (traits & (VB_IB_RETH | VB_IB_ATOMIC_ETH)) {
		packet->address = vb_get_be64(at);
		packet->key = vb_get_be32(at + 8);
	}
	if (traits & VB_IB_RETH) {
		packet->length = vb_get_be32(at + 12);
		at += RETH_SIZE;
	}
	if (traits & VB_IB_ATOMIC_ETH) {
		packet->swap_add = vb_get_be64(at + 12);
		packet->compare = vb_get_be64(at + 20);
	}
	if (traits & VB_IB_AETH) {
		packet->syndrome = at[0];
		packet->msn = vb_get_be24(at + 1);
	}
	if (traits & VB_IB_ATOMIC_ACK_ETH)
		packet->original = vb_get_be64(at + WORD);
	if (traits & VB_IB_IMMEDIATE)
		memcpy(&packet->immediate, at, WORD);
	if (traits & VB_IB_IETH)
		packet->invalidated_key = vb_get_be32(at);
}

bool vb_ib_parse(const uint8_t *bytes, size_t size, struct vb_ib_packet *packet)
{
	if (size < VB_BTH_SIZE + VB_ICRC_SIZE || size % WORD || (bytes[1] & VERSION_MASK))
		return false;
	packet->opcode = bytes[0];
	packet->traits = opcodes[packet->opcode].traits;
	packet->solicited = bytes[1] & SOLICITED;
	packet->pkey = vb_get_be16(bytes + 2);
	packet->qpn = vb_get_be24(bytes + VB_BTH_QPN_AT);
	packet->ack_request = vb_get_be32(bytes + 8) & ACK_REQUEST;
	packet->psn = vb_get_be24(bytes + VB_BTH_PSN_AT);
	packet->size = 0;
	if (!packet->traits)
		return true;

	size_t headers = opcodes[packet->opcode].headers_size;
	size_t frame = headers + (bytes[1] >> PAD_SHIFT) % WORD + VB_ICRC_SIZE;

	if (size < frame || (size > frame && !(packet->traits & VB_IB_PAYLOAD)))
		return false;
	packet->payload = bytes + headers;
	packet->size = (uint32_t)(size - frame);
	parse_extensions(bytes + VB_BTH_SIZE, packet);
	return true;
}
