/*
 * The boundary between the connection manager and the devices.
 *
 * src/cm keeps ids, their states, events and this process's ports, and checks every argument. A
 * driver says which addresses it reaches, holds ports against other processes, and names the
 * protocol that makes its connections: its own, or vb_ib_protocol, whose messages it then carries
 * (see ib_message.h).
 *
 * Operations run with the lock held and cancellation off, and never block. Up-calls only change an
 * id's state and queue an event, so they are safe from anywhere, even from within an operation.
 */
#pragma once

#include <bsd/sys/tree.h>
#include <rdma/rdma_cma.h>

#include "cm/address.h"
#include "core/qp.h"
#include "os/clock.h"

#define VB_CM_DATA_MAX 255 /* the public length field has eight bits */

struct vb_ib_message;
struct vb_ib_path;

enum vb_cm_state {
	VB_CM_IDLE,
	VB_CM_BOUND,
	VB_CM_LISTENING,
	VB_CM_ADDRESSED,
	VB_CM_ROUTED,
	VB_CM_CONNECTING, /* our request is out */
	VB_CM_ANSWERED,	  /* and accepted; the program has yet to establish */
	VB_CM_REQUESTED,  /* the program has yet to accept or reject */
	VB_CM_ACCEPTING,
	VB_CM_CONNECTED,
	VB_CM_DISCONNECTING,
	VB_CM_DISCONNECTED,
	VB_CM_FAILED, /* it was never connected */
};

/* A protocol reads the first part, and writes only `connection`. */
struct vb_cm_id {
	struct rdma_cm_id rdma;
	enum vb_cm_state state;
	struct vb_device *device; /* NULL while the address is a wildcard */
	/* Made by rdma_create_qp, or found by find_qp. NULL once it is destroyed. */
	struct vb_qp *qp;
	void *connection; /* the protocol's */
	uint8_t tos, ack_timeout;
	bool reuse_address, ipv6_only;
	int backlog; /* positive */

	struct vb_list node;   /* among its channel's ids */
	struct vb_list unread; /* events; a listener's are its requests */
	int unread_count;
	unsigned int life; /* of the process that made it */
	bool synchronous, closed;
	struct vb_list bindings, groups;
	RB_ENTRY(vb_cm_id) port_node;
	bool has_port, shares_port;
	uint8_t asked_resources, asked_depth; /* by the request that made it */
	struct ibv_sa_path_rec path_record;
	struct ibv_qp_init_attr *request_qp; /* for rdma_get_request to give each new id */
	struct rdma_addrinfo *names;	     /* for rdma_query_addrinfo */

	unsigned int events_taken;
	pthread_mutex_t mutex; /* for the last two alone, which need no other lock */
	pthread_cond_t cond;
	unsigned int events_acknowledged;
};

/* Addresses and ports, both of one family. IPv4 is never given as a mapped IPv6 address. */
static inline const union vb_address *vb_cm_local(const struct vb_cm_id *id)
{
	return (const union vb_address *)&id->rdma.route.addr.src_storage;
}

static inline const union vb_address *vb_cm_remote(const struct vb_cm_id *id)
{
	return (const union vb_address *)&id->rdma.route.addr.dst_storage;
}

/*
 * An id's hold on its local address and port with one driver, for all of that driver's devices.
 * An id on a wildcard has one with each driver. An id made by a request has none.
 */
struct vb_cm_binding {
	struct vb_list node;
	struct vb_cm_id *id;
	const struct vb_cm_driver *driver;
	bool ephemeral; /* the program asked for any port */
	bool crowded;	/* none is free, so one that a connection has left will do */
	/* What `bind` does about other processes. `listen` always holds the port. */
	enum {
		VB_CM_HOLD_PORT,
		VB_CM_CHECK_PORT, /* only makes sure that it is free */
		VB_CM_LEAVE_PORT, /* the id only connects, and its block is enough */
	} duty;
	struct vb_cm_block *block;
};

/*
 * Parameters are never NULL, have no RDMA_MAX_* left in them, and are within the device's and the
 * protocol's limits. `qp_num` and `srq` are filled in from the id's own QP if it has one.
 * An operation that fails leaves the id as it was, and must have made no up-call.
 */
struct vb_cm_protocol {
	uint8_t connect_data_max, accept_data_max, reject_data_max;

	/* The id is CONNECTING already. */
	int (*connect)(struct vb_cm_id *id, const struct rdma_conn_param *param);
	/* The id is ACCEPTING already. Both of these see to moving the QP on from INIT. */
	int (*accept)(struct vb_cm_id *id, const struct rdma_conn_param *param);
	/* The id is FAILED already, and gets no event. */
	int (*reject)(struct vb_cm_id *id, const void *data, uint8_t size);
	/*
	 * For rdma_disconnect in ACCEPTING and every later state; moves the QP too. An id that was
	 * ACCEPTING or CONNECTED is DISCONNECTING already.
	 */
	int (*disconnect)(struct vb_cm_id *id);
	/* The id has a `connection` and is about to be freed: reject or end it, with no up-call. */
	void (*release)(struct vb_cm_id *id);
	/* For rdma_init_qp_attr, and for INIT in rdma_create_qp. `attr` is zeros but for the state.
	 */
	int (*qp_attr)(const struct vb_cm_id *id, struct ibv_qp_attr *attr, int *mask);

	/* Only for a protocol that calls vb_cm_answered. The id is CONNECTED already. */
	int (*establish)(struct vb_cm_id *id);
	/* Optional: rdma_notify says that data has reached an id that is ACCEPTING. */
	void (*heard)(struct vb_cm_id *id);
	/* Optional: the QP, back in RESET, is being destroyed; `id->qp` is NULL already. */
	void (*qp_destroyed)(struct vb_cm_id *id);
};

struct vb_cm_driver {
	const struct vb_cm_protocol *protocol;
	bool has_datagrams;  /* RDMA_PS_UDP */
	size_t binding_size; /* of the driver's structure, which starts with a vb_cm_binding */

	/*
	 * Whether the device leads from `local`, an address of this host, to `remote`, which for a
	 * bind is `local` again. Ports mean nothing here. The device may not be open yet.
	 */
	bool (*reaches)(const struct vb_device *device, const union vb_address *local,
			const union vb_address *remote);

	/*
	 * Optional. Takes vb_cm_local(binding->id), whose port is not zero and clashes with no
	 * other id of this process. After -EADDRINUSE for an ephemeral port the next one is tried.
	 * The driver's devices that serve the address are open.
	 */
	int (*bind)(struct vb_cm_binding *binding);
	int (*listen)(struct vb_cm_binding *binding);
	void (*unbind)(struct vb_cm_binding *binding);
	/* Optional: keeps other processes' ephemeral ports out of a block, or gives -EADDRINUSE. */
	int (*hold_block)(const struct vb_cm_driver *driver, uint32_t number, void *hold);
	void (*release_block)(void *hold);
	size_t block_hold_size;

	/* Optional: finds the QP that a program manages itself, which then becomes `id->qp`. */
	struct vb_qp *(*find_qp)(struct vb_device *device, uint32_t number);

	/* For vb_ib_protocol. Completes a path that has its device and addresses. */
	int (*find_path)(struct vb_ib_path *path);
	/*
	 * Never calls vb_ib_receive itself. For a request, it gives -ECONNREFUSED if it knows that
	 * nobody listens, and -EINPROGRESS if it will call vb_ib_resume.
	 */
	int (*send)(struct vb_ib_path *path, const struct vb_ib_message *message);
	/* Optional: makes a communication id, by which messages can be led here, of random bits. */
	uint32_t (*make_id)(const struct vb_ib_path *path, uint32_t random);
	/* Messages can be lost, so the protocol repeats them, and gives up on a silent peer. */
	bool lossy;
};

/* Whether the address is the id's own, or is within its wildcard. */
bool vb_cm_covers(const struct vb_cm_id *id, const union vb_address *address);
/* The listener for requests to this address and port, or NULL. */
struct vb_cm_id *vb_cm_find_listener(enum rdma_port_space space, const union vb_address *local);
/* The first device of this driver that leads from `local` to `remote`, or NULL. */
struct vb_device *vb_cm_find_device(const struct vb_cm_driver *driver,
				    const union vb_address *local, const union vb_address *remote);

/*
 * For a connecting id that found no listener: whether to try again after VB_CM_RETRY_DELAY rather
 * than fail. It is true for a short while, and only of the port that last accepted us.
 */
bool vb_cm_listener_may_return(const struct vb_cm_id *id);
#define VB_CM_RETRY_DELAY (2 * VB_MILLISECOND)

/*
 * In these, `param` is as the program will see it: its responder_resources is the peer's initiator
 * depth. Private data is copied. An up-call that does not fit the id's state does nothing.
 */

/*
 * Makes an id that is REQUESTED, and tells the listener. Gives -ENOBUFS if its backlog is full.
 * If the listener goes before the program has seen the request, the new id is released.
 */
int vb_cm_requested(struct vb_cm_id *listener, struct vb_device *device,
		    const union vb_address *local, const union vb_address *remote,
		    const struct rdma_conn_param *param, void *connection,
		    struct vb_cm_id **created);
/* The peer accepted, and waits for `establish`. */
void vb_cm_answered(struct vb_cm_id *id, const struct rdma_conn_param *param);
/* From CONNECTING or ACCEPTING, with the QP in RTS. `param` may be NULL. */
void vb_cm_established(struct vb_cm_id *id, const struct rdma_conn_param *param);
/* Ends set-up with REJECTED, UNREACHABLE or CONNECT_ERROR. The status is passed on as it is. */
void vb_cm_failed(struct vb_cm_id *id, enum rdma_cm_event_type event, int status, const void *data,
		  uint8_t size);
/* From ACCEPTING, CONNECTED or DISCONNECTING, whoever ended it. Leaves the QP alone. */
void vb_cm_disconnected(struct vb_cm_id *id, int status);
