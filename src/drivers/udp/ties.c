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

struct tie {
	struct vb_list entry;
	struct vb_watch watch;
	uint32_t block;	 /* UDP_NO_BLOCK if the other end made it */
	bool introduced; /* the other end has our receipts */
};

/* A process with which we have a connection. */
struct partner {
	struct vb_list entry;
	union ibv_gid host;
	uint32_t block;
	bool dead;
};

/*
 * The route alone is a warning that packets may go astray. The block alone is an introduction, and
 * comes with its sender's receipts.
 */
struct parcel {
	union {
		struct vb_route route;
		uint32_t block;
	};
	uint8_t bytes[UDP_LARGEST_PACKET];
};

struct udp_member udp_self;

static struct {
	struct vb_watch door;
	struct vb_timer mourning;
	struct vb_list all, partners;
} ties;

static struct ibta_name block_name(uint32_t block)
{
	return udp_name(NULL, "block/%u", block);
}

bool udp_block_is_taken(uint32_t block)
{
	return vb_local_name_is_live(NULL, block_name(block).text);
}

static void untie(struct tie *tie)
{
	vb_watch_close(&tie->watch);
	vb_list_remove(&tie->entry);
	free(tie);
}

/* Reading the last words of the dead may add to the partners. */
static void mourn(struct vb_timer *timer)
{
	vb_list_each(partner, &ties.partners, struct partner, entry) {
		if (!partner->dead)
			continue;
		ibta_link_loses(&vb_udp_driver, &partner->host, partner->block);
		vb_list_remove(&partner->entry);
		free(partner);
	}
}

static void note_death(uint32_t block)
{
	vb_list_each(partner, &ties.partners, struct partner, entry)
		partner->dead |= partner->block == block;
	vb_timer_start(&ties.mourning, 0, mourn);
}

static void open_parcel(struct parcel *parcel, size_t size, int receipts)
{
	const struct vb_frame frame = { parcel->bytes, (uint32_t)(size - sizeof(parcel->route)) };

	if (size > sizeof(parcel->route))
		ibta_link_delivers(&vb_udp_driver, &parcel->route, &frame, 1);
	if (size != sizeof(parcel->block))
		udp_groups_review(UDP_WARNED);
	else if (parcel->block - 1 < IBTA_LAST_BLOCK)
		udp_receipts_adopt(parcel->block, receipts);
}

static void take_parcel(struct vb_watch *watch, unsigned int events)
{
	struct tie *tie = vb_container_of(watch, struct tie, watch);
	int fds[VB_LOCAL_MAX_FDS] = { -1, -1, -1 };
	struct parcel parcel;
	ssize_t size = vb_local_receive(watch->fd, &parcel, sizeof(parcel), fds);

	if (size > 0)
		open_parcel(&parcel, (size_t)size, fds[0]);
	for (size_t i = 0; i < VB_LOCAL_MAX_FDS; i++)
		vb_fd_close(fds[i]);
	if (size > 0 || size == -EAGAIN)
		return;
	note_death(tie->block);
	udp_receipts_review();
	untie(tie);
	udp_groups_review(UDP_MEMBERS_CHANGED);
}

static struct tie *add_tie(int socket, uint32_t block)
{
	struct tie *tie = vb_watcher_create(struct tie, socket, take_parcel);

	if (!tie)
		return NULL;
	tie->block = block;
	vb_list_append(&ties.all, &tie->entry);
	return tie;
}

static struct tie *tie_to(uint32_t block)
{
	vb_list_each(tie, &ties.all, struct tie, entry)
		if (tie->block == block)
			return tie;
	int socket = vb_local_connect(NULL, block_name(block).text);

	if (socket == -ECONNREFUSED)
		note_death(block);
	return add_tie(socket, block);
}

void udp_tie(uint32_t block)
{
	tie_to(block);
}

/* Any other stack's ids may look like a block's, but it cannot be where we have a socket. */
static bool is_one_of_us(const union ibv_gid *host, uint32_t block)
{
	vb_list_each(channel, &udp_self.channels, struct udp_channel, entry)
		if (!memcmp(channel->local.raw, host->raw, sizeof(host->raw)))
			return true;
	return ibta_gid_is_ours(host) && udp_is_member(host, block);
}

static bool add_partner(const union ibv_gid *host, uint32_t block)
{
	vb_list_each(known, &ties.partners, struct partner, entry)
		if (known->block == block && !memcmp(known->host.raw, host->raw, sizeof(host->raw)))
			return true;
	struct partner *partner = is_one_of_us(host, block) ? malloc(sizeof(*partner)) : NULL;

	if (!partner)
		return false;
	*partner = (struct partner){ .host = *host, .block = block };
	vb_list_append(&ties.partners, &partner->entry);
	return true;
}

void udp_watch(const union ibv_gid *host, uint32_t block)
{
	if (block == udp_self.block || block == UDP_NO_BLOCK || !add_partner(host, block))
		return;
	struct tie *tie = tie_to(block);

	if (tie && !tie->introduced)
		tie->introduced = !udp_receipts_send(tie->watch.fd);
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

static void accept_tie(struct vb_watch *door, unsigned int events)
{
	int socket = vb_local_accept(door->fd);

	add_tie(socket, UDP_NO_BLOCK);
	if (socket < 0 && socket != -EAGAIN && socket != -EACCES)
		vb_watch_pause(door);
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

	if (!error && (error = udp_receipts_open()))
		vb_watch_close(&ties.door);
	vb_list_init(&udp_self.channels);
	vb_list_init(&ties.all);
	vb_list_init(&ties.partners);
	if (error == -EADDRINUSE)
		(void)snprintf(why, VB_LINK_WHY, "%d processes have it open already",
			       IBTA_LAST_BLOCK);
	else if (error)
		(void)snprintf(why, VB_LINK_WHY, "cannot claim QP numbers: %s", strerror(-error));
	return error ? error : (int)udp_self.block;
}

void udp_leave(void)
{
	udp_groups_stop();
	vb_watch_close(&ties.door);
	vb_list_each(tie, &ties.all, struct tie, entry)
		untie(tie);
	vb_timer_stop(&ties.mourning);
	vb_list_each(partner, &ties.partners, struct partner, entry)
		free(partner);
	udp_receipts_close();
}

void udp_forget(void)
{
	udp_receipts_forget();
	vb_process_abandon(ties.partners.next);
	udp_groups_forget();
	vb_process_abandon(ties.all.next);
	ties = (typeof(ties)){ 0 };
}
