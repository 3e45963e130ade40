/* The three ways in which an exported function says that it is not supported. */
#pragma once

#include <errno.h>
#include <stddef.h>

static inline int vb_unsupported_errno(void)
{
	return errno = EOPNOTSUPP;
}

static inline int vb_unsupported_minus_one(void)
{
	errno = EOPNOTSUPP;
	return -1;
}

static inline void *vb_unsupported_null(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}
