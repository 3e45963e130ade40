/* Which of this process's ids has which port. Drivers hold the ports against other processes. */
#include <errno.h>
#include <stdlib.h>

#include "cm/id.h"
#include "core/log.h"
#include "os/random.h"
#include "util/number.h"

/* Linux's default range. */
#define FIRST_EPHEMERAL 32768U
#define EPHEMERAL_PORTS 28232U
#define TIME_WAIT (60 * VB_SECOND)
#define LISTENER_GRACE (250 * VB_MILLISECOND)

static uint64_t place_of(enum rdma_port_space space, uint16_t port)
{
	return (uint64_t)space << 16 | port;
}

static uint64_t place(const struct vb_cm_id *id)
{
	return place_of(id->rdma.ps, vb_address_port(vb_cm_local(id)));
}

/* On each port, those that share it come last: there may be thousands, and few must see them. */
static int compare(const struct vb_cm_id *a, const struct vb_cm_id *b)
{
	uint64_t first = place(a) << 1 | a->shares_port, second = place(b) << 1 | b->shares_port;

	if (first != second)
		return first < second ? -1 : 1;
	return (a > b) - (a < b);
}

static RB_HEAD(port_tree, vb_cm_id) ports;
RB_GENERATE_INTERNAL(port_tree, vb_cm_id, port_node, compare, __attribute__((unused)) static)

static uint32_t last_ephemeral;
static uint64_t crowded_until;

static struct {
	union vb_address address;
	uint64_t missed_since;
} last_listener;

void vb_cm_ports_forget(void)
{
	RB_INIT(&ports);
	vb_cm_blocks_forget();
	last_ephemeral = 0;
	last_listener = (typeof(last_listener)){ 0 };
}

static struct vb_cm_id *first_at(uint64_t wanted)
{
	struct vb_cm_id *first = NULL;

	for (struct vb_cm_id *id = RB_ROOT(&ports); id;) {
		if (place(id) == wanted)
			first = id;
		id = place(id) < wanted ? RB_RIGHT(id, port_node) : RB_LEFT(id, port_node);
	}
	return first;
}

static struct vb_cm_id *next_beside(struct vb_cm_id *id)
{
	struct vb_cm_id *next = RB_NEXT(port_tree, &ports, id);

	return next && place(next) == place(id) ? next : NULL;
}

bool vb_cm_covers(const struct vb_cm_id *id, const union vb_address *address)
{
	const union vb_address *own = vb_cm_local(id);

	if (!vb_address_is_wildcard(own))
		return vb_address_same_host(own, address);
	return own->any.sa_family == address->any.sa_family ||
	       (own->any.sa_family == AF_INET6 && !id->ipv6_only);
}

/* As in Linux, a clash in which either side has a wildcard gives its own error. */
static int check_clash(const struct vb_cm_id *id)
{
	for (struct vb_cm_id *other = first_at(place(id));
	     other && !(other->shares_port && id->shares_port); other = next_beside(other))
		if (vb_cm_covers(id, vb_cm_local(other)) || vb_cm_covers(other, vb_cm_local(id)))
			return vb_address_is_wildcard(vb_cm_local(other)) ? -EADDRNOTAVAIL
									  : -EADDRINUSE;
	return 0;
}

static int as_in_linux(const struct vb_cm_id *id, int error)
{
	return error == -EADDRINUSE && vb_address_is_wildcard(vb_cm_local(id)) ? -EADDRNOTAVAIL
									       : error;
}

struct vb_cm_id *vb_cm_find_listener(enum rdma_port_space space, const union vb_address *local)
{
	for (struct vb_cm_id *id = first_at(place_of(space, vb_address_port(local)));
	     id && !id->shares_port; id = next_beside(id))
		if (id->state == VB_CM_LISTENING && vb_cm_covers(id, local))
			return id;
	return NULL;
}

void vb_cm_listener_seen(const struct vb_cm_id *id)
{
	last_listener = (typeof(last_listener)){ *vb_cm_remote(id), 0 };
}

/*
 * Servers tell a connected client to connect again, and only then listen again. That works with a
 * card, where the client is slow to resolve its route and make its QP.
 */
bool vb_cm_listener_may_return(const struct vb_cm_id *id)
{
	if (vb_address_port(vb_cm_remote(id)) != vb_address_port(&last_listener.address) ||
	    !vb_address_same_host(vb_cm_remote(id), &last_listener.address))
		return false;
	if (!last_listener.missed_since)
		last_listener.missed_since = vb_now();
	return vb_now() - last_listener.missed_since < LISTENER_GRACE;
}

bool vb_cm_is_bound_with(const struct vb_cm_id *id, const struct vb_cm_driver *driver)
{
	vb_list_each(binding, &id->bindings, struct vb_cm_binding, node)
		if (binding->driver == driver)
			return true;
	return false;
}

static void unbind_all_but(struct vb_cm_id *id, const struct vb_cm_driver *kept)
{
	vb_list_each(binding, &id->bindings, struct vb_cm_binding, node) {
		if (binding->driver == kept)
			continue;
		if (binding->driver->unbind)
			binding->driver->unbind(binding);
		vb_cm_block_leave(binding);
		vb_list_remove(&binding->node);
		free(binding);
	}
}

static int bind_with(struct vb_cm_id *id, const struct vb_cm_driver *driver, bool ephemeral)
{
	struct vb_cm_binding *binding = calloc(1, MAX(driver->binding_size, sizeof(*binding)));

	if (!binding)
		return -ENOMEM;
	*binding = (struct vb_cm_binding){ .id = id, .driver = driver, .ephemeral = ephemeral };
	binding->crowded = ephemeral && vb_now() < crowded_until;
	binding->duty = id->shares_port ? VB_CM_CHECK_PORT : VB_CM_HOLD_PORT;
	int error = ephemeral && driver->hold_block ? vb_cm_block_join(binding) : 0;

	if (!error && driver->bind)
		error = driver->bind(binding);
	if (error) {
		vb_cm_block_leave(binding);
		free(binding);
		return error;
	}
	vb_list_append(&id->bindings, &binding->node);
	return 0;
}

static int take(struct vb_cm_id *id, bool ephemeral)
{
	struct vb_device *devices = id->device;
	int count = devices ? 1 : vb_devices(&devices);
	int error = ephemeral ? 0 : check_clash(id);

	if (ephemeral && first_at(place(id)))
		return -EADDRINUSE;
	for (int i = 0; i < count && !error; i++)
		if (vb_cm_device_suits(&devices[i], id) &&
		    !vb_cm_is_bound_with(id, devices[i].driver->cm))
			error = bind_with(id, devices[i].driver->cm, ephemeral);
	if (!error && vb_list_empty(&id->bindings))
		error = vb_refuse(ENODEV, "no device has this port space");
	if (error) {
		unbind_all_but(id, NULL);
		return error;
	}
	RB_INSERT(port_tree, &ports, id);
	id->has_port = true;
	return 0;
}

static bool is_taken(int error)
{
	return error == -EADDRINUSE || error == -EADDRNOTAVAIL;
}

static int take_any(struct vb_cm_id *id)
{
	union vb_address local = *vb_cm_local(id);
	int error = -EADDRINUSE;

	if (!last_ephemeral)
		last_ephemeral = (uint32_t)vb_random();
	for (unsigned int tried = 0; tried < EPHEMERAL_PORTS && is_taken(error); tried++) {
		vb_address_set_port(&local, FIRST_EPHEMERAL + ++last_ephemeral % EPHEMERAL_PORTS);
		vb_cm_set_local(id, &local);
		error = take(id, true);
	}
	return error;
}

int vb_cm_port_take(struct vb_cm_id *id)
{
	id->shares_port = id->reuse_address;
	if (vb_address_port(vb_cm_local(id)))
		return as_in_linux(id, take(id, false));
	int error = take_any(id);

	/* Connections that end quickly use up TCP's ports, since each keeps its own for a while. */
	if (is_taken(error) && vb_now() >= crowded_until) {
		crowded_until = vb_now() + TIME_WAIT;
		error = take_any(id);
	}
	if (is_taken(error))
		return vb_refuse(EADDRNOTAVAIL, "all %u ephemeral ports are in use",
				 EPHEMERAL_PORTS);
	return error;
}

/* A listener has its port to itself. */
static int stop_sharing(struct vb_cm_id *id)
{
	RB_REMOVE(port_tree, &ports, id);
	id->shares_port = false;
	int error = check_clash(id);

	id->shares_port = error && id->reuse_address;
	RB_INSERT(port_tree, &ports, id);
	return error;
}

int vb_cm_port_listen(struct vb_cm_id *id)
{
	int error = stop_sharing(id);

	vb_list_each(binding, &id->bindings, struct vb_cm_binding, node)
		if (!error && binding->driver->listen)
			error = binding->driver->listen(binding);
	return as_in_linux(id, error);
}

void vb_cm_port_narrow(struct vb_cm_id *id)
{
	unbind_all_but(id, vb_cm_driver_of(id));
}

void vb_cm_port_release(struct vb_cm_id *id)
{
	unbind_all_but(id, NULL);
	if (id->has_port)
		RB_REMOVE(port_tree, &ports, id);
	id->has_port = false;
}
