/* The example's operations, for drivers that are variations on it. */
#pragma once

#include <verbena/link.h>

#define verbena_link example_link
#include "../../examples/fifo_link.c" // NOLINT(bugprone-suspicious-include)
#undef verbena_link
