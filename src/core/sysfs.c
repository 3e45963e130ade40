/* Names and formats follow the kernel's Documentation/ABI/stable/sysfs-class-infiniband. */
#include "core/sysfs.h"

#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/device.h"
#include "core/lock.h"
#include "os/segment.h"

#define DEPTH_MAX 12
#define NAME_SIZE VB_DEVICE_NAME_MAX

/* Where a path has led so far. */
struct place {
	const struct node *node;
	const struct vb_device *device;
	unsigned int gid_index;
	size_t path_length;
};

struct node {
	const char *name;
	/* Instead of one name, a series: moves to its member `index`, or gives false at the end. */
	bool (*member)(struct place *place, unsigned int index, char *name);
	const struct node *children; /* of a folder */
	bool shared;		     /* a folder in which other names are the system's */
	const char *text;	     /* of a file that never changes */
	int (*show)(const struct place *place, struct vb_sysfs_file *file);
};

#define FOLDER(...) .children = ((const struct node[]){ __VA_ARGS__, { 0 } })

VB_PRINTF(2) static int print(struct vb_sysfs_file *file, const char *format, ...)
{
	size_t room = sizeof(file->content) - file->size;
	va_list arguments;

	va_start(arguments, format);
	size_t length = (size_t)vsnprintf(file->content + file->size, room, format, arguments);

	va_end(arguments);
	if (length >= room)
		return -EOVERFLOW;
	file->size += length;
	return 0;
}

static int print_groups(struct vb_sysfs_file *file, const void *data, size_t size)
{
	const uint8_t *bytes = data;

	for (size_t at = 0; at < size; at += 2)
		print(file, "%02x%02x%c", bytes[at], bytes[at + 1], at + 2 < size ? ':' : '\n');
	return 0;
}

static bool device_named(struct place *place, unsigned int index, char *name)
{
	struct vb_device *devices;

	if ((int)index >= vb_devices(&devices))
		return false;
	place->device = &devices[index];
	memcpy(name, place->device->ibv.name, NAME_SIZE);
	return true;
}

static bool device_node_named(struct place *place, unsigned int index, char *name)
{
	if (!device_named(place, index, name))
		return false;
	memcpy(name, place->device->ibv.dev_name, NAME_SIZE);
	return true;
}

static bool gid_named(struct place *place, unsigned int index, char *name)
{
	place->gid_index = index;
	(void)snprintf(name, NAME_SIZE, "%u", index);
	return (int)index < place->device->port.gid_tbl_len;
}

static bool find_gid(const struct place *place, struct ibv_gid_entry *entry)
{
	return !vb_query_gid(place->device, VB_PORT, place->gid_index, entry);
}

/* A device that is tied to no interface is at least reached by loopback. */
static bool interface_named(struct place *place, unsigned int index, char *name)
{
	const char *chosen = place->device->config->interface;
	struct ibv_gid_entry first;

	if (*chosen || !find_gid(place, &first) || !first.ndev_ifindex ||
	    !if_indextoname(first.ndev_ifindex, name))
		(void)snprintf(name, NAME_SIZE, "%s", *chosen ? chosen : "lo");
	return index == 0;
}

static int show_gid(const struct place *place, struct vb_sysfs_file *file)
{
	struct ibv_gid_entry entry;

	if (!find_gid(place, &entry))
		entry.gid = (union ibv_gid){ 0 };
	return print_groups(file, &entry.gid, sizeof(entry.gid));
}

static int show_gid_type(const struct place *place, struct vb_sysfs_file *file)
{
	struct ibv_gid_entry entry;

	if (!find_gid(place, &entry))
		return -EINVAL;
	return print(file, "%s\n",
		     entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
}

static int show_gid_interface(const struct place *place, struct vb_sysfs_file *file)
{
	struct ibv_gid_entry entry;
	char name[IF_NAMESIZE];

	if (!find_gid(place, &entry) || !if_indextoname(entry.ndev_ifindex, name))
		return -EINVAL;
	return print(file, "%s\n", name);
}

static int show_guid(const struct place *place, struct vb_sysfs_file *file)
{
	return print_groups(file, &place->device->attr.node_guid, sizeof(__be64));
}

#define SHOW(what, ...)                                                                            \
	static int show_##what(const struct place *place, struct vb_sysfs_file *file)              \
	{                                                                                          \
		const struct vb_device *device = place->device;                                    \
		return print(file, __VA_ARGS__);                                                   \
	}

SHOW(name, "%s\n", device->ibv.name)
SHOW(firmware, "%s\n", device->attr.fw_ver)
SHOW(node_type, "%d: %s\n", device->ibv.node_type,
     device->ibv.node_type == IBV_NODE_RNIC ? "RNIC" : "CA")
SHOW(vendor, "0x%04x\n", device->attr.vendor_id)
SHOW(part, "0x%04x\n", device->attr.vendor_part_id)
SHOW(lid, "0x%x\n", device->port.lid)
SHOW(sm_lid, "0x%x\n", device->port.sm_lid)
SHOW(capabilities, "0x%08x\n", device->port.port_cap_flags)
SHOW(state, "%s\n", device->port.state == IBV_PORT_ACTIVE ? "4: ACTIVE" : "1: DOWN")
SHOW(physical_state, "%s\n", device->port.state == IBV_PORT_ACTIVE ? "5: LinkUp" : "3: Disabled")
SHOW(link_layer, "%s\n",
     device->port.link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand")

static const struct node nothing[] = { { 0 } };

static const struct node port_files[] = {
	{ "cap_mask", .show = show_capabilities },
	{ "gid_attrs",
	  FOLDER({ "ndevs", FOLDER({ .member = gid_named, .show = show_gid_interface }) },
		 { "types", FOLDER({ .member = gid_named, .show = show_gid_type }) }) },
	{ "gids", FOLDER({ .member = gid_named, .show = show_gid }) },
	{ "lid", .show = show_lid },
	{ "lid_mask_count", .text = "0" },
	{ "link_layer", .show = show_link_layer },
	{ "phys_state", .show = show_physical_state },
	{ "pkeys", FOLDER({ "0", .text = "0xffff" }) },
	{ "rate", .text = "100 Gb/sec (4X EDR)" },
	{ "sm_lid", .show = show_sm_lid },
	{ "sm_sl", .text = "0" },
	{ "state", .show = show_state },
	{ 0 },
};

static const struct node device_files[] = {
	{ "board_id", .text = "Verbena" },
	{ "device", FOLDER({ "device", .show = show_part },
			   { "net", FOLDER({ .member = interface_named, .children = nothing }) },
			   { "numa_node", .text = "-1" }, { "vendor", .show = show_vendor }) },
	{ "fw_ver", .show = show_firmware },
	{ "hca_type", .text = "Verbena" },
	{ "hw_rev", .text = "0" },
	{ "node_desc", .show = show_name },
	{ "node_guid", .show = show_guid },
	{ "node_type", .show = show_node_type },
	{ "ports", FOLDER({ "1", .children = port_files }) },
	{ "sys_image_guid", .show = show_guid },
	{ 0 },
};

static const struct node classes[] = {
	{ "infiniband", .shared = true,
	  FOLDER({ .member = device_named, .children = device_files }) },
	{ "infiniband_verbs", .shared = true,
	  FOLDER({ .member = device_node_named, FOLDER({ "ibdev", .show = show_name }) }) },
	{ 0 },
};

static const struct node root = {
	.shared = true,
	FOLDER({ "dev", .shared = true,
		 FOLDER({ "infiniband", .shared = true,
			  FOLDER({ .member = device_node_named }) }) },
	       { "sys", .shared = true, FOLDER({ "class", .shared = true, .children = classes }) }),
};

static mode_t mode_of(const struct node *node)
{
	if (node->children)
		return S_IFDIR | 0555;
	return node->text || node->show ? S_IFREG | 0444 : S_IFCHR | 0666;
}

struct cursor {
	const struct node *child;
	unsigned int index;
	char name[NAME_SIZE];
	struct place place;
};

/* Steps to a folder's next entry. The cursor starts as zeros. */
static bool next_entry(const struct place *folder, struct cursor *at)
{
	if (!at->child)
		at->child = folder->node->children;
	for (; at->child->name || at->child->member; at->child++, at->index = 0) {
		unsigned int index = at->index++;

		at->place = *folder;
		at->place.node = at->child;
		if (at->child->member) {
			if (at->child->member(&at->place, index, at->name))
				return true;
		} else if (index == 0) {
			(void)snprintf(at->name, sizeof(at->name), "%s", at->child->name);
			return true;
		}
	}
	return false;
}

static int list(const struct place *folder, struct vb_sysfs_file *file)
{
	int error = print(file, "%c.%c%c..%c", DT_DIR, 0, DT_DIR, 0);

	for (struct cursor at = { 0 }; !error && next_entry(folder, &at);)
		error = print(file, "%c%s%c", IFTODT(mode_of(at.child)), at.name, 0);
	return error;
}

static bool descend(struct place *place, const char *name, size_t length, char *path)
{
	for (struct cursor at = { 0 }; next_entry(place, &at);) {
		if (strlen(at.name) != length || memcmp(at.name, name, length) != 0)
			continue;
		place[1] = at.place;
		place[1].path_length += (size_t)sprintf(path + place->path_length, "/%s", at.name);
		return true;
	}
	return false;
}

static int fill(const struct place *place, struct vb_sysfs_file *file)
{
	const struct node *node = place->node;

	file->path[place->path_length] = '\0';
	file->mode = mode_of(node);
	file->size = 0;
	file->inode = 1;
	for (const char *letter = file->path; *letter; letter++)
		file->inode = file->inode * 131 + (unsigned char)*letter;
	if (node->children)
		return list(place, file);
	if (node->text)
		return print(file, "%s\n", node->text);
	/* An attribute that has no value is there, and empty. */
	if (node->show && node->show(place, file))
		file->size = 0;
	return 0;
}

static int look_up(const char *path, struct vb_sysfs_file *file)
{
	struct place trail[DEPTH_MAX] = { { .node = &root } }, *place = trail;

	while (*path) {
		if (!place->node->children)
			return -ENOTDIR;
		path += strspn(path, "/");
		size_t length = strcspn(path, "/");

		if (length == 2 && !strncmp(path, "..", 2)) {
			place -= place > trail;
		} else if (length > 1 || (length && *path != '.')) {
			if (!descend(place, path, length, file->path))
				return place->node->shared ? 0 : -ENOENT;
			place++;
		}
		path += length;
	}
	int error = place == trail ? 0 : fill(place, file);

	return error ? error : place != trail;
}

int vb_sysfs_look_up(const char *path, struct vb_sysfs_file *file)
{
	int saved = errno;

	/* The library itself is asking, or a signal handler that has interrupted it. */
	if (vb_lock_is_mine())
		return 0;
	vb_enter();
	int result = look_up(path, file);

	vb_leave();
	errno = saved;
	return result;
}

bool vb_sysfs_is_wanted(void)
{
	return vb_devices_are_known() && !vb_lock_is_mine();
}

int vb_sysfs_open(const struct vb_sysfs_file *file, bool close_on_exec)
{
	return vb_segment_of_text(file->content, file->size, close_on_exec);
}
