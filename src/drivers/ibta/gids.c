#include "drivers/ibta/gids.h"

#include <errno.h>
#include <stdlib.h>

#include "core/log.h"
#include "drivers/ibta/node.h"
#include "drivers/isal.h"

/* Programs hard-code 0 as on InfiniBand, 1 as on rxe and 3 as on mlx5. */
#define MAIN_INDEXES (VB_BIT(0) | VB_BIT(1) | VB_BIT(3))

/* An entry whose interface index is zero is empty. */
static struct vb_host_address tables[VB_MAX_DEVICES][IBTA_GIDS];

static struct vb_host_address *table_of(const struct vb_device *device)
{
	return tables[device->config - vb_process_config()->devices];
}

union ibv_gid ibta_gid_of(const struct vb_host_address *address)
{
	union ibv_gid gid;

	memcpy(gid.raw, &address->ip, sizeof(gid.raw));
	return gid;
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

static void fill(struct vb_host_address table[IBTA_GIDS], const struct vb_host_address *main,
		 const struct vb_host_address *all, size_t count)
{
	unsigned int next = 0;

	for (unsigned int index = 0; index < IBTA_GIDS; index++)
		if (MAIN_INDEXES & VB_BIT(index))
			table[index] = *main;
	for (enum rank wanted = 0; wanted < RANKS; wanted++) {
		for (const struct vb_host_address *one = all; one < all + count; one++) {
			while (next < IBTA_GIDS && table[next].index)
				next++;
			if (next < IBTA_GIDS && one != main && rank(one, main) == wanted)
				table[next] = *one;
		}
	}
}

/* Gives -ENODEV if the interface has no address. */
static int load(struct vb_device *device)
{
	const char *interface = device->config->interface;
	struct vb_host_address *all, *main = NULL;
	int count = vb_host_addresses(&all);

	if (count < 0)
		return count;
	for (int i = 0; i < count; i++)
		if (merit(&all[i], interface) > (main ? merit(main, interface) : 0))
			main = &all[i];
	memset(table_of(device), 0, sizeof(tables[0]));
	if (main) {
		union ibv_gid gid = ibta_gid_of(main);
		size_t overhead = MIN(vb_roce_overhead(&gid), main->mtu);

		fill(table_of(device), main, all, (size_t)count);
		device->port.active_mtu =
			MAX(ibta_mtu_within((uint32_t)(main->mtu - overhead)), IBV_MTU_256);
	}
	free(all);
	return main ? 0 : -ENODEV;
}

const struct vb_host_address *ibta_gid_at(const struct vb_device *device, uint32_t index)
{
	const struct vb_host_address *entry = &table_of(device)[index];

	return entry->index ? entry : NULL;
}

static const struct vb_host_address *search(const struct vb_host_address table[IBTA_GIDS],
					    const union ibv_gid *gid)
{
	for (const struct vb_host_address *entry = table; entry < table + IBTA_GIDS; entry++)
		if (entry->index && !memcmp(&entry->ip, gid->raw, sizeof(gid->raw)))
			return entry;
	return NULL;
}

const struct vb_host_address *ibta_gid_lookup(const struct vb_device *device,
					      const union ibv_gid *gid)
{
	return search(table_of(device), gid);
}

bool ibta_gid_is_ours(const union ibv_gid *gid)
{
	for (size_t device = 0; device < VB_MAX_DEVICES; device++)
		if (search(tables[device], gid))
			return true;
	return false;
}

void ibta_gids_each(void (*visit)(const union ibv_gid *gid, void *context), void *context)
{
	for (size_t device = 0; device < VB_MAX_DEVICES; device++) {
		for (const struct vb_host_address *entry = tables[device];
		     entry < tables[device] + IBTA_GIDS; entry++) {
			union ibv_gid gid = ibta_gid_of(entry);

			if (search(tables[device], &gid) == entry)
				visit(&gid, context);
		}
	}
}

void ibta_describe(struct vb_device *device)
{
	device->attr.max_qp = IBTA_QPS - 1;
	/* As on rxe: perftest takes its own depth from the peer. We never use more than we offer.
	 */
	device->attr.max_qp_init_rd_atom = 128;
	device->port.gid_tbl_len = IBTA_GIDS;
	device->port.port_cap_flags |= IBV_PORT_IP_BASED_GIDS;
	device->port.flags = IBV_QPF_GRH_REQUIRED;
	load(device);
}

int ibta_query_gid(const struct vb_device *device, uint32_t index, struct ibv_gid_entry *entry)
{
	const struct vb_host_address *address = ibta_gid_at(device, index);

	if (!address)
		return -ENODATA;
	entry->gid = ibta_gid_of(address);
	entry->gid_type = IBV_GID_TYPE_ROCE_V2;
	entry->ndev_ifindex = address->index;
	return 0;
}

int ibta_open_with_gids(struct vb_device *device)
{
	const char *interface = device->config->interface;
	int error = load(device);

	if (!error)
		return vb_isal_load(device->ibv.name) ?: ibta_open(device);
	if (error != -ENODEV)
		vb_log_error("%s: cannot list this host's addresses: %s", device->ibv.name,
			     strerror(-error));
	else if (interface[0])
		vb_log_error("%s: there is no interface '%s' that is up and has an address",
			     device->ibv.name, interface);
	else
		vb_log_error("%s: no interface is up with an IPv4 address, not even lo",
			     device->ibv.name);
	return error;
}
