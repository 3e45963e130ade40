#include "crowd.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define RESOLVE_MS 10000
#define RETRY_FOREVER 7

void *map_buffer(size_t size)
{
	void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	must(buffer != MAP_FAILED);
	return buffer;
}

static struct sockaddr_in loopback(in_port_t port)
{
	return (struct sockaddr_in){ .sin_family = AF_INET,
				     .sin_port = port,
				     .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
}

struct crowd crowd_open(size_t most, void *buffer, size_t size)
{
	struct crowd crowd = { .channel = rdma_create_event_channel(),
			       .ids = calloc(most, sizeof(struct rdma_cm_id *)) };
	struct sockaddr_in address = loopback(0);

	must(crowd.channel && crowd.ids);
	must(!rdma_create_id(crowd.channel, &crowd.listener, NULL, RDMA_PS_TCP));
	must(!rdma_bind_addr(crowd.listener, (struct sockaddr *)&address));
	must(!rdma_listen(crowd.listener, 0));
	struct ibv_pd *pd = ibv_alloc_pd(crowd.listener->verbs);

	must(pd);
	crowd.cq = ibv_create_cq(pd->context, (int)most * 2 * DEPTH, NULL, NULL, 0);
	crowd.mr = ibv_reg_mr(pd, memset(buffer, 1, size), size,
			      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	must(crowd.cq && crowd.mr);
	return crowd;
}

void crowd_call(struct crowd *crowd, in_port_t port)
{
	struct sockaddr_in address = loopback(port);
	struct rdma_cm_id *id;

	must(!rdma_create_id(crowd->channel, &id, NULL, RDMA_PS_TCP));
	must(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, RESOLVE_MS));
}

static void make_offer(struct crowd *crowd, struct rdma_cm_id *id,
		       int (*offer)(struct rdma_cm_id *, struct rdma_conn_param *))
{
	struct ibv_qp_init_attr init = { .send_cq = crowd->cq,
					 .recv_cq = crowd->cq,
					 .cap = { DEPTH, DEPTH, 1, 1, 0 },
					 .qp_type = IBV_QPT_RC,
					 .sq_sig_all = 1 };
	struct rdma_conn_param param = { .private_data = &crowd->mr->rkey,
					 .private_data_len = sizeof(crowd->mr->rkey),
					 .retry_count = 6,
					 .rnr_retry_count = RETRY_FOREVER };

	must(!rdma_create_qp(id, crowd->mr->pd, &init) && !offer(id, &param));
}

struct rdma_cm_event crowd_step(struct crowd *crowd)
{
	struct rdma_cm_event *taken, event;

	must(!rdma_get_cm_event(crowd->channel, &taken));
	event = *taken;
	if (event.param.conn.private_data_len >= sizeof(crowd->peer_key))
		memcpy(&crowd->peer_key, event.param.conn.private_data, sizeof(crowd->peer_key));
	must(!rdma_ack_cm_event(taken));

	if (event.event == RDMA_CM_EVENT_ADDR_RESOLVED)
		must(!rdma_resolve_route(event.id, RESOLVE_MS));
	else if (event.event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		make_offer(crowd, event.id, rdma_connect);
	else if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST)
		make_offer(crowd, event.id, rdma_accept);
	else if (event.event == RDMA_CM_EVENT_ESTABLISHED)
		crowd->ids[crowd->count++] = event.id;
	else if (event.event == RDMA_CM_EVENT_DISCONNECTED)
		rdma_disconnect(event.id);
	else if (event.event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
		errx(1, "%s, status %d", rdma_event_str(event.event), event.status);
	return event;
}

void crowd_serve(struct crowd *crowd, size_t count)
{
	while (crowd->count < count)
		crowd_step(crowd);
}

void hang_up(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	must(!rdma_destroy_id(id));
}

void post(const struct crowd *crowd, size_t index, enum ibv_wr_opcode opcode, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)crowd->mr->addr, length, crowd->mr->lkey };
	struct ibv_send_wr *bad, wr = { .wr_id = index,
					.sg_list = &sge,
					.num_sge = 1,
					.opcode = opcode,
					.wr.rdma = { sge.addr, crowd->peer_key } };

	must(!ibv_post_send(crowd->ids[index]->qp, &wr, &bad));
}

void post_receive(const struct crowd *crowd, size_t index, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)crowd->mr->addr, length, crowd->mr->lkey };
	struct ibv_recv_wr *bad, wr = { .wr_id = index, .sg_list = &sge, .num_sge = 1 };

	must(!ibv_post_recv(crowd->ids[index]->qp, &wr, &bad));
}

struct ibv_wc next_completion(const struct crowd *crowd)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(crowd->cq, 1, &wc)))
		continue;
	must(count == 1);
	/* The peer has gone, and says why if it failed. */
	if (wc.status == IBV_WC_WR_FLUSH_ERR)
		exit(1);
	if (wc.status)
		errx(1, "%s", ibv_wc_status_str(wc.status));
	return wc;
}
