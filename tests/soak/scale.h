/* Many queue pairs that share one end's PD, CQs and buffer. */
#pragma once

#include "harness/cm.h"
#include "soak.h"

struct crowd {
	struct end *end; /* its id listens, and `remote` has the peer's buffer */
	size_t size, established;
	struct member {
		struct ibv_qp *qp;
		struct rdma_cm_id *id;
	} members[];
};

/* Has room for `size` members, and as many requests on each as `setup` says. */
struct crowd *crowd_open(const struct setup *setup, size_t size);
/* Asks for a connection between our `member` and `theirs` of the crowd that has the port. */
void crowd_call(struct crowd *crowd, size_t member, in_port_t port, uint32_t theirs);
/* Calls and accepts until that many connections are established. */
void crowd_serve(struct crowd *crowd, size_t established);
/* Connects the members up to `count` to those of the peer, which makes the same call. */
void crowd_grow(struct crowd *crowd, struct peer *peer, size_t count, bool by_hand);
/* A member as the harness's helpers want it. Valid until the next call. */
struct end *as_end(const struct crowd *crowd, size_t member);
void crowd_destroy_member(struct crowd *crowd, size_t member);

/* The numbers below `count`, in the seed's order. Freed when the test ends. */
uint32_t *shuffled(size_t count, uint64_t stream);
size_t resident_bytes(void);
/* Gives the process time to return what it needed only for traffic. */
void assert_grew_less(size_t before, size_t count, size_t bytes_each);
