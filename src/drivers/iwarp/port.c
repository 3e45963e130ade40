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
#define REST (100 * VB_MILLISECOND)

struct port {
	struct vb_cm_binding binding;
	int socket; /* until it listens or connects */
	struct vb_watch listener;
	struct vb_timer rest;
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
	for (size_t i = 0, count = vb_host_addresses(&addresses); i < count; i++)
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

	port->listener.fd = -1;
	port->socket = open_socket(binding->id, binding->ephemeral ? VB_TCP_ALONE : sharing);
	return MIN(port->socket, 0);
}

static void unbind_port(struct vb_cm_binding *binding)
{
	struct port *port = port_of(binding);

	vb_timer_stop(&port->rest);
	vb_fd_close(port->socket);
	if (port->listener.fd >= 0)
		vb_watch_close(&port->listener);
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

static int accept_one(const struct port *port)
{
	struct sockaddr_storage local, remote;
	struct iw_conn *conn = iw_conn_create();

	if (!conn)
		return -ENOMEM;
	int socket = vb_tcp_accept(port->listener.fd, &local, &remote);
	int error = socket < 0 ? socket : iw_conn_watch(conn, socket, IW_STRANGER);

	if (error) {
		iw_conn_close(conn);
		return error;
	}
	vb_address_read(&conn->local, (struct sockaddr *)&local);
	vb_address_read(&conn->remote, (struct sockaddr *)&remote);
	vb_tcp_tune(socket, port->binding.id->tos, vb_address_is_local(&conn->remote));
	drop_surplus_stranger();
	vb_list_append(&strangers, &conn->among_strangers);
	iw_handshake_greet(conn);
	return 0;
}

static void resume(struct vb_timer *timer)
{
	vb_watch_change(&vb_container_of(timer, struct port, rest)->listener, POLLIN);
}

static void accept_some(struct vb_watch *watch, unsigned int events)
{
	struct port *port = vb_container_of(watch, struct port, listener);
	int error = 0;

	for (int accepted = 0; accepted < ACCEPTS_PER_CALL && !error; accepted++)
		error = accept_one(port);
	if (!error || error == -EAGAIN || error == -ECONNABORTED)
		return;
	/* Out of descriptors, say. The listener stays readable, and would keep the engine busy. */
	vb_log_debug("cannot accept an iWARP connection now: %s", strerror(-error));
	vb_watch_change(watch, 0);
	vb_timer_start(&port->rest, REST, resume);
}

static int listen_on_port(struct vb_cm_binding *binding)
{
	struct port *port = port_of(binding);
	int socket = take_socket(binding->id);
	int error = socket < 0 ? socket : vb_tcp_listen(socket);

	if (!error)
		return vb_watch_open(&port->listener, socket, POLLIN, accept_some);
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
