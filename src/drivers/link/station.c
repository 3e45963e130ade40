/*
 * This process among the others of its user, host and fabric. Under verbena/USER/link/FABRIC/, it
 * holds these names of local sockets, besides its ports:
 *   station/STATION                      its number; a connection to it hangs up when it dies
 *   service/ADDRESS/SERVICE/STATION      that it listens there
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/process.h"
#include "core/watch.h"
#include "drivers/ibta/gids.h"
#include "drivers/ibta/ports.h"
#include "drivers/link/link.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/random.h"
#include "wire/crc.h"

struct vigil {
	struct vb_list entry;
	struct vb_watch watch;
	uint32_t station; /* zero if the other end keeps it */
};

static struct {
	uint32_t station;
	unsigned int links;
	struct vb_watch door;
	struct vb_list vigils;
} self;

/* A fabric may be a long path. */
const char *link_scope(void)
{
	static char scope[sizeof("link/12345678")];
	const char *fabric = vb_process_config()->fabric;

	if (!*scope)
		(void)snprintf(scope, sizeof(scope), "link/%08x",
			       vb_crc32(0, fabric, strlen(fabric)));
	return scope;
}

static struct ibta_name station_name(uint32_t station)
{
	return ibta_name(link_scope(), "station/%u", station);
}

bool link_station_is_live(uint32_t station)
{
	int socket = vb_local_connect(NULL, station_name(station).text);

	vb_fd_close(socket);
	return socket != -ECONNREFUSED;
}

static void end_vigil(struct vigil *vigil)
{
	vb_watch_close(&vigil->watch);
	vb_list_remove(&vigil->entry);
	free(vigil);
}

/* Nothing is ever sent, so any event is the hang-up. */
static void hung_up(struct vb_watch *watch, unsigned int events)
{
	struct vigil *vigil = vb_container_of(watch, struct vigil, watch);
	uint32_t station = vigil->station;

	end_vigil(vigil);
	if (station)
		link_station_lost(station);
}

static void start_vigil(int socket, uint32_t station)
{
	struct vigil *vigil = vb_watcher_create(struct vigil, socket, hung_up);

	if (!vigil)
		return;
	vigil->station = station;
	vb_list_append(&self.vigils, &vigil->entry);
}

void link_watch(const union ibv_gid *host, uint32_t station)
{
	if (!station || station == self.station || !ibta_gid_is_ours(host))
		return;
	vb_list_each(vigil, &self.vigils, struct vigil, entry)
		if (vigil->station == station)
			return;
	start_vigil(vb_local_connect(NULL, station_name(station).text), station);
}

static void admit(struct vb_watch *door, unsigned int events)
{
	int socket = vb_local_accept(door->fd);

	start_vigil(socket, 0);
	if (socket < 0 && socket != -EAGAIN && socket != -EACCES)
		vb_watch_pause(door);
}

static int claim_station(void)
{
	uint32_t start = (uint32_t)(vb_random() % IBTA_LAST_BLOCK);
	int door = -EADDRINUSE;

	for (uint32_t tried = 0; tried < IBTA_LAST_BLOCK && door == -EADDRINUSE; tried++) {
		self.station = (start + tried) % IBTA_LAST_BLOCK + 1;
		door = vb_local_listen(NULL, station_name(self.station).text);
	}
	vb_list_init(&self.vigils);
	return door < 0 ? door : vb_watch_open(&self.door, door, POLLIN, admit);
}

/* A process has the same station on all its links. */
int link_join(char why[VB_LINK_WHY])
{
	int error = self.links ? 0 : claim_station();

	if (error) {
		(void)snprintf(why, VB_LINK_WHY, "cannot claim one of the fabric's %d stations: %s",
			       IBTA_LAST_BLOCK, strerror(-error));
		return error;
	}
	self.links++;
	return (int)self.station;
}

void link_leave(void)
{
	if (--self.links)
		return;
	vb_watch_close(&self.door);
	vb_list_each(vigil, &self.vigils, struct vigil, entry)
		end_vigil(vigil);
}

void link_forget(void)
{
	if (self.links)
		vb_process_abandon(self.vigils.next);
	self = (typeof(self)){ 0 };
}

int link_publish(void *channel, const union ibv_gid *local, uint32_t service)
{
	return vb_local_listen(NULL, ibta_name(link_scope(), "service/%s/%u/%u",
					       vb_gid_text(local).text, service, self.station)
					     .text);
}

static void take_station(const char *text, void *station)
{
	unsigned long number = strtoul(text, NULL, 10);

	if (number <= IBTA_LAST_BLOCK)
		*(uint32_t *)station = (uint32_t)number;
}

uint32_t link_listener(const union ibv_gid *local, uint32_t service)
{
	struct ibta_name start =
		ibta_name(link_scope(), "service/%s/%u/", vb_gid_text(local).text, service);
	uint32_t station = VB_LINK_EVERYONE;

	vb_local_list(start.text, take_station, &station);
	return station;
}
