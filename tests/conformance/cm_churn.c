/* Connections that come and go by the thousand, from several threads, as in a server's tests. */
#include <pthread.h>
#include <rdma/rdma_verbs.h>

#include "harness/cm.h"

#define THREADS 4
#define ROUNDS 250

static const struct ibv_qp_init_attr queues = { .cap = { 1, 1, 1, 1, sizeof(int) },
						.sq_sig_all = 1 };

struct worker {
	pthread_t thread;
	struct rdma_cm_id *listener;
	int rounds, successes;
};

static bool serve_one(struct rdma_cm_id *listener, int round)
{
	struct rdma_cm_id *id;
	struct ibv_wc wc;
	int heard = -1;

	if (rdma_get_request(listener, &id))
		return false;
	struct ibv_mr *mr = rdma_reg_msgs(id, &heard, sizeof(heard));
	bool right = mr && !rdma_post_recv(id, NULL, &heard, sizeof(heard), mr) &&
		     !rdma_accept(id, NULL) && rdma_get_recv_comp(id, &wc) == 1 && !wc.status &&
		     heard == round;

	rdma_disconnect(id);
	if (mr)
		rdma_dereg_mr(mr);
	rdma_destroy_ep(id);
	return right;
}

static struct rdma_addrinfo info_for(union address *address, bool passive)
{
	return (struct rdma_addrinfo){ .ai_flags = passive ? RAI_PASSIVE : 0,
				       .ai_qp_type = IBV_QPT_RC,
				       .ai_port_space = RDMA_PS_TCP,
				       .ai_src_addr = passive ? &address->any : NULL,
				       .ai_dst_addr = passive ? NULL : &address->any };
}

static bool call_one(struct rdma_cm_id *listener, int round)
{
	union address address = { .v4 = listener->route.addr.src_sin };
	struct rdma_addrinfo info = info_for(&address, false);
	struct ibv_qp_init_attr attr = queues;
	struct rdma_cm_id *id;
	struct ibv_wc wc;

	if (rdma_create_ep(&id, &info, NULL, &attr))
		return false;
	bool right = !rdma_connect(id, NULL) &&
		     !rdma_post_send(id, NULL, &round, sizeof(round), NULL, IBV_SEND_INLINE) &&
		     rdma_get_send_comp(id, &wc) == 1 && !wc.status;

	rdma_disconnect(id);
	rdma_destroy_ep(id);
	return right;
}

static void *serve(void *argument)
{
	struct worker *worker = argument;

	for (int round = 0; round < worker->rounds; round++)
		worker->successes += serve_one(worker->listener, round);
	return NULL;
}

static void *keep_calling(void *argument)
{
	struct worker *worker = argument;

	for (int round = 0; round < worker->rounds; round++)
		worker->successes += call_one(worker->listener, round);
	return NULL;
}

static void churn(struct rdma_cm_id **listeners, int rounds)
{
	struct worker workers[2 * THREADS];

	for (int i = 0; i < 2 * THREADS; i++) {
		workers[i] = (struct worker){ .listener = listeners[i / 2], .rounds = rounds };
		assert_ok(pthread_create(&workers[i].thread, NULL, i % 2 ? keep_calling : serve,
					 &workers[i]));
	}
	for (int i = 0; i < 2 * THREADS; i++)
		assert_ok(pthread_join(workers[i].thread, NULL));
	for (int i = 0; i < 2 * THREADS; i++)
		assert_int_equal(workers[i].successes, rounds);
}

static void every_cycle_succeeds_and_leaves_nothing(void **state)
{
	struct rdma_cm_id *listeners[THREADS];

	for (int i = 0; i < THREADS; i++) {
		union address address = address_of(NULL, 0);
		struct rdma_addrinfo info = info_for(&address, true);
		struct ibv_qp_init_attr attr = queues;

		assert_ok(rdma_create_ep(&listeners[i], &info, NULL, &attr));
		assert_ok(rdma_listen(own_id(listeners[i]), 0));
	}
	churn(listeners, 1);
	unsigned int descriptors = count_descriptors();

	churn(listeners, ROUNDS);
	await(count_descriptors() <= descriptors);
}

RUN_TESTS(TEST(every_cycle_succeeds_and_leaves_nothing))
