#include "drivers/udp/gids.h"

#include <stdlib.h>

#include "drivers/ibta/node.h"

/* Programs hard-code 0 as on InfiniBand, 1 as on rxe and 3 as on mlx5. */
#define MAIN_INDEXES (VB_BIT(0) | VB_BIT(1) | VB_BIT(3))

/* An entry whose interface index is zero is empty. */
static struct vb_host_address tables[VB_MAX_DEVICES][UDP_GIDS];

union ibv_gid udp_gid_of(const struct vb_host_address *address)
{
	union ibv_gid gid;

	memcpy(gid.raw, &address->ip, sizeof(gid.raw));
	return gid;
}

union vb_address udp_socket_address(const union ibv_gid *gid, uint16_t port, unsigned int interface)
{
	union vb_address address = vb_address_from_gid(gid, port);

	if (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
		address.v6.sin6_scope_id = interface;
	return address;
}

/* Zero if it cannot be the main address. */
static unsigned int merit(const struct vb_host_address *address, const char *interface)
{
	bool ipv4 = IN6_IS_ADDR_V4MAPPED(&address->ip);

	if (interface[0] ? strcmp(address->interface, interface) != 0 : !ipv4)
		return 0;
	if (!ipv4)
		return IN6_IS_ADDR_LINKLOCAL(&address->ip) ? 1 : 2;
	return address->loopback ? 3 : address->default_route ? 5 : 4;
}

/* Lower comes first. A host of containers has many link-local addresses that nobody uses. */
enum rank {
	BESIDE_MAIN,
	LOOPBACK,
	ELSEWHERE,
	LINK_LOCAL,
	RANKS
};

static enum rank rank(const struct vb_host_address *address, const struct vb_host_address *main)
{
	if (IN6_IS_ADDR_LINKLOCAL(&address->ip))
		return address->index == main->index ? LINK_LOCAL : RANKS;
	return address->index == main->index ? BESIDE_MAIN
	       : address->loopback	     ? LOOPBACK
					     : ELSEWHERE;
}

static void fill(struct vb_host_address table[UDP_GIDS], const struct vb_host_address *main,
		 const struct vb_host_address *all, size_t count)
{
	unsigned int next = 0;

	for (unsigned int index = 0; index < UDP_GIDS; index++)
		if (MAIN_INDEXES & VB_BIT(index))
			table[index] = *main;
	for (enum rank wanted = 0; wanted < RANKS; wanted++) {
		for (const struct vb_host_address *one = all; one < all + count; one++) {
			while (next < UDP_GIDS && table[next].index)
				next++;
			if (next < UDP_GIDS && one != main && rank(one, main) == wanted)
				table[next] = *one;
		}
	}
}

bool udp_gids_load(struct vb_device *device)
{
	const char *interface = device->config->interface;
	struct vb_host_address *all, *main = NULL;
	size_t count = vb_host_addresses(&all);

	for (size_t i = 0; i < count; i++)
		if (merit(&all[i], interface) > (main ? merit(main, interface) : 0))
			main = &all[i];
	memset(tables[device->index], 0, sizeof(tables[0]));
	if (main) {
		union ibv_gid gid = udp_gid_of(main);
		size_t overhead = MIN(vb_roce_overhead(&gid), main->mtu);

		fill(tables[device->index], main, all, count);
		device->port.active_mtu =
			MAX(ibta_mtu_within((uint32_t)(main->mtu - overhead)), IBV_MTU_256);
	}
	free(all);
	return main;
}

const struct vb_host_address *udp_gid_at(const struct vb_device *device, uint32_t index)
{
	const struct vb_host_address *entry = &tables[device->index][index];

	return entry->index ? entry : NULL;
}

static const struct vb_host_address *search(const struct vb_host_address table[UDP_GIDS],
					    const union ibv_gid *gid)
{
	for (const struct vb_host_address *entry = table; entry < table + UDP_GIDS; entry++)
		if (entry->index && !memcmp(&entry->ip, gid->raw, sizeof(gid->raw)))
			return entry;
	return NULL;
}

const struct vb_host_address *udp_gid_lookup(const struct vb_device *device,
					     const union ibv_gid *gid)
{
	return search(tables[device->index], gid);
}

bool udp_gid_is_ours(const union ibv_gid *gid)
{
	for (size_t device = 0; device < VB_MAX_DEVICES; device++)
		if (search(tables[device], gid))
			return true;
	return false;
}

void udp_gids_each(void (*visit)(const union ibv_gid *gid, void *context), void *context)
{
	for (size_t device = 0; device < VB_MAX_DEVICES; device++) {
		for (const struct vb_host_address *entry = tables[device];
		     entry < tables[device] + UDP_GIDS; entry++) {
			union ibv_gid gid = udp_gid_of(entry);

			if (search(tables[device], &gid) == entry)
				visit(&gid, context);
		}
	}
}
