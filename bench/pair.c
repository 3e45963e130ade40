#include "pair.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

pid_t split(struct rdma_cm_id **listener, struct sockaddr_in *address)
{
	int news[2];

	*address = (struct sockaddr_in){ AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	must(!pipe(news));
	pid_t child = fork();

	must(child >= 0);
	if (child) {
		close(news[1]);
		must(read(news[0], &address->sin_port, sizeof(in_port_t)) > 0);
		return child;
	}
	alarm(60);
	must(!rdma_create_id(NULL, listener, NULL, RDMA_PS_TCP));
	must(!rdma_bind_addr(*listener, (struct sockaddr *)address) && !rdma_listen(*listener, 1));
	address->sin_port = rdma_get_src_port(*listener);
	must(write(news[1], &address->sin_port, sizeof(in_port_t)) > 0);
	return 0;
}

struct rdma_cm_id *resolve(struct sockaddr_in *address)
{
	struct rdma_cm_id *id;

	must(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	must(!rdma_resolve_addr(id, NULL, (struct sockaddr *)address, 1000));
	must(!rdma_resolve_route(id, 1000));
	return id;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare);
	return values[count / 2];
}
