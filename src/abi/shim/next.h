/* Finding the function that one of the shim's hides. */
#pragma once

#include <dlfcn.h>
#include <stdatomic.h>

#include "util/compiler.h"

/*
 * Defines next_NAME(). It looks at load, because dlsym is not safe in a signal handler, or at the
 * first call, which another library's constructor may make earlier.
 */
#define VB_DEFINE_NEXT(name)                                                                       \
	VB_UNCHECKED static __typeof__(name) *next_##name(void)                                    \
	{                                                                                          \
		static void *_Atomic found;                                                        \
		void *next = atomic_load_explicit(&found, memory_order_relaxed);                   \
                                                                                                   \
		if (vb_unlikely(!next)) {                                                          \
			next = dlsym(RTLD_NEXT, #name);                                            \
			atomic_store_explicit(&found, next, memory_order_relaxed);                 \
		}                                                                                  \
		return (__typeof__(name) *)next;                                                   \
	}                                                                                          \
	VB_UNCHECKED __attribute__((constructor)) static void find_##name(void)                    \
	{                                                                                          \
		next_##name();                                                                     \
	}                                                                                          \
	struct vb_swallow_semicolon

/* On a 64-bit system, a call's large-file twin is the same function. */
#define VB_ALSO_NAMED(twin, name) __asm__(".globl " #twin "\n.set " #twin ", " #name)
_Static_assert(sizeof(long) == 8, "the large-file calls would need wrappers of their own");
