/* The observers, in the order in which they hear of each event. */
#include "chaos/chaos.h"
#include "check/check.h"
#include "core/hooks.h"
#include "trace/trace.h"

int (*const vb_observer_starters[])(const struct vb_config *config) = {
	vb_check_start, vb_chaos_start, vb_trace_start, vb_capture_start, NULL,
};
