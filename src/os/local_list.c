/*
 * The abstract names that have a listener. /proc prints every socket, and those that are connected
 * grow with the square of the processes, so it serves only where the kernel lacks unix_diag.
 */
#include <errno.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "os/fd.h"
#include "os/local_socket.h"

/* The kernel fills this much at most, unless it is offered more. */
#define REPLY_SIZE 8192

struct listing {
	const char *start;
	void (*found)(const char *rest, void *context);
	void *context;
	bool begun;
};

static void report(struct listing *listing, const char *name)
{
	size_t length = strlen(listing->start);

	listing->begun = true;
	if (!strncmp(name, listing->start, length))
		listing->found(name + length, listing->context);
}

static void report_socket(struct listing *listing, struct nlmsghdr *message)
{
	const size_t fixed = NLMSG_SPACE(sizeof(struct unix_diag_msg));
	struct rtattr *attribute = (void *)((char *)message + fixed);
	char name[sizeof(struct sockaddr_un)];

	for (ssize_t left = (ssize_t)(message->nlmsg_len - fixed); RTA_OK(attribute, left);
	     attribute = RTA_NEXT(attribute, left)) {
		const char *path = RTA_DATA(attribute);
		int size = (int)RTA_PAYLOAD(attribute);

		if (attribute->rta_type != UNIX_DIAG_NAME || !size || *path)
			continue;
		(void)snprintf(name, sizeof(name), "%.*s", size - 1, path + 1);
		report(listing, name);
	}
}

static int ask_kernel(struct listing *listing, int socket)
{
	const struct {
		struct nlmsghdr header;
		struct unix_diag_req body;
	} request = { { .nlmsg_len = sizeof(request),
			.nlmsg_type = SOCK_DIAG_BY_FAMILY,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		      { .sdiag_family = AF_UNIX,
			.udiag_states = 1 << TCP_LISTEN,
			.udiag_show = UDIAG_SHOW_NAME } };
	struct nlmsghdr reply[REPLY_SIZE / sizeof(struct nlmsghdr)];
	ssize_t left = send(socket, &request, sizeof(request), 0);

	/* Each part is made during the call before, so none is waited for. */
	while (left >= 0 && (left = recv(socket, reply, sizeof(reply), MSG_DONTWAIT)) >= 0)
		for (struct nlmsghdr *at = reply; NLMSG_OK(at, left); at = NLMSG_NEXT(at, left)) {
			if (at->nlmsg_type == NLMSG_DONE || at->nlmsg_type == NLMSG_ERROR)
				return *(int *)NLMSG_DATA(at);
			report_socket(listing, at);
		}
	return -errno;
}

static int read_proc(struct listing *listing)
{
	FILE *sockets = fopen("/proc/thread-self/net/unix", "re");
	char line[256];

	if (!sockets)
		return -errno;
	while (fgets(line, sizeof(line), sockets)) {
		/* Accepted sockets show their listener's name too, but not its flag. */
		const char *name = strstr(line, " 00010000 ") ? strstr(line, " @") : NULL;

		line[strcspn(line, "\n")] = '\0';
		if (name)
			report(listing, name + 2);
	}
	int error = ferror(sockets) ? -EIO : 0;

	(void)fclose(sockets);
	return error;
}

int vb_local_list(const char *start, void (*found)(const char *rest, void *context), void *context)
{
	struct listing listing = { start, found, context, false };
	int fd = vb_fd_own(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
	int error = fd < 0 ? fd : ask_kernel(&listing, fd);

	vb_fd_close(fd);
	return error && !listing.begun ? read_proc(&listing) : error;
}
