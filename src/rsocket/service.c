/* The thread that does for rsockets what a kernel does for sockets while the program is away. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "config/config.h"
#include "os/thread.h"
#include "rsocket/socket.h"

#define MOST_RETRIES 7

static struct {
	struct rdma_event_channel *events;
	struct ibv_comp_channel *completions[VB_MAX_DEVICES];
	unsigned int device_count;
	bool running;
} service;

static struct ibv_comp_channel *channel_on(const struct ibv_context *context)
{
	for (unsigned int i = 0; i < service.device_count; i++)
		if (service.completions[i]->context == context)
			return service.completions[i];
	return NULL;
}

/* Connects, or with the peer's request, accepts. */
static int offer_stream(struct rs_socket *socket, const struct rdma_conn_param *request)
{
	uint8_t greeting[RS_GREETING_SIZE];
	struct rdma_conn_param param = { .private_data = greeting,
					 .private_data_len = sizeof(greeting),
					 .responder_resources = 1,
					 .initiator_depth = 1,
					 .retry_count = MOST_RETRIES,
					 .rnr_retry_count = MOST_RETRIES };
	int error = rs_stream_create(socket->id, channel_on(socket->id->verbs), socket,
				     (uint32_t)socket->options.send_buffer,
				     (uint32_t)socket->options.receive_buffer, &socket->stream);

	if (!error && request)
		error = rs_stream_hear_greeting(socket->stream, request);
	if (error)
		return error;
	rs_stream_greet(socket->stream, greeting);
	return (request ? rdma_accept : rdma_connect)(socket->id, &param) ? -errno : 0;
}

/* Returns the new socket if it has failed. */
static struct rs_socket *answer(struct rs_socket *listener, const struct rdma_cm_event *request)
{
	struct rs_socket *socket = rs_socket_new(listener->family);

	if (!socket) {
		rdma_destroy_id(request->id);
		return NULL;
	}
	socket->state = RS_CONNECTING;
	socket->options = listener->options;
	socket->id = request->id;
	socket->id->context = socket;
	socket->listener = listener;
	vb_list_append(&listener->members, &socket->waiting);
	return offer_stream(socket, &request->param.conn) ? socket : NULL;
}

static int establish(struct rs_socket *socket, const struct rdma_conn_param *reply)
{
	int error = socket->listener ? 0 : rs_stream_hear_greeting(socket->stream, reply);

	if (error) {
		rdma_disconnect(socket->id);
		return error;
	}
	socket->state = RS_CONNECTED;
	socket->stream->open = true;
	return 0;
}

static int advance(struct rs_socket *socket, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return rdma_resolve_route(socket->id, RS_RESOLVE_TIMEOUT_MS) ? -errno : 0;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return offer_stream(socket, NULL);
	case RDMA_CM_EVENT_ESTABLISHED:
		return establish(socket, &event->param.conn);
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return -ENETUNREACH;
	case RDMA_CM_EVENT_REJECTED:
		return -ECONNREFUSED;
	case RDMA_CM_EVENT_UNREACHABLE:
		return -ETIMEDOUT;
	default:
		return -ECONNRESET;
	}
}

/* Returns a socket that is to go, once the event is acknowledged. */
static struct rs_socket *take_event(const struct rdma_cm_event *event)
{
	struct rs_socket *socket = event->id->context;

	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		return answer(socket, event);
	rs_changed(socket);
	if (socket->listener)
		rs_changed(socket->listener);
	if (socket->state != RS_CONNECTING) {
		if (event->event == RDMA_CM_EVENT_DISCONNECTED && socket->state == RS_CONNECTED) {
			socket->stream->broken = true;
			rs_progress(socket, false);
		}
		return NULL;
	}
	socket->error = advance(socket, event);
	if (socket->error)
		socket->state = RS_CLOSED;
	return socket->error && socket->listener ? socket : NULL;
}

void rs_service_run(void)
{
	struct rdma_cm_event *event;

	rs_assert_locked();
	while (!rdma_get_cm_event(service.events, &event)) {
		struct rs_socket *failed = take_event(event);

		rdma_ack_cm_event(event);
		if (failed)
			rs_socket_free(failed);
	}
}

static void take_completion_events(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;
	void *owner;

	while (!ibv_get_cq_event(channel, &cq, &owner)) {
		struct rs_socket *socket = owner;

		ibv_ack_cq_events(cq, 1);
		socket->armed = false;
		rs_changed(socket);
	}
}

static void *serve(void *unused)
{
	struct pollfd all[VB_MAX_DEVICES + 1];

	rs_lock();
	unsigned int count = service.device_count;

	for (unsigned int i = 0; i <= count; i++)
		all[i] = (struct pollfd){ i < count ? service.completions[i]->fd
						    : service.events->fd,
					  POLLIN, 0 };
	for (;;) {
		rs_unlock();
		poll(all, count + 1, -1);
		rs_lock();
		for (unsigned int i = 0; i < count; i++)
			if (all[i].revents)
				take_completion_events(service.completions[i]);
		if (all[count].revents)
			rs_service_run();
	}
	return NULL;
}

/* What it has made before a failure is kept for the next try. */
static int start(void)
{
	struct ibv_context **contexts = rdma_get_devices(NULL);
	pthread_t thread;

	if (!contexts)
		return -errno;
	if (!service.events)
		service.events = rdma_create_event_channel();
	int error = service.events && !fcntl(service.events->fd, F_SETFL, O_NONBLOCK) ? 0 : -errno;

	while (!error && contexts[service.device_count]) {
		struct ibv_comp_channel *channel =
			ibv_create_comp_channel(contexts[service.device_count]);

		if (!channel || fcntl(channel->fd, F_SETFL, O_NONBLOCK))
			error = -errno;
		else
			service.completions[service.device_count++] = channel;
	}
	rdma_free_devices(contexts);
	if (!error)
		error = vb_thread_start(&thread, "verbena-rsocket", serve, NULL);
	service.running = !error;
	return error ? error : -pthread_detach(thread);
}

int rs_service_admit(struct rs_socket *socket)
{
	int error = service.running ? 0 : start();

	if (!error && rdma_create_id(service.events, &socket->id, socket, RDMA_PS_TCP))
		error = -errno;
	return error;
}

void rs_service_forget(void)
{
	service = (typeof(service)){ 0 };
}
