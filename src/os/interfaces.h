/* The host's network interfaces, and their IP addresses. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>

struct vb_host_address {
	struct in6_addr ip; /* IPv4 is mapped */
	char interface[IF_NAMESIZE];
	unsigned int index, mtu; /* the interface's */
	bool loopback, default_route;
};

/* Those of the interfaces that are up, for the caller to free. Returns a count or an error. */
int vb_host_addresses(struct vb_host_address **addresses);
