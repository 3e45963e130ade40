#include "os/local_socket.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "os/fd.h"

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

union fd_message {
	struct cmsghdr header;
	char space[CMSG_SPACE(VB_LOCAL_MAX_FDS * sizeof(int))];
};

static socklen_t make_address(struct sockaddr_un *address, const struct vb_folder *folder,
			      const char *name)
{
	const size_t room = sizeof(address->sun_path);
	int length;

	address->sun_family = AF_UNIX;
	if (!folder)
		length = snprintf(address->sun_path, room, "%c%s", '\0', name);
	else if (strlen(folder->path) + 1 + strlen(name) < room)
		length = snprintf(address->sun_path, room, "%s/%s", folder->path, name);
	else
		length = snprintf(address->sun_path, room, "/proc/self/fd/%d/%s", folder->fd, name);
	if ((size_t)length >= room)
		return 0;
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
}

static int close_with(int fd, int error)
{
	vb_fd_close(fd);
	return error;
}

static int open_at(const struct vb_folder *folder, const char *name, int type, bool as_owner)
{
	struct sockaddr_un address = { 0 };
	socklen_t size = make_address(&address, folder, name);

	if (!size)
		return -ENAMETOOLONG;
	int fd = vb_fd_own(socket(AF_UNIX, type | SOCKET_FLAGS, 0));

	if (fd < 0)
		return fd;
	/* The file takes its mode from the socket. */
	if (as_owner ? fchmod(fd, S_IRUSR | S_IWUSR) || bind(fd, (struct sockaddr *)&address, size)
		     : connect(fd, (struct sockaddr *)&address, size))
		return close_with(fd, -errno);
	return fd;
}

static struct ucred credentials(int socket)
{
	struct ucred peer = { .uid = (uid_t)-1 };
	socklen_t size = sizeof(peer);

	getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
	return peer;
}

static int admit(int fd)
{
	return fd < 0 || credentials(fd).uid == geteuid() ? fd : close_with(fd, -EACCES);
}

int vb_local_listen(const struct vb_folder *folder, const char *name)
{
	int fd = open_at(folder, name, SOCK_SEQPACKET, true);

	return fd < 0 || !listen(fd, SOMAXCONN) ? fd : close_with(fd, -errno);
}

int vb_local_connect(const struct vb_folder *folder, const char *name)
{
	int fd = admit(open_at(folder, name, SOCK_SEQPACKET, false));

	return fd == -ENOENT ? -ECONNREFUSED : fd;
}

int vb_local_accept(int listener)
{
	return admit(vb_fd_own(accept4(listener, NULL, NULL, SOCKET_FLAGS)));
}

bool vb_local_name_is_live(const struct vb_folder *folder, const char *name)
{
	/* A file with a live socket refuses the wrong type by EPROTOTYPE; a dead one otherwise. */
	int fd = folder ? open_at(folder, name, SOCK_DGRAM, false)
			: open_at(NULL, name, SOCK_SEQPACKET, true);

	vb_fd_close(fd);
	return folder ? fd != -ECONNREFUSED && fd != -ENOENT : fd < 0;
}

pid_t vb_local_peer(int socket)
{
	return credentials(socket).pid;
}

bool vb_local_hung_up(int socket)
{
	struct pollfd state = { .fd = socket };

	return poll(&state, 1, 0) == 1;
}

int vb_local_send(int socket, const void *message, size_t size, const int *fds, size_t fd_count)
{
	struct iovec body = { (void *)(size_t)message, size };
	struct msghdr header = { .msg_iov = &body, .msg_iovlen = 1 };
	union fd_message control = { .space = { 0 } };

	if (fd_count) {
		header.msg_control = &control;
		header.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		control.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
		memcpy(CMSG_DATA(&control.header), fds, fd_count * sizeof(int));
	}
	return sendmsg(socket, &header, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

ssize_t vb_local_receive(int socket, void *message, size_t size, int fds[VB_LOCAL_MAX_FDS])
{
	union fd_message control = { .space = { 0 } };
	struct iovec body = { message, size };
	struct msghdr header = {
		.msg_iov = &body,
		.msg_iovlen = 1,
		.msg_control = fds ? &control : NULL,
		.msg_controllen = fds ? CMSG_LEN(VB_LOCAL_MAX_FDS * sizeof(int)) : 0,
	};
	ssize_t received = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
	size_t count = 0;

	if (received < 0)
		received = -errno;
	else if (CMSG_FIRSTHDR(&header) && control.header.cmsg_type == SCM_RIGHTS)
		count = (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
	for (size_t i = 0; fds && i < VB_LOCAL_MAX_FDS; i++) {
		fds[i] = -1;
		if (i < count) {
			memcpy(&fds[i], CMSG_DATA(&control.header) + i * sizeof(int), sizeof(int));
			fds[i] = vb_fd_own(fds[i]);
		}
	}
	return received;
}
