/* What every file asks of the compiler. */
#pragma once

#include <stddef.h>

#define VB_API __attribute__((visibility("default")))
#define VB_COLD __attribute__((cold, noinline))
#define VB_OUT_OF_LINE __attribute__((noinline))
#define VB_INLINE static inline __attribute__((always_inline))
#define VB_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
/* For code that may run before a sanitizer has started, or that passes on a null path. */
#define VB_UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

/* Processors fetch lines in adjacent pairs, so data of different writers stays this far apart. */
#define VB_APART _Alignas(128)
#define VB_CACHE_LINE 64

#define vb_likely(condition) __builtin_expect(!!(condition), 1)
#define vb_unlikely(condition) __builtin_expect(!!(condition), 0)

#define vb_container_of(pointer, type, member)                                                     \
	((type *)(void *)((char *)(pointer) - (offsetof(type, member))))
#define vb_count_of(array) (sizeof(array) / sizeof((array)[0]))

static inline void vb_prefetch_to_write(const void *line)
{
#if defined(__x86_64__)
	/* The built-in needs a processor option for this; all 64-bit ones accept it. */
	__asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
	__builtin_prefetch(line, 1);
#endif
}

static inline void vb_cpu_relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}
