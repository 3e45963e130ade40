/*
 * A link driver on named pipes. Each station reads one pipe, which has its number for a name, in a
 * folder that belongs to the user and the fabric.
 *
 *	cc -shared -fPIC $(pkg-config --cflags verbena) -o fifo_link.so fifo_link.c
 *	verbena run --device link:fifo_link.so ib_send_bw &
 *	verbena run --device link:fifo_link.so ib_send_bw localhost
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#include <verbena/link.h>

/* For both reading and writing, so that Linux never waits for the other end or raises SIGPIPE. */
#define PIPE_FLAGS (O_RDWR | O_NONBLOCK | O_CLOEXEC)
#define PIPE_SIZE (1 << 20)

struct header {
	struct vb_route route;
	uint64_t size;
};

/* A write of up to PIPE_BUF bytes is never split or mixed with another. */
#define LARGEST_FRAME (PIPE_BUF - sizeof(struct header))

struct fifo {
	char folder[PATH_MAX - NAME_MAX - 1], own[PATH_MAX];
	int fd;
	uint8_t arrival[LARGEST_FRAME];
};

static const char *next_pipe(DIR *folder)
{
	const struct dirent *entry;

	while ((entry = readdir(folder)) && entry->d_name[0] == '.')
		;
	return entry ? entry->d_name : NULL;
}

/* A live station holds a lock on its pipe. */
static void remove_dead_pipes(DIR *folder)
{
	for (const char *name; (name = next_pipe(folder));) {
		int fd = openat(dirfd(folder), name, PIPE_FLAGS);

		if (fd < 0)
			continue;
		if (!flock(fd, LOCK_EX | LOCK_NB))
			unlinkat(dirfd(folder), name, 0);
		close(fd);
	}
}

static int make_pipe(const struct fifo *fifo, DIR *folder)
{
	struct stat status;

	if (lstat(fifo->folder, &status) || status.st_uid != geteuid() || status.st_mode & 077)
		return -EACCES;
	/* Until the folder is closed, so that nobody takes our new pipe for a dead one. */
	while (flock(dirfd(folder), LOCK_EX) && errno == EINTR)
		;
	remove_dead_pipes(folder);
	int fd = mkfifo(fifo->own, 0600) ? -1 : open(fifo->own, PIPE_FLAGS);

	if (fd < 0)
		return -errno;
	flock(fd, LOCK_EX);
	/* If the pipe must stay small, more frames are lost and sent again. */
	fcntl(fd, F_SETPIPE_SZ, PIPE_SIZE);
	return fd;
}

static int fifo_open(const struct vb_link_end *end, void **link, char why[VB_LINK_WHY])
{
	struct fifo *fifo = malloc(sizeof(*fifo));

	if (!fifo)
		return -ENOMEM;
	if (end->fabric[0] == '/')
		snprintf(fifo->folder, sizeof(fifo->folder), "%s/pipes", end->fabric);
	else
		snprintf(fifo->folder, sizeof(fifo->folder), "/tmp/verbena-pipes-%u-%s", geteuid(),
			 end->fabric);
	snprintf(fifo->own, sizeof(fifo->own), "%s/%u", fifo->folder, end->station);
	DIR *folder = !mkdir(fifo->folder, 0700) || errno == EEXIST ? opendir(fifo->folder) : NULL;
	int fd = folder ? make_pipe(fifo, folder) : -errno;

	if (folder)
		closedir(folder);
	if (fd < 0) {
		snprintf(why, VB_LINK_WHY, "%.120s: %s", fifo->own, strerror(-fd));
		free(fifo);
		return fd;
	}
	*link = fifo;
	return fifo->fd = fd;
}

static void fifo_close(void *link)
{
	struct fifo *fifo = link;

	unlink(fifo->own);
	close(fifo->fd);
	free(fifo);
}

static void send_to(const struct fifo *fifo, const char *name, const struct vb_route *route,
		    const struct vb_frame *frames, size_t count)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", fifo->folder, name);
	int fd = open(path, PIPE_FLAGS);

	if (fd < 0)
		return;
	for (size_t i = 0; i < count; i++) {
		struct header header = { *route, frames[i].size };
		const struct iovec parts[] = { { &header, sizeof(header) },
					       { frames[i].bytes, frames[i].size } };

		if (writev(fd, parts, 2) < 0)
			break;
	}
	close(fd);
}

static void fifo_send(void *link, uint32_t station, const struct vb_route *route,
		      const struct vb_frame *frames, size_t count)
{
	const struct fifo *fifo = link;
	char number[16];

	if (station != VB_LINK_EVERYONE) {
		snprintf(number, sizeof(number), "%u", station);
		send_to(fifo, number, route, frames, count);
		return;
	}
	DIR *folder = opendir(fifo->folder);

	if (!folder)
		return;
	for (const char *name; (name = next_pipe(folder));)
		send_to(fifo, name, route, frames, count);
	closedir(folder);
}

static int fifo_receive(void *link, struct vb_route *route, struct vb_frame frames[VB_LINK_BATCH])
{
	struct fifo *fifo = link;
	struct header header;
	ssize_t size = read(fifo->fd, &header, sizeof(header));

	if (size < 0)
		return -errno;
	if (size != sizeof(header) || header.size > LARGEST_FRAME ||
	    read(fifo->fd, fifo->arrival, header.size) != (ssize_t)header.size)
		return -EPROTO;
	*route = header.route;
	frames[0] = (struct vb_frame){ fifo->arrival, (uint32_t)header.size };
	return 1;
}

const struct vb_link verbena_link = {
	.size = sizeof(struct vb_link),
	.open = fifo_open,
	.close = fifo_close,
	.send = fifo_send,
	.receive = fifo_receive,
	.largest_frame = LARGEST_FRAME,
};
