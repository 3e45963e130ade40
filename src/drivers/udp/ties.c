/*
 * This process's block, and its ties to others: local sockets that hang up when the other end
 * dies, and that carry the packets that went astray. Only the same user can make one.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/process.h"
#include "core/watch.h"
#include "drivers/udp/udp.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/random.h"

#define ACCEPT_PAUSE (10 * VB_MILLISECOND)

struct tie {
	struct vb_list entry;
	struct vb_watch watch;
	uint32_t block; /* UDP_NO_BLOCK if the other end made it */
	bool connected; /* through the connection manager */
};

/* The route alone is a warning that packets may go astray. */
struct parcel {
	struct vb_route route;
	uint8_t bytes[UDP_LARGEST_PACKET];
};

struct udp_member udp_self;

static struct {
	struct vb_watch door;
	struct vb_timer pause;
	struct vb_list all;
} ties;

static struct ibta_name block_name(uint32_t block)
{
	return udp_name(NULL, "block/%u", block);
}

static void untie(struct tie *tie)
{
	vb_watch_close(&tie->watch);
	vb_list_remove(&tie->entry);
	free(tie);
}

static void mourn(const union ibv_gid *host, void *block)
{
	ibta_link_loses(&vb_udp_driver, host, *(const uint32_t *)block);
}

static void take_parcel(struct vb_watch *watch, unsigned int events)
{
	struct tie *tie = vb_container_of(watch, struct tie, watch);
	struct parcel parcel;
	ssize_t size = vb_local_receive(watch->fd, &parcel, sizeof(parcel), NULL);
	const struct vb_frame frame = { parcel.bytes,
					(uint32_t)((size_t)size - sizeof(parcel.route)) };

	if (size > (ssize_t)sizeof(parcel.route))
		ibta_link_delivers(&vb_udp_driver, &parcel.route, &frame, 1);
	if (size > 0)
		udp_groups_review(UDP_WARNED);
	if (size > 0 || size == -EAGAIN)
		return;

	uint32_t block = tie->connected ? tie->block : UDP_NO_BLOCK;

	untie(tie);
	udp_groups_review(UDP_MEMBERS_CHANGED);
	if (block != UDP_NO_BLOCK)
		ibta_gids_each(mourn, &block);
}

static struct tie *add_tie(int socket, uint32_t block)
{
	struct tie *tie = socket < 0 ? NULL : calloc(1, sizeof(*tie));

	if (!tie) {
		vb_fd_close(socket);
		return NULL;
	}
	if (vb_watch_open(&tie->watch, socket, POLLIN, take_parcel)) {
		free(tie);
		return NULL;
	}
	tie->block = block;
	vb_list_append(&ties.all, &tie->entry);
	return tie;
}

static struct tie *tie_to(uint32_t block)
{
	vb_list_each(tie, &ties.all, struct tie, entry)
		if (tie->block == block)
			return tie;
	return add_tie(vb_local_connect(NULL, block_name(block).text), block);
}

void udp_tie(uint32_t block)
{
	tie_to(block);
}

void udp_watch(const union ibv_gid *host, uint32_t block)
{
	bool other = block != udp_self.block && block != UDP_NO_BLOCK;
	struct tie *tie = other && ibta_gid_is_ours(host) ? tie_to(block) : NULL;

	if (tie)
		tie->connected = true;
}

void udp_forward(uint32_t block, const struct vb_route *route, const struct vb_frame *frame)
{
	const struct tie *tie = tie_to(block);
	struct parcel parcel = { 0 };

	if (frame) {
		parcel.route = *route;
		memcpy(parcel.bytes, frame->bytes, frame->size);
	}
	size_t size = sizeof(parcel.route) + (frame ? frame->size : 0);

	if ((!tie || vb_local_send(tie->watch.fd, &parcel, size, NULL, 0)) && frame)
		ibta_link_drops(&vb_udp_driver, IBTA_DROP_OVERLOAD);
}

static void resume_accepting(struct vb_timer *timer)
{
	vb_watch_change(&ties.door, POLLIN);
}

static void accept_tie(struct vb_watch *door, unsigned int events)
{
	int socket = vb_local_accept(door->fd);

	add_tie(socket, UDP_NO_BLOCK);
	if (socket >= 0 || socket == -EAGAIN || socket == -EACCES)
		return;
	/* Out of descriptors: the caller stays queued, and would wake us without end. */
	vb_watch_change(door, 0);
	vb_timer_start(&ties.pause, ACCEPT_PAUSE, resume_accepting);
}

/* Starting at random makes it unlikely that a stale QP number reaches a new process. */
int udp_join(char why[VB_LINK_WHY])
{
	uint32_t start = (uint32_t)(vb_random() % IBTA_LAST_BLOCK);
	int door = -EADDRINUSE;

	for (uint32_t tried = 0; tried < IBTA_LAST_BLOCK && door == -EADDRINUSE; tried++) {
		udp_self.block = (start + tried) % IBTA_LAST_BLOCK + 1;
		door = vb_local_listen(NULL, block_name(udp_self.block).text);
	}
	int error = door < 0 ? door : vb_watch_open(&ties.door, door, POLLIN, accept_tie);

	vb_list_init(&udp_self.channels);
	vb_list_init(&ties.all);
	if (error == -EADDRINUSE)
		(void)snprintf(why, VB_LINK_WHY, "%d of this user's processes have it open already",
			       IBTA_LAST_BLOCK);
	else if (error)
		(void)snprintf(why, VB_LINK_WHY, "cannot claim QP numbers: %s", strerror(-error));
	return error ? error : (int)udp_self.block;
}

void udp_leave(void)
{
	udp_groups_stop();
	vb_timer_stop(&ties.pause);
	vb_watch_close(&ties.door);
	vb_list_each(tie, &ties.all, struct tie, entry)
		untie(tie);
}

void udp_forget(void)
{
	udp_groups_forget();
	vb_process_abandon(ties.all.next);
	ties = (typeof(ties)){ 0 };
}
