/* Calls from an exported function into the library, which gives negative errno values. */
#pragma once

#include "core/hooks.h"
#include "core/lock.h"
#include "util/result.h"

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
