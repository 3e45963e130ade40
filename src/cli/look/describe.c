/*
 * From the copy of a roster to JSON. The program may have been changing it, or have overwritten
 * it, so no pointer, index, flag or string in it is trusted.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/look/survey.h"
#include "cm/cm.h"
#include "core/receive.h"

#define NAMED(names, index) named(names, vb_count_of(names), index)
#define TEXT(array) bounded_text(array, sizeof(array))
#define NUMBER(value) ((json_int_t)((value)&INT64_MAX))

static const size_t sizes[VB_HANDLE_KINDS] = {
	[VB_QP] = sizeof(struct vb_qp),		  [VB_CQ] = sizeof(struct vb_cq),
	[VB_SRQ] = sizeof(struct vb_srq),	  [VB_MR] = sizeof(struct vb_mr),
	[VB_CONTEXT] = sizeof(struct vb_context), [VB_CM_ID] = sizeof(struct vb_cm_id),
};

static json_t *bounded_text(const char *text, size_t size)
{
	char *copy = vb_format("%.*s", (int)size, text);
	json_t *string = vb_json_text(copy);

	free(copy);
	return string;
}

static const char *named(const char *const *names, size_t count, size_t index)
{
	return index < count && names[index] ? names[index] : "?";
}

/* JSON's numbers are too narrow for addresses, and people know keys in hexadecimal. */
static json_t *hexadecimal(uint64_t value)
{
	return json_sprintf("0x%" PRIx64, value);
}

static bool is_set(const void *flag)
{
	return *(const uint8_t *)flag;
}

/* The counters were not copied at one instant. */
static json_int_t distance(uint32_t ahead, uint32_t behind, uint32_t most)
{
	return vb_before(ahead, behind) ? 0 : MIN(ahead - behind, most);
}

/* Returns the entry at this offset, if it lies within the copy. */
static const struct vb_roster_entry *entry_at(const struct vb_roster_volume *volume, size_t offset)
{
	const struct vb_roster_entry *entry;

	if (offset < VB_ROSTER_FIRST_ENTRY || (offset - VB_ROSTER_FIRST_ENTRY) % VB_CACHE_LINE ||
	    !vb_range_holds(0, volume->used, offset, sizeof(*entry)))
		return NULL;
	entry = (const void *)((const char *)volume + offset);
	return entry->size >= VB_CACHE_LINE && entry->size <= volume->used - offset ? entry : NULL;
}

static bool holds(const struct vb_roster_entry *entry, uint32_t kind)
{
	return entry && entry->kind == kind && kind < VB_HANDLE_KINDS && sizes[kind] &&
	       entry->size >= sizeof(*entry) + sizes[kind];
}

/* Follows one of the process's pointers. */
static const void *find(const struct vb_volumes *volumes, uintptr_t address, uint32_t kind)
{
	for (size_t i = 0; i < volumes->count; i++) {
		const struct vb_roster_volume *volume = volumes->copies[i];
		const struct vb_roster_entry *entry =
			entry_at(volume, address - sizeof(*entry) - (uintptr_t)volume->address);

		if (holds(entry, kind))
			return entry->object;
	}
	return NULL;
}

static const struct vb_roster_device *device_at(const struct vb_volumes *volumes,
						const struct vb_device *address)
{
	for (size_t i = 0; address && i < VB_MAX_DEVICES; i++)
		if (volumes->copies[0]->devices[i].address == address)
			return &volumes->copies[0]->devices[i];
	return NULL;
}

static json_t *device_name(const struct vb_volumes *volumes, const struct vb_device *address)
{
	const struct vb_roster_device *device = device_at(volumes, address);

	return device ? TEXT(device->config.name) : json_null();
}

static json_t *device_of(const struct vb_volumes *volumes, const struct ibv_context *ibv)
{
	const struct vb_context *context = find(
		volumes, (uintptr_t)ibv - offsetof(struct vb_context, verbs.context), VB_CONTEXT);

	return device_name(volumes, context ? context->device : NULL);
}

static json_t *host_text(const union vb_address *address)
{
	char text[INET6_ADDRSTRLEN];
	bool is_v4 = address->any.sa_family == AF_INET;

	return json_string(inet_ntop(is_v4 ? AF_INET : AF_INET6,
				     is_v4 ? (const void *)&address->v4.sin_addr
					   : (const void *)&address->v6.sin6_addr,
				     text, sizeof(text)));
}

static json_t *describe_address(const union vb_address *address)
{
	return json_pack("{so si}", "address", host_text(address), "port",
			 vb_address_port(address));
}

static json_t *describe_peer(const struct vb_qp *qp, const struct vb_cm_id *id)
{
	const struct ibv_ah_attr *path = &qp->attr.ah_attr;
	json_t *peer = id && vb_address_port(vb_cm_remote(id)) ? describe_address(vb_cm_remote(id))
							       : json_object();
	char gid[INET6_ADDRSTRLEN];

	if (qp->attr.dest_qp_num)
		json_object_set_new(peer, "qp", json_integer(qp->attr.dest_qp_num));
	if (path->dlid)
		json_object_set_new(peer, "lid", json_integer(path->dlid));
	if (path->is_global)
		json_object_set_new(
			peer, "gid",
			json_string(inet_ntop(AF_INET6, &path->grh.dgid, gid, sizeof(gid))));
	if (json_object_size(peer) && qp->ibv.qp_type != IBV_QPT_UD)
		return peer;
	json_decref(peer);
	return json_null();
}

static json_t *describe_queue(const struct vb_work_queue *queue)
{
	return json_pack("{sI sI sI}", "outstanding",
			 distance(queue->posted, queue->done, queue->depth), "slots_used",
			 distance(queue->posted, queue->freed, queue->depth), "depth",
			 NUMBER(queue->depth));
}

static json_t *cq_number(const struct vb_volumes *volumes, const struct vb_cq *address)
{
	const struct vb_cq *cq = find(volumes, (uintptr_t)address, VB_CQ);

	return cq ? json_integer(cq->ibv.handle) : json_null();
}

static json_t *describe_qp(const struct vb_volumes *volumes, const void *object)
{
	static const char *const types[] = {
		[IBV_QPT_RC] = "RC", "UC", "UD", [IBV_QPT_XRC_SEND] = "XRC_SEND", "XRC_RECV"
	};
	static const char *const states[] = VB_QP_STATE_NAMES;
	const struct vb_qp *qp = object;
	const struct vb_qp_counters *counters = &qp->counters;
	const struct vb_srq *srq = find(volumes, (uintptr_t)qp->srq, VB_SRQ);
	const struct vb_cm_id *id = find(volumes, (uintptr_t)qp->keeper, VB_CM_ID);

	/* An XRC target belongs to a domain, not to a context. */
	if (!vb_listed(&qp->object.node) && !qp->xrc.domain)
		return NULL;
	return json_pack("{sI so ss ss so so so so so so so sI sI sI sI sI sI so}", "number",
			 NUMBER(qp->ibv.qp_num), "device", device_name(volumes, qp->device), "type",
			 NAMED(types, qp->ibv.qp_type), "state", NAMED(states, qp->state), "local",
			 id ? describe_address(vb_cm_local(id)) : json_null(), "peer",
			 describe_peer(qp, id), "sends", describe_queue(&qp->sq), "receives",
			 describe_queue(srq ? &srq->rq : &qp->own_rq), "srq",
			 srq ? json_integer(srq->ibv.handle) : json_null(), "send_cq",
			 cq_number(volumes, qp->send_cq), "receive_cq",
			 cq_number(volumes, qp->recv_cq), "requests_out", NUMBER(qp->sq.done),
			 "bytes_out", NUMBER(counters->bytes_out), "requests_in",
			 NUMBER(counters->requests_in), "bytes_in", NUMBER(counters->bytes_in),
			 "retries", NUMBER(counters->retries), "errors", NUMBER(counters->errors),
			 "first_error", qp->first_error[0] ? TEXT(qp->first_error) : json_null());
}

static json_t *describe_cq(const struct vb_volumes *volumes, const void *object)
{
	static const char *const armings[] = { "no", "solicited", "yes" };
	const struct vb_cq *cq = object;

	if (!vb_listed(&cq->object.node))
		return NULL;
	return json_pack("{sI so sI si ss sb}", "number", NUMBER(cq->ibv.handle), "device",
			 device_of(volumes, cq->ibv.context), "unpolled",
			 distance(cq->head - cq->chains.holes, cq->tail, cq->mask), "depth",
			 cq->ibv.cqe, "armed", NAMED(armings, cq->arming), "overrun",
			 is_set(&cq->overrun));
}

static json_t *describe_srq(const struct vb_volumes *volumes, const void *object)
{
	const struct vb_srq *srq = object;

	if (!vb_listed(&srq->object.node))
		return NULL;
	return json_pack("{sI so so sI}", "number", NUMBER(srq->ibv.handle), "device",
			 device_of(volumes, srq->ibv.context), "receives", describe_queue(&srq->rq),
			 "limit", NUMBER(srq->limit));
}

static json_t *describe_region(const struct vb_volumes *volumes, const void *object)
{
	static const char *const rights[] = { "local_write",   "remote_write", "remote_read",
					      "remote_atomic", "mw_bind",      "zero_based",
					      "on_demand" };
	const struct vb_mr *mr = object;

	if (!vb_listed(&mr->object.node))
		return NULL;
	json_t *access = json_array();

	for (unsigned int bit = 0; bit < vb_count_of(rights); bit++)
		if (mr->region.access & VB_BIT(bit))
			json_array_append_new(access, json_string(rights[bit]));
	return json_pack("{so so so so sI so}", "key", hexadecimal(mr->region.key), "device",
			 device_of(volumes, mr->ibv.context), "address",
			 hexadecimal((uintptr_t)mr->region.memory), "iova",
			 hexadecimal(mr->region.iova), "length", NUMBER(mr->region.length),
			 "access", access);
}

static json_t *describe_listener(const struct vb_volumes *volumes, const void *object)
{
	const struct vb_cm_id *id = object;

	if (id->state != VB_CM_LISTENING)
		return NULL;
	return json_pack("{so si ss so si si}", "address", host_text(vb_cm_local(id)), "port",
			 vb_address_port(vb_cm_local(id)), "port_space",
			 id->rdma.ps == RDMA_PS_TCP   ? "tcp"
			 : id->rdma.ps == RDMA_PS_UDP ? "udp"
			 : id->rdma.ps == RDMA_PS_IB  ? "ib"
						      : "ipoib",
			 "device", device_name(volumes, id->device), "waiting", id->unread_count,
			 "backlog", id->backlog);
}

static json_t *describe_context(const struct vb_volumes *volumes, const void *object)
{
	static const char *const kinds[] = {
		[VB_DEVICE_IB] = "ib",
		[VB_DEVICE_IWARP] = "iwarp",
		[VB_DEVICE_ROCE] = "roce",
		[VB_DEVICE_LINK] = "link",
	};
	const struct vb_context *context = object;
	const struct vb_roster_device *device = device_at(volumes, context->device);

	if (!device)
		return NULL;
	return json_pack("{so ss so si so so}", "name", TEXT(device->config.name), "kind",
			 NAMED(kinds, device->config.kind), "guid", hexadecimal(device->guid),
			 "lid", device->lid, "interface",
			 device->config.interface[0] ? TEXT(device->config.interface) : json_null(),
			 "driver",
			 device->config.driver[0] ? TEXT(device->config.driver) : json_null());
}

static const struct list {
	const char *name;
	enum vb_object_kind kind;
	/* Returns NULL for an object that is not shown. */
	json_t *(*describe)(const struct vb_volumes *volumes, const void *object);
} lists[] = {
	{ "devices", VB_CONTEXT, describe_context },
	{ "qps", VB_QP, describe_qp },
	{ "cqs", VB_CQ, describe_cq },
	{ "srqs", VB_SRQ, describe_srq },
	{ "regions", VB_MR, describe_region },
	{ "listeners", VB_CM_ID, describe_listener },
};

static json_t *describe_list(const struct vb_volumes *volumes, const struct list *list)
{
	const struct vb_roster_entry *entry;
	json_t *items = json_array();

	for (size_t i = 0; i < volumes->count; i++)
		for (size_t at = VB_ROSTER_FIRST_ENTRY; (entry = entry_at(volumes->copies[i], at));
		     at += entry->size)
			if (holds(entry, list->kind))
				json_array_append_new(items,
						      list->describe(volumes, entry->object));
	return items;
}

/* A device may have many contexts. */
static json_t *without_repeats(json_t *devices)
{
	json_t *seen = json_object(), *kept = json_array();

	vb_json_each(device, devices) {
		if (!json_object_get(seen, vb_text_at(device, "name")))
			json_array_append(kept, device);
		json_object_set(seen, vb_text_at(device, "name"), device);
	}
	json_decref(seen);
	return kept;
}

bool vb_describe_objects(json_t *process, const struct vb_volumes *volumes, bool skips_regions)
{
	for (const struct list *list = lists; list < lists + vb_count_of(lists); list++)
		if (list->kind != VB_MR || !skips_regions)
			json_object_set_new(process, list->name, describe_list(volumes, list));
	json_t *devices = without_repeats(json_object_get(process, "devices"));

	json_object_set_new(process, "devices", devices);
	return json_array_size(devices);
}

/* Names a connection from one end or the other: by QP numbers, or on iWARP by TCP ports. */
static char *connection_key(const json_t *qp, bool reversed)
{
	const json_t *peer = json_object_get(qp, "peer");
	bool has_number = json_object_get(peer, "qp");
	long long ends[] = {
		has_number ? vb_number_at(qp, "number")
			   : vb_number_at(json_object_get(qp, "local"), "port"),
		vb_number_at(peer, has_number ? "qp" : "port"),
	};

	return vb_format("%d %lld %lld", has_number, ends[reversed], ends[!reversed]);
}

void vb_describe_peers(json_t *processes)
{
	json_t *ends = json_object();

	for (int pass = 0; pass < 2; pass++) {
		vb_json_each(process, processes) {
			vb_json_each(qp, json_object_get(process, "qps")) {
				json_t *peer = json_object_get(qp, "peer");
				char *key = connection_key(qp, pass);

				if (pass)
					json_object_update(peer, json_object_get(ends, key));
				else if (json_is_object(peer))
					json_object_set_new(
						ends, key,
						json_pack("{sO sO sO}", "qp",
							  json_object_get(qp, "number"), "pid",
							  json_object_get(process, "pid"),
							  "container",
							  json_object_get(process, "container")));
				free(key);
			}
		}
	}
	json_decref(ends);
}

char *vb_pid_text(const json_t *process)
{
	const char *container = json_string_value(json_object_get(process, "container"));

	return vb_format("%lld%s%s", vb_number_at(process, "pid"), container ? "@" : "",
			 container ?: "");
}

char *vb_peer_text(const json_t *qp)
{
	const json_t *peer = json_object_get(qp, "peer");
	long long number = vb_number_at(peer, "qp");

	if (json_object_get(peer, "pid")) {
		char *pid = vb_pid_text(peer), *text = vb_format("%#llx in %s", number, pid);

		free(pid);
		return text;
	}
	if (json_object_get(peer, "address"))
		return vb_format("%s port %lld", vb_text_at(peer, "address"),
				 vb_number_at(peer, "port"));
	if (json_object_get(peer, "gid"))
		return vb_format("%#llx at %s", number, vb_text_at(peer, "gid"));
	if (number)
		return vb_format("%#llx at LID %lld", number, vb_number_at(peer, "lid"));
	return vb_format("-");
}
