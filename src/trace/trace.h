/* The observers behind --capture and --trace. */
#pragma once

#include "config/config.h"

int vb_capture_start(const struct vb_config *config);
int vb_trace_start(const struct vb_config *config);
