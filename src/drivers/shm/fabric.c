#include "drivers/shm/fabric.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/log.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/thread.h"

#define FOLDER_LOCK_TRIES 100

struct full_name {
	char text[128];
};

static struct {
	struct vb_folder folder_itself;
	const struct vb_folder *folder; /* NULL for a fabric given by name */
	char prefix[64];
	struct vb_list claims;
} fabric;

static struct full_name full_name(const char *name)
{
	struct full_name full;

	(void)snprintf(full.text, sizeof(full.text), "%s%s", fabric.prefix, name);
	return full;
}

static int open_folder(const char *path)
{
	struct stat status;

	if (mkdir(path, S_IRWXU) && errno != EEXIST)
		return -errno;
	int fd = vb_fd_own(open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));

	/* Root may lend a folder, as when a container's volume is open to all. */
	if (fd >= 0 && (fstat(fd, &status) || (status.st_uid != geteuid() && status.st_uid != 0))) {
		vb_fd_close(fd);
		return -EACCES;
	}
	return fd;
}

int vb_fabric_join(const char *name)
{
	vb_fabric_forget();
	if (!strchr(name, '/')) {
		(void)snprintf(fabric.prefix, sizeof(fabric.prefix), "verbena/%u/%.*s/", geteuid(),
			       VB_FABRIC_NAME_MAX, name);
		return 0;
	}
	int fd = open_folder(name);

	if (fd < 0)
		return fd;
	fabric.folder_itself = (struct vb_folder){ name, fd };
	fabric.folder = &fabric.folder_itself;
	strcpy(fabric.prefix, VB_FABRIC_FILE_PREFIX);
	vb_fabric_sweep(false);
	return 0;
}

void vb_fabric_leave(void)
{
	vb_fabric_sweep(true);
	if (fabric.folder)
		vb_fd_close(fabric.folder->fd);
	vb_fabric_forget();
}

void vb_fabric_forget(void)
{
	fabric.folder = NULL;
	vb_list_init(&fabric.claims);
}

/*
 * Removing a dead socket's file takes the folder's lock, or a slow second remover could take the
 * file of a new owner. The wait is bounded, because the holder may be stopped.
 */
static void remove_if_dead(const char *file, int lock_tries)
{
	int folder = fabric.folder->fd;
	struct stat status;

	while (flock(folder, LOCK_EX | LOCK_NB)) {
		if (--lock_tries == 0)
			return;
		vb_thread_nap(VB_MILLISECOND);
	}
	if (!fstatat(folder, file, &status, AT_SYMLINK_NOFOLLOW) && S_ISSOCK(status.st_mode) &&
	    !vb_local_name_is_live(fabric.folder, file))
		unlinkat(folder, file, 0);
	flock(folder, LOCK_UN);
}

static void remove_file(struct vb_claim *claim)
{
	if (fabric.folder && vb_listed(&claim->node))
		unlinkat(fabric.folder->fd, full_name(claim->name).text, 0);
	vb_list_remove(&claim->node);
}

void vb_fabric_sweep(bool ours_too)
{
	DIR *files = fabric.folder ? opendir(fabric.folder->path) : NULL;

	if (ours_too)
		vb_list_each(claim, &fabric.claims, struct vb_claim, node)
			remove_file(claim);
	if (!files)
		return;
	for (const struct dirent *file; (file = readdir(files));)
		if (!strncmp(file->d_name, VB_FABRIC_FILE_PREFIX, strlen(VB_FABRIC_FILE_PREFIX)) &&
		    !vb_local_name_is_live(fabric.folder, file->d_name))
			remove_if_dead(file->d_name, 1);
	closedir(files);
}

static void accept_caller(struct vb_watch *watch, unsigned int events)
{
	struct vb_claim *claim = vb_container_of(watch, struct vb_claim, watch);
	int socket = vb_local_accept(watch->fd);

	if (socket >= 0 && claim->called) {
		claim->called(claim, socket);
	} else if (socket >= 0) {
		vb_fd_close(socket);
	} else if (socket == -EACCES) {
		vb_log_debug("refused another user's process on the fabric");
	} else if (socket != -EAGAIN) {
		vb_log_debug("cannot accept a peer yet: %s", strerror(-socket));
		vb_watch_pause(watch);
	}
}

int vb_fabric_claim(struct vb_claim *claim, const char *name,
		    void (*called)(struct vb_claim *claim, int socket))
{
	struct full_name full = full_name(name);
	int socket = vb_local_listen(fabric.folder, full.text);

	if (socket == -EADDRINUSE && fabric.folder) {
		remove_if_dead(full.text, FOLDER_LOCK_TRIES);
		socket = vb_local_listen(fabric.folder, full.text);
	}
	if (socket < 0)
		return socket;
	*claim = (struct vb_claim){ .called = called };
	(void)snprintf(claim->name, sizeof(claim->name), "%s", name);
	vb_list_append(&fabric.claims, &claim->node);

	int error = vb_watch_open(&claim->watch, socket, POLLIN, accept_caller);

	if (error)
		remove_file(claim);
	return error;
}

void vb_fabric_release(struct vb_claim *claim)
{
	remove_file(claim);
	vb_watch_close(&claim->watch);
}

int vb_fabric_call(const char *name)
{
	return vb_local_connect(fabric.folder, full_name(name).text);
}
