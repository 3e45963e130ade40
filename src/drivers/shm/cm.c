#include "drivers/shm/cm.h"

void shm_cm_receive(struct shm_link *link, const struct shm_arrival *arrival)
{
	shm_link_break(link, "it sent a connection manager's message");
}

void shm_cm_link_lost(struct shm_link *link)
{
}
