/* Writes to a peer that is asleep, or spinning on its memory rather than polling. */
#pragma once

#include "drivers/shm/qp.h"

/* More writes at once than this are a stream, which the peer's engine takes faster. */
#define SHM_FEW_WRITES 4

VB_INLINE bool shm_is_lone_write(const struct shm_qp *qp)
{
	const struct vb_qp *core = &qp->core;

	return !qp->link->streaming && core->sq.posted - core->sq.done <= SHM_FEW_WRITES &&
	       core->sent != core->sq.posted &&
	       vb_send_at(core, core->sq.posted - 1)->opcode == IBV_WR_RDMA_WRITE &&
	       vb_qp_is_reliable(core) && qp->link->peer && qp->link->in != qp->link->out;
}

VB_OUT_OF_LINE void shm_transmit_lone_writes(struct shm_qp *qp);
void shm_grant_arrives(struct shm_link *link, const struct shm_frame *frame);

/* The target's side. The key has just passed every check, for this queue pair. */
VB_COLD void shm_direct_grant(struct shm_qp *qp, uint32_t key);
/* Ends all grants to this peer. No write lands after it returns. */
void shm_direct_revoke(struct shm_link *link);
