#include "wire/rdmap.h"

/* The first byte is DDP's, and the second RDMAP's. Both are at version 1. */
#define TAGGED 0x80
#define LAST 0x40
#define DDP_VERSION_MASK 0x03
#define DDP_VERSION 0x01
#define RDMAP_VERSION_MASK 0xc0
#define RDMAP_VERSION 0x40
#define OPCODE_MASK 0x0f

#define STAG_AT 2
#define TAGGED_OFFSET_AT 6
#define QUEUE_AT 6
#define MSN_AT 10
#define MESSAGE_OFFSET_AT 14

#define TERMINATE_CONTROL 4
#define CULPRIT_AT 6
#define HAS_LENGTH 0x80
#define HAS_DDP_HEADER 0x40
#define HAS_RDMAP_HEADER 0x20
#define SIW_FLAGS 0x07
#define SIW_HAS_DDP_HEADER 0x02

static const struct {
	bool known;
	uint8_t queue, fixed_size;
} messages[OPCODE_MASK + 1] = {
	[VB_RDMAP_WRITE] = { true, 0, 0 },
	[VB_RDMAP_READ_REQUEST] = { true, VB_QUEUE_REQUEST, VB_READ_REQUEST_SIZE },
	[VB_RDMAP_READ_RESPONSE] = { true, 0, 0 },
	[VB_RDMAP_SEND] = { true, VB_QUEUE_SEND, 0 },
	[VB_RDMAP_SEND_INVALIDATE] = { true, VB_QUEUE_SEND, 0 },
	[VB_RDMAP_SEND_SOLICITED] = { true, VB_QUEUE_SEND, 0 },
	[VB_RDMAP_SEND_SOLICITED_INVALIDATE] = { true, VB_QUEUE_SEND, 0 },
	[VB_RDMAP_TERMINATE] = { true, VB_QUEUE_TERMINATE, 0 },
	[VB_RDMAP_ATOMIC_REQUEST] = { true, VB_QUEUE_REQUEST, VB_ATOMIC_REQUEST_SIZE },
	[VB_RDMAP_ATOMIC_RESPONSE] = { true, VB_QUEUE_ATOMIC_RESPONSE, VB_ATOMIC_RESPONSE_SIZE },
};

enum vb_ddp_queue vb_rdmap_queue(enum vb_rdmap_opcode opcode)
{
	return messages[opcode].queue;
}

uint8_t *vb_segment_put(uint8_t *ulpdu, const struct vb_segment *segment)
{
	bool tagged = vb_rdmap_is_tagged(segment->opcode);

	ulpdu[0] = (tagged ? TAGGED : 0) | (segment->last ? LAST : 0) | DDP_VERSION;
	ulpdu[1] = (uint8_t)(RDMAP_VERSION | segment->opcode);
	vb_put_be32(ulpdu + STAG_AT, segment->stag);
	if (tagged) {
		vb_put_be64(ulpdu + TAGGED_OFFSET_AT, segment->offset);
		return ulpdu + VB_TAGGED_HEADER;
	}
	vb_put_be32(ulpdu + QUEUE_AT, vb_rdmap_queue(segment->opcode));
	vb_put_be32(ulpdu + MSN_AT, segment->msn);
	vb_put_be32(ulpdu + MESSAGE_OFFSET_AT, (uint32_t)segment->offset);
	return ulpdu + VB_UNTAGGED_HEADER;
}

/* Zero if the ULPDU is too short to hold it. */
static uint32_t header_size_of(const uint8_t *ulpdu, uint32_t size)
{
	if (size < VB_TAGGED_HEADER)
		return 0;
	if (ulpdu[0] & TAGGED)
		return VB_TAGGED_HEADER;
	return size < VB_UNTAGGED_HEADER ? 0 : VB_UNTAGGED_HEADER;
}

static enum vb_term get_untagged(const uint8_t *ulpdu, struct vb_segment *segment)
{
	uint32_t fixed_size = messages[segment->opcode].fixed_size;

	segment->msn = vb_get_be32(ulpdu + MSN_AT);
	segment->offset = vb_get_be32(ulpdu + MESSAGE_OFFSET_AT);
	if (vb_get_be32(ulpdu + QUEUE_AT) != vb_rdmap_queue(segment->opcode))
		return VB_TERM_QUEUE;
	if (!fixed_size)
		return VB_TERM_NONE;
	if (segment->offset)
		return VB_TERM_OFFSET;
	if (segment->size > fixed_size)
		return VB_TERM_TOO_LONG;
	return segment->size == fixed_size && segment->last ? VB_TERM_NONE : VB_TERM_OPERATION;
}

enum vb_term vb_segment_get(const uint8_t *ulpdu, uint32_t size, struct vb_segment *segment)
{
	uint32_t header_size = header_size_of(ulpdu, size);
	bool tagged = header_size == VB_TAGGED_HEADER;

	if (!header_size)
		return VB_TERM_OPERATION;
	if ((ulpdu[0] & DDP_VERSION_MASK) != DDP_VERSION)
		return tagged ? VB_TERM_TAGGED_VERSION : VB_TERM_UNTAGGED_VERSION;
	if ((ulpdu[1] & RDMAP_VERSION_MASK) != RDMAP_VERSION)
		return VB_TERM_RDMAP_VERSION;
	*segment = (struct vb_segment){
		.opcode = ulpdu[1] & OPCODE_MASK,
		.last = ulpdu[0] & LAST,
		.stag = vb_get_be32(ulpdu + STAG_AT),
		.payload = ulpdu + header_size,
		.size = size - header_size,
	};
	if (!messages[segment->opcode].known || tagged != vb_rdmap_is_tagged(segment->opcode))
		return VB_TERM_OPCODE;
	if (!tagged)
		return get_untagged(ulpdu, segment);
	segment->offset = vb_get_be64(ulpdu + TAGGED_OFFSET_AT);
	return VB_TERM_NONE;
}

void vb_read_request_put(uint8_t *payload, const struct vb_read_request *request)
{
	vb_put_be32(payload, request->sink_stag);
	vb_put_be64(payload + 4, request->sink_offset);
	vb_put_be32(payload + 12, request->size);
	vb_put_be32(payload + 16, request->source_stag);
	vb_put_be64(payload + 20, request->source_offset);
}

struct vb_read_request vb_read_request_get(const uint8_t *payload)
{
	return (struct vb_read_request){
		.sink_stag = vb_get_be32(payload),
		.sink_offset = vb_get_be64(payload + 4),
		.size = vb_get_be32(payload + 12),
		.source_stag = vb_get_be32(payload + 16),
		.source_offset = vb_get_be64(payload + 20),
	};
}

void vb_atomic_request_put(uint8_t *payload, const struct vb_atomic_request *request)
{
	vb_put_be32(payload, request->opcode);
	vb_put_be32(payload + 4, request->id);
	vb_put_be32(payload + 8, request->stag);
	vb_put_be64(payload + 12, request->offset);
	vb_put_be64(payload + 20, request->data);
	vb_put_be64(payload + 28, request->mask);
	vb_put_be64(payload + 36, request->compare);
	vb_put_be64(payload + 44, request->compare_mask);
}

struct vb_atomic_request vb_atomic_request_get(const uint8_t *payload)
{
	return (struct vb_atomic_request){
		.opcode = vb_get_be32(payload) & OPCODE_MASK,
		.id = vb_get_be32(payload + 4),
		.stag = vb_get_be32(payload + 8),
		.offset = vb_get_be64(payload + 12),
		.data = vb_get_be64(payload + 20),
		.mask = vb_get_be64(payload + 28),
		.compare = vb_get_be64(payload + 36),
		.compare_mask = vb_get_be64(payload + 44),
	};
}

void vb_atomic_response_put(uint8_t *payload, struct vb_atomic_response response)
{
	vb_put_be32(payload, response.id);
	vb_put_be64(payload + 4, response.original);
}

struct vb_atomic_response vb_atomic_response_get(const uint8_t *payload)
{
	return (struct vb_atomic_response){ vb_get_be32(payload), vb_get_be64(payload + 4) };
}

/* RFC 5040, figure 10. */
uint32_t vb_terminate_put(uint8_t *payload, const struct vb_terminate *terminate)
{
	const uint8_t *culprit = terminate->culprit;
	bool quotes = culprit && terminate->error >= VB_TERM_STAG && terminate->error < VB_TERM_CRC;
	uint32_t quoted = quotes ? header_size_of(culprit, terminate->culprit_size) : 0;

	vb_put_be32(payload, (uint32_t)terminate->error << 16);
	if (!quoted)
		return TERMINATE_CONTROL;
	payload[2] = HAS_LENGTH | HAS_DDP_HEADER;
	if (terminate->error <= VB_TERM_PROTECTION &&
	    (culprit[1] & OPCODE_MASK) == VB_RDMAP_READ_REQUEST &&
	    terminate->culprit_size >= quoted + VB_READ_REQUEST_SIZE) {
		payload[2] |= HAS_RDMAP_HEADER;
		quoted += VB_READ_REQUEST_SIZE;
	}
	vb_put_be16(payload + TERMINATE_CONTROL, (uint16_t)terminate->culprit_size);
	memcpy(payload + CULPRIT_AT, culprit, quoted);
	return CULPRIT_AT + quoted;
}

struct vb_terminate vb_terminate_get(const uint8_t *payload, uint32_t size)
{
	struct vb_terminate terminate = { .error = VB_TERM_LOCAL };

	if (size < TERMINATE_CONTROL)
		return terminate;
	/* On little-endian hosts siw swaps layer and type, and has the flags in the low bits. */
	bool swapped = payload[2] && !(payload[2] & ~SIW_FLAGS);
	uint8_t kind = swapped ? (uint8_t)(payload[0] << 4 | payload[0] >> 4) : payload[0];

	terminate.from_siw = swapped;
	if (kind)
		terminate.error = kind << 8 | payload[1];
	if ((payload[2] & (swapped ? SIW_HAS_DDP_HEADER : HAS_DDP_HEADER)) && size > CULPRIT_AT)
		terminate.culprit_size = header_size_of(payload + CULPRIT_AT, size - CULPRIT_AT);
	if (terminate.culprit_size)
		terminate.culprit = payload + CULPRIT_AT;
	return terminate;
}

bool vb_terminate_blames(const struct vb_terminate *terminate, enum vb_ddp_queue queue,
			 uint32_t msn)
{
	return terminate->culprit_size == VB_UNTAGGED_HEADER &&
	       vb_get_be32(terminate->culprit + QUEUE_AT) == queue &&
	       (terminate->from_siw || vb_get_be32(terminate->culprit + MSN_AT) == msn);
}

const char *vb_term_text(enum vb_term error)
{
	switch (error) {
	case VB_TERM_LOCAL:
		return "a local failure";
	case VB_TERM_STAG:
	case VB_TERM_TAGGED_STAG:
		return "an invalid rkey";
	case VB_TERM_BOUNDS:
	case VB_TERM_TAGGED_BOUNDS:
		return "an access outside the rkey's range";
	case VB_TERM_RIGHTS:
		return "an access without the access right";
	case VB_TERM_STREAM:
	case VB_TERM_TAGGED_STREAM:
		return "an rkey of another protection domain";
	case VB_TERM_WRAP:
	case VB_TERM_TAGGED_WRAP:
		return "a range that wraps around";
	case VB_TERM_CANNOT_INVALIDATE:
		return "an rkey that cannot be invalidated";
	case VB_TERM_PROTECTION:
		return "memory that cannot be reached";
	case VB_TERM_RDMAP_VERSION:
	case VB_TERM_TAGGED_VERSION:
	case VB_TERM_UNTAGGED_VERSION:
		return "an unknown protocol version";
	case VB_TERM_OPCODE:
		return "an unexpected opcode";
	case VB_TERM_CATASTROPHE:
		return "an operation that cannot be done, such as an atomic that is not aligned";
	case VB_TERM_OPERATION:
		return "a malformed message";
	case VB_TERM_QUEUE:
		return "a wrong queue number";
	case VB_TERM_NO_BUFFER:
		return "a send with no receive posted, or too many reads";
	case VB_TERM_MSN:
		return "a wrong sequence number";
	case VB_TERM_OFFSET:
		return "a wrong message offset";
	case VB_TERM_TOO_LONG:
		return "a message too long for its buffer";
	case VB_TERM_CRC:
		return "a wrong CRC";
	case VB_TERM_IRD:
		return "a read depth above the limit";
	case VB_TERM_RTR:
		return "no common ready-to-receive message";
	default:
		return "an unknown error";
	}
}
