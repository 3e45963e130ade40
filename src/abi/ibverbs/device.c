/* Finding, opening and querying devices, and their asynchronous events. */
#include <stdlib.h>
#include <string.h>

#include "abi/ibverbs/object.h"
#include "abi/ibverbs/undeclared.h"
#include "os/clock.h"
#include "util/number.h"

#undef ibv_query_port

static const struct vb_device *device_of(struct ibv_context *context)
{
	return vb_device_of(context->device);
}

/* The program's structure may be older or newer than ours. */
static void copy_out(void *to, size_t to_size, const void *from, size_t from_size)
{
	memset(to, 0, to_size);
	memcpy(to, from, MIN(to_size, from_size));
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	struct vb_device *devices;
	int count = VB_LOCKED(vb_devices(&devices));

	/* Observers start with the first list. */
	if (count >= 0)
		count = VB_VERB(__func__, NULL, count);
	struct ibv_device **list = count < 0 ? NULL : calloc((size_t)count + 1, sizeof(void *));
	int listed = 0;

	for (int i = 0; list && i < count; i++)
		if (!VB_LOCKED(devices[i].removed))
			list[listed++] = &devices[i].ibv;
	if (num_devices)
		*num_devices = listed;
	return vb_as_null(count, list);
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	return vb_device_of(device)->attr.node_guid;
}

/* The index is the kernel's, and the kernel does not know this device. */
int ibv_get_device_index(struct ibv_device *device)
{
	return -1;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	return vb_as_errno(
		VB_VERB(__func__, context, (*device_attr = device_of(context)->attr, 0)));
}

static int query_device_ex(struct ibv_context *context,
			   const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *attr, size_t size)
{
	const struct ibv_device_attr_ex all = vb_device_attr_ex(device_of(context));

	if ((input && input->comp_mask) || size < sizeof(all.orig_attr))
		return vb_as_errno(-EINVAL);
	return vb_as_errno(
		VB_VERB("ibv_query_device", context, (copy_out(attr, size, &all, sizeof(all)), 0)));
}

/* As from a card, all of the clock's ticks are in tv_nsec. */
static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	if (values->comp_mask & ~(uint32_t)IBV_VALUES_MASK_RAW_CLOCK)
		return vb_as_errno(-EINVAL);
	if (values->comp_mask)
		values->raw_clock = (struct timespec){ .tv_nsec = (long)vb_now() };
	return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
		      size_t size)
{
	if (port != VB_PORT)
		return vb_as_errno(-EINVAL);
	return vb_as_errno(
		VB_VERB("ibv_query_port", context,
			(copy_out(attr, size, &device_of(context)->port, sizeof(*attr)), 0)));
}

/* Programs that call this by name have the structure as it was before port_cap_flags2. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
		   struct _compat_ibv_port_attr *port_attr)
{
	return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
			  offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* In units of 100 Mb/s. */
int ibv_query_port_speed(struct ibv_context *context, uint32_t port_num, uint64_t *port_speed)
{
	if (port_num != VB_PORT)
		return vb_as_errno(-EINVAL);
	*port_speed = VB_PORT_GIGABITS * UINT64_C(10);
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
		      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
	if (flags || entry_size < sizeof(*entry))
		return vb_as_errno(-EINVAL);
	return vb_as_errno(VB_VERB("ibv_query_gid", context,
				   vb_query_gid(device_of(context), port_num, gid_index, entry)));
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
			     size_t max_entries, uint32_t flags, size_t entry_size)
{
	size_t count = 0;

	for (int index = 0; index < device_of(context)->port.gid_tbl_len; index++) {
		struct ibv_gid_entry entry;
		int error = _ibv_query_gid_ex(context, VB_PORT, (uint32_t)index, &entry, flags,
					      entry_size);

		if (error == ENODATA)
			continue;
		if (error || count == max_entries)
			return -EINVAL;
		copy_out((char *)entries + count++ * entry_size, entry_size, &entry, sizeof(entry));
	}
	return (ssize_t)count;
}

/* The older calls show an empty entry as zeros. */
static int query_gid_or_zeros(struct ibv_context *context, uint8_t port, uint32_t index,
			      struct ibv_gid_entry *entry)
{
	int error = _ibv_query_gid_ex(context, port, index, entry, 0, sizeof(*entry));

	return error && error != ENODATA ? -1 : 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry;

	if (query_gid_or_zeros(context, port_num, (uint32_t)index, &entry))
		return -1;
	*gid = entry.gid;
	return 0;
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port_num, unsigned int index,
		       int *is_roce_v2)
{
	struct ibv_gid_entry entry = { 0 };

	if (query_gid_or_zeros(context, port_num, index, &entry))
		return -1;
	*is_roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
	return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
	if (port_num != VB_PORT || index != 0)
		return vb_as_minus_one(-EINVAL);
	*pkey = VB_DEFAULT_PKEY;
	return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port_num, __be16 pkey)
{
	if (port_num != VB_PORT)
		return vb_as_minus_one(-EINVAL);
	return vb_as_minus_one(pkey == VB_DEFAULT_PKEY ? 0 : -ENOENT);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct vb_context *context = NULL;
	int error = VB_VERB(__func__, NULL, vb_context_open(vb_device_of(device), &context));

	if (error < 0)
		return vb_as_null(error, NULL);
	struct verbs_context *verbs = &context->verbs;

	verbs->query_port = query_port;
	verbs->query_device_ex = query_device_ex;
	verbs->query_rt_values = query_rt_values;
	verbs->context.ops._compat_query_device = ibv_query_device;
	verbs->context.ops._compat_query_port = ibv_query_port;
	vb_offer_cq_verbs(verbs);
	vb_offer_domain_verbs(verbs);
	vb_offer_memory_verbs(verbs);
	vb_offer_qp_verbs(verbs);
	vb_offer_xrc_verbs(verbs);
	return &verbs->context;
}

int ibv_close_device(struct ibv_context *context)
{
	return vb_as_minus_one(
		VB_IN_CONTEXT(context, (vb_context_close(vb_context_of(context)), 0)));
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	return vb_as_minus_one(
		VB_IN_CONTEXT(context, vb_async_take(vb_context_of(context), event)));
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		VB_ACKNOWLEDGE(VB_ASYNC_EVENT, event->element.cq, async_events_completed, 1);
		break;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		VB_ACKNOWLEDGE(VB_ASYNC_EVENT, event->element.qp, events_completed, 1);
		break;
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		VB_ACKNOWLEDGE(VB_ASYNC_EVENT, event->element.srq, events_completed, 1);
		break;
	default:
		break;
	}
}
