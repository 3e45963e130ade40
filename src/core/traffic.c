/*
 * All the sockets are in one poller, which is itself a watch of the engine's, armed while nobody
 * attends. It is level-triggered, so arming it late loses no wake-up.
 */
#include "core/traffic.h"

#include "core/lock.h"
#include "core/watch.h"
#include "os/bell.h"
#include "os/fd.h"
#include "os/poller.h"
#include "os/thread.h"

/* A socket that is alone in having work this often is read without asking the poller first. */
#define STREAK_OF_A_FAVOURITE 4
#define PASSES_PER_SURVEY 8

static struct {
	struct vb_source source;
	struct vb_watch poller;
	unsigned int count;
	enum vb_attention attention;
	bool armed, rung, serving;
	struct vb_list deferred, in_line;
	struct vb_traffic *latest;
	unsigned int streak, passes;
	struct vb_ready batch[VB_POLLER_BATCH];
	int batch_size;
} sockets;

static void arm(bool armed)
{
	if (sockets.armed != armed)
		vb_watch_change(&sockets.poller, armed ? POLLIN : 0);
	sockets.armed = armed;
}

/* The engine makes a pass next. */
static void engine_woken(struct vb_watch *watch, unsigned int events)
{
	arm(false);
}

static void rouse_engine(void)
{
	if (sockets.attention == VB_ASLEEP && !sockets.rung)
		vb_bell_ring(vb_engine_bell());
	sockets.rung = true;
}

static bool survey(enum vb_pass pass)
{
	bool worked = false;

	sockets.batch_size = vb_poller_batch(sockets.poller.fd, sockets.batch);
	for (int i = 0; i < sockets.batch_size; i++) {
		struct vb_traffic *traffic = sockets.batch[i].owner;

		if (!traffic || (traffic->in_line && pass != VB_PASS_THOROUGH))
			continue;
		sockets.streak = traffic == sockets.latest ? sockets.streak + 1 : 0;
		sockets.latest = traffic;
		worked |= traffic->ready(traffic, sockets.batch[i].events, pass);
	}
	sockets.batch_size = 0;
	return worked;
}

static bool serve_ready(enum vb_pass pass)
{
	struct vb_traffic *favourite = sockets.latest;

	if (!favourite || favourite->events != POLLIN ||
	    (sockets.count > 1 && sockets.streak < STREAK_OF_A_FAVOURITE))
		return survey(pass);
	bool worked = favourite->ready(favourite, POLLIN, pass);

	if (sockets.count > 1 &&
	    (pass == VB_PASS_THOROUGH || ++sockets.passes % PASSES_PER_SURVEY == 0))
		worked |= survey(pass);
	return worked;
}

/* Stops at the marker, because a handler may defer itself again. */
static bool serve_deferred(enum vb_pass pass)
{
	struct vb_list marker;
	bool worked = false;

	vb_list_append(&sockets.deferred, &marker);
	while (sockets.deferred.next != &marker) {
		struct vb_traffic *traffic =
			vb_container_of(sockets.deferred.next, struct vb_traffic, deferred);

		vb_list_remove(&traffic->deferred);
		worked |= traffic->ready(traffic, 0, pass);
	}
	vb_list_remove(&marker);
	return worked;
}

/* One long turn a pass, so that the program gets to answer the others between any two. */
static bool serve_first_in_line(enum vb_pass pass)
{
	struct vb_traffic *traffic = vb_list_first(&sockets.in_line, struct vb_traffic, deferred);

	if (!traffic)
		return false;
	vb_list_remove(&traffic->deferred);
	traffic->in_line = false;
	return traffic->ready(traffic, POLLIN | POLLOUT, pass);
}

static void leave_if_unused(void)
{
	if (sockets.count || sockets.serving)
		return;
	VB_UNCANCELLABLE;
	vb_source_remove(&sockets.source);
	vb_watch_close(&sockets.poller);
	vb_traffic_forget();
}

static bool progress(struct vb_source *source, enum vb_pass pass)
{
	/* A handler may call something that makes progress. */
	if (sockets.serving)
		return false;
	sockets.serving = true;
	if (pass == VB_PASS_THOROUGH)
		sockets.rung = false;
	bool worked = !vb_list_empty(&sockets.deferred) && serve_deferred(pass);

	worked |= serve_first_in_line(pass);
	worked |= serve_ready(pass);
	/* What was put off counts as work, so that nobody goes to sleep on it. */
	worked |= !vb_list_empty(&sockets.deferred) || !vb_list_empty(&sockets.in_line);
	if (sockets.attention == VB_ASLEEP) {
		/* The engine makes a pass before each sleep. */
		arm(true);
		/* Beaten to every packet, it would wake for each and never learn why. */
		if (worked && pass == VB_PASS_PATIENT)
			rouse_engine();
	}
	sockets.serving = false;
	leave_if_unused();
	return worked;
}

static void attend(struct vb_source *source, enum vb_attention attention)
{
	sockets.attention = attention;
	sockets.rung = false;
	if (attention != VB_SERVING)
		arm(attention == VB_ASLEEP);
}

static void await(struct vb_source *source, bool awaiting)
{
}

static int join(void)
{
	int poller = vb_poller_open();
	int error = poller < 0 ? poller : vb_watch_open(&sockets.poller, poller, 0, engine_woken);

	if (error)
		return error;
	vb_list_init(&sockets.deferred);
	vb_list_init(&sockets.in_line);
	sockets.source =
		(struct vb_source){ .progress = progress, .attend = attend, .await = await };
	vb_source_add(&sockets.source);
	return 0;
}

int vb_traffic_borrow(struct vb_traffic *traffic, int fd, unsigned int events,
		      vb_traffic_handler *ready)
{
	vb_assert_locked();
	int error = vb_listed(&sockets.source.node) ? 0 : join();

	if (!error) {
		error = vb_poller_add(sockets.poller.fd, fd, events, traffic);
		sockets.count += !error;
		leave_if_unused();
	}
	*traffic = (struct vb_traffic){ .fd = error ? -1 : fd, .events = events, .ready = ready };
	return error;
}

int vb_traffic_open(struct vb_traffic *traffic, int fd, unsigned int events,
		    vb_traffic_handler *ready)
{
	int error = vb_traffic_borrow(traffic, fd, events, ready);

	if (error)
		vb_fd_close(fd);
	return error;
}

void vb_traffic_change(struct vb_traffic *traffic, unsigned int events)
{
	vb_assert_locked();
	if (traffic->events != events)
		vb_poller_change(sockets.poller.fd, traffic->fd, events, traffic);
	traffic->events = events;
}

int vb_traffic_detach(struct vb_traffic *traffic)
{
	int fd = traffic->fd;

	vb_assert_locked();
	vb_poller_remove(sockets.poller.fd, fd);
	vb_list_remove(&traffic->deferred);
	for (int i = 0; i < sockets.batch_size; i++)
		if (sockets.batch[i].owner == traffic)
			sockets.batch[i].owner = NULL;
	if (sockets.latest == traffic)
		sockets.latest = NULL;
	traffic->fd = -1;
	sockets.count--;
	leave_if_unused();
	return fd;
}

void vb_traffic_close(struct vb_traffic *traffic)
{
	VB_UNCANCELLABLE;
	vb_fd_close(vb_traffic_detach(traffic));
}

void vb_traffic_defer(struct vb_traffic *traffic)
{
	vb_assert_locked();
	if (vb_listed(&traffic->deferred))
		return;
	vb_list_append(&sockets.deferred, &traffic->deferred);
	rouse_engine();
}

void vb_traffic_make_way(struct vb_traffic *traffic)
{
	vb_assert_locked();
	vb_list_remove(&traffic->deferred);
	vb_list_append(&sockets.in_line, &traffic->deferred);
	traffic->in_line = true;
	/* Beside such a turn, asking the poller costs nothing. */
	sockets.streak = 0;
	rouse_engine();
}

bool vb_traffic_is_polled(void)
{
	return sockets.attention == VB_POLLED;
}

void vb_traffic_forget(void)
{
	sockets = (typeof(sockets)){ 0 };
}
