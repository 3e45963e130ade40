/*
 * Where drivers show their packets while a capture is being made.
 *
 * Both ends of a connection may write to one file, and each packet should be there once, before
 * its answer. So a sender shows a packet before it goes, and a receiver shows only those whose
 * sender has not announced itself.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/compiler.h"

#define VB_TAP_LONGEST 65600

enum vb_medium {
	VB_MEDIUM_IP,
	VB_MEDIUM_INFINIBAND, /* from the local route header on */
};

/* None of these is a cancellation point. */
struct vb_tap {
	/* Returns room for one packet, which the caller fills before its next call. */
	uint8_t *(*add)(enum vb_medium medium, size_t size);
	/* Writes out what was added. */
	void (*flush)(void);
	/* A sender's name is any bytes that both ends know. */
	void (*announce)(const void *name, size_t size);
	bool (*is_announced)(const void *name, size_t size);
};

/* NULL unless there is a capture. Set before the first device is listed. */
extern const struct vb_tap *vb_tap __attribute__((visibility("hidden")));

VB_INLINE bool vb_tapped(void)
{
	return vb_unlikely(vb_tap);
}
