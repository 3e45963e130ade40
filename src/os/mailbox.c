#include "os/mailbox.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "os/thread.h"

/* Above the descriptors that shell scripts name. */
#define LOWEST_INHERITED 100

struct address {
	union {
		struct sockaddr any;
		struct sockaddr_un local;
	};
	socklen_t size;
};

static struct address address_of(const char *name)
{
	struct address address = { .local.sun_family = AF_UNIX };

	(void)snprintf(address.local.sun_path + 1, sizeof(address.local.sun_path) - 1, "%s", name);
	address.size =
		offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.local.sun_path + 1);
	return address;
}

static int connect_to(const struct address *address)
{
	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	if (fd < 0 || !connect(fd, &address->any, address->size))
		return fd;
	close(fd);
	return -1;
}

int vb_mailbox_open(const char *name, int *inherited)
{
	const struct address address = address_of(name);
	int mailbox = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	if (mailbox < 0 || bind(mailbox, &address.any, address.size) ||
	    setsockopt(mailbox, SOL_SOCKET, SO_PASSCRED, &(int){ 1 }, sizeof(int)))
		return -1;
	int sender = connect_to(&address);

	*inherited = -1;
	if (sender >= 0) {
		*inherited = fcntl(sender, F_DUPFD, LOWEST_INHERITED);
		close(sender);
	}
	return mailbox;
}

ssize_t vb_mailbox_receive(int mailbox, void *message, size_t size, pid_t *sender)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(struct ucred))];
	} control;
	struct iovec body = { message, size };
	struct msghdr header = { .msg_iov = &body,
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = sizeof(control) };
	ssize_t received = recvmsg(mailbox, &header, 0);
	struct ucred peer = { 0 };

	if (received >= 0 && CMSG_FIRSTHDR(&header) && control.header.cmsg_type == SCM_CREDENTIALS)
		memcpy(&peer, CMSG_DATA(&control.header), sizeof(peer));
	*sender = peer.pid;
	return received;
}

/* The program may have given the number to something else. */
static bool leads_to(int fd, const struct address *address)
{
	struct address peer = { .size = sizeof(peer.local) };

	return !getpeername(fd, &peer.any, &peer.size) && peer.size == address->size &&
	       !memcmp(&peer.local, &address->local, peer.size);
}

struct vb_mail_address vb_mail_address_in(const char *variable)
{
	const char *text = getenv(variable);
	struct vb_mail_address to = { 0 };

	if (!text || sscanf(text, "%63s %d %31s", to.name, &to.inherited, to.token) != 3)
		to.name[0] = '\0';
	return to;
}

bool vb_mailbox_send(const struct vb_mail_address *to, const void *message, size_t size)
{
	const struct address address = address_of(to->name);
	int inherited = to->inherited;

	if (!to->name[0])
		return false;
	VB_UNCANCELLABLE;
	int fd = leads_to(inherited, &address) ? inherited : connect_to(&address);
	bool sent = fd >= 0 && TEMP_FAILURE_RETRY(send(fd, message, size, MSG_NOSIGNAL)) >= 0;

	if (fd >= 0 && fd != inherited)
		close(fd);
	return sent;
}
