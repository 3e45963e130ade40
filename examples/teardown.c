/*
 * teardown ADDRESS [ROUNDS]
 *
 * Plays both ends of a connection, keeps their queues full, and closes them at a random moment from
 * another thread, while the CM thread races to close whichever end hears of it first. Exits with 0
 * only if every callback ran exactly once, and none after its queue was drained.
 *
 * Each round draws its own way of polling, signaling and closing. SEED=N repeats the draws.
 */
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <rdma/rdma_cma.h>
#include <verbena/cq.h>

#define DEPTH 32
#define SLOT 2048
#define TIMEOUT_MS 20000
#define LONGEST_LIFE_US 400

struct request {
	struct vbcq_cqe cqe;
	struct end *end;
	atomic_bool posted;
};

struct end {
	struct end *peer;
	struct vbcq *cq; /* NULL with the pool */
	struct vbcq_srq *srq;
	struct vbcq_qp *qp;
	uint32_t qp_num;
	struct ibv_mr *mr;
	atomic_bool may_send, sq_drained, rq_drained;
	atomic_int credits; /* receives that the peer may use up; iWARP has no second try */
	atomic_uint turn;
	struct request sends[DEPTH], receives[DEPTH];
	/* Where each request's data comes from or goes, and where the peer's writes and reads do.
	 */
	char local[2 * DEPTH][SLOT], remote[SLOT];
};

struct round {
	enum vbcq_poll poll;
	bool pooled, shared_receives, moderate, drain_first, close_both;
	unsigned int signal_every, first_to_close, life_us;
	struct end ends[2];
	atomic_bool over;
};

static struct rdma_event_channel *channel;
static struct ibv_pd *pd;
static struct vbcq_pool *pool;
static bool has_srq;
static _Atomic(struct round *) current;
static sem_t established;
static int stop[2];
static atomic_ulong posts, callbacks, flushes;

static _Noreturn void fail(const char *what, const char *why)
{
	(void)fprintf(stderr, "teardown: %s: %s\n", what, why);
	_exit(1);
}

#define must(condition) ((condition) ? (void)0 : fail(#condition, strerror(errno)))

static void check(int error, const char *what)
{
	if (error < 0)
		fail(what, strerror(-error));
}

/* Returns false if the request stays with us, as it does when teardown has begun. */
static bool count_post(struct request *request, int error)
{
	if (!error)
		posts++;
	else
		request->posted = false;
	return !error;
}

static void count_callback(struct request *request, const struct ibv_wc *wc, bool drained)
{
	if (drained)
		fail("a callback", "ran after its drain");
	if (!atomic_exchange(&request->posted, false))
		fail("a callback", "ran twice, or for a request that was refused");
	callbacks++;
	flushes += wc->status == IBV_WC_WR_FLUSH_ERR;
}

static struct ibv_sge buffer(const struct end *end, size_t slot, uint32_t length)
{
	return (struct ibv_sge){ (uintptr_t)end->local[slot], length, end->mr->lkey };
}

static void post_send(struct end *end, struct request *request)
{
	if (!end->may_send || atomic_exchange(&request->posted, true))
		return;
	unsigned int turn = end->turn++;
	struct ibv_sge sge = buffer(end, (size_t)(request - end->sends), 1U << turn % 12);
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = turn % 5 == 4 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
		.send_flags = turn % atomic_load(&current)->signal_every ? 0 : IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)end->peer->remote, end->peer->mr->rkey },
	};

	if (turn % 5 < 2) {
		if (end->peer->credits-- > 0)
			wr.opcode = IBV_WR_SEND;
		else
			end->peer->credits++;
	}
	count_post(request, vbcq_post_send(end->qp, &wr, &request->cqe));
}

static void fill_send_queue(struct end *end)
{
	for (int i = 0; i < DEPTH; i++)
		post_send(end, &end->sends[i]);
}

static void post_receive(struct end *end, struct request *request)
{
	struct ibv_sge sge = buffer(end, DEPTH + (size_t)(request - end->receives), SLOT);
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	request->posted = true;
	if (count_post(request, end->srq ? vbcq_post_srq_recv(end->srq, &wr, &request->cqe)
					 : vbcq_post_recv(end->qp, &wr, &request->cqe)))
		end->credits++;
}

static void sent(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	struct request *request = vbcq_container_of(cqe, struct request, cqe);

	count_callback(request, wc, request->end->sq_drained);
	if (wc->status == IBV_WC_SUCCESS)
		post_send(request->end, request);
}

static void received(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	struct request *request = vbcq_container_of(cqe, struct request, cqe);
	struct end *end = request->end;

	/* What an SRQ has left when it is destroyed comes from no QP. */
	count_callback(request, wc, end->rq_drained && wc->qp_num == end->qp_num);
	if (wc->status != IBV_WC_SUCCESS)
		return;
	post_receive(end, request);
	/* On iWARP the passive end may not speak first. */
	if (!atomic_exchange(&end->may_send, true))
		fill_send_queue(end);
}

static void open_end(struct round *round, struct end *end, struct rdma_cm_id *id)
{
	struct vbcq_attr cq_attr = { .entries = 2 * DEPTH,
				     .poll = round->poll,
				     .moderate =
					     round->moderate && round->poll != VBCQ_POLL_DIRECT };
	struct ibv_srq_init_attr srq_attr = { .attr = { .max_wr = DEPTH, .max_sge = 1 } };

	if (!round->pooled)
		must(end->cq = vbcq_alloc(pd->context, &cq_attr));
	if (round->shared_receives)
		must(end->srq = vbcq_srq_create(pd, &srq_attr));
	must(end->mr = ibv_reg_mr(pd, end->local, sizeof(end->local) + sizeof(end->remote),
				  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
					  IBV_ACCESS_REMOTE_READ));

	struct vbcq_qp_attr attr = {
		.pool = round->pooled ? pool : NULL,
		.send_cq = end->cq,
		.srq = end->srq,
		.id = id,
		.cap = { DEPTH, DEPTH, 1, 1, 0 },
		.qp_context = end,
	};

	id->context = end;
	must(end->qp = vbcq_qp_create(pd, &attr));
	end->qp_num = id->qp->qp_num;
	for (int i = 0; i < DEPTH; i++) {
		end->sends[i] = (struct request){ { sent }, end, false };
		end->receives[i] = (struct request){ { received }, end, false };
		post_receive(end, &end->receives[i]);
	}
}

static void free_end(struct end *end)
{
	check(vbcq_qp_destroy(end->qp, TIMEOUT_MS), "vbcq_qp_destroy");
	check(vbcq_srq_destroy(end->srq), "vbcq_srq_destroy");
	check(vbcq_free(end->cq), "vbcq_free");
	check(-ibv_dereg_mr(end->mr), "ibv_dereg_mr");
	for (int i = 0; i < DEPTH; i++)
		if (end->sends[i].posted || end->receives[i].posted)
			fail("a callback", "never ran");
}

/* Returns false when it is time to stop. */
static bool await_input(int fd)
{
	struct pollfd fds[] = { { fd, POLLIN, 0 }, { stop[0], POLLIN, 0 } };

	must(poll(fds, 2, -1) >= 0 || errno == EINTR);
	return !fds[1].revents;
}

static void handle_cm_event(struct rdma_cm_event *event)
{
	struct rdma_conn_param param = { .responder_resources = 4,
					 .initiator_depth = 4,
					 .retry_count = 7,
					 .rnr_retry_count = 7 };
	struct round *round = current;
	struct rdma_cm_id *id = event->id;
	int error;

	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		must(!rdma_resolve_route(id, TIMEOUT_MS));
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		open_end(round, &round->ends[0], id);
		must(!rdma_connect(id, &param));
		break;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		open_end(round, &round->ends[1], id);
		must(!rdma_accept(id, &param));
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		sem_post(&established);
		break;
	case RDMA_CM_EVENT_DISCONNECTED:
		error = vbcq_close(((struct end *)id->context)->qp, event, TIMEOUT_MS);
		check(error == -EALREADY ? 0 : error, "vbcq_close with an event");
		return;
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		break;
	default:
		fail("the connection", rdma_event_str(event->event));
	}
	rdma_ack_cm_event(event);
}

static void *handle_cm_events(void *unused)
{
	struct rdma_cm_event *event;

	while (await_input(channel->fd))
		if (!rdma_get_cm_event(channel, &event))
			handle_cm_event(event);
	return NULL;
}

static void *handle_async_events(void *unused)
{
	struct ibv_async_event event;

	while (await_input(pd->context->async_fd)) {
		if (ibv_get_async_event(pd->context, &event))
			continue;
		if (event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
			vbcq_last_wqe_reached(((struct end *)event.element.qp->qp_context)->qp);
		ibv_ack_async_event(&event);
	}
	return NULL;
}

static void close_end(const struct round *round, struct end *end)
{
	if (round->drain_first) {
		check(vbcq_drain_sq(end->qp, TIMEOUT_MS), "vbcq_drain_sq");
		end->sq_drained = true;
		check(vbcq_drain_rq(end->qp, TIMEOUT_MS), "vbcq_drain_rq");
		end->rq_drained = true;
	}
	check(vbcq_close(end->qp, NULL, TIMEOUT_MS), "vbcq_close");
	end->sq_drained = end->rq_drained = true;
}

static void *tear_down(void *argument)
{
	struct round *round = argument;
	struct end *first = &round->ends[round->first_to_close];

	usleep(round->life_us);
	close_end(round, first);
	if (!round->close_both)
		usleep(round->life_us); /* the CM thread will probably get there first */
	close_end(round, first->peer);
	round->over = true;
	return NULL;
}

/* Posts and polls until the very end, with no regard for what the other threads are doing. */
static void keep_busy(struct round *round)
{
	while (!round->over) {
		struct pollfd fds[2] = { { .fd = -1 }, { .fd = -1 } };
		int taken = 0;

		for (int i = 0; i < 2; i++) {
			fill_send_queue(&round->ends[i]);
			if (round->poll == VBCQ_POLL_FD)
				fds[i] = (struct pollfd){ vbcq_fd(round->ends[i].cq), POLLIN, 0 };
		}
		if (round->poll != VBCQ_POLL_DIRECT)
			ppoll(fds, 2, &(struct timespec){ .tv_nsec = 50000 }, NULL);
		for (int i = 0; i < 2; i++) {
			if (round->poll == VBCQ_POLL_DIRECT || fds[i].revents) {
				int count = vbcq_process(round->ends[i].cq, DEPTH / 2);

				check(count, "vbcq_process");
				taken += count;
			}
		}
		if (!taken && round->poll == VBCQ_POLL_DIRECT)
			usleep(1);
	}
}

static unsigned int draw(unsigned int choices)
{
	return (unsigned int)random() % choices;
}

static void play(struct sockaddr *server)
{
	struct round *round = calloc(1, sizeof(*round));
	struct rdma_cm_id *id;
	struct timespec limit;
	pthread_t closer;

	must(round);
	round->poll = draw(3);
	round->pooled = draw(2) && round->poll == VBCQ_POLL_THREAD;
	round->shared_receives = draw(4) == 0 && has_srq;
	round->moderate = draw(2);
	round->drain_first = draw(4) == 0;
	round->close_both = draw(2);
	round->signal_every = 1U << 3 * draw(3); /* 1, 8, or more than the queue holds */
	round->first_to_close = draw(2);
	round->life_us = draw(LONGEST_LIFE_US);
	round->ends[0].peer = &round->ends[1];
	round->ends[1].peer = &round->ends[0];
	current = round;

	must(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	must(!rdma_resolve_addr(id, NULL, server, TIMEOUT_MS));
	clock_gettime(CLOCK_REALTIME, &limit);
	limit.tv_sec += TIMEOUT_MS / 1000;
	for (int i = 0; i < 2; i++)
		must(!sem_timedwait(&established, &limit));

	round->ends[0].may_send = true;
	fill_send_queue(&round->ends[0]);
	check(-pthread_create(&closer, NULL, tear_down, round), "pthread_create");
	keep_busy(round);
	pthread_join(closer, NULL);
	free_end(&round->ends[0]);
	free_end(&round->ends[1]);
	free(round);
}

static struct rdma_cm_id *listen_on(const char *address)
{
	struct ibv_device_attr device;
	struct rdma_cm_id *listener;
	struct addrinfo *found;
	int error = getaddrinfo(address, NULL, NULL, &found);

	if (error)
		fail("ADDRESS", gai_strerror(error));
	channel = rdma_create_event_channel();
	if (!channel)
		fail("no RDMA device (try `verbena run`)", strerror(errno));
	must(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	if (rdma_bind_addr(listener, found->ai_addr) || !listener->verbs)
		fail("ADDRESS", "no RDMA device of this host has it");
	freeaddrinfo(found);
	must(!rdma_listen(listener, 8));
	must(pd = ibv_alloc_pd(listener->verbs));
	must(pool = vbcq_pool_create(pd->context, NULL));
	check(-ibv_query_device(pd->context, &device), "ibv_query_device");
	has_srq = device.max_srq > 0;
	/* An event can be withdrawn between the poll and the read, by the close of its connection.
	 */
	must(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	must(!fcntl(pd->context->async_fd, F_SETFL, O_NONBLOCK));
	return listener;
}

int main(int argc, char **argv)
{
	const char *given = getenv("SEED");
	unsigned int seed = (unsigned int)(given ? strtol(given, NULL, 10) : time(NULL));
	char *rest = NULL;
	long rounds = argc == 3 ? strtol(argv[2], &rest, 10) : 1000;
	pthread_t cm_thread, async_thread;

	if (argc < 2 || argc > 3 || argv[1][0] == '-' || rounds < 1 ||
	    (rest && rest[strspn(rest, " \t\r\n")])) {
		(void)fprintf(stderr, "usage: teardown ADDRESS [ROUNDS]\n");
		return 2;
	}
	struct rdma_cm_id *listener = listen_on(argv[1]);

	printf("SEED=%u\n", seed);
	(void)fflush(stdout);
	srandom(seed);
	must(!sem_init(&established, 0, 0) && !pipe(stop));
	check(-pthread_create(&cm_thread, NULL, handle_cm_events, NULL), "pthread_create");
	check(-pthread_create(&async_thread, NULL, handle_async_events, NULL), "pthread_create");
	for (long i = 0; i < rounds; i++)
		play(rdma_get_local_addr(listener));

	close(stop[1]);
	pthread_join(cm_thread, NULL);
	pthread_join(async_thread, NULL);
	check(vbcq_pool_destroy(pool), "vbcq_pool_destroy");
	check(-ibv_dealloc_pd(pd), "ibv_dealloc_pd");
	must(!rdma_destroy_id(listener));
	rdma_destroy_event_channel(channel);
	printf("%ld rounds: %lu requests, %lu callbacks, %lu of them flushes\n", rounds,
	       atomic_load(&posts), atomic_load(&callbacks), atomic_load(&flushes));
	return posts != callbacks;
}
