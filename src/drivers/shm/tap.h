/* Shows a link's frames to a capture, as the packets that InfiniBand cards would have exchanged. */
#pragma once

#include "drivers/shm/layout.h"

struct shm_arrival;
struct shm_link;

/* Returns false if there is no memory. Does nothing unless there is a capture. */
bool shm_tap_open(struct shm_link *link);
void shm_tap_close(struct shm_link *link);

/* The rest are only for a link that has a tap. This one comes before the frame is published. */
VB_COLD void shm_tap_sending(struct shm_link *link, const struct shm_frame *frame,
			     const char *bytes, uint32_t size);
/* Comes before the receipt is acted on. */
VB_COLD void shm_tap_receipted(struct shm_link *link, uint32_t end);
/* These two come before and after the frame is delivered. */
VB_COLD void shm_tap_arrives(struct shm_link *link, const struct shm_arrival *arrival);
VB_COLD void shm_tap_judged(struct shm_link *link, struct shm_verdict verdict);
