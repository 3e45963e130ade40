#include "cm/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

#include "os/fd.h"

#define MAPPED_AT 12 /* where an IPv6 address holds an IPv4 one */

int vb_address_read(union vb_address *address, const struct sockaddr *from)
{
	union vb_address copy = { .v6 = { .sin6_family = from->sa_family } };

	if (from->sa_family != AF_INET && from->sa_family != AF_INET6)
		return -EAFNOSUPPORT;
	memcpy(&copy, from, vb_address_size(&copy));
	if (from->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&copy.v6.sin6_addr)) {
		union ibv_gid gid = vb_address_to_gid(&copy);

		copy = vb_address_from_gid(&gid, vb_address_port(&copy));
	}
	*address = copy;
	return 0;
}

bool vb_address_is_wildcard(const union vb_address *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
	return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool vb_address_same_host(const union vb_address *a, const union vb_address *b)
{
	union ibv_gid first = vb_address_to_gid(a), second = vb_address_to_gid(b);

	return !memcmp(first.raw, second.raw, sizeof(first.raw));
}

struct vb_address_text vb_address_text(const union vb_address *address)
{
	struct vb_address_text name = { "" };

	if (address->any.sa_family == AF_INET)
		inet_ntop(AF_INET, &address->v4.sin_addr, name.text, sizeof(name.text));
	else
		inet_ntop(AF_INET6, &address->v6.sin6_addr, name.text, sizeof(name.text));
	return name;
}

union ibv_gid vb_address_to_gid(const union vb_address *address)
{
	union ibv_gid gid = { .raw = { [MAPPED_AT - 2] = 0xff, 0xff } };

	if (address->any.sa_family == AF_INET)
		memcpy(&gid.raw[MAPPED_AT], &address->v4.sin_addr, sizeof(address->v4.sin_addr));
	else
		memcpy(gid.raw, &address->v6.sin6_addr, sizeof(gid.raw));
	return gid;
}

union vb_address vb_address_from_gid(const union ibv_gid *gid, uint16_t port)
{
	union vb_address address = vb_address_wildcard(AF_INET6, port);

	memcpy(&address.v6.sin6_addr, gid->raw, sizeof(gid->raw));
	if (IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr)) {
		address = vb_address_wildcard(AF_INET, port);
		memcpy(&address.v4.sin_addr, &gid->raw[MAPPED_AT], sizeof(address.v4.sin_addr));
	}
	return address;
}

struct vb_address_text vb_gid_text(const union ibv_gid *gid)
{
	union vb_address address = vb_address_from_gid(gid, 0);

	return vb_address_text(&address);
}

union vb_address vb_address_wildcard(sa_family_t family, uint16_t port)
{
	return (union vb_address){ .v6 = { .sin6_family = family, .sin6_port = htons(port) } };
}

union vb_address vb_address_loopback(sa_family_t family, uint16_t port)
{
	union vb_address address = vb_address_wildcard(family, port);

	if (family == AF_INET)
		address.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	else
		address.v6.sin6_addr = in6addr_loopback;
	return address;
}

/* These count as local even where the loopback interface is down, as in a new namespace. */
bool vb_address_is_loopback(const union vb_address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool vb_address_is_group(const union vb_address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >= INADDR_UNSPEC_GROUP;
	return IN6_IS_ADDR_MULTICAST(&address->v6.sin6_addr);
}

static int open_probe(const union vb_address *address)
{
	return vb_fd_own(socket(address->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
}

int vb_address_check_local(const union vb_address *address)
{
	union vb_address host = *address;

	if (vb_address_is_loopback(address) || vb_address_is_group(address))
		return vb_address_is_loopback(address) ? 0 : -EADDRNOTAVAIL;
	vb_address_set_port(&host, 0);

	int probe = open_probe(address);

	if (probe < 0)
		return probe == -EAFNOSUPPORT ? -EADDRNOTAVAIL : probe;
	int error = bind(probe, &host.any, vb_address_size(&host)) ? -EADDRNOTAVAIL : 0;

	vb_fd_close(probe);
	return error;
}

bool vb_address_is_local(const union vb_address *address)
{
	return !vb_address_check_local(address);
}

int vb_address_route(const union vb_address *remote, union vb_address *local)
{
	socklen_t size = sizeof(*local);

	*local = vb_address_loopback(remote->any.sa_family, 0);
	if (vb_address_is_loopback(remote))
		return 0;

	int probe = open_probe(remote), error = probe < 0 ? probe : 0;

	if (!error && (connect(probe, &remote->any, vb_address_size(remote)) ||
		       getsockname(probe, &local->any, &size)))
		error = -errno;
	vb_fd_close(probe);
	vb_address_set_port(local, 0);
	return error;
}
