/* This process's hold on a capture or a trace. After any failure it says so once, and rests. */
#pragma once

#include <stdbool.h>

#include "trace/formats.h"

struct vb_output {
	const struct vb_format *format;
	const char *path;
	int fd;
	bool is_open, has_failed;
	int cancel_state;
};

/* Opens the file if need be. If it returns true, cancellation is off until vb_output_leave. */
bool vb_output_enter(struct vb_output *output);
/* Takes zero, or the negative errno of a write. */
void vb_output_leave(struct vb_output *output, int error);
