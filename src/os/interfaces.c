#include "os/interfaces.h"

#include <errno.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define ROUTE_FIELDS 8

/* Leaves the name alone if there is no default route for IPv4, or no /proc to tell of it. */
static int find_default_route(char interface[IF_NAMESIZE])
{
	enum {
		INTERFACE,
		METRIC = 6,
		MASK
	};
	FILE *routes = fopen("/proc/thread-self/net/route", "re");
	unsigned long best = ULONG_MAX;
	char line[256];

	if (!routes)
		return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? -errno : 0;
	while (fgets(line, sizeof(line), routes)) {
		char *fields[ROUTE_FIELDS], *rest = line;

		for (int i = 0; i < ROUTE_FIELDS; i++)
			fields[i] = strsep(&rest, "\t");
		if (!fields[MASK] || strcmp(fields[MASK], "00000000") != 0 ||
		    strtoul(fields[METRIC], NULL, 10) >= best)
			continue;
		best = strtoul(fields[METRIC], NULL, 10);
		(void)snprintf(interface, IF_NAMESIZE, "%s", fields[INTERFACE]);
	}
	(void)fclose(routes);
	return 0;
}

static bool read_ip(const struct sockaddr *address, struct in6_addr *ip)
{
	if (address && address->sa_family == AF_INET6) {
		*ip = ((const struct sockaddr_in6 *)(const void *)address)->sin6_addr;
		return true;
	}
	if (!address || address->sa_family != AF_INET)
		return false;
	*ip = (struct in6_addr){ .s6_addr = { [10] = 0xff, [11] = 0xff } };
	ip->s6_addr32[3] = ((const struct sockaddr_in *)(const void *)address)->sin_addr.s_addr;
	return true;
}

static bool describe(struct vb_host_address *address, const struct ifaddrs *from, int any_socket)
{
	struct ifreq request = { 0 };

	if (!(from->ifa_flags & IFF_UP) || !read_ip(from->ifa_addr, &address->ip))
		return false;
	/* An address's label is its interface's name, perhaps with a colon and more. */
	(void)snprintf(address->interface, IF_NAMESIZE, "%.*s", (int)strcspn(from->ifa_name, ":"),
		       from->ifa_name);
	memcpy(request.ifr_name, address->interface, IF_NAMESIZE);
	if (ioctl(any_socket, SIOCGIFMTU, &request))
		return false;
	address->mtu = (unsigned int)request.ifr_mtu;
	if (ioctl(any_socket, SIOCGIFINDEX, &request))
		return false;
	address->index = (unsigned int)request.ifr_ifindex;
	address->loopback = from->ifa_flags & IFF_LOOPBACK;
	return true;
}

int vb_host_addresses(struct vb_host_address **addresses)
{
	char default_interface[IF_NAMESIZE] = "";
	struct ifaddrs *all;
	size_t most = 1;
	int count = 0, error = find_default_route(default_interface);

	*addresses = NULL;
	if (error || getifaddrs(&all))
		return error ? error : -errno;
	for (const struct ifaddrs *one = all; one; one = one->ifa_next)
		most++;
	struct vb_host_address *list = calloc(most, sizeof(*list));
	int any_socket = list ? socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;

	error = any_socket < 0 ? -errno : 0;
	for (const struct ifaddrs *one = all; one && any_socket >= 0; one = one->ifa_next) {
		if (!describe(&list[count], one, any_socket))
			continue;
		list[count].default_route = !strcmp(list[count].interface, default_interface);
		count++;
	}
	if (any_socket >= 0)
		close(any_socket);
	freeifaddrs(all);
	if (error)
		free(list);
	else
		*addresses = list;
	return error ? error : count;
}
