/*
 * Under verbena/udp/, a process holds these names:
 *   block/BLOCK                          its QP numbers, and the way to reach it
 *   port/ADDRESS/SERVICE                 a port of the connection manager
 *   ADDRESS/index/BLOCK/INDEX            where its socket is in the address's group
 *   ADDRESS/service/BLOCK/SERVICE        that it listens there
 * They do not name the user, who has another id in each user namespace but one group of sockets.
 * Another user can forge them, and so lead packets to the wrong one of our processes, but no
 * further.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "drivers/udp/udp.h"
#include "os/local_socket.h"

struct ibta_name udp_name(const struct udp_channel *channel, const char *format, ...)
{
	char scope[80] = UDP_SCOPE, rest[40];
	va_list arguments;

	if (channel) {
		union vb_address local = udp_socket_address(&channel->local, 0, channel->interface);

		(void)snprintf(scope, sizeof(scope), UDP_SCOPE "/%s%%%u",
			       vb_address_text(&local).text, local.v6.sin6_scope_id);
	}
	va_start(arguments, format);
	(void)vsnprintf(rest, sizeof(rest), format, arguments);
	va_end(arguments);
	return ibta_name(scope, "%s", rest);
}

int udp_publish_index(const struct udp_channel *channel, uint32_t index)
{
	return vb_local_listen(NULL, udp_name(channel, "index/%u/%u", udp_self.block, index).text);
}

int udp_publish_service(const struct udp_channel *channel, uint32_t service)
{
	return vb_local_listen(NULL,
			       udp_name(channel, "service/%u/%u", udp_self.block, service).text);
}

struct search {
	char part[32];
	bool found;
};

static void look_in(const char *name, void *context)
{
	struct search *search = context;

	search->found |= strstr(name, search->part) != NULL;
}

bool udp_is_member(const union ibv_gid *host, uint32_t block)
{
	union vb_address address = udp_socket_address(host, 0, 0);
	struct search search = { 0 };

	(void)snprintf(search.part, sizeof(search.part), "/index/%u/", block);
	vb_local_list(udp_name(NULL, "%s%%", vb_address_text(&address).text).text, look_in,
		      &search);
	return search.found;
}

static void add_service(struct udp_roster *roster, struct udp_service service)
{
	struct udp_service *services = roster->services;

	if (powerof2(roster->service_count))
		services = reallocarray(services, 2 * roster->service_count + 1, sizeof(*services));
	if (!services)
		return;
	services[roster->service_count++] = service;
	roster->services = services;
}

static void add_name(const char *name, void *context)
{
	struct udp_roster *roster = context;
	char *rest = strchr(name, '/');
	unsigned long block = rest ? strtoul(rest + 1, &rest, 10) : UDP_NO_BLOCK;

	if (block == UDP_NO_BLOCK || block > IBTA_LAST_BLOCK || *rest != '/')
		return;
	uint32_t value = (uint32_t)strtoul(rest + 1, NULL, 10);

	if (!strncmp(name, "service/", strlen("service/"))) {
		add_service(roster, (struct udp_service){ value, (uint32_t)block });
	} else if (value != UDP_NO_INDEX) {
		/* One that is moving has two names for a moment, and sockets move only down. */
		roster->members += roster->index_of[block] == UDP_NO_INDEX;
		roster->index_of[block] = MIN(roster->index_of[block], value);
	}
}

static bool same_roster(const struct udp_roster *a, const struct udp_roster *b)
{
	return a->service_count == b->service_count &&
	       !memcmp(a->index_of, b->index_of, sizeof(a->index_of)) &&
	       (!a->service_count ||
		!memcmp(a->services, b->services, a->service_count * sizeof(*a->services)));
}

int udp_roster_read(struct udp_channel *channel)
{
	struct udp_roster roster = { 0 };

	memset(roster.index_of, 0xff, sizeof(roster.index_of));
	int error = vb_local_list(udp_name(channel, "%s", "").text, add_name, &roster);

	if (error) {
		free(roster.services);
		return error;
	}
	bool changed = !same_roster(&roster, &channel->roster);

	free(channel->roster.services);
	channel->roster = roster;
	return changed;
}
