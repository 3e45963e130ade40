/*
 * Middleware skips loopback when it looks for an RDMA address, since no card serves it. Ours do.
 * So on a host with no other address, a program that has looked for devices sees loopback as an
 * ordinary interface.
 */
#include <ifaddrs.h>
#include <net/if.h>
#include <stdbool.h>

#include "abi/shim/next.h"
#include "core/sysfs.h"

VB_DEFINE_NEXT(getifaddrs);

static bool has_only_loopback(const struct ifaddrs *all)
{
	for (const struct ifaddrs *one = all; one; one = one->ifa_next)
		if ((one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP && one->ifa_addr &&
		    (one->ifa_addr->sa_family == AF_INET || one->ifa_addr->sa_family == AF_INET6))
			return false;
	return true;
}

VB_API int getifaddrs(struct ifaddrs **all)
{
	int result = next_getifaddrs()(all);

	if (!result && vb_sysfs_is_wanted() && has_only_loopback(*all))
		for (struct ifaddrs *one = *all; one; one = one->ifa_next)
			one->ifa_flags &= ~(unsigned int)IFF_LOOPBACK;
	return result;
}
