/* MPA (RFC 5044 and 6581): the frames that start an iWARP connection, and the framing after them.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "wire/bytes.h"

#define VB_MPA_START_HEADER 20
#define VB_MPA_PRIVATE_MAX 512
#define VB_MPA_START_MAX (VB_MPA_START_HEADER + VB_MPA_PRIVATE_MAX)
/* As an IRD or ORD: the programs will agree on it themselves. */
#define VB_MPA_ANY_DEPTH 0x3fff

enum vb_mpa_kind {
	VB_MPA_REQUEST,
	VB_MPA_REPLY,
};

/* The empty messages by which an initiator may say that it is ready to receive. */
enum vb_mpa_rtr {
	VB_MPA_RTR_SEND = 1 << 0,
	VB_MPA_RTR_WRITE = 1 << 1,
	VB_MPA_RTR_READ = 1 << 2,
};

struct vb_mpa_start {
	enum vb_mpa_kind kind;
	uint8_t revision;
	bool markers, crc, reject;
	bool enhanced; /* the next four are on the wire */
	bool peer_to_peer;
	unsigned int rtr;
	uint16_t ird, ord;
	const uint8_t *private_data;
	uint16_t private_size;
};

/* Returns the size. */
size_t vb_mpa_start_put(uint8_t frame[VB_MPA_START_MAX], const struct vb_mpa_start *start);
/*
 * Reads as much of a frame as has come. Returns how many more bytes are surely needed, or -EPROTO
 * as soon as it cannot be a frame of this kind. At zero `start` is filled, and points into `frame`.
 */
int vb_mpa_start_get(const uint8_t *frame, size_t size, enum vb_mpa_kind kind,
		     struct vb_mpa_start *start);

/* An FPDU is a length, a ULPDU of that length, padding, and a CRC field even if CRCs are off. */
#define VB_FPDU_PREFIX 2
#define VB_FPDU_CRC 4
#define VB_ULPDU_MAX 64768 /* to send; any length is received */
#define VB_FPDU_MAX (65540 + VB_FPDU_CRC)

static inline uint32_t vb_fpdu_size(uint32_t ulpdu_size)
{
	return ((VB_FPDU_PREFIX + ulpdu_size + 3) & ~3U) + VB_FPDU_CRC;
}

static inline uint32_t vb_fpdu_ulpdu_size(const uint8_t *fpdu)
{
	return vb_get_be16(fpdu);
}

/* The longest ULPDU whose FPDU fits a TCP segment of this size (RFC 5044, 4.5). */
uint32_t vb_mpa_longest_ulpdu(uint32_t segment_size);
/* Writes what surrounds a ULPDU that is in place, and returns the size of the whole. */
uint32_t vb_fpdu_seal(uint8_t *fpdu, uint32_t ulpdu_size, bool with_crc);
bool vb_fpdu_crc_holds(const uint8_t *fpdu);
