/* What the tests of rdma_cm share. These assert and release as the rest of the harness does. */
#pragma once

#include <netinet/in.h>

#include "harness.h"

#define NO_LISTENER 8
#define BY_CONSUMER 28

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* An event that has been acknowledged, with a copy of its private data. */
struct seen {
	struct rdma_cm_event event;
	uint8_t data[UINT8_MAX];
};

/* Each id has a channel to itself, as does the listener that `b` came from. */
struct ids {
	struct rdma_cm_id *listener, *a, *b;
};

#define PARAM(...)                                                                                 \
	(&(struct rdma_conn_param){ .responder_resources = 1,                                      \
				    .initiator_depth = 1,                                          \
				    .retry_count = 6,                                              \
				    .rnr_retry_count = 7,                                          \
				    __VA_ARGS__ })
#define USUAL PARAM(.srq = 0)

/* Ports are in network order. NULL is 127.0.0.1, or $CONFORMANCE_ADDRESS for a kernel's device. */
union address address_of(const char *host, in_port_t port);
/* These two return what rdma_cm does. */
int try_bind(struct rdma_cm_id *id, const char *host, in_port_t port);
int try_resolve(struct rdma_cm_id *id, const char *host, in_port_t port);

struct rdma_event_channel *new_channel(void);
/* Has an id destroyed, with its QP, when the test ends or by release_now(). */
struct rdma_cm_id *own_id(struct rdma_cm_id *id);
struct rdma_cm_id *new_id(enum rdma_port_space space);
struct rdma_cm_id *listen_at(enum rdma_port_space space, const char *host, in_port_t port);
#define new_listener() listen_at(RDMA_PS_TCP, NULL, 0)
/* An id whose route is resolved. */
struct rdma_cm_id *route_to(enum rdma_port_space space, const char *host, in_port_t port);
/* With the CQs and the PD that rdma_cm provides. */
struct rdma_cm_id *with_qp(struct rdma_cm_id *id);
/* An id with a QP that has asked to connect. */
struct rdma_cm_id *call(const char *host, in_port_t port, struct rdma_conn_param *param);
/* Gives the new id a channel of its own. */
struct seen next_request(struct rdma_cm_id *listener);

struct seen next_event(struct rdma_event_channel *channel);
#define expect_cm(id, type) expect_cm_at(id, RDMA_CM_EVENT_##type, __FILE__, __LINE__)
struct seen expect_cm_at(struct rdma_cm_id *id, enum rdma_cm_event_type type, const char *file,
			 int line);
#define expect_no_cm(id) assert_false(readable((id)->channel->fd, WATCH_MS))
/* Waits for the rejection that means that nobody listens. */
void expect_no_listener(struct rdma_cm_id *id);

/* `b` has its QP, and has yet to answer. */
struct ids ids_requested(struct rdma_conn_param *param);
void ids_accept(struct ids ids, struct rdma_conn_param *param);
struct ids ids_connected(void);
struct ibv_qp_attr attr_of(struct ibv_qp *qp);
/* Proves that two queue pairs are connected, with an empty send. */
void send_between(struct ibv_qp *from, struct ibv_qp *to);
void post_empty_receive(struct ibv_qp *qp);
void post_empty_send(struct ibv_qp *qp);
