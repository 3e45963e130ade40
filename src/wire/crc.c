#include "wire/crc.h"

static struct vb_crc_routines isal;

void vb_crc_use(struct vb_crc_routines routines)
{
	isal = routines;
}

/* This routine, unlike the other, leaves the inversions to its caller. */
uint32_t vb_crc32c(uint32_t crc, const void *data, size_t size)
{
	return ~isal.iscsi((unsigned char *)(uintptr_t)data, (int)size, ~crc);
}

uint32_t vb_crc32(uint32_t crc, const void *data, size_t size)
{
	return isal.gzip(crc, data, size);
}
