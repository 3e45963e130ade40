/* The entries in ConnectX-3's rings, as <infiniband/mlx4dv.h> lays them out. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#include "wire/bytes.h"

#define VB_CX_SEGMENT 16
/* The device fetches a send ring in pieces of this size, and up to this far ahead. */
#define VB_CX_PIECE 64
#define VB_CX_REACH 2048
#define VB_CX_LARGEST_SLOT 512
#define VB_CX_MOST_SEGMENTS (VB_CX_LARGEST_SLOT / VB_CX_SEGMENT - 1)
#define VB_CX_COMPLETION_SIZE 32

/* In a send entry's first word. */
#define VB_CX_OWNER 0x80000000U
/* As the first word of any other piece, it says that the piece is not yet written. */
#define VB_CX_STAMP 0xffffffffU
/* The byte that holds an entry's size, in segments. */
#define VB_CX_SIZE_AT 7

/* The send ring that the card gives a queue pair. */
struct vb_cx_send_layout {
	uint32_t slots, stride;
	uint32_t headroom; /* slots that must stay free */
	uint32_t max_sge, max_inline;
};

/* The stride may be above VB_CX_LARGEST_SLOT. */
struct vb_cx_send_layout vb_cx_send_layout(enum ibv_qp_type type, const struct ibv_qp_cap *asked);

/* The owner bit of the entry with this index, in any ring of `slots`, is its lap's parity. */
static inline bool vb_cx_lap(uint32_t index, uint32_t slots)
{
	return index & slots;
}

/* The bytes that a send entry claims to have. */
static inline uint32_t vb_cx_send_size(const uint8_t *entry)
{
	return (entry[VB_CX_SIZE_AT] & 0x3fU) * VB_CX_SEGMENT;
}

/* Some drivers put the lap into a stamp's top bit. */
static inline bool vb_cx_is_stamped(const uint8_t *piece)
{
	return (vb_get_be32(piece) | VB_CX_OWNER) == VB_CX_STAMP;
}

/* The first piece after the control segment's that is stamped, or zero. */
unsigned int vb_cx_stamped_piece(const uint8_t *entry, uint32_t size);

struct vb_cx_send {
	enum ibv_wr_opcode opcode; /* IBV_WR_DRIVER1 for a no-op */
	unsigned int flags;	   /* ibv_send_flags, but never IBV_SEND_INLINE */
	union {
		__be32 immediate;
		uint32_t key_to_invalidate;
	};
	uint32_t key; /* the rkey, a datagram's Q_Key, or a window's new key */
	uint32_t srq_number, remote_qpn;
	uint64_t remote_address; /* or where a window starts */
	uint64_t compare_add, swap;
	struct ibv_ah_attr address;
	struct {
		uint64_t length;
		uint32_t region_key;
		unsigned int access;
	} bind;

	uint64_t length;
	unsigned int count; /* of segments that are not empty */
	uint32_t inlined;   /* a bit for each of them whose `addr` is an offset into the entry */
	struct ibv_sge sge[VB_CX_MOST_SEGMENTS];
};

/* What the meaning of an entry depends on. */
struct vb_cx_queue {
	enum ibv_qp_type type;
	uint32_t stride; /* at most VB_CX_LARGEST_SLOT */
	bool ethernet;
};

/*
 * Returns NULL, or why the entry is malformed. It reads the control segment, and no more than the
 * entry's size or the stride. Only the members that the opcode and the type use are set.
 */
const char *vb_cx_parse_send(const uint8_t *entry, const struct vb_cx_queue *queue,
			     struct vb_cx_send *send);

/* Reads a receive's scatter list, up to its end mark or `most`. Returns its length in bytes. */
uint64_t vb_cx_parse_scatter(const uint8_t *list, uint32_t most, struct ibv_sge *sge);
/* The reverse, for a list that has `length` bytes. All `most` segments are written. */
void vb_cx_build_scatter(uint8_t *list, uint32_t most, const struct ibv_sge *sge, uint64_t length);

struct vb_cx_completion {
	const struct ibv_wc *wc;
	enum ibv_wr_opcode sent; /* unless it is a receive's */
	uint16_t index;		 /* of the work queue's entry */
	bool owner, ethernet;
};

void vb_cx_build_completion(uint8_t *entry, const struct vb_cx_completion *completion);
