/* A store to plain memory wakes nobody, so rings are polled for as long as there are any. */
#include <stdlib.h>
#include <unistd.h>

#include "connectx/ring.h"
#include "core/engine.h"
#include "core/process.h"

#define SHORTEST_PAUSE (16 * VB_MICROSECOND)
/* A program that polls with the verbs finds its own work, and quick ticks would only slow it. */
#define SHORTEST_PAUSE_IF_POLLED (256 * VB_MICROSECOND)
#define LONGEST_PAUSE VB_MILLISECOND
#define DOORBELL_PAGE 4096

static struct {
	struct vb_list objects;
	struct vb_source before_drivers, after_drivers;
	struct vb_timer timer;
	uint64_t pause, shortest_pause;
	bool polling, flush_follows;
} rings = { .objects = VB_LIST_INIT(rings.objects) };

uint8_t *cx_doorbells(void)
{
	static VB_APART uint8_t page[DOORBELL_PAGE];

	return page;
}

static void tidy(void)
{
	vb_list_each(object, &rings.objects, struct cx_object, node)
		if (object->tidy)
			object->tidy(object);
}

/* Waking is enough: whoever runs a timer makes a pass next. */
static void tick(struct vb_timer *timer)
{
	tidy();
	rings.pause = MIN(2 * rings.pause, LONGEST_PAUSE);
	vb_timer_start(timer, rings.pause, tick);
}

void cx_expect_work(void)
{
	if (rings.pause <= rings.shortest_pause)
		return;
	rings.pause = rings.shortest_pause;
	vb_timer_start(&rings.timer, rings.pause, tick);
}

bool cx_flush_follows(void)
{
	return rings.flush_follows;
}

static bool begin_pass(struct vb_source *source, enum vb_pass pass)
{
	bool worked = false;

	rings.flush_follows = true;
	/* A driver may make passes while it transmits. */
	if (rings.polling)
		return false;
	rings.polling = true;
	vb_list_each(object, &rings.objects, struct cx_object, node)
		worked |= object->poll(object);
	rings.polling = false;
	if (worked && pass == VB_PASS_THOROUGH)
		cx_expect_work();
	return worked;
}

static bool end_pass(struct vb_source *source, enum vb_pass pass)
{
	rings.flush_follows = false;
	vb_list_each(object, &rings.objects, struct cx_object, node)
		if (object->flush)
			object->flush(object);
	return false;
}

static void attend(struct vb_source *source, enum vb_attention attention)
{
	rings.shortest_pause = attention == VB_POLLED ? SHORTEST_PAUSE_IF_POLLED : SHORTEST_PAUSE;
}

/* There are no peers to tell. */
static void await(struct vb_source *source, bool awaiting)
{
}

static void forget(void)
{
	vb_process_abandon(rings.objects.next);
	rings = (typeof(rings)){ .objects = VB_LIST_INIT(rings.objects) };
}

void *cx_object_new(size_t own_size, size_t ring_size)
{
	size_t page = (size_t)getpagesize(), size = roundup(ring_size, page);
	struct cx_object *object = calloc(1, own_size);
	uint8_t *memory = object ? aligned_alloc(page, size + page) : NULL;

	if (!memory) {
		free(object);
		return NULL;
	}
	memset(memory, 0, size + sizeof(struct cx_records));
	object->rings = memory;
	object->size = size;
	object->records = (struct cx_records *)(void *)(memory + size);
	return object;
}

void cx_object_attach(struct cx_object *object, struct vb_object *core)
{
	static struct vb_process_observer process = { .forget = forget, .exit = tidy };

	vb_assert_locked();
	if (vb_list_empty(&rings.objects)) {
		rings.before_drivers = rings.after_drivers =
			(struct vb_source){ .attend = attend, .await = await };
		rings.before_drivers.progress = begin_pass;
		rings.after_drivers.progress = end_pass;
		rings.pause = VB_NEVER;
		vb_source_add_first(&rings.before_drivers);
		vb_source_add(&rings.after_drivers);
		vb_program_spins_outside(true);
		vb_process_observe(&process);
	}
	vb_list_append(&rings.objects, &object->node);
	core->adapter = &object->adapter;
	cx_expect_work();
}

void cx_object_free(struct vb_adapter *adapter)
{
	struct cx_object *object = vb_container_of(adapter, struct cx_object, adapter);

	vb_list_remove(&object->node);
	free(object->rings);
	free(object);
	if (!vb_list_empty(&rings.objects))
		return;
	vb_source_remove(&rings.before_drivers);
	vb_source_remove(&rings.after_drivers);
	vb_program_spins_outside(false);
	vb_timer_stop(&rings.timer);
}
