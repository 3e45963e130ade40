/* What the benchmark programs share: two processes that find each other through the CM. */
#pragma once

#include <err.h>
#include <netinet/in.h>
#include <stddef.h>

#include <rdma/rdma_cma.h>

#define must(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

/* Forks a listener. Returns that process in the parent, and 0 in the listener. */
pid_t split(struct rdma_cm_id **listener, struct sockaddr_in *address);
/* Returns an id that is ready to connect. */
struct rdma_cm_id *resolve(struct sockaddr_in *address);
double median(double *values, size_t count);
