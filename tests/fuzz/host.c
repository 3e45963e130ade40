#include "host.h"

#include <fcntl.h>

#include "core/engine.h"
#include "core/lock.h"
#include "core/timer.h"
#include "core/watch.h"
#include "os/clock.h"

#define DEPTH 16
#define PASSES_PER_PUMP 8
#define MOST_TIMEOUTS 20

struct host host;

void host_start(const char *device)
{
	if (!getenv("ISOLATED")) {
		fprintf(stderr, "this target needs a network of its own: use tools/isolate\n");
		exit(2);
	}
	setenv("VERBENA_DEVICE", device, true);
	setenv("VERBENA_QUIET", "1", true);

	struct ibv_context **contexts = rdma_get_devices(NULL);

	check(contexts && contexts[0]);
	host.context = contexts[0];
	rdma_free_devices(contexts);
	check(!fcntl(host.context->async_fd, F_SETFL, O_NONBLOCK));
	vb_enter();
	vb_engine_stop_thread();
	vb_leave();
}

void host_open(void)
{
	host = (struct host){ .context = host.context,
			      .group = host.group,
			      .pd = ibv_alloc_pd(host.context),
			      .cq = ibv_create_cq(host.context, 8 * DEPTH, NULL, NULL, 0) };
	check(host.pd && host.cq);
	arena_open(host.pd);
}

static void open_xrc(void)
{
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
					     O_CREAT };

	host.xrcd = ibv_open_xrcd(host.context, &domain);
	host.xrc_srq = ibv_create_srq_ex(
		host.context, &(struct ibv_srq_init_attr_ex){
				      .attr = { DEPTH, 2, 0 },
				      .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
						   IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
				      .srq_type = IBV_SRQT_XRC,
				      .pd = host.pd,
				      .xrcd = host.xrcd,
				      .cq = host.cq });
	check(host.xrc_srq && !ibv_get_srq_num(host.xrc_srq, &host.srq_number));
}

static struct ibv_qp_init_attr_ex plan_qp(struct input *in, enum ibv_qp_type type)
{
	bool shares = take_chance(in, 4) && (type == IBV_QPT_RC || type == IBV_QPT_UD);

	if (shares && !host.srq)
		host.srq = ibv_create_srq(host.pd,
					  &(struct ibv_srq_init_attr){ .attr = { DEPTH, 2, 0 } });
	if (type == IBV_QPT_XRC_RECV && !host.xrcd)
		open_xrc();
	return (struct ibv_qp_init_attr_ex){
		.send_cq = host.cq,
		.recv_cq = host.cq,
		.srq = shares ? host.srq : NULL,
		.cap = { DEPTH, DEPTH, 2, 2, 0 },
		.qp_type = type,
		.sq_sig_all = true,
		.comp_mask = type == IBV_QPT_XRC_RECV ? IBV_QP_INIT_ATTR_XRCD : IBV_QP_INIT_ATTR_PD,
		.pd = host.pd,
		.xrcd = host.xrcd,
	};
}

static void post_first_receives(struct input *in, struct host_qp *qp)
{
	for (unsigned int count = 3 - take_below(in, 4); count; count--)
		work_post_receive(in, qp);
}

void host_add_cm_qp(struct input *in, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr_ex init = plan_qp(in, IBV_QPT_RC);

	check(!rdma_create_qp_ex(id, &init));
	host.qps[host.qp_count].qp = id->qp;
	post_first_receives(in, &host.qps[host.qp_count++]);
}

static void bring_up(struct input *in, const struct host_qp *qp, struct ibv_ah_attr path)
{
	enum ibv_qp_type type = qp->qp->qp_type;
	bool datagram = type == IBV_QPT_UD, reliable = !datagram && type != IBV_QPT_UC;
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT |
				 (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		[IBV_QPS_RTR] =
			(datagram ? 0
				  : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN |
				(reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
						    IBV_QP_MAX_QP_RD_ATOMIC
					  : 0),
	};
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = HOST_QKEY,
		.qp_access_flags =
			IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
		.ah_attr = path,
		.dest_qp_num = qp->peer_qpn,
		.rq_psn = 0xfffffa, /* both soon wrap */
		.sq_psn = 0xfffffc,
		.timeout = 14,
		.min_rnr_timer = 1,
	};

	attr.path_mtu = IBV_MTU_256 + take_below(in, 3);
	attr.max_rd_atomic = attr.max_dest_rd_atomic = 16 >> take_below(in, 5);
	attr.retry_cnt = attr.rnr_retry = 7 - take_below(in, 8);
	for (attr.qp_state = IBV_QPS_INIT;
	     attr.qp_state <= (type == IBV_QPT_XRC_RECV ? IBV_QPS_RTR : IBV_QPS_RTS);
	     attr.qp_state++)
		check(!ibv_modify_qp(qp->qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

void host_connect(struct input *in, struct ibv_ah_attr path, uint32_t peer_qpn)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC,	    IBV_QPT_RC,	     IBV_QPT_RC,
						  IBV_QPT_RC,	    IBV_QPT_UC,	     IBV_QPT_UD,
						  IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV };

	host.ah = ibv_create_ah(host.pd, &path);
	check(host.ah);
	do {
		struct ibv_qp_init_attr_ex init = plan_qp(in, take_from(in, types));
		struct host_qp *qp = &host.qps[host.qp_count++];

		qp->qp = ibv_create_qp_ex(host.context, &init);
		qp->peer_qpn = peer_qpn++;
		check(qp->qp);
		bring_up(in, qp, path);
		post_first_receives(in, qp);
	} while (host.qp_count < HOST_QPS && take_chance(in, 2));
}

void host_pump(void)
{
	struct ibv_async_event event;

	vb_enter();
	vb_watches_run();
	for (int pass = 0; pass < PASSES_PER_PUMP && vb_progress(VB_PASS_THOROUGH); pass++)
		continue;
	vb_timers_run(vb_now());
	vb_leave();
	work_poll();
	while (!ibv_get_async_event(host.context, &event)) {
		goals_reached |= event.event_type == IBV_EVENT_QP_ACCESS_ERR ? GOAL_REFUSED : 0;
		ibv_ack_async_event(&event);
	}
	arena_check();
}

void host_settle(void)
{
	host_pump();
	for (int round = 0; round < MOST_TIMEOUTS && vb_timers_next() != VB_NEVER; round++) {
		skip_time(60 * VB_SECOND);
		host_pump();
	}
}

static int move(const struct host_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp->qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

static void disturb(struct input *in, struct host_qp *qp)
{
	static const enum ibv_qp_state states[] = { IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR };

	if (qp->qp->qp_type == IBV_QPT_UD && !qp->attached)
		qp->attached = !ibv_attach_mcast(qp->qp, &host.group, HOST_GROUP_LID);
	else if (take_chance(in, 4))
		arena_deregister_open_zone();
	else
		move(qp, take_from(in, states));
}

void host_act(struct input *in)
{
	struct host_qp *qp = &host.qps[take_below(in, MAX(host.qp_count, 1))];
	unsigned int choice = take_below(in, 16);

	if (!qp->qp || choice >= 14)
		skip_time(VB_MICROSECOND << take_below(in, 26));
	else if (choice < 8)
		work_post_send(in, qp);
	else if (choice < 13)
		work_post_receive(in, qp);
	else
		disturb(in, qp);
}

uint32_t take_length(struct input *in)
{
	static const uint32_t limits[] = { 32, 256, 256, 1500 };

	return take_below(in, take_chance(in, 16) ? 6000 : take_from(in, limits));
}

void host_stop(void)
{
	host_pump();
	for (size_t i = 0; i < host.qp_count; i++)
		move(&host.qps[i], IBV_QPS_ERR);
	host_pump();
	work_finish();
}

void host_close(void)
{
	for (struct host_qp *qp = host.qps; host.ah && qp < host.qps + host.qp_count; qp++) {
		check(!qp->attached || !ibv_detach_mcast(qp->qp, &host.group, HOST_GROUP_LID));
		check(!ibv_destroy_qp(qp->qp));
	}
	host.qp_count = 0;
	host_settle();
	check(!host.ah || !ibv_destroy_ah(host.ah));
	check(!host.srq || !ibv_destroy_srq(host.srq));
	check(!host.xrcd || (!ibv_destroy_srq(host.xrc_srq) && !ibv_close_xrcd(host.xrcd)));
	arena_close();
	check(!ibv_destroy_cq(host.cq) && !ibv_dealloc_pd(host.pd));
}
