/*
 * XRC between processes. A sender goes straight to the process that has the SRQ. If the target's
 * home is another process, this one keeps a replica of it, under the same number. The home tells
 * its replicas of every change, and they tell it of theirs.
 */
#pragma once

#include "drivers/shm/qp.h"

int shm_replica_add(struct shm_qp *qp);
/* For a target that is being destroyed, at home or not. */
void shm_target_remove(struct shm_qp *qp);
void shm_target_moved(struct shm_qp *qp);
void shm_target_handles_changed(struct vb_qp *core);
void shm_target_seek(uint32_t number);

/* Answers a sync for a target of which we have no replica yet. */
struct shm_verdict shm_target_unknown(const struct shm_frame *sync);
void shm_news_of_target_arrives(struct shm_link *link, const struct shm_arrival *arrival);
void shm_targets_lose(uint32_t node);
