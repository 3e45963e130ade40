/* What librdmacm has gained since the oldest headers that we build with. */
#pragma once

#include "cm/newer_events.h"

#ifndef RAI_SA
#define RAI_SA 0x10
#define RAI_DNS 0x20
#endif

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints);
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);
int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t arg);
