/* From a negative errno to the three ways in which the manual pages report failure. */
#pragma once

#include <errno.h>
#include <stddef.h>

static inline int vb_as_errno(int result)
{
	return result < 0 ? (errno = -result) : 0;
}

static inline int vb_as_minus_one(int result)
{
	return vb_as_errno(result) ? -1 : result;
}

static inline void *vb_as_null(int result, void *object)
{
	return vb_as_errno(result) ? NULL : object;
}
