/* Writes events in the JSON array form of the Trace Event Format. */
#pragma once

#include <stdint.h>

#include "util/compiler.h"

struct vb_json_string {
	char text[600];
};

void vb_timeline_start(const char *path);
/* Escapes any bytes for use between quotes. */
struct vb_json_string vb_timeline_escape(const char *text);

/*
 * `phase` is 'b', 'n' or 'e' for the start, a step or the end of the span `id`, or 'i' for a moment
 * in the process. The name needs no escaping. The format gives the members of the arguments.
 */
VB_PRINTF(4)
void vb_timeline_add(char phase, uint64_t id, const char *name, const char *format, ...);
