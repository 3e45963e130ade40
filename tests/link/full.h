/* How table.c steers the driver of full.c, and what it learns from it. */
#pragma once

#include <stdatomic.h>

struct controls {
	atomic_uint damage_one_in, damaged;
	atomic_uint largest_frame, window;
	atomic_int open_result, receive_error;
	atomic_uint opens, closes, forgets, receives;
};
