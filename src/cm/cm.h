/* The connection manager, as librdmacm's calls use it. */
#pragma once

#include "cm/driver.h"
#include "cm/newer_events.h"

struct vb_call;

struct vb_cm_channel {
	struct rdma_event_channel rdma;
	struct vb_event_queue queue;
	struct vb_list node, ids;
	unsigned int life;
	unsigned int holders; /* the program, and each thread that waits */
	pthread_t last_waiter;
	bool has_had_waiter, reader_is_away;
};

struct vb_cm_group {
	union ibv_gid gid;
	uint16_t lid;
	bool receives;
};

struct vb_cm_event {
	struct rdma_cm_event rdma;
	struct vb_cm_id *owner; /* whose destruction waits for the acknowledgement */
	struct vb_list queued, owned;
	struct vb_cm_group group; /* of a join */
	uint8_t data[];
};

static inline struct vb_cm_id *vb_cm_id_of(struct rdma_cm_id *id)
{
	return vb_container_of(id, struct vb_cm_id, rdma);
}

static inline struct vb_cm_channel *vb_cm_channel_of(struct rdma_event_channel *channel)
{
	return channel ? vb_container_of(channel, struct vb_cm_channel, rdma) : NULL;
}

/* All ids on a device share one context, which lasts as long as the process. */
VB_API struct ibv_context *vb_cm_context(const struct vb_device *device);
/* Gives -EEXIST if the device has its context already. */
VB_API int vb_cm_adopt_context(struct vb_context *context);
/* Gives -EIO for what a forked child has inherited. */
VB_API int vb_cm_check_life(unsigned int life);
/* Also gives -EINVAL for an id that is being destroyed, or has lost its channel. */
VB_API int vb_cm_check_id(const struct vb_cm_id *id);

VB_API int vb_cm_channel_create(struct vb_cm_channel **created);
/* Closes the ids that it still has. */
VB_API int vb_cm_channel_destroy(struct vb_cm_channel *channel);
/* Blocks; see vb_event_queue_wait. */
VB_API int vb_cm_event_take(struct vb_cm_channel *channel, struct vb_cm_event **taken);
/* Frees a taken event, and takes the lock if it needs it. The caller counts it on `owner`. */
VB_API int vb_cm_event_release(const struct vb_call *call, struct vb_cm_event *event,
			       struct vb_cm_id **owner);
/* Queues an event that an observer has held back. */
void vb_cm_event_deliver(struct vb_cm_event *event);
/* Tells every id that is bound to it. */
void vb_cm_device_removed(const struct vb_device *device);
/* Queues an event whose only parameter is a number. */
VB_API int vb_cm_write_event(struct vb_cm_id *id, enum rdma_cm_event_type type, int status,
			     uint64_t argument);
VB_API const char *vb_cm_event_name(enum rdma_cm_event_type event);
/* Whether the id has an event, or will get one whatever the program does. */
VB_API bool vb_cm_event_is_due(const struct vb_cm_id *id);

/* With no channel, the id is synchronous and has one of its own. */
VB_API int vb_cm_id_create(struct vb_cm_channel *channel, enum rdma_port_space space,
			   enum ibv_qp_type type, struct vb_cm_id **created);
VB_API int vb_cm_migrate(struct vb_cm_id *id, struct vb_cm_channel *channel);
/* Ends all that the id does. It is freed once its events are acknowledged. */
void vb_cm_id_close(struct vb_cm_id *id);
VB_API int vb_cm_id_destroy(struct vb_cm_id *id);
VB_API void vb_cm_id_free(struct vb_cm_id *id);
VB_API int vb_cm_set_option(struct vb_cm_id *id, int level, int name, const void *value,
			    size_t size);

VB_API int vb_cm_bind(struct vb_cm_id *id, const struct sockaddr *address);
VB_API int vb_cm_listen(struct vb_cm_id *id, int backlog);
VB_API int vb_cm_resolve_address(struct vb_cm_id *id, const struct sockaddr *source,
				 const struct sockaddr *destination);
VB_API int vb_cm_resolve_route(struct vb_cm_id *id);

/* Makes a new QP the id's own, and ready for receives. */
VB_API int vb_cm_give_qp(struct vb_cm_id *id, struct vb_qp *qp);
VB_API int vb_cm_qp_attr(const struct vb_cm_id *id, struct ibv_qp_attr *attr, int *mask);

VB_API int vb_cm_connect(struct vb_cm_id *id, const struct rdma_conn_param *asked);
VB_API int vb_cm_accept(struct vb_cm_id *id, const struct rdma_conn_param *asked);
VB_API int vb_cm_reject(struct vb_cm_id *id, const void *data, uint8_t size);
VB_API int vb_cm_establish(struct vb_cm_id *id);
VB_API int vb_cm_notify(struct vb_cm_id *id, enum ibv_event_type event);
VB_API int vb_cm_disconnect(struct vb_cm_id *id);

/* The caller attaches the id's QP when the program takes the event, and detaches it afterwards. */
VB_API int vb_cm_join(struct vb_cm_id *id, const struct sockaddr *from, bool send_only,
		      void *context);
VB_API int vb_cm_leave(struct vb_cm_id *id, const struct sockaddr *from, struct vb_cm_group *left);
