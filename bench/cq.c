/*
 * bench-cq rate LIST SIGNAL_EVERY: 8-byte sends between two processes. Prints millions of messages
 *     a second with libverbena-cq, then with bare verbs, then the ratio.
 * bench-cq drain: prints the microseconds to drain 1,000 receives, signaled sends, and unsignaled
 *     sends, with the CQ polled by its own thread.
 *
 * All are medians. The two ways of polling take turns every few milliseconds, because the speed of
 * a virtual machine drifts.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <verbena/cq.h>

#include "os/clock.h"
#include "pair.h"

#define SEND_DEPTH 128
#define RECEIVE_DEPTH 512
#define BATCH 32
#define MESSAGES (1U << 18) /* in a turn */
#define TURNS 31
#define OUTSTANDING 1000

struct request {
	struct vbcq_cqe cqe;
	struct end *end;
};

/* It has `qp` and `cq` if it uses the library. */
struct end {
	struct rdma_cm_id *id;
	struct ibv_cq *bare_cq;
	struct vbcq *cq;
	struct vbcq_qp *qp;
	uint64_t data, posted, completed;
	struct ibv_sge sge;
	struct request requests[BATCH];
	struct vbcq_cqe *cqes[BATCH];
	struct ibv_send_wr sends[BATCH];
	struct ibv_recv_wr receives[BATCH];
};

static unsigned int list = 1, signal_every = 1;

static void count(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	vbcq_container_of(cqe, struct request, cqe)->end->completed++;
}

static void count_success(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	must(wc->status == IBV_WC_SUCCESS);
	count(cqe, wc);
}

static void prepare_requests(struct end *end, const struct vbcq_cqe cqe)
{
	struct ibv_mr *mr = ibv_reg_mr(end->id->pd, &end->data, 8, IBV_ACCESS_LOCAL_WRITE);

	must(mr);
	end->sge = (struct ibv_sge){ (uintptr_t)&end->data, 8, mr->lkey };
	for (unsigned int i = 0; i < BATCH; i++) {
		bool last = (i + 1) % list == 0;

		end->requests[i] = (struct request){ cqe, end };
		end->cqes[i] = &end->requests[i].cqe;
		end->sends[i] = (struct ibv_send_wr){
			.wr_id = (uintptr_t)&end->requests[i],
			.next = last ? NULL : &end->sends[i + 1],
			.sg_list = &end->sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = (i + 1) % signal_every ? 0 : IBV_SEND_SIGNALED,
		};
		end->receives[i] =
			(struct ibv_recv_wr){ (uintptr_t)&end->requests[i],
					      last ? NULL : &end->receives[i + 1], &end->sge, 1 };
	}
}

static void use_library(struct end *end, enum vbcq_poll poll, uint32_t sends, uint32_t receives)
{
	struct vbcq_attr cq_attr = { .entries = sends + receives, .poll = poll };
	struct vbcq_qp_attr attr = { .id = end->id, .cap = { sends, receives, 1, 1, 0 } };

	must(attr.send_cq = end->cq = vbcq_alloc(end->id->verbs, &cq_attr));
	must(end->qp = vbcq_qp_create(NULL, &attr));
}

static void use_verbs(struct end *end)
{
	struct ibv_qp_init_attr attr = { .cap = { SEND_DEPTH, RECEIVE_DEPTH, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC };

	must(end->bare_cq =
		     ibv_create_cq(end->id->verbs, SEND_DEPTH + RECEIVE_DEPTH, NULL, NULL, 0));
	attr.send_cq = attr.recv_cq = end->bare_cq;
	must(!rdma_create_qp(end->id, NULL, &attr));
}

static void post_sends(struct end *end)
{
	unsigned int at = end->posted % BATCH;
	struct ibv_send_wr *wr = &end->sends[at], *bad;

	must(!(!end->qp	   ? ibv_post_send(end->id->qp, wr, &bad)
	       : list == 1 ? vbcq_post_send(end->qp, wr, end->cqes[at])
			   : vbcq_post_send_list(end->qp, wr, &end->cqes[at], list, &bad)));
	end->posted += list;
}

static void post_receives(struct end *end)
{
	unsigned int at = end->posted % BATCH;
	struct ibv_recv_wr *wr = &end->receives[at], *bad;

	must(!(!end->qp	   ? ibv_post_recv(end->id->qp, wr, &bad)
	       : list == 1 ? vbcq_post_recv(end->qp, wr, end->cqes[at])
			   : vbcq_post_recv_list(end->qp, wr, &end->cqes[at], list, &bad)));
	end->posted += list;
}

/* With bare verbs, each completion stands for `covers` requests. */
static void poll_once(struct end *end, unsigned int covers)
{
	struct ibv_wc wc[BATCH];
	int found = end->qp ? vbcq_process(end->cq, BATCH) : ibv_poll_cq(end->bare_cq, BATCH, wc);

	must(found >= 0);
	for (int i = 0; !end->qp && i < found; i++) {
		must(wc[i].status == IBV_WC_SUCCESS);
		((struct request *)(uintptr_t)wc[i].wr_id)->end->completed += covers;
	}
}

static void refill(struct end *end)
{
	while (end->posted - end->completed + list <= RECEIVE_DEPTH)
		post_receives(end);
}

static double send_turn(struct end *end)
{
	uint64_t goal = end->posted + MESSAGES, start = vb_now();

	while (end->completed < goal) {
		while (end->posted < goal && end->posted - end->completed + list <= SEND_DEPTH)
			post_sends(end);
		poll_once(end, signal_every);
	}
	return MESSAGES * 1e3 / (double)(vb_now() - start);
}

static void receive_turn(struct end *end)
{
	for (uint64_t goal = end->completed + MESSAGES; end->completed < goal; refill(end))
		poll_once(end, 1);
}

static void measure_rate(void)
{
	static struct end ends[2];
	double rates[2][TURNS], ratios[TURNS];
	struct sockaddr_in address;
	struct rdma_cm_id *listener = NULL;
	pid_t receiver = split(&listener, &address);

	for (struct end *end = ends; end < ends + 2; end++) {
		if (receiver)
			end->id = resolve(&address);
		else
			must(!rdma_get_request(listener, &end->id));
		if (end == ends)
			use_library(end, VBCQ_POLL_DIRECT, SEND_DEPTH, RECEIVE_DEPTH);
		else
			use_verbs(end);
		prepare_requests(end, (struct vbcq_cqe){ count_success });
		if (!receiver)
			refill(end);
		must(!(receiver ? rdma_connect(end->id, NULL) : rdma_accept(end->id, NULL)));
	}
	for (int turn = 0; !receiver && turn < 2 * TURNS; turn++)
		receive_turn(&ends[turn % 2]);
	if (!receiver)
		return;
	for (int turn = 0; turn < TURNS; turn++) {
		rates[0][turn] = send_turn(&ends[0]);
		rates[1][turn] = send_turn(&ends[1]);
		ratios[turn] = rates[0][turn] / rates[1][turn];
	}
	wait(NULL);
	printf("%.1f %.1f %.3f\n", median(rates[0], TURNS), median(rates[1], TURNS),
	       median(ratios, TURNS));
}

/* The peer posts no receives, so sends stay outstanding. */
static double time_drain(struct sockaddr_in *address, void (*post)(struct end *))
{
	struct end end = { .id = resolve(address) };

	use_library(&end, VBCQ_POLL_THREAD, OUTSTANDING, OUTSTANDING);
	prepare_requests(&end, (struct vbcq_cqe){ count });
	must(!rdma_connect(end.id, NULL));
	for (unsigned int i = 0; i < BATCH && signal_every > 1; i++)
		end.sends[i].send_flags = 0;
	while (end.posted < OUTSTANDING)
		post(&end);
	usleep(1000);
	must(!end.completed);
	uint64_t start = vb_now();

	must(!vbcq_drain_qp(end.qp, 1000));
	double taken = (double)(vb_now() - start) / VB_MICROSECOND;

	must(end.completed == OUTSTANDING && !vbcq_qp_destroy(end.qp, 1000) && !vbcq_free(end.cq));
	return taken;
}

static void measure_drain(void)
{
	struct sockaddr_in address;
	struct rdma_cm_id *listener = NULL;
	pid_t peer = split(&listener, &address);
	double times[TURNS];

	while (!peer) {
		struct end end = { 0 };

		must(!rdma_get_request(listener, &end.id));
		use_verbs(&end);
		must(!rdma_accept(end.id, NULL));
	}
	for (int kind = 0; kind < 3; kind++) {
		signal_every = kind == 2 ? BATCH : 1;
		for (int turn = 0; turn < TURNS; turn++)
			times[turn] = time_drain(&address, kind ? post_sends : post_receives);
		printf("%.1f%c", median(times, TURNS), kind == 2 ? '\n' : ' ');
	}
	kill(peer, SIGTERM);
	wait(NULL);
}

static unsigned int divisor_of_batch(const char *text)
{
	long value = strtol(text, NULL, 10);

	if (value < 1 || BATCH % value)
		errx(2, "LIST and SIGNAL_EVERY must divide %d", BATCH);
	return (unsigned int)value;
}

int main(int argc, char **argv)
{
	if (argc == 2 && !strcmp(argv[1], "drain")) {
		measure_drain();
	} else if (argc == 4 && !strcmp(argv[1], "rate")) {
		list = divisor_of_batch(argv[2]);
		signal_every = divisor_of_batch(argv[3]);
		measure_rate();
	} else {
		errx(2, "usage: bench-cq rate LIST SIGNAL_EVERY | drain");
	}
	return 0;
}
