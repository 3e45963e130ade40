/* Registered memory that the program gives back: too early, or without deregistering it. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "check/check.h"
#include "check/release.h"

/*
 * Every free in the process asks whether it touches a region, so a filter answers without the
 * lock. A region counts in the finest level at which it covers few enough cells.
 */
#define LEVELS 7
#define CELLS 4096
#define MOST_CELLS 256
#define SHIFT(level) (12 + 8 * (level))

static atomic_uint filter[LEVELS][CELLS];
static atomic_uint filtered[LEVELS];
static atomic_bool any_region;

/* A part of a region whose pages are gone. */
struct hole {
	struct vb_range memory;
	struct vb_list in_region;
	const struct vb_record *region;
	const char *call;
	const struct vb_stack *stack;
};

static struct vb_ranges regions, holes;

static uintptr_t cells_covered(uintptr_t start, uintptr_t end, int level)
{
	return ((end - 1) >> SHIFT(level)) - (start >> SHIFT(level)) + 1;
}

static atomic_uint *cell(uintptr_t start, uintptr_t index, int level)
{
	return &filter[level][((start >> SHIFT(level)) + index) % CELLS];
}

/* Relaxed: a program that frees a region's memory has ordered that after the registration. */
static void count_in_filter(const struct vb_range *memory, unsigned int change)
{
	int level = 0;

	while (cells_covered(memory->start, memory->end, level) > MOST_CELLS)
		level++;
	for (uintptr_t i = 0; i < cells_covered(memory->start, memory->end, level); i++)
		atomic_fetch_add_explicit(cell(memory->start, i, level), change,
					  memory_order_relaxed);
	atomic_fetch_add_explicit(&filtered[level], change, memory_order_relaxed);
	atomic_store_explicit(&any_region, regions.used != 0, memory_order_relaxed);
}

static bool passes_filter(uintptr_t start, uintptr_t end)
{
	for (int level = 0; level < LEVELS; level++) {
		if (!atomic_load_explicit(&filtered[level], memory_order_relaxed))
			continue;
		for (uintptr_t i = 0; i < MIN(cells_covered(start, end, level), CELLS); i++)
			if (atomic_load_explicit(cell(start, i, level), memory_order_relaxed))
				return true;
	}
	return false;
}

static const struct vb_region *region_of(const struct vb_record *record)
{
	return &((const struct vb_mr *)record->handle)->region;
}

struct vb_record *vb_region_record(uint32_t key)
{
	const struct vb_region *region = vb_region_find(key);
	struct vb_record *record =
		region ? vb_record_of(vb_container_of(region, struct vb_mr, region)) : NULL;

	return record && record->kind == VB_MR ? record : NULL;
}

void vb_region_born(struct vb_record *record)
{
	const struct vb_region *region = region_of(record);
	struct vb_range *memory = &record->region.memory;

	vb_list_init(&record->region.buffers);
	vb_list_init(&record->region.holes);
	/* An on-demand region follows the mapping, and may cover all of it. */
	record->region.follows = region->access & IBV_ACCESS_ON_DEMAND;
	if (!region->length || (uintptr_t)region->memory + region->length < region->length)
		return;
	memory->start = (uintptr_t)region->memory;
	memory->end = memory->start + region->length;
	vb_ranges_add(&regions, memory);
	count_in_filter(memory, 1);
}

static void report_released(const struct vb_request *request, enum vb_level level,
			    const char *consequence)
{
	struct vb_finding finding = { .rule = VB_RULE_BUFFER_RELEASED,
				      .level = level,
				      .first_place_folds = true };

	vb_finding_place(&finding, request->released, "%s called", request->released_by);
	vb_finding_request(&finding, request);
	vb_finding_report(&finding, "%s released the buffer of %s %#" PRIx64 " on %s, %s",
			  request->released_by, request->operation, request->wr_id,
			  request->queue->name, consequence);
}

void vb_region_receive_used(struct vb_request *request)
{
	if (request->released_by && !request->reported)
		report_released(request, VB_LEVEL_ERROR, "and then a message came for it");
	request->reported |= request->released_by != NULL;
}

static bool is_closing(const struct vb_qp *qp)
{
	const struct vb_cm_id *id = qp->keeper;

	return id && id->state >= VB_CM_DISCONNECTING;
}

/* Its peer may send at any time. Whether a UD queue pair has any peer left, we cannot know. */
static bool has_peer(const struct vb_qp *qp)
{
	return qp->ibv.qp_type != IBV_QPT_UD && qp->state >= IBV_QPS_RTR &&
	       qp->state != IBV_QPS_ERR && !is_closing(qp);
}

static bool any_user_has_peer(const struct vb_srq *srq)
{
	vb_list_each(qp, &vb_context_of(srq->ibv.context)->objects[VB_QP], struct vb_qp,
		     object.node)
		if (qp->srq == srq && has_peer(qp))
			return true;
	return false;
}

static void release_receive(struct vb_request *request)
{
	const void *queue = request->queue->handle;
	bool shared = request->queue->kind == VB_SRQ;

	request->reported = shared ? any_user_has_peer(queue) : has_peer(queue);
	if (shared || !is_closing(queue))
		report_released(request, request->reported ? VB_LEVEL_ERROR : VB_LEVEL_WARNING,
				"which a message may still fill");
}

static void release_buffers(struct vb_record *record, const struct vb_release *release,
			    bool unsignaled)
{
	const struct vb_stack *stack = NULL;

	vb_list_each(buffer, &record->region.buffers, struct vb_buffer, in_region) {
		struct vb_request *request = buffer->request;

		if (!vb_range_overlaps(&buffer->memory, release->start, release->end) ||
		    request->serial > release->serial || (!request->signaled && !unsignaled))
			continue;
		vb_contents_ignore(buffer);
		if (request->released_by || request->reported)
			continue;
		request->released_by = release->call;
		request->released = stack = stack ?: vb_stack_take(release->caller);
		if (request->is_receive) {
			release_receive(request);
		} else {
			report_released(request, VB_LEVEL_ERROR, "which has not completed");
			request->reported = true;
		}
	}
}

/* Unsignaled work may be done without our having noticed, so it is judged after a look. */
void vb_region_deregistering(struct vb_record *record)
{
	const struct vb_call *call = vb_current_call();
	const struct vb_release release = { call->verb, call->caller, 0, UINTPTR_MAX, UINT64_MAX };

	if (!vb_list_empty(&record->region.buffers) &&
	    !((struct vb_mr *)record->handle)->object.users) {
		release_buffers(record, &release, false);
		vb_progress(VB_PASS_THOROUGH);
		release_buffers(record, &release, true);
	}
}

void vb_region_dies(struct vb_record *record)
{
	vb_list_each(buffer, &record->region.buffers, struct vb_buffer, in_region)
		vb_list_remove(&buffer->in_region);
	vb_list_each(hole, &record->region.holes, struct hole, in_region) {
		vb_ranges_remove(&holes, &hole->memory);
		free(hole);
	}
	if (record->region.memory.end) {
		vb_ranges_remove(&regions, &record->region.memory);
		count_in_filter(&record->region.memory, -1U);
	}
	record->region = (struct vb_region_record){ 0 };
}

bool vb_release_is_watched(void)
{
	return atomic_load_explicit(&any_region, memory_order_relaxed) && !vb_lock_is_mine();
}

bool vb_release_begin(struct vb_release *release)
{
	release->serial = vb_serial_now();
	return release->start < release->end && passes_filter(release->start, release->end);
}

/* Returns whether any of the regions has work. */
static bool release_in_all(const struct vb_release *release, bool unsignaled)
{
	bool busy = false;

	vb_ranges_each(memory, &regions, release->start, release->end) {
		struct vb_record *record = vb_container_of(memory, struct vb_record, region.memory);

		busy |= !vb_list_empty(&record->region.buffers);
		release_buffers(record, release, unsignaled);
	}
	return busy;
}

void vb_release_bytes(const struct vb_release *release)
{
	int saved_errno = errno;

	vb_enter();
	if (release_in_all(release, false)) {
		vb_progress(VB_PASS_THOROUGH);
		release_in_all(release, true);
	}
	vb_leave();
	errno = saved_errno;
}

/* With `whole`, only one that holds all of the range will do. */
static const struct hole *find_hole(const struct vb_record *region, uintptr_t start, uintptr_t end,
				    bool whole)
{
	vb_ranges_each(memory, &holes, start, end) {
		const struct hole *hole = vb_container_of(memory, struct hole, memory);

		if (hole->region == region &&
		    (!whole || (memory->start <= start && end <= memory->end)))
			return hole;
	}
	return NULL;
}

static void add_hole(struct vb_record *record, const struct vb_release *release)
{
	uintptr_t start = MAX(release->start, record->region.memory.start);
	uintptr_t end = MIN(release->end, record->region.memory.end);
	struct hole *hole = find_hole(record, start, end, true) ? NULL : malloc(sizeof(*hole));

	if (!hole)
		return;
	*hole = (struct hole){ .memory = { .start = start, .end = end },
			       .region = record,
			       .call = release->call,
			       .stack = vb_stack_take(release->caller) };
	vb_list_append(&record->region.holes, &hole->in_region);
	vb_ranges_add(&holes, &hole->memory);
}

/* Caches unmap idle registrations legally, so a hole is only noted. */
void vb_release_pages(const struct vb_release *release)
{
	int saved_errno = errno;

	vb_enter();
	vb_ranges_each(memory, &regions, release->start, release->end) {
		struct vb_record *record = vb_container_of(memory, struct vb_record, region.memory);

		if (record->serial <= release->serial && !record->region.follows)
			add_hole(record, release);
	}
	vb_leave();
	errno = saved_errno;
}

bool vb_region_check_pages(const struct vb_record *record, uintptr_t start, uintptr_t end,
			   const struct vb_request *request)
{
	const struct hole *hole =
		vb_list_empty(&record->region.holes) ? NULL : find_hole(record, start, end, false);

	if (!hole)
		return false;
	struct vb_finding finding = { .rule = VB_RULE_STALE_REGISTRATION };

	vb_finding_request(&finding, request);
	vb_finding_place(&finding, hole->stack, "%s took the pages away", hole->call);
	vb_finding_history(&finding, record);
	vb_finding_report(&finding,
			  "%s %s uses %zu bytes at %#" PRIxPTR
			  " through %s, which on a card still holds the pages that %s took away",
			  request ? "a" : "a peer's", request ? request->operation : "request",
			  (size_t)(end - start), start, record->name, hole->call);
	return true;
}

/* Local requests are checked as they are posted. */
void vb_region_accessed(const struct vb_access *access, char *memory)
{
	if (vb_likely(!holes.used) || access->right <= IBV_ACCESS_LOCAL_WRITE)
		return;
	const struct vb_record *record = vb_region_record(access->key);

	if (record)
		vb_region_check_pages(record, (uintptr_t)memory, (uintptr_t)memory + access->length,
				      NULL);
}

void vb_regions_forget(void)
{
	regions = holes = (struct vb_ranges){ 0 };
	any_region = false;
	memset(filter, 0, sizeof(filter));
	memset(filtered, 0, sizeof(filtered));
}
