/* How a capture and a trace begin. Both the command and the library may start one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* No signal and no full disk cuts a write short within this much. */
#define VB_FILE_PAGE 4096

/* pcapng has these blocks. Readers skip a filler, whose type is one of those for local use. */
#define VB_BLOCK_PACKET 6U
#define VB_BLOCK_FILLER 0x80007662U
/* All that is added to a capture is a multiple of this. */
#define VB_CAPTURE_GRAIN 16U

/* A trace is a JSON array, and each page that is added ends with this until the next comes. */
#define VB_TRACE_END "]\n"

struct vb_format {
	const char *name;
	/* Returns the size. */
	size_t (*make_header)(void *page);
};

extern const struct vb_format vb_capture_format, vb_trace_format;

/* Says why vb_shared_open, vb_shared_join or a write gave this negative errno. */
const char *vb_format_trouble(int error);
