/* One line on standard error. These need no lock. */
#pragma once

#include "config/config.h"
#include "util/compiler.h"

void vb_log_set_verbosity(enum vb_verbosity verbosity);
VB_API VB_COLD VB_PRINTF(2) void vb_log(enum vb_verbosity level, const char *format, ...);

#define vb_log_error(...) vb_log(VB_ERRORS, __VA_ARGS__)
#define vb_log_debug(...) vb_log(VB_DEBUG, __VA_ARGS__)

VB_API VB_COLD VB_PRINTF(2) void vb_log_refusal(int error, const char *format, ...);

/* Explains at debug level why a call is refused, and gives the negative errno to return. */
#define vb_refuse(error, ...) (vb_log_refusal(error, __VA_ARGS__), -(error))
