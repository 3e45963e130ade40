#pragma once

#include <stdint.h>
#include <sys/random.h>

#include "os/clock.h"

static inline uint64_t vb_random(void)
{
	uint64_t value = vb_now();

	/* Up to 256 bytes never come short and are never interrupted. */
	(void)!getrandom(&value, sizeof(value), 0);
	return value;
}
