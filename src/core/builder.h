/* The ibv_wr_* calls, which build requests in place in the send queue. */
#pragma once

#include <infiniband/verbs.h>

#include "core/lock.h"

struct vb_qp;

/* Whoever has the turn owns the rest, and the slots from `first` to `end`, without the lock. */
struct vb_builder {
	struct vb_turn turn;
	struct vb_send *send; /* the latest; NULL if it was refused */
	uint32_t first, next, end;
	uint32_t opcodes;
	int error;
};

/* The opcodes must be ones that the queue pair takes. */
void vb_builder_init(struct vb_qp *qp, uint32_t opcodes);
/* In a forked child: nothing that it builds is posted. */
void vb_builder_disown(struct vb_qp *qp);
