#include "wire/mpa.h"

#include <errno.h>

#include "util/number.h"
#include "wire/crc.h"

#define KEY_SIZE 16
#define FLAGS_AT 16
#define REVISION_AT 17
#define LENGTH_AT 18
#define ENHANCED_SIZE 4
#define SHORTEST_LIMIT 128

#define MARKERS 0x80
#define CRC 0x40
#define REJECT 0x20
#define ENHANCED 0x10

/* The flags above the IRD and the ORD, with the two read as one word. */
#define PEER_TO_PEER 0x80000000U
#define RTR_SEND 0x40000000U
#define RTR_WRITE 0x8000U
#define RTR_READ 0x4000U

static const char *const keys[] = {
	[VB_MPA_REQUEST] = "MPA ID Req Frame",
	[VB_MPA_REPLY] = "MPA ID Rep Frame",
};

static void put_enhanced(uint8_t *at, const struct vb_mpa_start *start)
{
	uint32_t word = (uint32_t)start->ird << 16 | start->ord;

	if (start->peer_to_peer)
		word |= PEER_TO_PEER | (start->rtr & VB_MPA_RTR_SEND ? RTR_SEND : 0) |
			(start->rtr & VB_MPA_RTR_WRITE ? RTR_WRITE : 0) |
			(start->rtr & VB_MPA_RTR_READ ? RTR_READ : 0);
	vb_put_be32(at, word);
}

static void get_enhanced(const uint8_t *at, struct vb_mpa_start *start)
{
	uint32_t word = vb_get_be32(at);

	start->ird = word >> 16 & VB_MPA_ANY_DEPTH;
	start->ord = word & VB_MPA_ANY_DEPTH;
	start->peer_to_peer = word & PEER_TO_PEER;
	if (start->peer_to_peer)
		start->rtr = (word & RTR_SEND ? VB_MPA_RTR_SEND : 0) |
			     (word & RTR_WRITE ? VB_MPA_RTR_WRITE : 0) |
			     (word & RTR_READ ? VB_MPA_RTR_READ : 0);
}

size_t vb_mpa_start_put(uint8_t frame[VB_MPA_START_MAX], const struct vb_mpa_start *start)
{
	size_t lead = start->enhanced ? ENHANCED_SIZE : 0;

	memcpy(frame, keys[start->kind], KEY_SIZE);
	frame[FLAGS_AT] = (start->markers ? MARKERS : 0) | (start->crc ? CRC : 0) |
			  (start->reject ? REJECT : 0) | (start->enhanced ? ENHANCED : 0);
	frame[REVISION_AT] = start->revision;
	vb_put_be16(frame + LENGTH_AT, (uint16_t)(lead + start->private_size));
	if (start->enhanced)
		put_enhanced(frame + VB_MPA_START_HEADER, start);
	if (start->private_size)
		memcpy(frame + VB_MPA_START_HEADER + lead, start->private_data,
		       start->private_size);
	return VB_MPA_START_HEADER + lead + start->private_size;
}

int vb_mpa_start_get(const uint8_t *frame, size_t size, enum vb_mpa_kind kind,
		     struct vb_mpa_start *start)
{
	if (memcmp(frame, keys[kind], MIN(size, KEY_SIZE)) != 0)
		return -EPROTO;
	if (size < VB_MPA_START_HEADER)
		return (int)(VB_MPA_START_HEADER - size);
	size_t length = vb_get_be16(frame + LENGTH_AT);
	/* In revision 1 the flag is reserved, and so ignored. */
	bool enhanced = frame[REVISION_AT] >= 2 && (frame[FLAGS_AT] & ENHANCED);
	size_t lead = enhanced ? ENHANCED_SIZE : 0;

	if (length > VB_MPA_PRIVATE_MAX || length < lead)
		return -EPROTO;
	if (size < VB_MPA_START_HEADER + length)
		return (int)(VB_MPA_START_HEADER + length - size);
	*start = (struct vb_mpa_start){
		.kind = kind,
		.revision = frame[REVISION_AT],
		.markers = frame[FLAGS_AT] & MARKERS,
		.crc = frame[FLAGS_AT] & CRC,
		.reject = frame[FLAGS_AT] & REJECT,
		.enhanced = enhanced,
		.ird = VB_MPA_ANY_DEPTH,
		.ord = VB_MPA_ANY_DEPTH,
		.private_data = frame + VB_MPA_START_HEADER + lead,
		.private_size = (uint16_t)(length - lead),
	};
	if (enhanced)
		get_enhanced(frame + VB_MPA_START_HEADER, start);
	return 0;
}

uint32_t vb_mpa_longest_ulpdu(uint32_t segment_size)
{
	uint32_t overhead = VB_FPDU_PREFIX + VB_FPDU_CRC + segment_size % 4;

	return MIN(MAX(segment_size, SHORTEST_LIMIT + overhead) - overhead, VB_ULPDU_MAX);
}

uint32_t vb_fpdu_seal(uint8_t *fpdu, uint32_t ulpdu_size, bool with_crc)
{
	uint32_t covered = vb_fpdu_size(ulpdu_size) - VB_FPDU_CRC;

	vb_put_be16(fpdu, (uint16_t)ulpdu_size);
	/* Enough zeros for any padding; the CRC field takes back the rest. */
	vb_put_le32(fpdu + VB_FPDU_PREFIX + ulpdu_size, 0);
	vb_put_le32(fpdu + covered, with_crc ? vb_crc32c(0, fpdu, covered) : 0);
	return covered + VB_FPDU_CRC;
}

bool vb_fpdu_crc_holds(const uint8_t *fpdu)
{
	uint32_t covered = vb_fpdu_size(vb_fpdu_ulpdu_size(fpdu)) - VB_FPDU_CRC;

	return vb_get_le32(fpdu + covered) == vb_crc32c(0, fpdu, covered);
}
