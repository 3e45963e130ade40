#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rsocket/socket.h"

#define DEFAULT_BUFFER (256 << 10)
#define DRAIN_LIMIT (5 * VB_SECOND) /* only a peer that is stopped takes any time at all */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool holding __attribute__((tls_model("initial-exec")));
static int cancel_state;
static struct rs_socket **table;
static size_t table_size;
static uint64_t last_serial;

void rs_lock(void)
{
	int before;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before);
	holding = true;
	pthread_mutex_lock(&mutex);
	cancel_state = before;
}

void rs_unlock(void)
{
	int before = cancel_state;

	pthread_mutex_unlock(&mutex);
	holding = false;
	pthread_setcancelstate(before, NULL);
}

void rs_assert_locked(void)
{
	assert(holding);
}

/* The connections stay the parent's. The child can only close their descriptors. */
static void become_child(void)
{
	for (size_t fd = 0; fd < table_size; fd++) {
		struct rs_socket *socket = table[fd];

		if (!socket || socket->state == RS_EPOLL)
			continue;
		socket->state = RS_CLOSED;
		socket->error = -EIO;
		socket->id = NULL;
		socket->stream = NULL;
		vb_list_init(&socket->members);
	}
	rs_service_forget();
	rs_sleepers_forget();
	rs_unlock();
}

struct rs_socket *rs_socket_new(sa_family_t family)
{
	struct rs_socket *socket = malloc(sizeof(*socket));

	rs_assert_locked();
	if (!socket)
		return NULL;
	/* After the library's own handlers, so that a fork takes the two locks in order. */
	if (!last_serial) {
		ibv_free_device_list(ibv_get_device_list(NULL));
		pthread_atfork(rs_lock, rs_unlock, become_child);
	}
	*socket = (struct rs_socket){
		.fd = -1,
		.serial = ++last_serial,
		.family = family,
		.options = { .send_buffer = DEFAULT_BUFFER,
			     .receive_buffer = DEFAULT_BUFFER,
			     .send_queue = RS_MESSAGES,
			     .receive_queue = RS_MESSAGES,
			     .inline_size = RS_MESSAGE_SIZE,
			     .mappings = RS_MAPPINGS },
		.members = VB_LIST_INIT(socket->members),
	};
	return socket;
}

int rs_install(struct rs_socket *socket, int fd)
{
	if (fd < 0)
		return -errno;
	if ((size_t)fd >= table_size) {
		size_t size = 2 * (size_t)fd + 1;
		struct rs_socket **grown = reallocarray(table, size, sizeof(void *));

		if (!grown) {
			close(fd);
			return -ENOMEM;
		}
		memset(grown + table_size, 0, (size - table_size) * sizeof(void *));
		table = grown;
		table_size = size;
	}
	/* The program gave that one to close(2). */
	if (table[fd]) {
		table[fd]->fd = -1;
		rs_socket_free(table[fd]);
	}
	table[fd] = socket;
	return socket->fd = fd;
}

struct rs_socket *rs_find(int fd)
{
	rs_assert_locked();
	return (size_t)fd < table_size ? table[fd] : NULL;
}

struct rs_socket *rs_find_again(int fd, uint64_t serial)
{
	struct rs_socket *socket = rs_find(fd);

	return socket && socket->serial == serial ? socket : NULL;
}

static void release(struct rs_socket *socket)
{
	vb_list_remove(&socket->waiting);
	rs_changed(socket);
	if (socket->state == RS_CONNECTED)
		rdma_disconnect(socket->id);
	if (socket->stream)
		rs_stream_destroy(socket->stream);
	if (socket->id)
		rdma_destroy_id(socket->id);
	if (socket->fd >= 0) {
		table[socket->fd] = NULL;
		close(socket->fd);
	}
	free(socket);
}

void rs_socket_free(struct rs_socket *socket)
{
	if (socket->state == RS_EPOLL)
		rs_epoll_clear(socket);
	vb_list_each(connection, &socket->members, struct rs_socket, waiting)
		release(connection);
	release(socket);
}

struct drain {
	struct rs_wait wait;
	int fd;
	uint64_t serial;
};

static ssize_t look_drained(struct rs_wait *wait, bool arm)
{
	struct drain *drain = vb_container_of(wait, struct drain, wait);
	struct rs_socket *socket = rs_find_again(drain->fd, drain->serial);

	if (!socket)
		return 0;
	rs_progress(socket, arm);
	return socket->state != RS_CONNECTED || rs_stream_is_drained(socket->stream) ? 0 : -EAGAIN;
}

void rs_drain(struct rs_socket *socket)
{
	const struct linger *linger = &socket->options.linger;
	struct drain drain = {
		{ .look = look_drained,
		  .timeout = linger->l_onoff ? (uint64_t)linger->l_linger * VB_SECOND : DRAIN_LIMIT,
		  .only = socket,
		  .uninterrupted = true },
		socket->fd,
		socket->serial,
	};

	if (socket->state != RS_CONNECTED)
		return;
	rs_stream_end(socket->stream);
	rs_wait(&drain.wait);
}

/* A kernel would go on sending after the process had gone. */
__attribute__((destructor)) static void before_exit(void)
{
	if (holding)
		return;
	rs_lock();
	for (size_t fd = 0; fd < table_size; fd++)
		if (table[fd])
			rs_drain(table[fd]);
	rs_unlock();
}
