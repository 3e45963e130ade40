/* A record for each handle. The dead stay for a while, so that a stale pointer is recognised. */
#include <stdio.h>
#include <stdlib.h>

#include "check/check.h"
#include "core/reserve.h"
#include "core/roster.h"

#define QUARANTINE 4096

static int compare(const struct vb_record *a, const struct vb_record *b)
{
	return ((uintptr_t)a->handle > (uintptr_t)b->handle) -
	       ((uintptr_t)a->handle < (uintptr_t)b->handle);
}

static RB_HEAD(record_tree, vb_record) records;
RB_GENERATE_INTERNAL(record_tree, vb_record, by_handle, compare, __attribute__((unused)) static)

struct vb_list vb_living = VB_LIST_INIT(vb_living);

/* One for each kind, so that a busy registration cache does not push out the queues. */
static struct quarantine {
	struct vb_list records;
	unsigned int count;
} quarantines[VB_HANDLE_KINDS];

static _Atomic uint64_t serial;

uint64_t vb_serial_now(void)
{
	return atomic_load_explicit(&serial, memory_order_relaxed);
}

uint64_t vb_serial_next(void)
{
	uint64_t next = vb_serial_now() + 1;

	vb_assert_locked();
	atomic_store_explicit(&serial, next, memory_order_relaxed);
	return next;
}

struct vb_record *vb_record_of(const void *handle)
{
	struct vb_record *record = RB_ROOT(&records);

	while (record && record->handle != handle)
		record = (uintptr_t)handle < (uintptr_t)record->handle
				 ? RB_LEFT(record, by_handle)
				 : RB_RIGHT(record, by_handle);
	return record;
}

static void name(struct vb_record *record)
{
	static const char *const kinds[VB_HANDLE_KINDS] = {
		[VB_QP] = "QP",
		[VB_AH] = "AH",
		[VB_SRQ] = "SRQ",
		[VB_XRCD] = "XRC domain",
		[VB_MW] = "MW",
		[VB_MR] = "MR",
		[VB_DM] = "device memory",
		[VB_CQ] = "CQ",
		[VB_CHANNEL] = "completion channel",
		[VB_PARENT_DOMAIN] = "parent domain",
		[VB_TD] = "thread domain",
		[VB_PD] = "PD",
		[VB_CONTEXT] = "context",
		[VB_CM_ID] = "CM id",
		[VB_CM_CHANNEL] = "event channel",
		[VB_TAKEN_CM_EVENT] = "CM event",
	};
	static unsigned int counts[VB_HANDLE_KINDS];
	const char *kind = kinds[record->kind] ?: "object";
	const size_t size = sizeof(record->name);

	if (record->kind == VB_QP)
		(void)snprintf(record->name, size, "QP %#x",
			       ((struct ibv_qp *)record->handle)->qp_num);
	else if (record->kind == VB_MR)
		(void)snprintf(record->name, size, "MR %#x",
			       ((struct ibv_mr *)record->handle)->lkey);
	else
		(void)snprintf(record->name, size, "%s #%u", kind, ++counts[record->kind]);
}

static void discard(struct vb_record *record)
{
	struct vb_record *other = record->estranged;

	if (other) {
		struct rdma_cm_id *id = other->handle;

		if (record->kind == VB_QP && !other->dead && id->qp == record->handle)
			id->qp = NULL;
		other->estranged = NULL;
	}
	RB_REMOVE(record_tree, &records, record);
	vb_list_remove(&record->node);
	if (record->kind == VB_TAKEN_CM_EVENT)
		vb_reserve_free(record->memory);
	else
		vb_roster_free(record->memory);
	free(record);
}

struct vb_record *vb_record_add(enum vb_object_kind kind, void *handle)
{
	struct vb_record *record = calloc(1, sizeof(*record));

	if (!record)
		return NULL;
	record->handle = handle;
	record->kind = kind;
	record->serial = vb_serial_next();
	record->born = vb_current_stack();
	/* The connection manager's own PD, and a synchronous id's channel. */
	record->internal =
		!vb_current_call()->verb ||
		(kind == VB_CM_CHANNEL && !vb_current_verb_is("rdma_create_event_channel"));
	name(record);
	if (kind == VB_QP || kind == VB_SRQ) {
		vb_list_init(&record->queues.sends);
		vb_list_init(&record->queues.receives);
	}

	/* One that was freed without a word leaves its record behind. */
	struct vb_record *stale = vb_record_of(handle);

	if (stale)
		discard(stale);
	RB_INSERT(record_tree, &records, record);
	vb_list_append(&vb_living, &record->node);
	return record;
}

void vb_record_bury(struct vb_record *record)
{
	record->dead = true;
	record->died = vb_current_stack();
	record->destroyer = &vb_locker;
	vb_list_remove(&record->node);
}

bool vb_record_keep(void *handle, void *memory)
{
	struct vb_record *record = vb_record_of(handle);

	if (!record)
		return false;
	struct quarantine *quarantine = &quarantines[record->kind];

	if (!record->dead)
		vb_record_bury(record);
	record->memory = memory;
	if (!quarantine->count)
		vb_list_init(&quarantine->records);
	vb_list_append(&quarantine->records, &record->node);
	if (quarantine->count < QUARANTINE)
		quarantine->count++;
	else
		discard(vb_container_of(quarantine->records.next, struct vb_record, node));
	return true;
}

struct vb_record *vb_record_of_dead_key(uint32_t key)
{
	if (!quarantines[VB_MR].count)
		return NULL;
	vb_list_each(record, &quarantines[VB_MR].records, struct vb_record, node)
		if (((struct ibv_mr *)record->handle)->lkey == key)
			return record;
	return NULL;
}

void vb_finding_history(struct vb_finding *finding, const struct vb_record *record)
{
	if (!record)
		return;
	bool region = record->kind == VB_MR;

	vb_finding_place(finding, record->died, "%s was %s", record->name,
			 region ? "deregistered" : "destroyed");
	vb_finding_place(finding, record->born, "%s was %s", record->name,
			 region ? "registered" : "created");
}

void vb_records_forget(void)
{
	vb_list_each(record, &vb_living, struct vb_record, node) {
		record->inherited = true;
		vb_list_remove(&record->node);
	}
}
