/*
 * Who has a port. We call its claim, and the owner answers with its node's number. The answer
 * holds for as long as the owner does not hang up, so the sockets are a cache.
 */
#include <errno.h>
#include <stdlib.h>

#include "core/process.h"
#include "drivers/shm/cm.h"
#include "os/local_socket.h"

#define CACHED 32

struct owner {
	struct vb_list node; /* the most recently used is last */
	enum rdma_port_space space;
	union vb_address address;
	struct vb_watch watch;
	uint32_t number; /* zero until it answers */
	struct waiter *first, **last;
};

struct waiter {
	struct waiter *next;
	uint32_t sender_id;
};

static struct vb_list owners = VB_LIST_INIT(owners);
static unsigned int owner_count;

void shm_owners_forget(void)
{
	vb_list_each(owner, &owners, struct owner, node)
		vb_process_abandon(owner);
	vb_list_init(&owners);
	owner_count = 0;
}

static void drop(struct owner *owner)
{
	vb_list_remove(&owner->node);
	vb_watch_close(&owner->watch);
	owner_count--;
	free(owner);
}

static void on_answer(struct vb_watch *watch, unsigned int events)
{
	struct owner *owner = vb_container_of(watch, struct owner, watch);
	struct waiter *waiter = owner->first;
	uint32_t number = 0;
	ssize_t size = vb_local_receive(watch->fd, &number, sizeof(number), NULL);
	bool gone = size != sizeof(number) || !number || number > SHM_LAST_NODE;

	if (size == -EAGAIN)
		return;
	owner->number = number;
	owner->first = NULL;
	if (gone)
		drop(owner);
	while (waiter) {
		struct waiter *next = waiter->next;

		vb_ib_resume(waiter->sender_id, gone);
		free(waiter);
		waiter = next;
	}
}

static struct owner *recall(enum rdma_port_space space, const union vb_address *address)
{
	vb_list_each(owner, &owners, struct owner, node) {
		if (owner->space != space || !vb_address_same_host(&owner->address, address) ||
		    vb_address_port(&owner->address) != vb_address_port(address))
			continue;
		/* The engine may not have noticed yet, and the port may have a new owner. */
		if (!vb_local_hung_up(owner->watch.fd))
			return owner;
		if (owner->number)
			drop(owner);
	}
	return NULL;
}

static int call(enum rdma_port_space space, const union vb_address *address, struct owner **called)
{
	union vb_address wildcard =
		vb_address_wildcard(address->any.sa_family, vb_address_port(address));
	int socket = vb_fabric_call(shm_port_name(space, address).text);

	if (socket == -ECONNREFUSED)
		socket = vb_fabric_call(shm_port_name(space, &wildcard).text);
	if (socket < 0)
		return socket == -EACCES ? -ECONNREFUSED : socket;

	struct owner *owner = vb_watcher_create(struct owner, socket, on_answer);

	if (!owner)
		return -ENOMEM;
	owner->space = space;
	owner->address = *address;
	owner->last = &owner->first;
	owner_count++;
	vb_list_each(old, &owners, struct owner, node)
		if (owner_count > CACHED && old->number)
			drop(old);
	*called = owner;
	return 0;
}

int shm_owner_find(const struct vb_ib_message *request)
{
	if (vb_cm_find_listener(request->port_space, &request->destination))
		return (int)shm_node->number;

	struct owner *owner = recall(request->port_space, &request->destination);
	int error = owner ? 0 : call(request->port_space, &request->destination, &owner);

	if (error)
		return error;
	vb_list_remove(&owner->node);
	vb_list_append(&owners, &owner->node);
	if (owner->number)
		return (int)owner->number;

	struct waiter *waiter = malloc(sizeof(*waiter));

	if (!waiter)
		return -ENOMEM;
	*waiter = (struct waiter){ .sender_id = request->sender_id };
	*owner->last = waiter;
	owner->last = &waiter->next;
	return -EINPROGRESS;
}
