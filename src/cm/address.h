/* IP addresses with ports, and what this host knows about them. */
#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <stdbool.h>

union vb_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

struct vb_address_text {
	char text[INET6_ADDRSTRLEN];
};

static inline socklen_t vb_address_size(const union vb_address *address)
{
	return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

/* Ports are in host order. Both families keep theirs in the same place. */
static inline uint16_t vb_address_port(const union vb_address *address)
{
	return ntohs(address->v4.sin_port);
}

static inline void vb_address_set_port(union vb_address *address, uint16_t port)
{
	address->v4.sin_port = htons(port);
}

/* Copies an address, turning a mapped IPv4 one into plain IPv4. Gives -EAFNOSUPPORT. */
int vb_address_read(union vb_address *address, const struct sockaddr *from);
union vb_address vb_address_wildcard(sa_family_t family, uint16_t port);
union vb_address vb_address_loopback(sa_family_t family, uint16_t port);
bool vb_address_is_wildcard(const union vb_address *address);
bool vb_address_is_loopback(const union vb_address *address);
bool vb_address_is_group(const union vb_address *address);
/* Ignores the ports. */
bool vb_address_same_host(const union vb_address *a, const union vb_address *b);
struct vb_address_text vb_address_text(const union vb_address *address);
/* As RoCE has them: IPv4 is mapped. */
union ibv_gid vb_address_to_gid(const union vb_address *address);
union vb_address vb_address_from_gid(const union ibv_gid *gid, uint16_t port);
struct vb_address_text vb_gid_text(const union ibv_gid *gid);

bool vb_address_is_local(const union vb_address *address);
/* Gives -EADDRNOTAVAIL if it is not, and any other error if we could not find out. */
int vb_address_check_local(const union vb_address *address);
/* The address from which this host would send to `remote`, with port zero. Sends nothing. */
int vb_address_route(const union vb_address *remote, union vb_address *local);
