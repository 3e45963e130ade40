/* A connection has a buffer only while bytes wait in it, so idle ones cost no memory. */
#include <stdlib.h>

#include "core/process.h"
#include "drivers/iwarp/conn.h"
#include "os/clock.h"
#include "os/pages.h"

/* One for each direction. */
#define SPARES_KEPT 2
/* Long enough that a busy process seldom pays for their pages again. */
#define SURPLUS_STAYS (250 * VB_MILLISECOND)

struct spare {
	struct spare *next;
};

static struct {
	struct spare *first;
	unsigned int count;
	struct vb_timer trimmer;
} spares;

static void *take_spare(void)
{
	struct spare *spare = spares.first;

	spares.first = spare->next;
	spares.count--;
	return spare;
}

static void trim_to(unsigned int count)
{
	while (spares.count > count) {
		void *bytes = take_spare();

		/* The allocator would keep the pages. */
		vb_pages_discard(bytes, IW_BUFFER_SIZE);
		free(bytes);
	}
}

static void trim(struct vb_timer *timer)
{
	trim_to(SPARES_KEPT);
}

bool iw_buffer_borrow(struct iw_buffer *buffer)
{
	if (!buffer->bytes)
		buffer->bytes = spares.first ? take_spare() : malloc(IW_BUFFER_SIZE);
	return buffer->bytes;
}

void iw_buffer_return(struct iw_buffer *buffer)
{
	struct spare *spare = (void *)buffer->bytes;

	if (!spare)
		return;
	buffer->bytes = NULL;
	spare->next = spares.first;
	spares.first = spare;
	if (++spares.count > SPARES_KEPT && !vb_timer_running(&spares.trimmer))
		vb_timer_start(&spares.trimmer, SURPLUS_STAYS, trim);
}

void iw_buffers_free(void)
{
	vb_timer_stop(&spares.trimmer);
	trim_to(0);
}

void iw_buffers_forget(void)
{
	vb_process_abandon(spares.first);
	spares = (typeof(spares)){ 0 };
}
