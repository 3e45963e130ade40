/* bugs: lists them. bugs NAME [fixed]: runs one. */
#include "harness.h"

#include <arpa/inet.h>

#define BROKEN 99

bool fixed;
struct end a, b;
struct rdma_event_channel *events;
struct rdma_cm_id *listener;
struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_srq *srq;

static struct bug *bugs;

void add_bug(struct bug *bug)
{
	bug->next = bugs;
	bugs = bug;
}

void broken(const char *file, int line, const char *condition)
{
	fprintf(stderr, "broken at %s:%d: %s (errno %d)\n", file, line, condition, errno);
	_exit(BROKEN);
}

void *map_pages(void *at, size_t size)
{
	void *pages = mmap(at, size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);

	MUST(pages != MAP_FAILED);
	return pages;
}

struct rdma_cm_event *take_cm_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(events, &event) && event->event == type);
	return event;
}

static struct rdma_cm_id *pass_cm_event(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event = take_cm_event(type);
	struct rdma_cm_id *id = event->id;

	rdma_ack_cm_event(event);
	return id;
}

struct ibv_qp_init_attr qp_attr(struct ibv_cq *send_cq, struct ibv_cq *recv_cq)
{
	return (struct ibv_qp_init_attr){ .send_cq = send_cq,
					  .recv_cq = recv_cq,
					  .srq = srq,
					  .cap = { DEPTH, DEPTH, 1, 1, 0 },
					  .qp_type = IBV_QPT_RC };
}

static void equip(struct end *end, struct setup setup)
{
	MUST(end->channel = ibv_create_comp_channel(context));
	MUST(end->cq = ibv_create_cq(context, setup.cqe ?: DEPTH, NULL, end->channel, 0));
	MUST(end->recv_cq = ibv_create_cq(context, DEPTH, NULL, end->channel, 0));
	end->pool = map_pages(NULL, POOL);
	MUST(end->mr = ibv_reg_mr(pd, end->pool, POOL, ALL_ACCESS));

	struct ibv_qp_init_attr plain = qp_attr(end->cq, end->recv_cq);
	struct ibv_qp_init_attr_ex attr = { .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE, .pd = pd };

	memcpy(&attr, &plain, offsetof(struct ibv_qp_init_attr_ex, comp_mask));
	attr.comp_mask =
		IBV_QP_INIT_ATTR_PD | (setup.extended ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0);
	MUST(!end->id || !rdma_create_qp_ex(end->id, &attr));
	MUST(end->qp = end->id ? end->id->qp : ibv_create_qp_ex(context, &attr));
}

void connect_pair(struct setup setup)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_conn_param param = { .responder_resources = 4,
					 .initiator_depth = 4,
					 .retry_count = 7,
					 .rnr_retry_count = setup.no_rnr_retry ? 0 : 7 };

	MUST(events = rdma_create_event_channel());
	MUST(!rdma_create_id(events, &listener, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));
	MUST(!rdma_create_id(events, &a.id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(a.id, NULL, rdma_get_local_addr(listener), 2000));
	MUST(!rdma_resolve_route(pass_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED), 2000));
	context = pass_cm_event(RDMA_CM_EVENT_ROUTE_RESOLVED)->verbs;
	MUST(pd = ibv_alloc_pd(context));
	if (setup.with_srq)
		MUST(srq = ibv_create_srq(pd,
					  &(struct ibv_srq_init_attr){ .attr = { DEPTH, 1, 0 } }));
	equip(&a, setup);
	MUST(!rdma_connect(a.id, &param));
	b.id = pass_cm_event(RDMA_CM_EVENT_CONNECT_REQUEST);
	equip(&b, setup);
	MUST(!rdma_accept(b.id, &param));
	pass_cm_event(RDMA_CM_EVENT_ESTABLISHED);
	pass_cm_event(RDMA_CM_EVENT_ESTABLISHED);
}

static void join(struct end *end, const struct end *peer, enum ibv_mtu mtu, uint32_t psn)
{
	struct ibv_port_attr port;
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT,
				    .qp_access_flags = ALL_ACCESS,
				    .port_num = 1,
				    .path_mtu = mtu,
				    .dest_qp_num = peer->qp->qp_num,
				    .rq_psn = 1000,
				    .sq_psn = psn,
				    .timeout = 13,
				    .retry_cnt = 6,
				    .rnr_retry = 7,
				    .ah_attr = {
					    .is_global = 1, .grh.hop_limit = 1, .port_num = 1 } };

	MUST(!ibv_query_port(context, 1, &port) &&
	     !ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
	attr.ah_attr.dlid = port.lid;
	MUST(!ibv_modify_qp(end->qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(end->qp, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				    IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(end->qp, &attr,
			    IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				    IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

void connect_by_hand(enum ibv_mtu mtu_of_a, uint32_t psn_of_a)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	MUST(devices && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
	ibv_free_device_list(devices);
	equip(&a, (struct setup){ 0 });
	equip(&b, (struct setup){ 0 });
	join(&a, &b, mtu_of_a, psn_of_a);
	join(&b, &a, IBV_MTU_1024, 1000);
}

void move_to_error(struct end *end)
{
	MUST(!ibv_modify_qp(end->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
			    IBV_QP_STATE));
}

int post(struct end *end, struct work work)
{
	const struct ibv_mr *mr = work.mr ?: end->mr, *remote = work.remote
									?: end == &a ? b.mr
										     : a.mr;
	struct ibv_sge sge = { (uintptr_t)(work.memory ?: mr->addr), work.length ?: 64, mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge,
					.num_sge = 1,
					.opcode = work.opcode,
					.send_flags = work.unsignaled ? 0 : IBV_SEND_SIGNALED,
					.wr.rdma = { (uintptr_t)remote->addr, remote->rkey } };

	return ibv_post_send(end->qp, &wr, &bad);
}

int receive(struct end *end, struct ibv_mr *mr)
{
	struct ibv_sge sge = { (uintptr_t)mr->addr, (uint32_t)mr->length, mr->lkey };
	struct ibv_recv_wr *bad, wr = { .sg_list = &sge, .num_sge = 1 };

	return srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
}

struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		;
	MUST(count == 1);
	return wc;
}

void await_error(struct end *end)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	while (!ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init) && attr.qp_state != IBV_QPS_ERR)
		usleep(100);
}

static void release(struct end *end)
{
	if (end->id && end->qp && end->id->qp)
		rdma_destroy_qp(end->id);
	else if (!end->id && end->qp)
		MUST(!ibv_destroy_qp(end->qp));
	MUST(!end->id || !rdma_destroy_id(end->id));
	MUST(!end->cq || !ibv_destroy_cq(end->cq));
	MUST(!end->recv_cq || !ibv_destroy_cq(end->recv_cq));
	MUST(!end->channel || !ibv_destroy_comp_channel(end->channel));
}

static void release_all(void)
{
	release(&a);
	release(&b);
	MUST(!srq || !ibv_destroy_srq(srq));
	MUST((!a.mr || !ibv_dereg_mr(a.mr)) && (!b.mr || !ibv_dereg_mr(b.mr)));
	MUST(!pd || !ibv_dealloc_pd(pd));
	MUST(!listener || !rdma_destroy_id(listener));
	if (events)
		rdma_destroy_event_channel(events);
	else if (context)
		MUST(!ibv_close_device(context));
}

int main(int argc, char **argv)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	fixed = argc > 2;
	for (const struct bug *bug = bugs; bug; bug = bug->next) {
		if (argc == 1) {
			printf("%s %s %s\n", bug->name, bug->devices, bug->expected);
		} else if (!strcmp(argv[1], bug->name)) {
			bug->run();
			release_all();
			return 0;
		}
	}
	return argc == 1 ? 0 : BROKEN;
}
