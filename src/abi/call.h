/* Calls from an exported function into the library, which gives negative errno values. */
#pragma once

#include <errno.h>

#include "core/hooks.h"
#include "core/lock.h"

/* Evaluates `call` under the lock. */
#define VB_LOCKED(call)                                                                            \
	({                                                                                         \
		vb_enter();                                                                        \
		int vb_result_ = (call);                                                           \
		vb_leave();                                                                        \
		vb_result_;                                                                        \
	})

/* The same for a verb, which observers hear of. */
#define VB_VERB(name, handle, call) VB_LOCKED(VB_CALL(name, handle, false, call))

/* Tells observers, before the count changes and so lets the object be freed. */
#define VB_TELL_ACKNOWLEDGED(kind, handle, count)                                                  \
	vb_events_acknowledged(                                                                    \
		&(struct vb_call){ __func__, handle, __builtin_return_address(0), true }, kind,    \
		count)

/* The three ways in which the manual pages report failure. */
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
