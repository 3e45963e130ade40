/* The connection manager's ports. An id on a wildcard holds its port on each address. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "drivers/ibta/driver.h"
#include "drivers/ibta/gids.h"
#include "os/fd.h"
#include "os/local_socket.h"

static struct ibta_binding *binding_of(struct vb_cm_binding *binding)
{
	return vb_container_of(binding, struct ibta_binding, cm);
}

static const struct ibta_driver *driver_of(const struct vb_cm_binding *binding)
{
	return vb_container_of(binding->driver, const struct ibta_driver, cm);
}

struct ibta_name ibta_name(const char *scope, const char *format, ...)
{
	struct ibta_name name;
	va_list arguments;
	int lead = scope[0] == '/' ? snprintf(name.text, sizeof(name.text), "verbena%s/", scope)
				   : snprintf(name.text, sizeof(name.text), "verbena/%u/%s/",
					      geteuid(), scope);

	va_start(arguments, format);
	(void)vsnprintf(name.text + lead, sizeof(name.text) - (size_t)lead, format, arguments);
	va_end(arguments);
	return name;
}

static uint32_t service_of(const struct vb_cm_id *id)
{
	return (uint32_t)id->rdma.ps << 16 | vb_address_port(vb_cm_local(id));
}

/* Addresses such as 127.0.1.1, which is many a host's name, are on no interface. */
static union vb_address stand_in(const union vb_address *address)
{
	union ibv_gid gid = vb_address_to_gid(address);

	if (address->any.sa_family != AF_INET || !vb_address_is_loopback(address) ||
	    ibta_gid_is_ours(&gid))
		return *address;
	return vb_address_loopback(AF_INET, vb_address_port(address));
}

int ibta_find_path(struct vb_ib_path *path, bool (*is_in_use)(union vb_address address))
{
	const union vb_address local = path->local, remote = path->remote;

	path->local = stand_in(&local);
	path->remote = stand_in(&remote);
	if (!vb_address_same_host(&path->remote, &remote) && is_in_use && is_in_use(remote))
		path->remote = remote;
	int error = ibta_cm_find_path(path);

	path->local = local;
	path->remote = remote;
	return error;
}

/* Every device has all the host's addresses, but each leaves the others their own interface's. */
bool ibta_reaches(const struct vb_device *device, const union vb_address *local,
		  const union vb_address *remote)
{
	const struct vb_config *config = vb_process_config();
	union vb_address own = stand_in(local);
	union ibv_gid gid = vb_address_to_gid(&own);
	const struct vb_host_address *address = ibta_gid_lookup(device, &gid);

	if (!address || !strcmp(device->config->interface, address->interface))
		return address;
	for (unsigned int i = 0; i < config->device_count; i++)
		if (config->devices[i].kind == device->config->kind &&
		    !strcmp(config->devices[i].interface, address->interface))
			return false;
	return true;
}

static size_t find_addresses(const struct vb_cm_binding *cm, struct ibta_hold holds[IBTA_GIDS])
{
	const struct vb_cm_id *id = cm->id;
	struct vb_device *devices = id->device;
	union vb_address own = stand_in(vb_cm_local(id));
	size_t count = 0;

	for (int i = 0, total = devices ? 1 : vb_devices(&devices); i < total; i++) {
		if (devices[i].driver->cm != cm->driver)
			continue;
		for (uint32_t index = 0; index < IBTA_GIDS && count < IBTA_GIDS; index++) {
			const struct vb_host_address *entry = ibta_gid_at(&devices[i], index);
			union ibv_gid gid = entry ? ibta_gid_of(entry) : (union ibv_gid){ 0 };
			union vb_address address = vb_address_from_gid(&gid, 0);

			if (entry && ibta_gid_lookup(&devices[i], &gid) == entry &&
			    (vb_cm_covers(id, &address) || vb_address_same_host(&own, &address)) &&
			    vb_cm_find_device(cm->driver, &address, &address) == &devices[i])
				holds[count++] =
					(struct ibta_hold){ &devices[i], gid, -1, -1, NULL };
		}
	}
	return count;
}

static bool is_another_users(const char *name)
{
	int fd = vb_local_connect(NULL, name);

	vb_fd_close(fd);
	return fd == -EACCES;
}

/* Another user's port is no obstacle. If the address is in use too, opening it says so. */
static int claim(const struct vb_cm_binding *cm, struct ibta_hold *hold)
{
	struct ibta_name name = ibta_name(driver_of(cm)->scope(), "port/%s/%u",
					  vb_gid_text(&hold->local).text, service_of(cm->id));

	if (hold->claim < 0)
		hold->claim = vb_local_listen(NULL, name.text);
	return hold->claim == -EADDRINUSE && is_another_users(name.text) ? 0 : MIN(hold->claim, 0);
}

/* Linux has an error of its own for a port that a wildcard holds, so a wildcard leaves a sign. */
static struct ibta_name wildcard_sign(const struct vb_cm_binding *cm)
{
	return ibta_name(driver_of(cm)->scope(), "port/any/%u", service_of(cm->id));
}

int ibta_block_hold(const struct vb_cm_driver *cm, uint32_t number, void *hold)
{
	const struct ibta_driver *driver = vb_container_of(cm, const struct ibta_driver, cm);
	int *socket = hold;

	*socket = vb_local_listen(NULL, ibta_name(driver->scope(), "ports/%u", number).text);
	return MIN(*socket, 0);
}

void ibta_block_release(void *hold)
{
	vb_fd_close(*(int *)hold);
}

int ibta_bind(struct vb_cm_binding *cm)
{
	struct ibta_binding *binding = binding_of(cm);
	struct ibta_hold holds[IBTA_GIDS];
	size_t count = cm->duty == VB_CM_LEAVE_PORT ? 0 : find_addresses(cm, holds);
	int error = 0;

	binding->holds = reallocarray(NULL, count + 1, sizeof(*holds));
	if (!binding->holds)
		return -ENOMEM;
	for (; binding->count < count && !error; binding->count++) {
		struct ibta_hold *hold = &binding->holds[binding->count];

		*hold = holds[binding->count];
		error = claim(cm, hold);
		if (cm->duty == VB_CM_CHECK_PORT) {
			vb_fd_close(hold->claim);
			hold->claim = -1;
		}
	}
	struct ibta_name sign = wildcard_sign(cm);
	bool wildcard = !error && (!cm->ephemeral || cm->duty == VB_CM_HOLD_PORT) &&
			vb_address_is_wildcard(vb_cm_local(cm->id));

	binding->sign = wildcard ? vb_local_listen(NULL, sign.text) : -1;
	if (error)
		ibta_unbind(cm);
	if (error == -EADDRINUSE && !cm->ephemeral && vb_local_name_is_live(NULL, sign.text))
		return -EADDRNOTAVAIL;
	return error;
}

static int tell_of_change(const struct vb_cm_binding *cm, const struct ibta_hold *hold)
{
	const struct ibta_driver *driver = driver_of(cm);

	return driver->services_changed ? driver->services_changed(hold->channel) : 0;
}

static int listen_at(const struct vb_cm_binding *cm, struct ibta_hold *hold)
{
	int error = claim(cm, hold);

	if (!error)
		error = ibta_link_uses(hold->device, &hold->local, &hold->channel);
	if (error || hold->service >= 0)
		return error;
	hold->service = driver_of(cm)->publish(hold->channel, &hold->local, service_of(cm->id));
	return hold->service < 0 ? hold->service : tell_of_change(cm, hold);
}

int ibta_listen(struct vb_cm_binding *cm)
{
	struct ibta_binding *binding = binding_of(cm);

	for (size_t i = 0; i < binding->count; i++) {
		int error = listen_at(cm, &binding->holds[i]);

		/* A wildcard does without an address that is gone, or not yet usable. */
		if (error && (error != -EADDRNOTAVAIL || binding->count == 1))
			return error;
	}
	return 0;
}

void ibta_unbind(struct vb_cm_binding *cm)
{
	struct ibta_binding *binding = binding_of(cm);

	for (size_t i = 0; i < binding->count; i++) {
		const struct ibta_hold *hold = &binding->holds[i];

		vb_fd_close(hold->service);
		if (hold->service >= 0)
			tell_of_change(cm, hold);
		vb_fd_close(hold->claim);
	}
	vb_fd_close(binding->sign);
	free(binding->holds);
}
