/*
 * The roster: memory for the objects that `verbena ls` and `verbena top` show.
 *
 * It is a few memfds, which the command reads through /proc/PID/fd. So the command sees the very
 * counters that the data path keeps, and needs no help from a process that may be stopped. Only a
 * command of the same build knows the layout.
 *
 * A command in another container cannot see the process, and calls it on their fabric's folder.
 */
#pragma once

#include "core/device.h"

#define VB_ROSTER_LABEL "verbena-roster"
#define VB_ROSTER_NOTHING VB_HANDLE_KINDS
#define VB_ROSTER_NAME_START "roster-"

struct vb_roster_name {
	char text[24];
};

/* What /proc would say. It comes with each memfd that a caller gets. */
struct vb_roster_card {
	int32_t pid;
	uint32_t command_size;
	char host[68], name[16], command[4096];
};

struct vb_roster_device {
	const struct vb_device *address;
	struct vb_device_config config;
	uint64_t guid;
	uint16_t lid;
};

/* Each memfd starts with this. Entries follow. */
struct vb_roster_volume {
	char build[64];
	const void *address; /* in the process */
	size_t used;
	struct vb_roster_name name;
	char fabric[VB_FABRIC_MAX];
	struct vb_roster_device devices[VB_MAX_DEVICES];
};

struct vb_roster_entry {
	uint32_t size; /* up to the next entry */
	uint32_t kind; /* a vb_object_kind, or VB_ROSTER_NOTHING */
	struct vb_roster_entry *next_free;
	char object[];
};

/* Each object then starts a cache line. */
#define VB_ROSTER_FIRST_ENTRY                                                                      \
	((sizeof(struct vb_roster_volume) / VB_CACHE_LINE + 2) * VB_CACHE_LINE -                   \
	 sizeof(struct vb_roster_entry))

/* As calloc. If the roster cannot grow, the object is on the heap and is not shown. */
void *vb_roster_allocate(enum vb_object_kind kind, size_t size);
/* These two take memory from the heap as well, and NULL. */
void vb_roster_hide(void *object);
void vb_roster_free(void *object);

/* A name that no other process's roster has. */
const char *vb_roster_name(void);
/* Sends the roster on a local socket, unless /proc would have refused it too. */
void vb_roster_send(int socket);

/* A forked child must not share the objects, so it gets a copy that was made under the lock. */
void vb_roster_before_fork(void);
void vb_roster_after_fork(bool in_child);
