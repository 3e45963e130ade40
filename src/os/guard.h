/*
 * Access to memory that the program may have unmapped. A card pins registered pages; we cannot,
 * so a fault inside these calls makes them return false. All other faults go to the program.
 */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/compiler.h"

void vb_guard_install(void);
/* For a forked child. */
void vb_guard_inherit(void);
/* Whether the guard holds this signal, so that the program's action must be set through it. */
VB_API bool vb_guard_holds(int number);
VB_API void vb_guard_set_action(int number, const struct sigaction *action, struct sigaction *old);

bool vb_guarded_copy_any(void *to, const void *from, size_t size);
bool vb_guarded_copy_any_in_order(void *to, const void *from, size_t size);
bool vb_guarded_fetch_add(uint64_t *word, uint64_t add, uint64_t *old);
bool vb_guarded_compare_swap(uint64_t *word, uint64_t compare, uint64_t swap, uint64_t *old);
/* Whether every page of the range can be read. It calls no kernel. */
bool vb_guarded_readable(const void *start, size_t size);
/* Whether the range is mapped and allows the access. It changes no byte. */
bool vb_guarded_probe(void *start, size_t size, bool write);

/* Where a fault between `start` and `end` resumes. Each is a distance from its own field. */
struct vb_fixup {
	int32_t start, end, resume;
};

/* Stores one word, after all earlier stores. For small messages, this costs no call. */
VB_INLINE bool vb_guarded_move_word(void *to, const void *from)
{
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
	__asm__ goto("1:	mov (%1), %%rax\n"
		     "	mov %%rax, (%0)\n"
		     "2:	.pushsection vb_fixups, \"aR\"\n"
		     "	.balign 4\n"
		     "	.long 1b - ., 2b - ., %l[fault] - .\n"
		     "	.popsection"
		     :
		     : "r"(to), "r"(from)
		     : "rax", "memory"
		     : fault);
	return true;
fault:
	return false;
#else
	return vb_guarded_copy_any_in_order(to, from, sizeof(uint64_t));
#endif
}

VB_INLINE bool vb_guarded_copy(void *to, const void *from, size_t size)
{
	if (size - 8 > 16)
		return vb_guarded_copy_any(to, from, size);
	return vb_guarded_move_word(to, from) &&
	       (size <= 16 || vb_guarded_move_word((char *)to + 8, (const char *)from + 8)) &&
	       (size == 8 ||
		vb_guarded_move_word((char *)to + size - 8, (const char *)from + size - 8));
}

/* A copy whose end lands last, as one store if it is an aligned word. */
VB_INLINE bool vb_guarded_copy_in_order(void *to, const void *from, size_t size)
{
	return size == 8 && (uintptr_t)to % 8 == 0 ? vb_guarded_move_word(to, from)
						   : vb_guarded_copy_any_in_order(to, from, size);
}
