/* The link device: the InfiniBand transport over a loaded driver. */
#include "core/log.h"
#include "core/process.h"
#include "drivers/ibta/driver.h"
#include "drivers/ibta/gids.h"
#include "drivers/link/link.h"
#include "drivers/link/load.h"

static struct link_driver drivers[VB_MAX_DEVICES];
static size_t driver_count;

static void set_mtu(struct vb_device *device)
{
	device->port.max_mtu = device->port.active_mtu =
		ibta_mtu_within((uint32_t)link_driver_of(device)->loaded.largest_frame);
}

static void describe(struct vb_device *device)
{
	ibta_describe(device);
	set_mtu(device);
}

/* The link opens with the device, so that a cable that is missing shows at once. */
static int open_device(struct vb_device *device)
{
	int error = ibta_open_with_gids(device);

	set_mtu(device);
	if (error)
		return error;
	union ibv_gid main = ibta_gid_of(ibta_gid_at(device, 0));
	void *cable;

	error = ibta_link_uses(device, &main, &cable);
	if (error)
		ibta_close(device);
	return error;
}

/* Every station is sent every group's frames. */
static int join_group(struct vb_device *device, struct vb_group *group)
{
	return 0;
}

static void leave_group(struct vb_device *device, struct vb_group *group)
{
}

static int find_path(struct vb_ib_path *path)
{
	return ibta_find_path(path, NULL);
}

/* Every link has all the host's addresses, but one that is named after an interface gets its. */
static bool reaches(const struct vb_device *device, const union vb_address *local,
		    const union vb_address *remote)
{
	const struct vb_config *config = vb_process_config();
	union ibv_gid gid = vb_address_to_gid(local);
	const struct vb_host_address *address = ibta_gid_lookup(device, &gid);

	for (unsigned int i = 0; address && i < config->device_count; i++)
		if (config->devices[i].kind == VB_DEVICE_LINK &&
		    !strcmp(config->devices[i].name, address->interface))
			return device->config == &config->devices[i];
	return ibta_reaches(device, local, remote);
}

static void make_driver(struct ibta_driver *driver)
{
	*driver = (struct ibta_driver){
		/* The links have their addresses and ports in common, so one manager serves all. */
		.verbs = { IBTA_VERBS, .cm = &drivers->ibta.cm, .describe = describe,
			   .query_gid = ibta_query_gid, .open = open_device },
		.cm = { IBTA_CM, .find_path = find_path },
		.link = link_cable,
		.one_channel = true,
		.join = link_join,
		.leave = link_leave,
		.watch = link_watch,
		.scope = link_scope,
		.publish = link_publish,
	};
	driver->verbs.join_group = join_group;
	driver->verbs.leave_group = leave_group;
	driver->cm.send = link_send_message;
	driver->cm.reaches = reaches;
}

const struct vb_driver *vb_link_driver(const struct vb_device_config *config)
{
	char why[VB_LINK_REFUSAL_MAX];
	struct vb_link loaded;
	const void *original = vb_link_load(config->driver, &loaded, why);
	struct link_driver *driver = drivers;

	if (!original) {
		vb_log_error("%s: %s %s", config->name, config->driver, why);
		return NULL;
	}
	while (driver < drivers + driver_count && driver->original != original)
		driver++;
	if (driver == drivers + VB_MAX_DEVICES) {
		vb_log_error("%s: a process can load %d link drivers", config->name,
			     VB_MAX_DEVICES);
		return NULL;
	}
	if (driver == drivers + driver_count) {
		driver_count++;
		driver->original = original;
		driver->loaded = loaded;
		make_driver(&driver->ibta);
	}
	return &driver->ibta.verbs;
}

static void mourn(const union ibv_gid *host, void *station)
{
	ibta_link_loses(&drivers->ibta, host, *(const uint32_t *)station);
}

void link_station_lost(uint32_t station)
{
	ibta_gids_each(mourn, &station);
}
