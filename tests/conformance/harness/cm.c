#include "cm.h"

#include <arpa/inet.h>

#define QUEUE_DEPTH 4

union address address_of(const char *host, in_port_t port)
{
	union address address = { .v6 = { .sin6_family = AF_INET, .sin6_port = port } };

	if (!host)
		host = getenv("CONFORMANCE_ADDRESS") ?: "127.0.0.1";
	if (inet_pton(AF_INET, host, &address.v4.sin_addr) != 1) {
		address.v6.sin6_family = AF_INET6;
		assert_int_equal(inet_pton(AF_INET6, host, &address.v6.sin6_addr), 1);
	}
	return address;
}

int try_bind(struct rdma_cm_id *id, const char *host, in_port_t port)
{
	union address address = address_of(host, port);

	return rdma_bind_addr(id, &address.any);
}

int try_resolve(struct rdma_cm_id *id, const char *host, in_port_t port)
{
	union address address = address_of(host, port);

	return rdma_resolve_addr(id, NULL, &address.any, DEADLINE_MS);
}

static void destroy_channel(void *channel)
{
	rdma_destroy_event_channel(channel);
}

struct rdma_event_channel *new_channel(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	assert_non_null(channel);
	defer(destroy_channel, channel);
	return channel;
}

static void destroy_id(void *object)
{
	struct rdma_cm_id *id = object;

	if (id->qp)
		rdma_destroy_qp(id);
	assert_ok(rdma_destroy_id(id));
}

struct rdma_cm_id *own_id(struct rdma_cm_id *id)
{
	defer(destroy_id, id);
	return id;
}

struct rdma_cm_id *new_id(enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	assert_ok(rdma_create_id(new_channel(), &id, NULL, space));
	return own_id(id);
}

struct rdma_cm_id *listen_at(enum rdma_port_space space, const char *host, in_port_t port)
{
	struct rdma_cm_id *id = new_id(space);

	assert_ok(try_bind(id, host, port));
	assert_ok(rdma_listen(id, 0));
	return id;
}

struct rdma_cm_id *route_to(enum rdma_port_space space, const char *host, in_port_t port)
{
	struct rdma_cm_id *id = new_id(space);

	assert_ok(try_resolve(id, host, port));
	expect_cm(id, ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(id, DEADLINE_MS));
	expect_cm(id, ROUTE_RESOLVED);
	return id;
}

struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = { .cap = { QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0 },
					 .qp_type = id->qp_type };

	assert_ok(rdma_create_qp(id, NULL, &init));
	return id;
}

struct rdma_cm_id *call(const char *host, in_port_t port, struct rdma_conn_param *param)
{
	struct rdma_cm_id *id = with_qp(route_to(RDMA_PS_TCP, host, port));

	assert_ok(rdma_connect(id, param));
	return id;
}

struct seen next_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;

	assert_true(readable(channel->fd, DEADLINE_MS));
	assert_ok(rdma_get_cm_event(channel, &event));

	struct seen seen = { *event };

	if (event->param.conn.private_data_len)
		memcpy(seen.data, event->param.conn.private_data,
		       event->param.conn.private_data_len);
	assert_ok(rdma_ack_cm_event(event));
	return seen;
}

struct seen expect_cm_at(struct rdma_cm_id *id, enum rdma_cm_event_type type, const char *file,
			 int line)
{
	struct seen seen = next_event(id->channel);

	_assert_string_equal(rdma_event_str(seen.event.event), rdma_event_str(type), file, line);
	assert_ptr_equal(seen.event.listen_id ?: seen.event.id, id);
	return seen;
}

void expect_no_listener(struct rdma_cm_id *id)
{
	assert_int_equal(expect_cm(id, REJECTED).event.status,
			 has(IB_CM) ? NO_LISTENER : -ECONNREFUSED);
}

struct seen next_request(struct rdma_cm_id *listener)
{
	struct seen seen = expect_cm(listener, CONNECT_REQUEST);

	assert_ok(rdma_migrate_id(seen.event.id, new_channel()));
	own_id(seen.event.id);
	return seen;
}

struct ids ids_requested(struct rdma_conn_param *param)
{
	struct ids ids = { .listener = new_listener() };

	ids.a = call(NULL, rdma_get_src_port(ids.listener), param);
	ids.b = with_qp(next_request(ids.listener).event.id);
	return ids;
}

void ids_accept(struct ids ids, struct rdma_conn_param *param)
{
	assert_ok(rdma_accept(ids.b, param));
	expect_cm(ids.a, ESTABLISHED);
	expect_cm(ids.b, ESTABLISHED);
}

struct ids ids_connected(void)
{
	struct ids ids = ids_requested(USUAL);

	ids_accept(ids, USUAL);
	return ids;
}

struct ibv_qp_attr attr_of(struct ibv_qp *qp)
{
	const int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_AV | IBV_QP_TIMEOUT |
			 IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC |
			 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_DEST_QPN | IBV_QP_QKEY;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	assert_ok(ibv_query_qp(qp, &attr, mask, &init));
	return attr;
}

void post_empty_receive(struct ibv_qp *qp)
{
	struct ibv_recv_wr receive = { 0 }, *bad;

	assert_ok(ibv_post_recv(qp, &receive, &bad));
}

void post_empty_send(struct ibv_qp *qp)
{
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED }, *bad;

	assert_ok(ibv_post_send(qp, &send, &bad));
}

void send_between(struct ibv_qp *from, struct ibv_qp *to)
{
	post_empty_receive(to);
	post_empty_send(from);
	expect_ok(to->recv_cq, 0);
	expect_ok(from->send_cq, 0);
}
