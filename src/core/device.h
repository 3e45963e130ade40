/* Devices, and the contexts through which programs own objects on them. */
#pragma once

#include <infiniband/verbs.h>

#include "core/adapter.h"
#include "core/driver.h"
#include "core/event_queue.h"
#include "core/newer.h"
#include "util/list.h"

#define VB_PORT 1
#define VB_PORT_GIGABITS 100 /* a second, as the port's width and speed say */
#define VB_DEFAULT_PKEY 0xffff
#define VB_MAX_SGE 32
#define VB_MAX_INLINE 1024

/* Vendor libraries look behind the public structures for their own marks, and must find zeros. */
#define VB_VENDOR_ROOM 1024

struct vb_device {
	struct ibv_device ibv;
	char vendor_room[VB_VENDOR_ROOM];
	const struct vb_driver *driver;
	const struct vb_device_config *config;
	unsigned int index; /* among the devices of its kind */
	struct ibv_device_attr attr;
	struct ibv_port_attr port;
	struct vb_list contexts;
	struct vb_list groups;
	int group_count;
	bool removed; /* by an observer */
};

enum vb_object_kind {
	/* In an order in which they can be destroyed. */
	VB_QP,
	VB_AH,
	VB_SRQ,
	VB_XRCD,
	VB_MW,
	VB_MR,
	VB_DM,
	VB_CQ,
	VB_CHANNEL,
	VB_PARENT_DOMAIN,
	VB_TD,
	VB_PD,
	VB_OBJECT_KINDS,
	/* Handles that no context owns. */
	VB_CONTEXT = VB_OBJECT_KINDS,
	VB_CM_ID,
	VB_CM_CHANNEL,
	VB_TAKEN_CM_EVENT,
	VB_HANDLE_KINDS,
};

/* Each CQ, QP, SRQ and id has a mutex, a condition and counts of acknowledged events. */
#define VB_COUNT_ACKNOWLEDGED(object, counter, count)                                              \
	do {                                                                                       \
		pthread_mutex_lock(&(object)->mutex);                                              \
		(object)->counter += (count);                                                      \
		pthread_cond_broadcast(&(object)->cond);                                           \
		pthread_mutex_unlock(&(object)->mutex);                                            \
	} while (0)

/* What all of a context's objects have in common. */
struct vb_object {
	struct vb_list node;
	enum vb_object_kind kind;
	void *handle;		   /* once observers know of it */
	unsigned int users;	   /* objects that must be destroyed first */
	unsigned int async_events; /* taken by the program, which must acknowledge as many */
	struct vb_list unread;	   /* those that it has yet to take */
	struct vb_adapter *adapter;
	/* Destroys and frees an object that is still there when its context closes. */
	void (*discard)(struct vb_object *object);
};

struct vb_context {
	struct verbs_context verbs;
	char vendor_room[VB_VENDOR_ROOM];
	struct vb_device *device;
	struct vb_list node;
	bool inherited; /* by a forked child, in which it is dead */
	bool lent;	/* by the connection manager, so not the program's to close */
	struct vb_event_queue async;
	struct vb_list objects[VB_OBJECT_KINDS];
	unsigned int object_count[VB_OBJECT_KINDS];
	uint32_t last_handle;
	size_t device_memory_used;
};

static inline struct vb_device *vb_device_of(struct ibv_device *device)
{
	return vb_container_of(device, struct vb_device, ibv);
}

static inline struct vb_context *vb_context_of(struct ibv_context *context)
{
	return vb_container_of(context, struct vb_context, verbs.context);
}

/* Returns how many there are, or a negative errno. They last as long as the process. */
VB_API int vb_devices(struct vb_device **devices);
/* Needs no lock. */
bool vb_devices_are_known(void);
const struct vb_config *vb_process_config(void);
/* The low byte is left free for aliases. */
uint64_t vb_device_guid(enum vb_device_kind kind, unsigned int index);
VB_API struct ibv_device_attr_ex vb_device_attr_ex(const struct vb_device *device);
VB_API int vb_query_gid(const struct vb_device *device, uint32_t port, uint32_t index,
			struct ibv_gid_entry *entry);

VB_API int vb_context_open(struct vb_device *device, struct vb_context **opened);
/* Destroys whatever the program left. May drop the lock before it returns. */
VB_API void vb_context_close(struct vb_context *context);

/* Gives -ENOMEM if the context has as many of this kind as the device allows. */
int vb_object_admit(const struct vb_context *context, enum vb_object_kind kind);
/* Returns the object's handle. */
uint32_t vb_object_add(struct vb_context *context, struct vb_object *object,
		       enum vb_object_kind kind, void (*discard)(struct vb_object *object));
/* Tells observers of an object that is complete, and is the program's. */
void vb_object_announce(struct vb_object *object, void *handle);
/* Gives -EBUSY while it has users. Its unread events go with it. */
int vb_object_remove(struct vb_context *context, struct vb_object *object);

void vb_async_raise(struct vb_context *context, struct vb_object *object,
		    struct ibv_async_event event);
/* Blocks; see vb_event_queue_wait. */
VB_API int vb_async_take(struct vb_context *context, struct ibv_async_event *event);
