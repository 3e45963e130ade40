/*
 * A port is a claim on the fabric, named by port space, number and address. Its taker claims first
 * and then looks for claims that overlap, so of two that race, at most one wins.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "drivers/shm/cm.h"
#include "os/fd.h"
#include "os/local_socket.h"

#define MARKS 8

struct caller {
	struct vb_list node;
	struct vb_watch watch;
};

static struct shm_binding *binding_of(struct vb_cm_binding *core)
{
	return vb_container_of(core, struct shm_binding, core);
}

struct shm_port_name shm_port_name(enum rdma_port_space space, const union vb_address *address)
{
	struct shm_port_name name;

	(void)snprintf(name.text, sizeof(name.text), "%x-%u-%.40s", (uint16_t)space,
		       vb_address_port(address), vb_address_text(address).text);
	return name;
}

static struct shm_port_name wildcard_name(const struct vb_cm_id *id, sa_family_t family)
{
	union vb_address wildcard = vb_address_wildcard(family, vb_address_port(vb_cm_local(id)));

	return shm_port_name(id->rdma.ps, &wildcard);
}

static struct shm_port_name mark_name(const struct vb_cm_id *id, sa_family_t family, int mark)
{
	struct shm_port_name name;

	(void)snprintf(name.text, sizeof(name.text), "%x-%u-mark%d.%d", (uint16_t)id->rdma.ps,
		       vb_address_port(vb_cm_local(id)), family == AF_INET ? 4 : 6, mark);
	return name;
}

static void hang_up(struct caller *caller)
{
	vb_list_remove(&caller->node);
	vb_watch_close(&caller->watch);
	free(caller);
}

static void caller_left(struct vb_watch *watch, unsigned int events)
{
	hang_up(vb_container_of(watch, struct caller, watch));
}

static void tell_node(struct vb_claim *claim, int socket)
{
	struct shm_port_claim *port = vb_container_of(claim, struct shm_port_claim, claim);
	struct caller *caller = vb_watcher_create(struct caller, socket, caller_left);

	if (!caller)
		return;
	vb_list_append(&port->callers, &caller->node);
	if (vb_local_send(socket, &shm_node->number, sizeof(shm_node->number), NULL, 0))
		hang_up(caller);
}

static int hold(struct shm_port_claim *port, struct shm_port_name name)
{
	int error = port->held ? 0 : vb_fabric_claim(&port->claim, name.text, tell_node);

	if (!error && !port->held) {
		vb_list_init(&port->callers);
		port->held = true;
	}
	return error;
}

static void let_go(struct shm_port_claim *port)
{
	if (!port->held)
		return;
	vb_fabric_release(&port->claim);
	vb_list_each(caller, &port->callers, struct caller, node)
		hang_up(caller);
	port->held = false;
}

/* By calling: taking the name, even for a moment, could fail another's bind. */
static int check_free(struct shm_port_name name)
{
	int socket = vb_fabric_call(name.text);

	vb_fd_close(socket);
	if (socket == -ECONNREFUSED)
		return 0;
	return socket >= 0 || socket == -EAGAIN || socket == -EACCES ? -EADDRINUSE : socket;
}

static int check_unmarked(const struct vb_cm_id *id, sa_family_t family)
{
	int error = 0;

	for (int mark = 0; mark < MARKS && !error; mark++)
		error = check_free(mark_name(id, family, mark));
	return error;
}

static int claim_wildcard(struct shm_binding *binding, sa_family_t family)
{
	const struct vb_cm_id *id = binding->core.id;
	int error = check_unmarked(id, family);

	if (error || family == AF_INET || id->ipv6_only) {
		let_go(&binding->other);
		return error;
	}
	return hold(&binding->other, wildcard_name(id, AF_INET)) ?: check_unmarked(id, AF_INET);
}

static int claim_address(struct shm_binding *binding, sa_family_t family)
{
	const struct vb_cm_id *id = binding->core.id;
	int error = -EADDRINUSE;

	for (int mark = 0; mark < MARKS && error == -EADDRINUSE; mark++)
		error = hold(&binding->other, mark_name(id, family, mark));
	/* With every mark taken, wildcards see those. */
	if (error && error != -EADDRINUSE)
		return error;
	error = check_free(wildcard_name(id, family));
	return error == -EADDRINUSE ? -EADDRNOTAVAIL : error;
}

static void unclaim(struct shm_binding *binding)
{
	let_go(&binding->other);
	let_go(&binding->own);
}

static int claim(struct shm_binding *binding)
{
	const struct vb_cm_id *id = binding->core.id;
	const union vb_address *local = vb_cm_local(id);
	int error = hold(&binding->own, shm_port_name(id->rdma.ps, local));

	if (!error && vb_address_is_wildcard(local))
		error = claim_wildcard(binding, local->any.sa_family);
	else if (!error)
		error = claim_address(binding, local->any.sa_family);
	if (error)
		unclaim(binding);
	return error;
}

int shm_block_hold(const struct vb_cm_driver *driver, uint32_t number, void *hold)
{
	struct shm_port_name name;

	(void)snprintf(name.text, sizeof(name.text), "ports-%x", number);
	return vb_fabric_claim(hold, name.text, NULL);
}

void shm_block_release(void *hold)
{
	vb_fabric_release(hold);
}

void shm_port_unbind(struct vb_cm_binding *core)
{
	unclaim(binding_of(core));
}

int shm_port_bind(struct vb_cm_binding *core)
{
	int error = core->duty == VB_CM_LEAVE_PORT ? 0 : claim(binding_of(core));

	if (core->duty == VB_CM_CHECK_PORT)
		unclaim(binding_of(core));
	return error;
}

int shm_port_listen(struct vb_cm_binding *core)
{
	return claim(binding_of(core));
}
