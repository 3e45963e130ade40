/*
 * Who hears multicast. A process that sends or joins first enrols: it claims a name, then links to
 * all others that have. Of any two, the later finds the earlier. Each shows the multicast LIDs that
 * it listens to in its status, so joining and leaving take no message.
 */
#include <errno.h>
#include <stdio.h>

#include "core/multicast.h"
#include "drivers/shm/qp.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/thread.h"

#define GREETING_NAP (100 * VB_MICROSECOND)
/* A process that takes longer is stopped, and misses only what it sends as it resumes. */
#define LONGEST_GREETING (200 * VB_MILLISECOND)

static struct shm_name enrolment_name(uint32_t node)
{
	struct shm_name name;

	(void)snprintf(name.text, sizeof(name.text), "multicast-%u", node);
	return name;
}

static void link_to_the_enrolled(void)
{
	for (uint32_t node = 1; node <= SHM_LAST_NODE; node++) {
		int socket = vb_fabric_call(enrolment_name(node).text);
		struct shm_link *link;

		vb_fd_close(socket);
		if (socket >= 0)
			shm_link_get(node, &link);
	}
}

int shm_multicast_enrol(void)
{
	if (vb_likely(shm_node->enrolled))
		return 0;
	/* Posting can come here. */
	VB_UNCANCELLABLE;
	int error =
		vb_fabric_claim(&shm_node->enrolment, enrolment_name(shm_node->number).text, NULL);

	shm_node->enrolled = !error;
	if (!error)
		link_to_the_enrolled();
	return error;
}

static bool all_have_answered(void)
{
	vb_list_each(link, &shm_node->links, struct shm_link, node)
		if (!link->peer)
			return false;
	return true;
}

/* A sender leaves us out until it has answered our call. */
int shm_groups_prepare(struct vb_device *device)
{
	int error = shm_multicast_enrol();
	uint64_t deadline = vb_now() + LONGEST_GREETING;

	while (!error && !shm_node->greeted && !all_have_answered() && vb_now() < deadline) {
		vb_unlock();
		vb_thread_nap(GREETING_NAP);
		vb_lock();
	}
	shm_node->greeted = !error;
	return error;
}

static void count_listener(uint16_t lid, int change)
{
	/* Whatever tells a sender that we have joined orders this store too. */
	atomic_fetch_add_explicit(&shm_node->status->groups[lid - VB_FIRST_MULTICAST_LID],
				  (uint16_t)change, memory_order_relaxed);
}

int shm_group_join(struct vb_device *device, struct vb_group *group)
{
	count_listener(group->lid, 1);
	return 0;
}

void shm_group_leave(struct vb_device *device, struct vb_group *group)
{
	count_listener(group->lid, -1);
}

bool shm_link_hears(const struct shm_link *link, uint16_t lid)
{
	/* Until its status comes it may, and it drops what it does not want. */
	return !link->broken &&
	       (!link->peer ||
		atomic_load_explicit(&link->peer->groups[lid - VB_FIRST_MULTICAST_LID],
				     memory_order_relaxed));
}
