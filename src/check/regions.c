/* Registered memory that the program gives back: too early, or without deregistering it. */
#include <errno.h>
#include <inttypes.h>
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

static struct vb_ranges regions;
static unsigned int regions_with_holes;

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

/* Programs that are shutting down know that no message will come, and mostly they are right. */
static void release_receive(const struct vb_request *request)
{
	const struct vb_qp *qp = request->queue->kind == VB_QP ? request->queue->handle : NULL;
	const struct vb_cm_id *id = qp ? qp->keeper : NULL;

	if (!id || id->state < VB_CM_DISCONNECTING)
		report_released(request, VB_LEVEL_WARNING, "which a message may still fill");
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
	regions_with_holes -= record->region.hole_count != 0;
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

/* Caches unmap idle registrations legally, so a hole is only noted. */
void vb_release_pages(const struct vb_release *release)
{
	int saved_errno = errno;

	vb_enter();
	vb_ranges_each(memory, &regions, release->start, release->end) {
		struct vb_record *record = vb_container_of(memory, struct vb_record, region.memory);
		struct vb_region_record *region = &record->region;

		if (record->serial > release->serial || region->hole_count == VB_HOLES_KEPT ||
		    region->follows)
			continue;
		regions_with_holes += !region->hole_count;
		region->holes[region->hole_count++] =
			(struct vb_hole){ release->start, release->end, release->call,
					  vb_stack_take(release->caller) };
	}
	vb_leave();
	errno = saved_errno;
}

bool vb_region_check_pages(const struct vb_record *record, uintptr_t start, uintptr_t end,
			   const struct vb_request *request)
{
	const struct vb_hole *hole = record->region.holes, *last = hole + record->region.hole_count;

	while (hole != last && (hole->end <= start || end <= hole->start))
		hole++;
	if (hole == last)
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
	if (vb_likely(!regions_with_holes) || access->right <= IBV_ACCESS_LOCAL_WRITE)
		return;
	const struct vb_record *record = vb_region_record(access->key);

	if (record)
		vb_region_check_pages(record, (uintptr_t)memory, (uintptr_t)memory + access->length,
				      NULL);
}

void vb_regions_forget(void)
{
	regions = (struct vb_ranges){ 0 };
	regions_with_holes = 0;
	any_region = false;
	memset(filter, 0, sizeof(filter));
	memset(filtered, 0, sizeof(filtered));
}
