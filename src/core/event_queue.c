#include "core/event_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "core/lock.h"
#include "os/bell.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/thread.h"

/* No longer than a system call takes to start, in which a signal is missed just the same. */
#define GLANCE (VB_MICROSECOND / 2)
#define WAITS_REMEMBERED 64

static struct vb_list open_queues = VB_LIST_INIT(open_queues);
static uint64_t openings, closings;

/* A waiter may be cancelled or jump away, so it holds nothing. It asks after each absence. */
struct waiter {
	struct vb_event_queue *queue; /* NULL once it is known to be closed */
	uint64_t serial, closings;
};

int vb_event_queue_open(struct vb_event_queue *queue)
{
	*queue = (struct vb_event_queue){ .fd = vb_bell_open(), .serial = ++openings };
	vb_list_init(&queue->events);
	if (queue->fd < 0)
		return queue->fd;
	vb_list_append(&open_queues, &queue->node);
	return 0;
}

void vb_event_queue_close(struct vb_event_queue *queue)
{
	vb_list_remove(&queue->node);
	closings++;
	vb_fd_close(queue->fd);
}

static struct vb_event_queue *queue_if_open(struct waiter *waiter)
{
	if (waiter->closings == closings)
		return waiter->queue;
	waiter->closings = closings;
	vb_list_each(queue, &open_queues, struct vb_event_queue, node)
		if (queue->serial == waiter->serial)
			return waiter->queue;
	return waiter->queue = NULL;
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

static bool has_event(struct waiter *waiter)
{
	const struct vb_event_queue *queue = queue_if_open(waiter);

	return queue && !vb_list_empty(&queue->events);
}

static bool is_over(void *waiter)
{
	return has_event(waiter) || !queue_if_open(waiter);
}

static bool spin(struct waiter *waiter, uint64_t duration)
{
	waiter->queue->spinners++;
	vb_program_spins(duration, is_over, waiter);
	if (queue_if_open(waiter))
		waiter->queue->spinners--;
	return has_event(waiter);
}

/* An answer often comes sooner than a thread could fall asleep and wake again. */
static int spin_before_blocking(struct waiter *waiter)
{
	sigset_t signals;

	vb_signals_hold(&signals);
	bool found = spin(waiter, vb_spin_budget(&waiter->queue->spin));

	if (waiter->queue)
		waiter->queue->spin.misses = found ? 0 : waiter->queue->spin.misses + 1;
	/* Handlers run now, and may leave by longjmp or exit. */
	vb_leave();
	bool interrupted = vb_signals_release(&signals, !found);

	vb_enter();
	return interrupted ? -EINTR : 0;
}

/* As with read(2), closing does not end the wait: the caller would only use its object again. */
static int block(struct waiter *waiter)
{
	vb_program_may_sleep();
	if (has_event(waiter))
		return 0;
	int fd = waiter->queue ? waiter->queue->fd : -1;

	vb_leave();
	int error = fd >= 0 ? vb_bell_wait(fd) : (pause(), -EINTR);

	vb_enter();
	if (!error && queue_if_open(waiter)) {
		/* Others may have cleared and rung it again since our read. */
		vb_bell_clear(fd);
		waiter->queue->rung = false;
	}
	return error == -EBADF && !queue_if_open(waiter) ? 0 : error;
}

int vb_event_queue_wait(struct vb_event_queue *queue)
{
	struct waiter waiter = { queue, queue->serial, closings };
	int error = 0;

	if (!vb_list_empty(&queue->events)) {
		queue->waits_here -= queue->waits_here != 0;
		return 0;
	}
	if (queue->waits_here && spin(&waiter, GLANCE)) {
		queue->waits_here = WAITS_REMEMBERED;
		return 0;
	}
	if (waiter.queue && !vb_event_queue_blocks(queue)) {
		queue->waits_here = 0;
		vb_program_may_sleep();
		return vb_list_empty(&queue->events) ? -EAGAIN : 0;
	}
	if (waiter.queue) {
		queue->waits_here = WAITS_REMEMBERED;
		error = spin_before_blocking(&waiter);
	}
	while (!error && !has_event(&waiter))
		error = block(&waiter);
	if (error == -EINTR && queue_if_open(&waiter))
		update_descriptor(queue);
	return error;
}
