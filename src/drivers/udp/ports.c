/* The connection manager's ports. An id on a wildcard holds its port on each address. */
#include <errno.h>
#include <stdlib.h>

#include "drivers/ibta/driver.h"
#include "drivers/udp/udp.h"
#include "os/fd.h"
#include "os/local_socket.h"

static struct udp_binding *binding_of(struct vb_cm_binding *binding)
{
	return vb_container_of(binding, struct udp_binding, cm);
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
	    udp_gid_is_ours(&gid))
		return *address;
	return vb_address_loopback(AF_INET, vb_address_port(address));
}

static bool someone_receives_at(union vb_address address)
{
	vb_address_set_port(&address, VB_ROCE_PORT);
	int fd = vb_udp_open_sender(&address.any, vb_address_size(&address));

	vb_fd_close(fd);
	return fd == -EADDRINUSE;
}

int udp_find_path(struct vb_ib_path *path)
{
	const union vb_address local = path->local, remote = path->remote;

	path->local = stand_in(&local);
	path->remote = stand_in(&remote);
	if (!vb_address_same_host(&path->remote, &remote) && someone_receives_at(remote))
		path->remote = remote;
	int error = ibta_cm_find_path(path);

	path->local = local;
	path->remote = remote;
	return error;
}

/* Every device has all the host's addresses, but each leaves the others their own interface's. */
bool udp_reaches(const struct vb_device *device, const union vb_address *local,
		 const union vb_address *remote)
{
	const struct vb_config *config = vb_process_config();
	union vb_address own = stand_in(local);
	union ibv_gid gid = vb_address_to_gid(&own);
	const struct vb_host_address *address = udp_gid_lookup(device, &gid);

	if (!address || !strcmp(device->config->interface, address->interface))
		return address;
	for (unsigned int i = 0; i < config->device_count; i++)
		if (config->devices[i].kind == VB_DEVICE_ROCE &&
		    !strcmp(config->devices[i].interface, address->interface))
			return false;
	return true;
}

static size_t find_addresses(const struct vb_cm_id *id, struct udp_hold holds[UDP_GIDS])
{
	struct vb_device *devices = id->device;
	union vb_address own = stand_in(vb_cm_local(id));
	size_t count = 0;

	for (int i = 0, total = devices ? 1 : vb_devices(&devices); i < total; i++) {
		if (devices[i].driver != &vb_udp_driver.verbs)
			continue;
		for (uint32_t index = 0; index < UDP_GIDS && count < UDP_GIDS; index++) {
			const struct vb_host_address *entry = udp_gid_at(&devices[i], index);
			union ibv_gid gid = entry ? udp_gid_of(entry) : (union ibv_gid){ 0 };
			union vb_address address = vb_address_from_gid(&gid, 0);

			if (entry && udp_gid_lookup(&devices[i], &gid) == entry &&
			    (vb_cm_covers(id, &address) || vb_address_same_host(&own, &address)) &&
			    vb_cm_find_device(&vb_udp_driver.cm, &address, &address) == &devices[i])
				holds[count++] =
					(struct udp_hold){ &devices[i], gid, -1, -1, NULL };
		}
	}
	return count;
}

static int claim(struct udp_hold *hold, uint32_t service)
{
	if (hold->claim < 0)
		hold->claim = vb_local_listen(NULL, udp_port_name(&hold->local, service).text);
	return MIN(hold->claim, 0);
}

/* Linux has an error of its own for a port that a wildcard holds, so a wildcard leaves a sign. */
static struct udp_name wildcard_sign(uint32_t service)
{
	return udp_name(NULL, "port/any/%u", service);
}

/* Ids that share a port keep out of the way of others, but hold it only if they listen. */
int udp_bind(struct vb_cm_binding *cm)
{
	struct udp_binding *binding = binding_of(cm);
	struct udp_hold holds[UDP_GIDS];
	size_t count = find_addresses(cm->id, holds);
	int error = 0;

	binding->holds = reallocarray(NULL, count + 1, sizeof(*holds));
	if (!binding->holds)
		return -ENOMEM;
	for (; binding->count < count && !error; binding->count++) {
		struct udp_hold *hold = &binding->holds[binding->count];

		*hold = holds[binding->count];
		error = claim(hold, service_of(cm->id));
		if (cm->id->shares_port && !cm->ephemeral) {
			vb_fd_close(hold->claim);
			hold->claim = -1;
		}
	}
	struct udp_name sign = wildcard_sign(service_of(cm->id));
	bool wildcard = !error && vb_address_is_wildcard(vb_cm_local(cm->id));

	binding->sign = wildcard ? vb_local_listen(NULL, sign.text) : -1;
	if (error)
		udp_unbind(cm);
	if (error == -EADDRINUSE && !cm->ephemeral && vb_local_name_is_live(NULL, sign.text))
		return -EADDRNOTAVAIL;
	return error;
}

static int listen_at(struct udp_hold *hold, uint32_t service)
{
	void *channel;
	int error = claim(hold, service);

	if (!error)
		error = ibta_link_uses(hold->device, &hold->local, &channel);
	if (error || hold->service >= 0)
		return error;
	hold->service = udp_publish_service(channel, service);
	hold->channel = channel;
	return hold->service < 0 ? hold->service : udp_group_refresh(channel);
}

int udp_listen(struct vb_cm_binding *cm)
{
	struct udp_binding *binding = binding_of(cm);

	for (size_t i = 0; i < binding->count; i++) {
		int error = listen_at(&binding->holds[i], service_of(cm->id));

		/* A wildcard does without an address that is gone, or not yet usable. */
		if (error && (error != -EADDRNOTAVAIL || binding->count == 1))
			return error;
	}
	return 0;
}

void udp_unbind(struct vb_cm_binding *cm)
{
	struct udp_binding *binding = binding_of(cm);

	for (size_t i = 0; i < binding->count; i++) {
		const struct udp_hold *hold = &binding->holds[i];

		vb_fd_close(hold->service);
		if (hold->service >= 0)
			udp_group_refresh(hold->channel);
		vb_fd_close(hold->claim);
	}
	vb_fd_close(binding->sign);
	free(binding->holds);
}
