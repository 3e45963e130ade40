/* Time, in nanoseconds that never go back. */
#pragma once

#include <stdint.h>
#include <time.h>

#define VB_MICROSECOND UINT64_C(1000)
#define VB_MILLISECOND (1000 * VB_MICROSECOND)
#define VB_SECOND (1000 * VB_MILLISECOND)
#define VB_NEVER UINT64_MAX

static inline uint64_t vb_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * VB_SECOND + (uint64_t)now.tv_nsec;
}

/* What the wall clock showed at `time`, in nanoseconds since 1970. */
static inline uint64_t vb_wall_time(uint64_t time)
{
	struct timespec wall;

	clock_gettime(CLOCK_REALTIME, &wall);
	return (uint64_t)wall.tv_sec * VB_SECOND + (uint64_t)wall.tv_nsec - (vb_now() - time);
}

static inline struct timespec vb_timespec(uint64_t duration)
{
	return (struct timespec){ (time_t)(duration / VB_SECOND), (long)(duration % VB_SECOND) };
}
