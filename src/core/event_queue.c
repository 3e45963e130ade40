#include "core/event_queue.h"

#include <errno.h>
#include <fcntl.h>

#include "core/lock.h"
#include "os/bell.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/thread.h"

/* No longer than a system call takes to start, in which a signal is missed just the same. */
#define GLANCE (VB_MICROSECOND / 2)
#define WAITS_REMEMBERED 64

int vb_event_queue_open(struct vb_event_queue *queue)
{
	*queue = (struct vb_event_queue){ .fd = vb_bell_open() };
	vb_list_init(&queue->events);
	return queue->fd < 0 ? queue->fd : 0;
}

void vb_event_queue_close(struct vb_event_queue *queue)
{
	vb_fd_close(queue->fd);
}

bool vb_event_queue_blocks(const struct vb_event_queue *queue)
{
	return !(fcntl(queue->fd, F_GETFL) & O_NONBLOCK);
}

static void update_descriptor(struct vb_event_queue *queue)
{
	bool wanted = !vb_list_empty(&queue->events);

	vb_assert_locked();
	/* A thread that spins for an event will take it and come through here. */
	if (wanted == queue->rung || (wanted && queue->spinners))
		return;
	queue->rung = wanted;
	if (wanted) {
		vb_bell_ring(queue->fd);
		vb_program_woken();
	} else {
		vb_bell_clear(queue->fd);
	}
}

void vb_event_queue_push(struct vb_event_queue *queue, struct vb_list *event)
{
	vb_list_append(&queue->events, event);
	update_descriptor(queue);
}

void vb_event_queue_remove(struct vb_event_queue *queue, struct vb_list *event)
{
	vb_list_remove(event);
	update_descriptor(queue);
}

static bool spin(struct vb_event_queue *queue, uint64_t duration)
{
	queue->spinners++;
	bool found = vb_program_spins(duration, &queue->events);

	queue->spinners--;
	return found;
}

/* An answer often comes sooner than a thread could fall asleep and wake again. */
static int spin_before_blocking(struct vb_event_queue *queue)
{
	sigset_t signals;

	vb_signals_hold(&signals);
	bool found = spin(queue, vb_spin_budget(&queue->spin));

	queue->spin.misses = found ? 0 : queue->spin.misses + 1;
	/* Handlers run now, and may leave by longjmp or exit. */
	vb_leave();
	bool interrupted = vb_signals_release(&signals, !found);

	vb_enter();
	return interrupted ? -EINTR : 0;
}

static int block(struct vb_event_queue *queue)
{
	int fd = queue->fd;

	vb_program_may_sleep();
	if (!vb_list_empty(&queue->events))
		return 0;
	vb_leave();
	int error = vb_bell_wait(fd);

	vb_enter();
	if (!error) {
		/* Others may have cleared and rung it again since our read. */
		vb_bell_clear(fd);
		queue->rung = false;
	}
	return error;
}

int vb_event_queue_wait(struct vb_event_queue *queue)
{
	if (!vb_list_empty(&queue->events)) {
		queue->waits_here -= queue->waits_here != 0;
		return 0;
	}
	if (queue->waits_here && spin(queue, GLANCE)) {
		queue->waits_here = WAITS_REMEMBERED;
		return 0;
	}
	if (!vb_event_queue_blocks(queue)) {
		queue->waits_here = 0;
		vb_program_may_sleep();
		return vb_list_empty(&queue->events) ? -EAGAIN : 0;
	}
	queue->waits_here = WAITS_REMEMBERED;

	int error = spin_before_blocking(queue);

	while (!error && vb_list_empty(&queue->events))
		error = block(queue);
	if (error == -EINTR)
		update_descriptor(queue);
	return error;
}
