/* The connection manager's messages, which travel on links as SHM_CM frames. */
#pragma once

#include "drivers/shm/link.h"

/* Both run with cancellation off. The bytes lie in shared memory. */
void shm_cm_receive(struct shm_link *link, const struct shm_arrival *arrival);
/* The link is about to be freed, and sends nothing more. */
void shm_cm_link_lost(struct shm_link *link);
