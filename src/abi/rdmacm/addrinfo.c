/* Names to addresses, through getaddrinfo. */
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "abi/rdmacm/id.h"

static int copy_address(struct sockaddr **to, socklen_t *to_size, const struct sockaddr *from,
			socklen_t size)
{
	if (*to || !from || !size)
		return 0;
	*to = malloc(size);
	if (!*to)
		return -1;
	memcpy(*to, from, size);
	*to_size = size;
	return 0;
}

static bool wants_datagrams(const struct rdma_addrinfo *hints)
{
	if (hints->ai_qp_type)
		return hints->ai_qp_type == IBV_QPT_UD;
	return hints->ai_port_space == RDMA_PS_UDP || hints->ai_port_space == RDMA_PS_IPOIB;
}

/* Returns what getaddrinfo does, or -1 with errno. */
static int look_up(const char *node, const char *service, const struct rdma_addrinfo *hints,
		   struct rdma_addrinfo *info)
{
	bool passive = hints->ai_flags & RAI_PASSIVE, datagrams = wants_datagrams(hints);
	const struct addrinfo wanted = {
		.ai_flags = (passive ? AI_PASSIVE : 0) |
			    (hints->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
		.ai_family = hints->ai_family == AF_IB ? AF_UNSPEC : hints->ai_family,
		.ai_socktype = datagrams ? SOCK_DGRAM : SOCK_STREAM,
	};
	struct addrinfo *found;
	int result = getaddrinfo(node, service, &wanted, &found);

	if (result)
		return result;
	info->ai_flags = passive ? RAI_PASSIVE : 0;
	info->ai_family = found->ai_family;
	if (!info->ai_qp_type)
		info->ai_qp_type = datagrams ? IBV_QPT_UD : IBV_QPT_RC;
	if (!info->ai_port_space)
		info->ai_port_space = datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
	result = copy_address(passive ? &info->ai_src_addr : &info->ai_dst_addr,
			      passive ? &info->ai_src_len : &info->ai_dst_len, found->ai_addr,
			      found->ai_addrlen);
	freeaddrinfo(found);
	return result;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
		     struct rdma_addrinfo **res)
{
	static const struct rdma_addrinfo no_hints;

	if (!res || (!node && !service && !hints))
		return vb_as_minus_one(-EINVAL);
	struct rdma_addrinfo *info = malloc(sizeof(*info));

	if (!info)
		return -1;
	if (!hints)
		hints = &no_hints;
	*info = (struct rdma_addrinfo){
		.ai_flags = hints->ai_flags,
		.ai_family = hints->ai_family,
		.ai_qp_type = hints->ai_qp_type,
		.ai_port_space = hints->ai_port_space,
	};
	int result = node || service ? look_up(node, service, hints, info)
				     : copy_address(&info->ai_dst_addr, &info->ai_dst_len,
						    hints->ai_dst_addr, hints->ai_dst_len);

	if (!result)
		result = copy_address(&info->ai_src_addr, &info->ai_src_len, hints->ai_src_addr,
				      hints->ai_src_len);
	if (result)
		rdma_freeaddrinfo(info);
	else
		*res = info;
	return result;
}

/* Programs put addresses of their own into the list, for this to free. */
void rdma_freeaddrinfo(struct rdma_addrinfo *res)
{
	while (res) {
		struct rdma_addrinfo *next = res->ai_next;

		free(res->ai_src_addr);
		free(res->ai_dst_addr);
		free(res->ai_src_canonname);
		free(res->ai_dst_canonname);
		free(res->ai_route);
		free(res->ai_connect);
		free(res);
		res = next;
	}
}

static int report(struct vb_cm_id *id, struct rdma_addrinfo **found, int status)
{
	if (id->names)
		return -EBUSY;
	int error = vb_cm_write_event(
		id, status ? RDMA_CM_EVENT_ADDRINFO_ERROR : RDMA_CM_EVENT_ADDRINFO_RESOLVED, status,
		0);

	if (!error) {
		id->names = *found;
		*found = NULL;
	}
	return error;
}

/* The look-up happens in the call; only its result is an event. */
int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints)
{
	int flags = hints ? hints->ai_flags : 0;
	struct rdma_addrinfo *found = NULL;

	if (!id || (flags & RAI_SA))
		return vb_as_minus_one(!id || (flags & RAI_DNS) ? -EINVAL : -EOPNOTSUPP);
	int status = rdma_getaddrinfo(node, service, hints, &found);
	int result = VB_ON_ID(id, report(vb_cm_id_of(id), &found, status));

	rdma_freeaddrinfo(found);
	return result;
}

static int take_names(struct vb_cm_id *id, struct rdma_addrinfo **info)
{
	if (!id->names)
		return -ENOENT;
	*info = id->names;
	id->names = NULL;
	return 0;
}

int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info)
{
	if (!id || !info)
		return vb_as_minus_one(-EINVAL);
	return VB_ON_ID(id, take_names(vb_cm_id_of(id), info));
}
