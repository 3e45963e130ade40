#include "cm/ib_connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "os/random.h"
#include "util/number.h"

/* Doubling from here to the advertised timeout makes one lost message cheap. */
#define FIRST_REPEAT (100 * VB_MILLISECOND)

static int compare_numbers(const struct vb_ib_connection *a, const struct vb_ib_connection *b)
{
	return (a->number > b->number) - (a->number < b->number);
}

static uint64_t rank_with_peer(const struct vb_ib_connection *connection)
{
	return connection->passive ? UINT64_C(1) << 32 | connection->peer_number
				   : connection->number;
}

static int compare_peers(const struct vb_ib_connection *a, const struct vb_ib_connection *b)
{
	int order = memcmp(&a->peer, &b->peer, sizeof(a->peer));

	if (order)
		return order;
	return (rank_with_peer(a) > rank_with_peer(b)) - (rank_with_peer(a) < rank_with_peer(b));
}

static RB_HEAD(number_tree, vb_ib_connection) numbers;
static RB_HEAD(peer_tree, vb_ib_connection) peers;
RB_GENERATE_INTERNAL(number_tree, vb_ib_connection, by_number, compare_numbers,
		     __attribute__((unused)) static)
RB_GENERATE_INTERNAL(peer_tree, vb_ib_connection, by_peer, compare_peers,
		     __attribute__((unused)) static)

static const struct vb_cm_driver *driver_of(const struct vb_ib_path *path)
{
	return path->device->driver->cm;
}

static struct vb_ib_peer peer_at(const struct vb_ib_path *path)
{
	struct vb_ib_peer peer = { .driver = driver_of(path) };

	if (peer.driver->lossy)
		peer.host = path->address.grh.dgid;
	else
		peer.route = path->route;
	return peer;
}

struct vb_ib_connection *vb_ib_create(const struct vb_ib_path *path)
{
	struct vb_ib_connection *connection = calloc(1, sizeof(*connection));

	if (!connection)
		return NULL;
	connection->path = *path;
	do {
		connection->transaction = vb_random();
		connection->number = (uint32_t)connection->transaction;
		if (driver_of(path)->make_id)
			connection->number = driver_of(path)->make_id(path, connection->number);
	} while (!connection->number || RB_INSERT(number_tree, &numbers, connection));
	connection->psn = (connection->transaction >> 32) & VB_IB_24_BITS;
	return connection;
}

static void unfile(struct vb_ib_connection *connection)
{
	if (connection->filed)
		RB_REMOVE(peer_tree, &peers, connection);
	connection->filed = false;
}

void vb_ib_file(struct vb_ib_connection *connection)
{
	struct vb_ib_connection *ended;

	connection->peer = peer_at(&connection->path);
	/* The peer may use a number again while our program still has the old id. */
	while ((ended = RB_INSERT(peer_tree, &peers, connection)))
		unfile(ended);
	connection->filed = true;
}

void vb_ib_destroy(struct vb_ib_connection *connection)
{
	vb_timer_stop(&connection->timer);
	unfile(connection);
	RB_REMOVE(number_tree, &numbers, connection);
	free(connection);
}

static struct vb_ib_connection *find_number(uint32_t number)
{
	struct vb_ib_connection key = { .number = number };

	return RB_FIND(number_tree, &numbers, &key);
}

struct vb_ib_connection *vb_ib_find(const struct vb_ib_path *path, uint32_t number)
{
	struct vb_ib_connection *found = find_number(number);
	struct vb_ib_peer peer = peer_at(path);

	return found && found->filed && !memcmp(&found->peer, &peer, sizeof(peer)) ? found : NULL;
}

struct vb_ib_connection *vb_ib_find_passive(const struct vb_ib_path *path, uint32_t peer_number)
{
	struct vb_ib_connection key = { .peer_number = peer_number,
					.passive = true,
					.peer = peer_at(path) };

	return RB_FIND(peer_tree, &peers, &key);
}

struct vb_ib_message *vb_ib_compose(struct vb_ib_connection *connection, enum vb_ib_kind kind,
				    const void *data, uint8_t size)
{
	connection->last = (struct vb_ib_message){
		.kind = kind,
		.transaction = connection->transaction,
		.sender_id = connection->number,
		.receiver_id = connection->peer_number,
	};
	if (size)
		memcpy(connection->last.data, data, size);
	return &connection->last;
}

int vb_ib_send(struct vb_ib_connection *connection)
{
	return driver_of(&connection->path)->send(&connection->path, &connection->last);
}

static struct vb_ib_connection *timed(struct vb_timer *timer)
{
	return vb_container_of(timer, struct vb_ib_connection, timer);
}

static void leave_timewait(struct vb_timer *timer)
{
	timed(timer)->state = VB_IB_CLOSED;
	vb_cm_raise(timed(timer)->id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, NULL);
}

void vb_ib_enter(struct vb_ib_connection *connection, enum vb_ib_state state)
{
	connection->state = state;
	vb_timer_stop(&connection->timer);
	if (state == VB_IB_TIMEWAIT)
		vb_timer_start(&connection->timer, vb_ib_duration(connection->id->ack_timeout),
			       leave_timewait);
}

void vb_ib_end(struct vb_ib_connection *connection, enum rdma_cm_event_type event, int status,
	       const void *data, uint8_t size)
{
	struct vb_cm_id *id = connection->id;

	if (connection->state >= VB_IB_TIMEWAIT)
		return;
	/* Only once there was a reply can a QP have sent anything. */
	vb_ib_enter(connection,
		    connection->state >= VB_IB_REP_SENT ? VB_IB_TIMEWAIT : VB_IB_CLOSED);
	if (id->state >= VB_CM_CONNECTED)
		vb_cm_disconnected(id, MIN(status, 0));
	else
		vb_cm_failed(id, event, status, data, size);
}

static void repeat(struct vb_timer *timer)
{
	struct vb_ib_connection *connection = timed(timer);

	if (vb_now() >= connection->give_up_at) {
		vb_ib_end(connection, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, NULL, 0);
		return;
	}
	vb_ib_send(connection);
	connection->repeat_after =
		MIN(2 * connection->repeat_after, vb_ib_duration(VB_IB_CM_TIMEOUT));
	vb_timer_start(timer, connection->repeat_after, repeat);
}

int vb_ib_ask(struct vb_ib_connection *connection, enum vb_ib_state state)
{
	int error = vb_ib_send(connection);

	vb_ib_enter(connection, state);
	if (!driver_of(&connection->path)->lossy)
		return error;
	connection->repeat_after = FIRST_REPEAT;
	connection->give_up_at = vb_now() + VB_IB_CM_RETRIES * vb_ib_duration(VB_IB_CM_TIMEOUT);
	vb_timer_start(&connection->timer, FIRST_REPEAT, repeat);
	return error == -ECONNREFUSED ? error : 0;
}

/* Ends a connection as a rejection would that came from the peer's kernel. */
static void refuse(struct vb_ib_connection *connection, enum vb_ib_reason reason)
{
	static const uint8_t zeros[VB_IB_REJ_DATA];

	if (vb_cm_is_datagram(connection->id))
		vb_ib_end(connection, RDMA_CM_EVENT_UNREACHABLE,
			  reason == VB_IB_NO_LISTENER ? VB_IB_SIDR_NO_LISTENER
						      : VB_IB_SIDR_REJECTED,
			  zeros, VB_IB_SIDR_REP_DATA);
	else
		vb_ib_end(connection, RDMA_CM_EVENT_REJECTED, (int)reason, zeros, VB_IB_REJ_DATA);
}

static void request_again(struct vb_timer *timer)
{
	struct vb_ib_connection *connection = timed(timer);

	connection->path.route = 0;
	connection->last.transaction = connection->transaction = vb_random();
	vb_ib_resume(connection->number, false);
}

void vb_ib_found_no_listener(struct vb_ib_connection *connection)
{
	if (!vb_cm_listener_may_return(connection->id)) {
		refuse(connection, VB_IB_NO_LISTENER);
		return;
	}
	unfile(connection);
	vb_timer_start(&connection->timer, VB_CM_RETRY_DELAY, request_again);
}

int vb_ib_request(struct vb_ib_connection *connection)
{
	int error = vb_ib_ask(connection, VB_IB_REQ_SENT);

	if (!error)
		vb_ib_file(connection);
	else if (error == -ECONNREFUSED)
		vb_ib_found_no_listener(connection);
	return error == -ECONNREFUSED || error == -EINPROGRESS ? 0 : error;
}

void vb_ib_resume(uint32_t sender_id, bool refused)
{
	struct vb_ib_connection *connection = find_number(sender_id);
	int error = 0;

	if (!connection || connection->filed || connection->state != VB_IB_REQ_SENT)
		return;
	if (refused)
		vb_ib_found_no_listener(connection);
	else
		error = vb_ib_request(connection);
	if (error)
		vb_ib_end(connection, RDMA_CM_EVENT_UNREACHABLE, error, NULL, 0);
}

void vb_ib_route_lost(const struct vb_cm_driver *driver, uint64_t route)
{
	struct vb_ib_connection key = { .peer = { .driver = driver, .route = route } }, *connection;

	while ((connection = RB_NFIND(peer_tree, &peers, &key)) &&
	       !memcmp(&connection->peer, &key.peer, sizeof(key.peer))) {
		unfile(connection);
		refuse(connection, VB_IB_BY_CONSUMER);
	}
}

void vb_ib_ids_lost(const struct vb_cm_driver *driver, const union ibv_gid *host, uint32_t first,
		    uint32_t count)
{
	struct vb_ib_connection key = { .peer = { .driver = driver, .host = *host } };

	for (struct vb_ib_connection *connection = RB_NFIND(peer_tree, &peers, &key);
	     connection && !memcmp(&connection->peer, &key.peer, sizeof(key.peer));
	     connection = RB_NEXT(peer_tree, &peers, connection))
		if (connection->peer_number - first < count &&
		    connection->state < VB_IB_DREQ_RECEIVED)
			refuse(connection, VB_IB_BY_CONSUMER);
}

/* A kernel would do this for us. On a path that is not lossy, the peer sees us go. */
void vb_ib_exit(void)
{
	struct vb_ib_connection *connection;

	RB_FOREACH(connection, peer_tree, &peers)
	if (connection->peer.driver->lossy)
		vb_ib_abandon(connection, NULL, 0);
}

void vb_ib_forget(void)
{
	RB_INIT(&numbers);
	RB_INIT(&peers);
}
