/* SIZE processes, each connected to every other. */
#include "scale.h"

#define MOST_RANKS 256
#define LENGTH (16 * KIB)
#define ROUNDS 4
/* Much less than the rings between two processes, of which only the pages in use may count. */
#define MOST_BYTES_A_PEER (512 * KIB)

static unsigned int seed_of(size_t from, size_t to, unsigned int round)
{
	return ((soak_seed * ROUNDS + round) * MOST_RANKS + from) * MOST_RANKS + to;
}

/* The buffer has a place to receive and a place to send for each rank. */
static size_t place_of(size_t rank, bool sends)
{
	return (2 * rank + sends) * LENGTH;
}

static void exchange_with_all(struct crowd *crowd, struct peer *parent, size_t rank,
			      unsigned int round)
{
	const uint32_t *order = shuffled(soak_size, rank * ROUNDS + round);
	struct end *end = crowd->end;

	for (size_t other = 0; other < soak_size; other++)
		if (other != rank)
			post_recv(as_end(crowd, other), .id = other,
				  .offset = place_of(other, false), .length = LENGTH);
	meet(parent);
	for (const uint32_t *other = order; other < order + soak_size; other++) {
		if (*other == rank)
			continue;
		fill(end->buf + place_of(*other, true), LENGTH, seed_of(rank, *other, round));
		post(as_end(crowd, *other), .op = IBV_WR_SEND, .offset = place_of(*other, true),
		     .length = LENGTH);
	}
	for (size_t left = soak_size - 1; left; left--) {
		struct ibv_wc wc = next_completion(end->recv_cq);

		assert_int_equal(wc.status, IBV_WC_SUCCESS);
		assert_filled(end->buf + place_of(wc.wr_id, false), LENGTH,
			      seed_of(wc.wr_id, rank, round));
		expect_ok(end->send_cq, 0);
	}
}

static void take_part(struct peer *parent, const void *arg)
{
	size_t rank = *(const size_t *)arg;
	struct crowd *crowd = crowd_open(SETUP(.size = place_of(soak_size, false)), soak_size);
	in_port_t ports[MOST_RANKS] = { rdma_get_src_port(crowd->end->id) };
	size_t before = resident_bytes();

	tell(parent, ports, sizeof(*ports));
	hear(parent, ports, sizeof(ports));
	for (size_t other = 0; other < rank; other++)
		crowd_call(crowd, other, ports[other], rank);
	crowd_serve(crowd, soak_size - 1);
	for (unsigned int round = 0; round < ROUNDS; round++)
		exchange_with_all(crowd, parent, rank, round);
	if (!rank)
		assert_grew_less(before, soak_size - 1, MOST_BYTES_A_PEER);
	meet(parent);
}

/* Lets the ranks go on once all have come to meet(). */
static void gather(struct peer **ranks)
{
	char token;

	for (size_t rank = 0; rank < soak_size; rank++)
		hear(ranks[rank], &token, 1);
	for (size_t rank = 0; rank < soak_size; rank++)
		tell(ranks[rank], &token, 1);
}

static void every_process_reaches_every_other(void **state)
{
	struct peer *ranks[MOST_RANKS];
	in_port_t ports[MOST_RANKS] = { 0 };

	assert_in_range(soak_size, 2, MOST_RANKS);
	for (size_t rank = 0; rank < soak_size; rank++)
		ranks[rank] = peer_fork(take_part, &rank);
	for (size_t rank = 0; rank < soak_size; rank++)
		hear(ranks[rank], &ports[rank], sizeof(*ports));
	for (size_t rank = 0; rank < soak_size; rank++)
		tell(ranks[rank], ports, sizeof(ports));
	for (unsigned int round = 0; round <= ROUNDS; round++)
		gather(ranks);
	/* They all tear down at once, so the first may take as long as all. */
	for (size_t rank = 0; rank < soak_size; rank++) {
		assert_true(readable(ranks[rank]->socket, (int)soak_size * DEADLINE_MS));
		peer_join(ranks[rank]);
	}
}

RUN_SOAK(TEST(every_process_reaches_every_other))
