/* Event channels, the ids on them, and their events. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cm/id.h"
#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/process.h"
#include "core/reserve.h"
#include "os/thread.h"

#define READER_NAP (100 * VB_MICROSECOND)
#define READER_NAPS 500

_Static_assert(sizeof(struct vb_cm_event) + UINT8_MAX <= VB_RESERVE_LARGEST, "any event fits");

static struct vb_list channels = VB_LIST_INIT(channels);
static struct vb_cm_channel *lingering;

void vb_cm_channels_forget(void)
{
	vb_list_each(channel, &channels, struct vb_cm_channel, node)
		vb_process_abandon(channel);
	vb_list_init(&channels);
	lingering = NULL;
}

int vb_cm_channel_create(struct vb_cm_channel **created)
{
	struct vb_cm_channel *channel = calloc(1, sizeof(*channel));
	int error = channel ? vb_event_queue_open(&channel->queue) : -ENOMEM;

	if (error) {
		free(channel);
		return error;
	}
	channel->rdma.fd = channel->queue.fd;
	channel->life = vb_cm_life;
	channel->holders = 1;
	vb_list_init(&channel->ids);
	vb_list_append(&channels, &channel->node);
	vb_hook(born, VB_CM_CHANNEL, channel);
	*created = channel;
	return 0;
}

static void let_go(struct vb_cm_channel *channel)
{
	if (!channel || --channel->holders)
		return;
	vb_list_remove(&channel->node);
	vb_event_queue_close(&channel->queue);
	vb_handle_free(channel);
}

int vb_cm_channel_destroy(struct vb_cm_channel *channel)
{
	int error = vb_cm_check_life(channel->life);

	if (error)
		return error;
	vb_hook(dying, VB_CM_CHANNEL, channel);
	vb_list_each(id, &channel->ids, struct vb_cm_id, node) {
		vb_cm_id_close(id);
		vb_list_remove(&id->node);
	}
	/*
	 * Programs leave an event thread waiting on a channel that they destroy. A kernel's slower
	 * teardown gives that thread time to get back into its wait; here the channel must stay.
	 */
	if (channel->has_had_waiter && !pthread_equal(channel->last_waiter, pthread_self())) {
		let_go(lingering);
		lingering = channel;
	} else {
		let_go(channel);
	}
	return 0;
}

void vb_cm_leave_channel(struct vb_cm_id *id)
{
	if (!vb_listed(&id->node))
		return;
	vb_list_remove(&id->node);
	if (id->synchronous) {
		vb_hook(dying, VB_CM_CHANNEL, id->rdma.channel);
		let_go(vb_cm_channel_of(id->rdma.channel));
	}
}

static struct vb_event_queue *queue_of(const struct vb_cm_id *id)
{
	return &vb_cm_channel_of(id->rdma.channel)->queue;
}

int vb_cm_migrate(struct vb_cm_id *id, struct vb_cm_channel *channel)
{
	bool synchronous = !channel;

	if (id->synchronous && (synchronous || &channel->rdma == id->rdma.channel))
		return vb_refuse(EINVAL, "the id is synchronous already");
	int error = synchronous ? vb_cm_channel_create(&channel) : vb_cm_check_life(channel->life);

	if (error)
		return error;
	vb_list_each(event, &id->unread, struct vb_cm_event, owned) {
		vb_event_queue_remove(queue_of(id), &event->queued);
		vb_event_queue_push(&channel->queue, &event->queued);
	}
	vb_cm_leave_channel(id);
	vb_list_append(&channel->ids, &id->node);
	id->rdma.channel = &channel->rdma;
	id->synchronous = synchronous;
	return 0;
}

struct vb_cm_event *vb_cm_event_make(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
				     const struct rdma_conn_param *param)
{
	uint8_t size = param ? param->private_data_len : 0;
	struct vb_cm_event *event = vb_reserve_allocate(sizeof(*event) + size);

	if (!event) {
		vb_log_error("out of memory: connection manager event %d is lost", type);
		return NULL;
	}
	event->rdma.id = &id->rdma;
	event->rdma.event = type;
	event->rdma.status = status;
	if (param && !vb_cm_is_datagram(id))
		event->rdma.param.conn = *param;
	/* The two kinds of parameters begin alike. */
	event->rdma.param.conn.private_data =
		size ? memcpy(event->data, param->private_data, size) : NULL;
	event->rdma.param.conn.private_data_len = size;
	return event;
}

void vb_cm_event_deliver(struct vb_cm_event *event)
{
	vb_list_remove(&event->queued);
	vb_event_queue_push(queue_of(event->owner), &event->queued);
}

void vb_cm_event_post(struct vb_cm_id *owner, struct vb_cm_event *event)
{
	if (!event)
		return;
	event->owner = owner;
	vb_hook(cm_raised, event);
	owner->unread_count++;
	vb_list_append(&owner->unread, &event->owned);
	if (!vb_hook_ask(delays_cm_event, event))
		vb_cm_event_deliver(event);
}

void vb_cm_raise(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
		 const struct rdma_conn_param *param)
{
	vb_cm_event_post(id, vb_cm_event_make(id, type, status, param));
}

void vb_cm_device_removed(const struct vb_device *device)
{
	vb_list_each(channel, &channels, struct vb_cm_channel, node)
		vb_list_each(id, &channel->ids, struct vb_cm_id, node)
			if (id->device == device && !id->closed)
				vb_cm_raise(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, NULL);
}

int vb_cm_write_event(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
		      uint64_t argument)
{
	struct vb_cm_event *event = vb_cm_event_make(id, type, status, NULL);

	if (!event)
		return -ENOMEM;
	memcpy(&event->rdma.param, &argument, sizeof(argument));
	vb_cm_event_post(id, event);
	return 0;
}

static void unqueue(struct vb_cm_event *event)
{
	event->owner->unread_count--;
	vb_list_remove(&event->owned);
	vb_event_queue_remove(queue_of(event->owner), &event->queued);
}

void vb_cm_event_drop(struct vb_cm_event *event)
{
	unqueue(event);
	if (event->rdma.listen_id) {
		vb_cm_id_close(vb_cm_id_of(event->rdma.id));
		vb_cm_id_free(vb_cm_id_of(event->rdma.id));
	}
	vb_reserve_free(event);
}

/*
 * A thread that saw the descriptor readable goes on to rdma_get_cm_event, and blocks there for
 * good if the event is withdrawn first. A kernel's slower teardown lets that thread win.
 */
void vb_cm_let_reader_finish(struct vb_cm_id *id)
{
	struct vb_cm_channel *channel = vb_cm_channel_of(id->rdma.channel);

	if (!id->unread_count || id->closed || !channel->has_had_waiter ||
	    channel->reader_is_away || channel->holders > 1 ||
	    pthread_equal(channel->last_waiter, pthread_self()) ||
	    !vb_event_queue_blocks(&channel->queue))
		return;
	for (int naps = 0; id->unread_count && !id->closed; naps++) {
		if (naps == READER_NAPS) {
			channel->reader_is_away = true;
			return;
		}
		vb_unlock();
		vb_thread_nap(READER_NAP);
		vb_lock();
	}
}

bool vb_cm_event_is_due(const struct vb_cm_id *id)
{
	return id->unread_count || id->state == VB_CM_CONNECTING || id->state == VB_CM_ACCEPTING ||
	       id->state == VB_CM_DISCONNECTING;
}

/* A requested id is on no channel until the program hears of it. */
static int hand_over(struct vb_cm_id *listener, struct vb_cm_id *id)
{
	id->rdma.context = listener->rdma.context;
	return vb_cm_migrate(id, listener->synchronous ? NULL
						       : vb_cm_channel_of(listener->rdma.channel));
}

static int take_first(struct vb_cm_channel *channel, struct vb_cm_event **taken)
{
	struct vb_cm_event *event =
		vb_container_of(channel->queue.events.next, struct vb_cm_event, queued);
	int error =
		event->rdma.listen_id ? hand_over(event->owner, vb_cm_id_of(event->rdma.id)) : 0;

	if (error) {
		vb_cm_event_drop(event);
		return error;
	}
	unqueue(event);
	event->owner->events_taken++;
	if (event->rdma.listen_id)
		vb_hook(born, VB_CM_ID, event->rdma.id);
	vb_cm_event_act(event);
	vb_hook(event_taken, VB_CM_EVENT, event->owner);
	vb_hook(cm_taken, event);
	*taken = event;
	return 0;
}

static void cancelled(void *channel)
{
	vb_enter();
	let_go(channel);
	vb_leave();
}

static int await_event(struct vb_cm_channel *channel)
{
	int error;

	pthread_cleanup_push(cancelled, channel);
	error = vb_event_queue_wait(&channel->queue);
	pthread_cleanup_pop(false);
	return error;
}

int vb_cm_event_take(struct vb_cm_channel *channel, struct vb_cm_event **taken)
{
	int error = vb_cm_check_life(channel->life);

	if (error)
		return error;
	channel->holders++;
	channel->last_waiter = pthread_self();
	channel->has_had_waiter = true;
	channel->reader_is_away = false;
	error = await_event(channel);
	if (!error)
		error = take_first(channel, taken);
	let_go(channel);
	return error;
}

static int release(struct vb_cm_event *event, struct vb_cm_id **owner)
{
	*owner = event->owner;
	if (!vb_hook_ask(keeps, event, event))
		vb_reserve_free(event);
	return 0;
}

int vb_cm_event_release(const struct vb_call *call, struct vb_cm_event *event,
			struct vb_cm_id **owner)
{
	if (!vb_observed())
		return release(event, owner);
	vb_enter();
	int error = vb_call_begin(call) ?: vb_hook_ask(cm_acknowledging, event);

	if (!error)
		error = release(event, owner);
	vb_call_end(call, error);
	vb_leave();
	return error;
}

#define NAME(event) [RDMA_CM_EVENT_##event] = "RDMA_CM_EVENT_" #event

const char *vb_cm_event_name(enum rdma_cm_event_type event)
{
	static const char *const names[] = {
		NAME(ADDR_RESOLVED),  NAME(ADDR_ERROR),	       NAME(ROUTE_RESOLVED),
		NAME(ROUTE_ERROR),    NAME(CONNECT_REQUEST),   NAME(CONNECT_RESPONSE),
		NAME(CONNECT_ERROR),  NAME(UNREACHABLE),       NAME(REJECTED),
		NAME(ESTABLISHED),    NAME(DISCONNECTED),      NAME(DEVICE_REMOVAL),
		NAME(MULTICAST_JOIN), NAME(MULTICAST_ERROR),   NAME(ADDR_CHANGE),
		NAME(TIMEWAIT_EXIT),  NAME(ADDRINFO_RESOLVED), NAME(ADDRINFO_ERROR),
	};

	return (size_t)event < vb_count_of(names) ? names[event] : "UNKNOWN EVENT";
}
