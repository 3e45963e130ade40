/*
 * Each side makes its own ring and sends it in a hello, on the first socket that it has to the
 * other. So a sender never waits for its peer, and two that call at once still make one link.
 */
#include "drivers/shm/link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "build_id.h"
#include "core/log.h"
#include "drivers/shm/cm.h"
#include "drivers/shm/direct.h"
#include "drivers/shm/qp.h"
#include "drivers/shm/xrc.h"
#include "os/bell.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/segment.h"
#include "os/thread.h"

#define LONG_AGO 1

enum {
	RING_FD,
	STATUS_FD,
	BELL_FD
};

struct shm_socket {
	struct vb_list node;
	struct vb_watch watch;
	struct shm_link *link; /* NULL for a stranger */
};

static void on_socket(struct vb_watch *watch, unsigned int events);

static void close_socket(struct shm_socket *socket)
{
	vb_list_remove(&socket->node);
	vb_watch_close(&socket->watch);
	free(socket);
}

static struct shm_socket *watch_socket(int fd)
{
	struct shm_socket *socket = vb_watcher_create(struct shm_socket, fd, on_socket);

	if (socket)
		vb_list_append(&shm_node->strangers, &socket->node);
	return socket;
}

static void adopt(struct shm_link *link, struct shm_socket *socket)
{
	vb_list_remove(&socket->node);
	vb_list_append(&link->sockets, &socket->node);
	socket->link = link;
}

static int send_hello(int socket, int ring)
{
	const int fds[] = {
		[RING_FD] = ring, [STATUS_FD] = shm_node->status_fd, [BELL_FD] = vb_engine_bell()
	};
	const struct shm_hello hello = {
		.build = VB_BUILD_ID,
		.node = shm_node->number,
		.pid = getpid(),
		.pid_namespace = shm_node->pid_namespace,
		.landmark = (uintptr_t)shm_node->landmark,
	};
	int error =
		vb_local_send(socket, &hello, sizeof(hello), fds, ring < 0 ? 0 : vb_count_of(fds));

	/* A caller that has exited since may have left frames that must still arrive. */
	return error == -EPIPE || error == -ECONNRESET ? 0 : error;
}

/* With no socket, the link leads back to this process. */
static int create_link(uint32_t node, struct shm_socket *socket, struct shm_link **created)
{
	struct shm_link *link = calloc(1, sizeof(*link));
	int ring = link && shm_tap_open(link)
			   ? vb_segment_create("verbena-ring", sizeof(*link->out))
			   : -ENOMEM;
	int error = MIN(ring, 0);

	if (!error) {
		link->out = vb_segment_map(ring, sizeof(*link->out), true);
		error = link->out ? 0 : -errno;
	}
	if (!error && socket)
		error = send_hello(socket->watch.fd, ring);
	vb_fd_close(ring);
	if (error) {
		vb_segment_unmap(link ? link->out : NULL, sizeof(*link->out));
		if (link)
			shm_tap_close(link);
		free(link);
		return error;
	}
	vb_list_init(&link->waiting);
	vb_list_init(&link->backlog);
	vb_list_init(&link->members);
	vb_list_init(&link->sockets);
	link->peer_node = node;
	link->peer_bell = -1;
	link->rung_for = SHM_ATTENTION_MASK;
	if (socket) {
		adopt(link, socket);
	} else {
		link->in = link->out;
		link->peer = shm_node->status;
		link->peer_bell = vb_engine_bell();
	}
	vb_list_append(&shm_node->links, &link->node);
	*created = shm_node->link_to[node] = link;
	return 0;
}

static void destroy_link(struct shm_link *link)
{
	shm_direct_revoke(link);
	vb_timer_stop(&link->hold);
	vb_list_remove(&link->node);
	shm_node->link_to[link->peer_node] = NULL;
	vb_list_each(socket, &link->sockets, struct shm_socket, node)
		close_socket(socket);
	shm_link_drop_backlog(link);
	if (link->in != link->out) {
		vb_segment_unmap(link->in, sizeof(*link->in));
		vb_segment_unmap(link->peer, sizeof(*link->peer));
		vb_fd_close(link->peer_bell);
	}
	vb_segment_unmap(link->out, sizeof(*link->out));
	shm_tap_close(link);
	free(link);
}

static void lose(struct shm_link *link)
{
	vb_log_debug("lost the link to node %u", link->peer_node);
	/* What the peer sent or finished before it went still counts. */
	for (unsigned int batch = 0; batch < SHM_SLOTS; batch++) {
		/* A datagram that waited for a receive would take the frames behind it along. */
		link->held_since = LONG_AGO;
		if (!shm_link_receive(link))
			break;
	}
	shm_link_look(link);
	link->broken = true;
	while (!vb_list_empty(&link->members))
		shm_qp_orphan(vb_container_of(link->members.next, struct shm_qp, member));
	vb_list_each(qp, &link->waiting, struct shm_qp, waiter)
		shm_datagrams_retry(qp);
	shm_targets_lose(link->peer_node);
	shm_cm_link_lost(link);
	destroy_link(link);
	vb_fabric_sweep(false);
}

void shm_link_break(struct shm_link *link, const char *why)
{
	if (link->broken)
		return;
	vb_log_error("closing the link to another process: %s", why);
	link->broken = true;
	vb_list_each(socket, &link->sockets, struct shm_socket, node)
		shutdown(socket->watch.fd, SHUT_RDWR);
}

static bool hung_up(const struct shm_link *link)
{
	vb_list_each(socket, &link->sockets, struct shm_socket, node)
		if (vb_local_hung_up(socket->watch.fd))
			return true;
	return false;
}

static int meet(struct shm_socket *stranger, uint32_t node)
{
	if (!node || node > SHM_LAST_NODE || node == shm_node->number)
		return -EPROTO;
	struct shm_link *link = shm_node->link_to[node];

	/* The number may have a new owner before we have heard of the old one's death. */
	if (link && hung_up(link))
		lose(link);
	link = shm_node->link_to[node];
	if (!link)
		return create_link(node, stranger, &link);
	if (link->in)
		return -EPROTO;
	adopt(link, stranger);
	return 0;
}

static int attach(struct shm_socket *socket, const struct shm_hello *hello, int *fds)
{
	if (fds[BELL_FD] < 0)
		return -EMFILE;
	int error = socket->link ? 0 : meet(socket, hello->node);
	struct shm_link *link = socket->link;

	if (error || link->in || hello->node != link->peer_node)
		return error ? error : -EPROTO;
	link->peer = vb_segment_map(fds[STATUS_FD], sizeof(*link->peer), false);
	link->in = link->peer ? vb_segment_map(fds[RING_FD], sizeof(*link->in), true) : NULL;
	if (!link->in)
		return -errno;
	link->peer_bell = fds[BELL_FD];
	fds[BELL_FD] = -1;
	if (hello->pid_namespace && hello->pid_namespace == shm_node->pid_namespace &&
	    hello->pid == vb_local_peer(socket->watch.fd)) {
		link->direct.pid = hello->pid;
		link->direct.landmark = hello->landmark;
	}
	/* Until now we could not ring for what we wrote. */
	shm_link_notify(link);
	return 0;
}

static void on_socket(struct vb_watch *watch, unsigned int events)
{
	struct shm_socket *socket = vb_container_of(watch, struct shm_socket, watch);
	struct shm_hello hello = { 0 };
	int fds[VB_LOCAL_MAX_FDS], error = -EPIPE;
	ssize_t size = vb_local_receive(watch->fd, &hello, sizeof(hello), fds);

	/* A peer that dies with our hello unread causes one error, ahead of its own hello. */
	if (size == -EAGAIN || size == -ECONNRESET)
		return;
	if (size > 0 && strncmp(hello.build, VB_BUILD_ID, sizeof(hello.build)) != 0) {
		vb_log_error("refused a process on this fabric that runs another build of Verbena");
		if (!socket->link)
			send_hello(watch->fd, -1);
	} else if (size > 0) {
		error = size == sizeof(hello) ? attach(socket, &hello, fds) : -EPROTO;
		if (error)
			vb_log_error("cannot link to another process: %s", strerror(-error));
	}
	for (size_t i = 0; i < vb_count_of(fds); i++)
		vb_fd_close(fds[i]);
	if (error && socket->link)
		lose(socket->link);
	else if (error)
		close_socket(socket);
}

void shm_link_answer(struct vb_claim *claim, int socket)
{
	watch_socket(socket);
}

static int call(uint32_t node, struct shm_link **link)
{
	int fd = vb_fabric_call(shm_node_name(node).text);
	struct shm_socket *socket = watch_socket(fd);

	if (!socket)
		return fd < 0 ? fd : -ENOMEM;
	int error = create_link(node, socket, link);

	if (error)
		close_socket(socket);
	return error;
}

int shm_link_make(uint32_t node, struct shm_link **link)
{
	if (!node || node > SHM_LAST_NODE)
		return -ECONNREFUSED;
	/* Posting can come here. */
	VB_UNCANCELLABLE;
	return node == shm_node->number ? create_link(node, NULL, link) : call(node, link);
}

void shm_links_close(void)
{
	vb_list_each(link, &shm_node->links, struct shm_link, node) {
		link->broken = true;
		shm_cm_link_lost(link);
		destroy_link(link);
	}
	vb_list_each(socket, &shm_node->strangers, struct shm_socket, node)
		close_socket(socket);
}
