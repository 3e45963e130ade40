/* Events of a newer rdma-core than the headers that we are built with. */
#pragma once

#include <rdma/rdma_cma.h>

#define RDMA_CM_EVENT_ADDRINFO_RESOLVED (RDMA_CM_EVENT_TIMEWAIT_EXIT + 1)
#define RDMA_CM_EVENT_ADDRINFO_ERROR (RDMA_CM_EVENT_TIMEWAIT_EXIT + 2)
#define RDMA_CM_EVENT_USER (RDMA_CM_EVENT_TIMEWAIT_EXIT + 3)
