/* Findings, on their way out of the process. */
#pragma once

#include <stdbool.h>

#include "check/rules.h"
#include "check/stack.h"
#include "util/compiler.h"

#define VB_MOST_PLACES 8

struct vb_finding {
	enum vb_rule rule;
	enum vb_level level;
	unsigned int flags;
	bool first_place_folds; /* the others may differ between repeats */
	unsigned int place_count;
	struct vb_place {
		char label[80];
		const struct vb_stack *stack;
	} places[VB_MOST_PLACES];
};

void vb_findings_prepare(void);
/* Says what happened at a stack. Does nothing with NULL, or once the finding is full. */
VB_PRINTF(3)
void vb_finding_place(struct vb_finding *finding, const struct vb_stack *stack, const char *format,
		      ...);
/* Findings with the same rule, level and stacks are repeats. Returns the key that they share. */
VB_PRINTF(2) uint64_t vb_finding_report(const struct vb_finding *finding, const char *format, ...);
/* Takes back one report of a provisional finding. */
void vb_finding_retract(uint64_t key);
void vb_findings_exit(void);
void vb_findings_forget(void);
