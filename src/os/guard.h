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
/* Whether the guard holds this signal, so that the program's action must be set through it. */
VB_API bool vb_guard_holds(int number);
VB_API void vb_guard_set_action(int number, const struct sigaction *action, struct sigaction *old);

bool vb_guarded_copy(void *to, const void *from, size_t size);
/* A copy whose end lands last, as one store if it is an aligned word. */
bool vb_guarded_copy_in_order(void *to, const void *from, size_t size);
bool vb_guarded_fetch_add(uint64_t *word, uint64_t add, uint64_t *old);
bool vb_guarded_compare_swap(uint64_t *word, uint64_t compare, uint64_t swap, uint64_t *old);
/* Whether the range is mapped and allows the access. It changes no byte. */
bool vb_guarded_probe(void *start, size_t size, bool write);
