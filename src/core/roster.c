#include "core/roster.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "build_id.h"
#include "core/lock.h"
#include "os/exhibit.h"
#include "os/local_socket.h"
#include "os/process.h"
#include "os/program.h"
#include "os/random.h"
#include "util/number.h"

/* Only the pages in use cost memory. Growing fast keeps the descriptors few. */
#define FIRST_SIZE ((size_t)1 << 20)
#define GROWTH 4
#define MOST_LINES 128

struct volume {
	struct volume *older;
	struct vb_exhibit exhibit;
	bool inherited;
};

static struct volume *newest;
static struct vb_roster_entry *free_entries[MOST_LINES]; /* by their size in cache lines */
static struct vb_roster_name name;

const char *vb_roster_name(void)
{
	if (!name.text[0])
		(void)snprintf(name.text, sizeof(name.text), VB_ROSTER_NAME_START "%016" PRIx64,
			       vb_random());
	return name.text;
}

static void describe_process(struct vb_roster_volume *header)
{
	struct vb_device *devices;

	memcpy(header->build, VB_BUILD_ID, sizeof(VB_BUILD_ID));
	memcpy(&header->name, vb_roster_name(), sizeof(header->name));
	memcpy(header->fabric, vb_process_config()->fabric, sizeof(header->fabric));
	for (int i = 0, count = vb_devices(&devices); i < count; i++)
		header->devices[i] = (struct vb_roster_device){
			.address = &devices[i],
			.config = *devices[i].config,
			.guid = be64toh(devices[i].attr.node_guid),
			.lid = devices[i].port.lid,
		};
	header->address = header;
	header->used = VB_ROSTER_FIRST_ENTRY;
}

static struct vb_roster_volume *header_of(const struct volume *volume)
{
	return volume->exhibit.memory;
}

static struct vb_roster_volume *find_room(size_t size)
{
	bool has_own = newest && !newest->inherited;

	if (has_own && header_of(newest)->used + size <= newest->exhibit.size)
		return header_of(newest);
	struct volume *volume = calloc(1, sizeof(*volume));

	if (!volume || vb_exhibit_open(&volume->exhibit, VB_ROSTER_LABEL,
				       has_own ? GROWTH * newest->exhibit.size : FIRST_SIZE)) {
		free(volume);
		return NULL;
	}
	volume->older = newest;
	newest = volume;
	describe_process(header_of(volume));
	return header_of(volume);
}

static struct vb_roster_entry *take_entry(size_t lines)
{
	struct vb_roster_entry *entry = free_entries[lines];
	size_t size = lines * VB_CACHE_LINE;

	if (entry) {
		free_entries[lines] = entry->next_free;
		return entry;
	}
	struct vb_roster_volume *header = find_room(size);

	if (!header)
		return NULL;
	entry = (struct vb_roster_entry *)((char *)header + header->used);
	*entry = (struct vb_roster_entry){ .size = (uint32_t)size, .kind = VB_ROSTER_NOTHING };
	header->used += size;
	return entry;
}

void *vb_roster_allocate(enum vb_object_kind kind, size_t size)
{
	size_t lines = howmany(sizeof(struct vb_roster_entry) + size, VB_CACHE_LINE);

	vb_assert_locked();
	assert(lines < MOST_LINES);
	struct vb_roster_entry *entry = take_entry(lines);

	if (!entry)
		return calloc(1, size);
	vb_exhibit_allow(entry->object, size);
	memset(entry->object, 0, size);
	entry->kind = kind;
	return entry->object;
}

static const struct volume *volume_of(const void *object)
{
	const struct volume *volume = newest;

	vb_assert_locked();
	while (volume && (uintptr_t)object - (uintptr_t)header_of(volume) >= volume->exhibit.size)
		volume = volume->older;
	return volume;
}

static struct vb_roster_entry *entry_of(void *object)
{
	return vb_container_of(object, struct vb_roster_entry, object);
}

void vb_roster_hide(void *object)
{
	if (volume_of(object))
		entry_of(object)->kind = VB_ROSTER_NOTHING;
}

void vb_roster_free(void *object)
{
	const struct volume *volume = volume_of(object);

	if (!volume) {
		free(object);
	} else if (!volume->inherited) {
		struct vb_roster_entry *entry = entry_of(object);
		struct vb_roster_entry **list = &free_entries[entry->size / VB_CACHE_LINE];

		entry->kind = VB_ROSTER_NOTHING;
		entry->next_free = *list;
		*list = entry;
		vb_exhibit_forbid(object, entry->size - sizeof(*entry));
	}
}

void vb_roster_send(int socket)
{
	struct vb_roster_card card = { .pid = getpid() };

	vb_assert_locked();
	if (!vb_process_is_dumpable())
		return;
	gethostname(card.host, sizeof(card.host));
	(void)snprintf(card.name, sizeof(card.name), "%s", vb_program_name());
	card.command_size = (uint32_t)vb_process_command(card.command, sizeof(card.command));
	for (struct volume *volume = newest; volume && !volume->inherited; volume = volume->older)
		vb_local_send(socket, &card, sizeof(card), &volume->exhibit.fd, 1);
}

void vb_roster_before_fork(void)
{
	for (struct volume *volume = newest; volume && !volume->inherited; volume = volume->older)
		vb_exhibit_copy(&volume->exhibit, header_of(volume)->used);
}

void vb_roster_after_fork(bool in_child)
{
	for (struct volume *volume = newest; volume && !volume->inherited; volume = volume->older) {
		if (in_child)
			vb_exhibit_become_copy(&volume->exhibit);
		else
			vb_exhibit_drop_copy(&volume->exhibit);
		volume->inherited = in_child;
	}
	if (in_child) {
		memset(free_entries, 0, sizeof(free_entries));
		name.text[0] = '\0';
	}
}
