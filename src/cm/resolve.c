/* From a new id to one that listens, or that knows the way to its peer. */
#include <errno.h>
#include <string.h>

#include "cm/ib_message.h"
#include "cm/id.h"
#include "core/log.h"

#define DEFAULT_BACKLOG 65536

static const union vb_address no_address;

static int read_address(union vb_address *address, const struct sockaddr *from)
{
	if (!from || vb_address_read(address, from))
		return vb_refuse(from && from->sa_family == AF_IB ? EAFNOSUPPORT : EINVAL,
				 "an address must be IPv4 or IPv6");
	return 0;
}

static struct vb_device *first_to_reach(const struct vb_cm_id *id, const union vb_address *local,
					const union vb_address *remote)
{
	struct vb_device *devices = id->device;

	for (int i = 0, count = devices ? 1 : vb_devices(&devices); i < count; i++)
		if (vb_cm_device_suits(&devices[i], id) &&
		    devices[i].driver->cm->reaches(&devices[i], local, remote))
			return &devices[i];
	return NULL;
}

static int check_local(const union vb_address *local)
{
	int error = vb_address_is_wildcard(local) ? 0 : vb_address_check_local(local);

	if (error != -EADDRNOTAVAIL)
		return error;
	return vb_refuse(EADDRNOTAVAIL, "%s is not an address of this host",
			 vb_address_text(local).text);
}

/* With no device, binds on all of them. */
static int bind_on(struct vb_cm_id *id, struct vb_device *device, const union vb_address *local)
{
	id->device = device;
	vb_cm_set_local(id, local);
	int error = vb_cm_port_take(id);

	if (error) {
		id->device = NULL;
		vb_cm_set_local(id, &no_address);
		vb_log_debug("cannot bind to port %u at %s: %s", vb_address_port(local),
			     vb_address_text(local).text, strerror(-error));
		return error;
	}
	if (device)
		vb_cm_attach_device(id, device);
	id->state = VB_CM_BOUND;
	return 0;
}

int vb_cm_bind(struct vb_cm_id *id, const struct sockaddr *address)
{
	union vb_address local;
	int error = read_address(&local, address);

	if (!error && id->state != VB_CM_IDLE)
		error = vb_refuse(EINVAL, "the id is bound already");
	if (!error)
		error = check_local(&local);
	if (error || vb_address_is_wildcard(&local))
		return error ? error : bind_on(id, NULL, &local);

	struct vb_device *device = first_to_reach(id, &local, &local);

	if (!device)
		return vb_refuse(ENODEV, "no device has the address %s",
				 vb_address_text(&local).text);
	return bind_on(id, device, &local);
}

int vb_cm_listen(struct vb_cm_id *id, int backlog)
{
	const union vb_address anywhere = vb_address_wildcard(AF_INET, 0);
	int error = id->state == VB_CM_IDLE ? bind_on(id, NULL, &anywhere) : 0;

	if (error)
		return error;
	if (id->state != VB_CM_BOUND)
		return vb_refuse(EINVAL, "the id is listening or connecting already");
	id->backlog = backlog > 0 ? backlog : DEFAULT_BACKLOG;
	error = vb_cm_port_listen(id);
	if (!error)
		id->state = VB_CM_LISTENING;
	return error;
}

/* Replaces wildcards with the addresses that a connection would have, and finds its device. */
static int find_way(const struct vb_cm_id *id, union vb_address *local, union vb_address *remote,
		    struct vb_device **device)
{
	uint16_t local_port = vb_address_port(local), remote_port = vb_address_port(remote);
	int error = 0;

	if (vb_address_is_wildcard(remote))
		*remote = vb_address_is_wildcard(local)
				  ? vb_address_loopback(remote->any.sa_family, 0)
				  : *local;
	if (vb_address_is_wildcard(local))
		error = vb_address_route(remote, local);
	/* A group has no route to follow, and this host is as good a place for it as any. */
	bool is_group = vb_cm_is_datagram(id) && vb_address_is_group(remote);

	if (is_group && error) {
		*local = vb_address_loopback(remote->any.sa_family, 0);
		error = 0;
	}
	vb_address_set_port(local, local_port);
	vb_address_set_port(remote, remote_port);
	*device = error ? NULL : first_to_reach(id, local, is_group ? local : remote);
	if (*device)
		return 0;
	vb_log_error("no device reaches %s%s%s; 'ib' reaches only this host, and --device chooses "
		     "others",
		     vb_address_text(remote).text, error ? ": " : "",
		     error ? strerror(-error) : "");
	return error ? error : -ENODEV;
}

static int show_path(struct vb_cm_id *id)
{
	struct vb_ib_path path;

	if (!vb_cm_driver_of(id)->find_path || vb_address_is_group(vb_cm_remote(id)))
		return 0;
	int error = vb_cm_find_path(id, &path);

	if (!error)
		vb_cm_show_path(id, &path);
	return error;
}

static int choose_source(const struct vb_cm_id *id, const struct sockaddr *source,
			 sa_family_t family, union vb_address *local)
{
	int error = 0;

	if (id->state > VB_CM_BOUND)
		return vb_refuse(EINVAL, "the id is listening, or has its peer's address already");
	*local = id->state == VB_CM_BOUND ? *vb_cm_local(id) : vb_address_wildcard(family, 0);
	if (id->state == VB_CM_IDLE && source)
		error = read_address(local, source);
	if (!error && local->any.sa_family != family)
		error = vb_refuse(EINVAL, "the source and the destination differ in family");
	return error ? error : check_local(local);
}

static int settle_on(struct vb_cm_id *id, struct vb_device *device, const union vb_address *local)
{
	if (id->state == VB_CM_IDLE)
		return bind_on(id, device, local);
	if (!id->device) {
		vb_cm_set_local(id, local);
		vb_cm_attach_device(id, device);
		vb_cm_port_narrow(id);
	}
	return 0;
}

int vb_cm_resolve_address(struct vb_cm_id *id, const struct sockaddr *source,
			  const struct sockaddr *destination)
{
	union vb_address local, remote;
	struct vb_device *device;
	int error = read_address(&remote, destination);

	if (!error)
		error = choose_source(id, source, remote.any.sa_family, &local);
	if (error)
		return error;

	int status = find_way(id, &local, &remote, &device);

	vb_cm_set_remote(id, &remote);
	error = status ? 0 : settle_on(id, device, &local);
	if (error) {
		vb_cm_set_remote(id, &no_address);
		return error;
	}
	if (!status)
		status = show_path(id);
	if (!status)
		id->state = VB_CM_ADDRESSED;
	vb_cm_raise(id, status ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED, status,
		    NULL);
	return 0;
}

int vb_cm_resolve_route(struct vb_cm_id *id)
{
	if (id->state != VB_CM_ADDRESSED)
		return vb_refuse(EINVAL, "a route is resolved once, after the address");
	id->state = VB_CM_ROUTED;
	int status = show_path(id);

	if (status)
		id->state = VB_CM_ADDRESSED;
	vb_cm_raise(id, status ? RDMA_CM_EVENT_ROUTE_ERROR : RDMA_CM_EVENT_ROUTE_RESOLVED, status,
		    NULL);
	return 0;
}
