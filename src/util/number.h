/* Sizes and wrapping counters. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/param.h> /* MIN, MAX, roundup */

static inline uint32_t vb_round_to_power_of_two(uint32_t value)
{
	return value <= 1 ? 1 : 1U << (32 - __builtin_clz(value - 1));
}

/* Orders two counters that wrap and are less than half their range apart. */
static inline bool vb_before(uint32_t a, uint32_t b)
{
	return (int32_t)(a - b) < 0;
}

static inline bool vb_range_holds(uint64_t start, uint64_t size, uint64_t address, uint64_t length)
{
	/* An address below the start wraps to a distance above any size. */
	return address - start <= size && length <= size - (address - start);
}
