#include "drivers/iwarp/port.h"

#include <errno.h>
#include <stdlib.h>

#include "core/log.h"
#include "drivers/iwarp/conn.h"
#include "drivers/iwarp/device.h"
#include "os/fd.h"
#include "os/interfaces.h"
#include "os/tcp.h"

/* Beyond this the oldest is dropped, so that silent ones cannot use up the descriptors. */
#define MOST_STRANGERS 256
#define ACCEPTS_PER_CALL 16

struct port {
	struct vb_cm_binding binding;
	int socket; /* until it listens or connects */
	struct vb_list listeners;
};

struct listener {
	struct vb_list node;
	const struct vb_cm_id *id;
	struct vb_watch watch;
};

static struct vb_list strangers = VB_LIST_INIT(strangers);

static struct port *port_of(struct vb_cm_binding *binding)
{
	return vb_container_of(binding, struct port, binding);
}

static bool reaches(const struct vb_device *device, const union vb_address *local,
		    const union vb_address *remote)
{
	const char *interface = device->config->interface;
	union ibv_gid wanted = vb_address_to_gid(local);
	struct vb_host_address *addresses;
	bool found = false;

	if (!interface[0])
		return true;
	for (int i = 0, count = vb_host_addresses(&addresses); i < count; i++)
		found |= !strcmp(addresses[i].interface, interface) &&
			 !memcmp(&addresses[i].ip, wanted.raw, sizeof(wanted.raw));
	free(addresses);
	return found;
}

static int open_socket(const struct vb_cm_id *id, enum vb_tcp_sharing sharing)
{
	const union vb_address *local = vb_cm_local(id);

	return vb_tcp_bind(&local->any, vb_address_size(local), sharing, id->ipv6_only);
}

static int bind_port(struct vb_cm_binding *binding)
{
	struct port *port = port_of(binding);
	enum vb_tcp_sharing sharing =
		binding->id->reuse_address ? VB_TCP_WITH_BINDERS : VB_TCP_WITH_CONNECTIONS;

	vb_list_init(&port->listeners);
	if (binding->ephemeral)
		sharing = binding->crowded ? VB_TCP_WITH_CONNECTIONS : VB_TCP_ALONE;
	port->socket = open_socket(binding->id, sharing);
	return MIN(port->socket, 0);
}

static void close_listeners(struct port *port)
{
	vb_list_each(listener, &port->listeners, struct listener, node) {
		vb_watch_close(&listener->watch);
		free(listener);
	}
	vb_list_init(&port->listeners);
}

static void unbind_port(struct vb_cm_binding *binding)
{
	vb_fd_close(port_of(binding)->socket);
	close_listeners(port_of(binding));
}

/* After a try that failed, the port is bound afresh. */
static int take_socket(const struct vb_cm_id *id)
{
	vb_list_each(binding, &id->bindings, struct vb_cm_binding, node) {
		if (binding->driver == &iw_cm_driver && port_of(binding)->socket >= 0) {
			int socket = port_of(binding)->socket;

			port_of(binding)->socket = -1;
			return socket;
		}
	}
	return open_socket(id, VB_TCP_WITH_CONNECTIONS);
}

int iw_port_dial(const struct vb_cm_id *id)
{
	const union vb_address *remote = vb_cm_remote(id);
	int socket = take_socket(id);

	if (socket < 0)
		return socket;
	vb_tcp_tune(socket, id->tos, vb_address_is_local(remote));
	int error = vb_tcp_connect(socket, &remote->any, vb_address_size(remote));

	if (error)
		vb_fd_close(socket);
	return error ? error : socket;
}

static void drop_surplus_stranger(void)
{
	unsigned int count = 0;

	for (const struct vb_list *node = strangers.next; node != &strangers; node = node->next)
		count++;
	if (count >= MOST_STRANGERS)
		iw_conn_close(vb_container_of(strangers.next, struct iw_conn, among_strangers));
}

static int accept_one(const struct listener *listener)
{
	struct sockaddr_storage local, remote;
	struct iw_conn *conn = iw_conn_create();

	if (!conn)
		return -ENOMEM;
	int socket = vb_tcp_accept(listener->watch.fd, &local, &remote);
	int error = socket < 0 ? socket : iw_conn_watch(conn, socket, IW_STRANGER);

	if (error) {
		iw_conn_close(conn);
		return error;
	}
	vb_address_read(&conn->local, (struct sockaddr *)&local);
	vb_address_read(&conn->remote, (struct sockaddr *)&remote);
	vb_tcp_tune(socket, listener->id->tos, vb_address_is_local(&conn->remote));
	drop_surplus_stranger();
	vb_list_append(&strangers, &conn->among_strangers);
	iw_handshake_greet(conn);
	return 0;
}

static void accept_some(struct vb_watch *watch, unsigned int events)
{
	struct listener *listener = vb_container_of(watch, struct listener, watch);
	int error = 0;

	for (int accepted = 0; accepted < ACCEPTS_PER_CALL && !error; accepted++)
		error = accept_one(listener);
	if (!error || error == -EAGAIN || error == -ECONNABORTED)
		return;
	vb_log_debug("cannot accept an iWARP connection now: %s", strerror(-error));
	vb_watch_pause(watch);
}

/* The socket listens already. On failure it is closed. */
static int add_listener(struct port *port, int socket)
{
	struct listener *listener = vb_watcher_create(struct listener, socket, accept_some);

	if (!listener)
		return -ENOMEM;
	listener->id = port->binding.id;
	vb_list_append(&port->listeners, &listener->node);
	return 0;
}

/* A device that was given no interface has the name "". */
static bool a_device_has(const char *interface)
{
	struct vb_device *devices;

	for (int i = 0, count = vb_devices(&devices); i < count; i++)
		if (devices[i].driver == &vb_iwarp_driver &&
		    !strcmp(devices[i].config->interface, interface))
			return true;
	return false;
}

static int listen_at(struct port *port, const struct vb_host_address *host)
{
	const struct vb_cm_id *id = port->binding.id;
	union ibv_gid gid;

	memcpy(gid.raw, &host->ip, sizeof(gid.raw));
	union vb_address address = vb_address_from_gid(&gid, vb_address_port(vb_cm_local(id)));

	if (!vb_cm_covers(id, &address) || !a_device_has(host->interface))
		return 0;
	if (address.any.sa_family == AF_INET6)
		address.v6.sin6_scope_id = host->index;
	int socket =
		vb_tcp_bind(&address.any, vb_address_size(&address), VB_TCP_WITH_CONNECTIONS, true);
	int error = socket < 0 ? socket : vb_tcp_listen(socket);

	if (!error)
		return add_listener(port, socket);
	vb_fd_close(socket);
	/* A new IPv6 address cannot be bound until it is known to be unique. */
	return error == -EADDRNOTAVAIL ? 0 : error;
}

/* The kernel's wildcard would open the port on the other interfaces too. */
static int listen_on_interfaces(struct port *port)
{
	struct vb_host_address *addresses;
	int count = vb_host_addresses(&addresses), error = 0;

	if (count < 0)
		return count;
	vb_fd_close(port->socket);
	port->socket = -1;
	for (int i = 0; i < count && !error; i++)
		error = listen_at(port, &addresses[i]);
	free(addresses);
	if (error)
		close_listeners(port);
	else if (vb_list_empty(&port->listeners))
		return vb_refuse(EADDRNOTAVAIL,
				 "the device's interface has no address to listen on");
	return error;
}

static int listen_on_port(struct vb_cm_binding *binding)
{
	struct port *port = port_of(binding);

	if (vb_address_is_wildcard(vb_cm_local(binding->id)) && !a_device_has(""))
		return listen_on_interfaces(port);
	int socket = take_socket(binding->id);
	int error = socket < 0 ? socket : vb_tcp_listen(socket);

	if (!error)
		return add_listener(port, socket);
	port->socket = socket;
	return error;
}

void iw_ports_forget(void)
{
	vb_list_init(&strangers);
}

const struct vb_cm_driver iw_cm_driver = {
	.protocol = &iw_protocol,
	.binding_size = sizeof(struct port),
	.reaches = reaches,
	.bind = bind_port,
	.listen = listen_on_port,
	.unbind = unbind_port,
	.find_qp = iw_find_qp,
};
