#include "os/udp.h"

#include <errno.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/clock.h"
#include "os/fd.h"

/* The kernel cuts this down to its own limit, then doubles it. */
#define BUFFER_WANTED (4 << 20)
#define LONGEST_WAIT (2 * VB_MILLISECOND)

/* The two families name the same things differently. */
struct family {
	int level, mtu, discovery;
	int hop_limit, show_hop_limit, unicast_hop_limit, multicast_hop_limit;
	int traffic_class, show_traffic_class;
};

static const struct family ipv4 = {
	.level = IPPROTO_IP,
	.mtu = IP_MTU,
	.discovery = IP_MTU_DISCOVER,
	.hop_limit = IP_TTL,
	.show_hop_limit = IP_RECVTTL,
	.unicast_hop_limit = IP_TTL,
	.multicast_hop_limit = IP_MULTICAST_TTL,
	.traffic_class = IP_TOS,
	.show_traffic_class = IP_RECVTOS,
};

static const struct family ipv6 = {
	.level = IPPROTO_IPV6,
	.mtu = IPV6_MTU,
	.discovery = IPV6_MTU_DISCOVER,
	.hop_limit = IPV6_HOPLIMIT,
	.show_hop_limit = IPV6_RECVHOPLIMIT,
	.unicast_hop_limit = IPV6_UNICAST_HOPS,
	.multicast_hop_limit = IPV6_MULTICAST_HOPS,
	.traffic_class = IPV6_TCLASS,
	.show_traffic_class = IPV6_RECVTCLASS,
};

_Static_assert(IP_PMTUDISC_DO == IPV6_PMTUDISC_DO, "one value serves both families");

struct control {
	_Alignas(struct cmsghdr) char space[3 * CMSG_SPACE(sizeof(int))];
};

static const struct family *family_of(sa_family_t domain)
{
	return domain == AF_INET ? &ipv4 : &ipv6;
}

static int set(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}

static int get(int fd, int level, int name)
{
	int value;
	socklen_t size = sizeof(value);

	return getsockopt(fd, level, name, &value, &size) ? -errno : value;
}

static int open_for(const struct sockaddr *address)
{
	return vb_fd_own(socket(address->sa_family, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static int close_with(int fd, int result)
{
	vb_fd_close(fd);
	return result;
}

int vb_udp_open_receiver(const struct sockaddr *address, socklen_t size)
{
	int fd = open_for(address);

	if (fd < 0)
		return fd;
	/* Cards and rxe send no UDP checksum, which IPv6 otherwise demands. */
	if (set(fd, SOL_SOCKET, SO_REUSEPORT, 1) || set(fd, SOL_SOCKET, SO_RCVBUF, BUFFER_WANTED) ||
	    set(fd, SOL_UDP, UDP_GRO, 1) || set(fd, SOL_UDP, UDP_NO_CHECK6_RX, 1) ||
	    bind(fd, address, size))
		return close_with(fd, -errno);
	return fd;
}

int vb_udp_join(int receiver, const struct sockaddr *group, socklen_t size, unsigned int interface)
{
	struct group_req request = { .gr_interface = interface };

	memcpy(&request.gr_group, group, size);
	if (setsockopt(receiver, family_of(group->sa_family)->level, MCAST_JOIN_GROUP, &request,
		       sizeof(request)))
		return -errno;
	return 0;
}

void vb_udp_show_marks(int receiver, sa_family_t domain)
{
	const struct family *family = family_of(domain);

	set(receiver, family->level, family->show_hop_limit, 1);
	set(receiver, family->level, family->show_traffic_class, 1);
}

int vb_udp_steer(int receiver, struct sock_filter *program, size_t length)
{
	struct sock_fprog filter = { (unsigned short)length, program };

	if (setsockopt(receiver, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &filter, sizeof(filter)))
		return -errno;
	return 0;
}

/* The kernel is slow to take back up to a quarter of the buffer after it is read. */
uint32_t vb_udp_capacity(int receiver)
{
	return (uint32_t)get(receiver, SOL_SOCKET, SO_RCVBUF) / 4 * 3;
}

static void read_control(struct msghdr *message, struct vb_udp_run *run, struct vb_udp_marks *marks)
{
	const struct family *family = family_of(((struct sockaddr *)message->msg_name)->sa_family);

	for (struct cmsghdr *item = CMSG_FIRSTHDR(message); item;
	     item = CMSG_NXTHDR(message, item)) {
		int value = *CMSG_DATA(item); /* IPv4's traffic class is one byte */

		if (item->cmsg_len == CMSG_LEN(sizeof(value)))
			memcpy(&value, CMSG_DATA(item), sizeof(value));
		if (item->cmsg_level == SOL_UDP)
			run->datagram_size = (uint16_t)value;
		else if (item->cmsg_type == family->hop_limit)
			marks->hop_limit = (uint8_t)value;
		else if (item->cmsg_type == family->traffic_class)
			marks->traffic_class = (uint8_t)value;
	}
}

/* Posting and polling leave the program's errno alone. */
static long call(long number, long a, long b, long c)
{
	int saved = errno;
	long result = syscall(number, a, b, c, 0, 0);

	if (result < 0)
		result = -errno;
	errno = saved;
	return result;
}

int vb_udp_receive(int receiver, struct vb_udp_run *run, struct sockaddr_in6 *from,
		   struct vb_udp_marks *marks)
{
	struct iovec body = { run->bytes, VB_UDP_LARGEST };
	struct control control;
	struct msghdr message = { .msg_name = from,
				  .msg_namelen = sizeof(*from),
				  .msg_iov = &body,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	long size = call(SYS_recvmsg, receiver, (long)&message, 0);

	if (size < 0)
		return (int)size;
	run->size = (uint32_t)size;
	run->datagram_size = (uint16_t)size;
	*marks = (struct vb_udp_marks){ 0 };
	read_control(&message, run, marks);
	return 0;
}

/* Connecting it, or allowing fragments, would make the ids unpredictable. */
int vb_udp_open_sender(const struct sockaddr *address, socklen_t size)
{
	const struct family *family = family_of(address->sa_family);
	int fd = open_for(address);

	if (fd < 0)
		return fd;
	if (set(fd, family->level, family->discovery, IP_PMTUDISC_DO) ||
	    set(fd, SOL_SOCKET, SO_SNDBUF, BUFFER_WANTED) || set(fd, SOL_SOCKET, SO_RCVBUF, 0) ||
	    bind(fd, address, size))
		return close_with(fd, -errno);
	return fd;
}

/* Cheaper than saying so with each datagram. */
void vb_udp_mark(int sender, sa_family_t domain, struct vb_udp_marks marks)
{
	const struct family *family = family_of(domain);
	int hop_limit = marks.hop_limit ? marks.hop_limit : -1;

	set(sender, family->level, family->unicast_hop_limit, hop_limit);
	set(sender, family->level, family->multicast_hop_limit, hop_limit);
	set(sender, family->level, family->traffic_class, marks.traffic_class);
}

static bool becomes_writable(int fd)
{
	struct pollfd state = { fd, POLLOUT, 0 };
	struct timespec timeout = vb_timespec(LONGEST_WAIT);

	return call(SYS_ppoll, (long)&state, 1, (long)&timeout) == 1;
}

int vb_udp_send(int sender, const struct sockaddr *to, socklen_t size, const struct vb_udp_run *run)
{
	struct iovec body = { run->bytes, run->size };
	struct control control = { 0 };
	struct msghdr message = { .msg_name = (void *)(uintptr_t)to,
				  .msg_namelen = size,
				  .msg_iov = &body,
				  .msg_iovlen = 1 };

	if (run->size > run->datagram_size) {
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(sizeof(run->datagram_size));
		struct cmsghdr *item = CMSG_FIRSTHDR(&message);

		item->cmsg_len = CMSG_LEN(sizeof(run->datagram_size));
		item->cmsg_level = SOL_UDP;
		item->cmsg_type = UDP_SEGMENT;
		memcpy(CMSG_DATA(item), &run->datagram_size, sizeof(run->datagram_size));
	}
	long sent = call(SYS_sendmsg, sender, (long)&message, 0);

	if (sent == -EAGAIN && becomes_writable(sender))
		sent = call(SYS_sendmsg, sender, (long)&message, 0);
	return sent < 0 ? (int)sent : 0;
}

int vb_udp_route_mtu(const struct sockaddr *from, const struct sockaddr *to, socklen_t size)
{
	const struct family *family = family_of(to->sa_family);
	int fd = open_for(to);

	if (fd < 0)
		return fd;
	if (bind(fd, from, size) || connect(fd, to, size))
		return close_with(fd, -errno);
	return close_with(fd, get(fd, family->level, family->mtu));
}
