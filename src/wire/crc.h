/*
 * The two checksums of RDMA over IP. Start from zero, and pass each result on to the next piece.
 * Both go on the wire low byte first. vb_isal_load must have succeeded.
 */
#pragma once

#include <isa-l/crc.h>
#include <stddef.h>
#include <stdint.h>

struct vb_crc_routines {
	typeof(crc32_iscsi) *iscsi;
	typeof(crc32_gzip_refl) *gzip;
};

void vb_crc_use(struct vb_crc_routines routines);

/* Castagnoli's polynomial, for MPA. A piece is shorter than 2 GiB. */
uint32_t vb_crc32c(uint32_t crc, const void *data, size_t size);
/* Ethernet's polynomial, for the invariant CRC of InfiniBand and RoCE. */
uint32_t vb_crc32(uint32_t crc, const void *data, size_t size);
