/*
 * echo ADDRESS PORT          serves: sends every message back, to any number of clients
 * echo ADDRESS PORT TEXT     sends TEXT to that server and prints the answer
 */
#include <err.h>
#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/rdma_cma.h>
#include <verbena/cq.h>

#define DEPTH 8
#define TIMEOUT_MS 5000

struct message {
	struct vbcq_cqe cqe;
	struct connection *connection;
	char text[4096];
};

struct connection {
	struct ibv_pd *pd; /* not the id's own, which the close would take from under the region */
	struct vbcq *cq;
	struct vbcq_qp *qp;
	struct ibv_mr *mr;
	struct message messages[DEPTH];
};

typedef void callback(struct vbcq_cqe *cqe, const struct ibv_wc *wc);

static struct message *message_of(struct vbcq_cqe *cqe)
{
	return vbcq_container_of(cqe, struct message, cqe);
}

/* A post fails only on a connection that is ending, and closing it is the CM thread's business. */
static void post_receive(struct message *message, callback *done)
{
	struct ibv_sge sge = { (uintptr_t)message->text, sizeof(message->text),
			       message->connection->mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };

	message->cqe.done = done;
	vbcq_post_recv(message->connection->qp, &wr, &message->cqe);
}

static void post_send(struct message *message, uint32_t length, callback *done)
{
	struct ibv_sge sge = { (uintptr_t)message->text, length, message->connection->mr->lkey };
	struct ibv_send_wr wr = { .sg_list = &sge,
				  .num_sge = 1,
				  .opcode = IBV_WR_SEND,
				  .send_flags = IBV_SEND_SIGNALED };

	message->cqe.done = done;
	vbcq_post_send(message->connection->qp, &wr, done ? &message->cqe : NULL);
}

static struct connection *open_connection(struct rdma_cm_id *id)
{
	struct vbcq_attr cq_attr = { .entries = 2 * DEPTH, .poll = VBCQ_POLL_THREAD };
	struct vbcq_qp_attr attr = { .id = id, .cap = { DEPTH, DEPTH, 1, 1, 0 } };
	struct connection *connection = id->context = calloc(1, sizeof(*connection));

	if (!connection || !(connection->pd = ibv_alloc_pd(id->verbs)) ||
	    !(attr.send_cq = connection->cq = vbcq_alloc(id->verbs, &cq_attr)) ||
	    !(connection->qp = vbcq_qp_create(connection->pd, &attr)) ||
	    !(connection->mr = ibv_reg_mr(connection->pd, connection->messages,
					  sizeof(connection->messages), IBV_ACCESS_LOCAL_WRITE)))
		err(1, "cannot set up a connection");
	for (int i = 0; i < DEPTH; i++)
		connection->messages[i].connection = connection;
	return connection;
}

/* After the close no callback is running or to come, so everything can go. */
static void close_connection(struct connection *connection, struct rdma_cm_event *event)
{
	errno = -vbcq_close(connection->qp, event, TIMEOUT_MS);
	if (errno)
		err(1, "cannot close a connection");
	vbcq_qp_destroy(connection->qp, 0);
	vbcq_free(connection->cq);
	ibv_dereg_mr(connection->mr);
	ibv_dealloc_pd(connection->pd);
	free(connection);
}

static callback echo;

static void echoed(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	if (wc->status == IBV_WC_SUCCESS)
		post_receive(message_of(cqe), echo);
}

static void echo(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	if (wc->status == IBV_WC_SUCCESS)
		post_send(message_of(cqe), wc->byte_len, echoed);
}

static _Noreturn void serve(struct rdma_cm_id *listener)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_event *event;

	if (!channel || rdma_migrate_id(listener, channel) || rdma_listen(listener, 64))
		err(1, "cannot listen");
	while (!rdma_get_cm_event(channel, &event)) {
		struct rdma_cm_id *id = event->id;
		bool keep = event->event == RDMA_CM_EVENT_ESTABLISHED || id == listener;

		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			struct connection *connection = open_connection(id);

			for (int i = 0; i < DEPTH; i++)
				post_receive(&connection->messages[i], echo);
			keep = !rdma_accept(id, NULL);
		}
		if (keep)
			rdma_ack_cm_event(event);
		else
			close_connection(id->context, event);
	}
	err(1, "cannot get a CM event");
}

static sem_t answered;
static struct ibv_wc answer;

static void take_answer(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	answer = *wc;
	sem_post(&answered);
}

static int ask(struct rdma_cm_id *id, const char *text)
{
	struct connection *connection = open_connection(id);
	struct message *out = &connection->messages[0], *in = &connection->messages[1];
	size_t length = strlen(text);
	struct timespec limit;

	if (length > sizeof(out->text))
		errx(2, "TEXT is longer than %zu bytes", sizeof(out->text));
	sem_init(&answered, 0, 0);
	post_receive(in, take_answer);
	if (rdma_connect(id, NULL))
		err(1, "cannot connect");
	memcpy(out->text, text, length);
	post_send(out, (uint32_t)length, NULL);
	clock_gettime(CLOCK_REALTIME, &limit);
	limit.tv_sec += TIMEOUT_MS / 1000;
	if (sem_timedwait(&answered, &limit) || answer.status != IBV_WC_SUCCESS)
		errx(1, "the server did not answer");
	printf("%.*s\n", (int)answer.byte_len, in->text);
	close_connection(connection, NULL);
	return 0;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = argc == 3 ? RAI_PASSIVE : 0,
				       .ai_port_space = RDMA_PS_TCP };
	struct rdma_addrinfo *address;
	struct rdma_cm_id *id;

	if (argc != 3 && argc != 4)
		errx(2, "usage: echo ADDRESS PORT [TEXT]");
	if (rdma_getaddrinfo(argv[1], argv[2], &hints, &address))
		errx(1, "cannot resolve ADDRESS and PORT");
	if (rdma_create_ep(&id, address, NULL, NULL))
		err(1, "no RDMA device can use that address");
	rdma_freeaddrinfo(address);
	if (argc == 3)
		serve(id);
	return ask(id, argv[3]);
}
