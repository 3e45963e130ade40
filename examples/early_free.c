/* A program with a bug: it frees a message before the send completes. See docs/check.md. */
#include <err.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct message {
	char header[64], text[64];
};

static struct rdma_cm_id *endpoint(const char *address, int flags)
{
	struct rdma_addrinfo *info, hints = { .ai_flags = flags, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr attr = { .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	struct rdma_cm_id *id;

	if (rdma_getaddrinfo(address, "7471", &hints, &info) ||
	    rdma_create_ep(&id, info, NULL, &attr))
		err(1, "%s", address);
	rdma_freeaddrinfo(info);
	return id;
}

static void *serve(void *listener)
{
	static struct message message;
	struct rdma_cm_id *id;
	struct ibv_mr *mr;
	struct ibv_wc wc;

	if (rdma_get_request(listener, &id) ||
	    !(mr = rdma_reg_msgs(id, &message, sizeof(message))) ||
	    rdma_post_recv(id, NULL, &message, sizeof(message), mr) || rdma_accept(id, NULL) ||
	    rdma_get_recv_comp(id, &wc) != 1)
		err(1, "receive");
	printf("received: %s\n", message.text);
	rdma_dereg_mr(mr);
	return id;
}

static void greet(struct rdma_cm_id *id)
{
	struct message *message = calloc(1, sizeof(*message));
	struct ibv_mr *mr = rdma_reg_msgs(id, message, sizeof(*message));
	struct ibv_wc wc;

	if (!message || !mr)
		err(1, "register");
	strcpy(message->text, "hello");
	rdma_post_send(id, NULL, message, sizeof(*message), mr, 0);
	free(message);
	rdma_get_send_comp(id, &wc);
	rdma_dereg_mr(mr);
}

int main(int argc, char **argv)
{
	const char *address = argc > 1 ? argv[1] : "127.0.0.1";
	struct rdma_cm_id *listener = endpoint(address, RAI_PASSIVE), *id = endpoint(address, 0);
	pthread_t server;
	void *accepted;

	if (rdma_listen(listener, 1) || pthread_create(&server, NULL, serve, listener) ||
	    rdma_connect(id, NULL))
		err(1, "connect");
	greet(id);
	pthread_join(server, &accepted);
	rdma_destroy_ep(accepted);
	rdma_destroy_ep(id);
	rdma_destroy_ep(listener);
	return 0;
}
