#include "core/process.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/device.h"
#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/qp.h"
#include "core/roster.h"
#include "core/traffic.h"
#include "core/xrc.h"
#include "os/fd.h"
#include "os/guard.h"

struct abandoned {
	struct abandoned *next;
	void *state;
};

static struct abandoned *abandoned __attribute__((used));
static bool watching;
static struct vb_list observers = VB_LIST_INIT(observers);

void vb_process_observe(struct vb_process_observer *observer)
{
	if (!vb_listed(&observer->node))
		vb_list_append(&observers, &observer->node);
}

void vb_process_abandon(void *state)
{
	struct abandoned *entry = malloc(sizeof(*entry));

	if (entry) {
		*entry = (struct abandoned){ abandoned, state };
		abandoned = entry;
	}
}

int vb_process_refuse_inherited(void)
{
	vb_log_error("a forked child used its parent's queue; it must open the device afresh");
	return EIO;
}

static int refuse_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	(void)qp;
	*bad = wr;
	return vb_process_refuse_inherited();
}

static int refuse_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)qp;
	*bad = wr;
	return vb_process_refuse_inherited();
}

static int refuse_shared(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)srq;
	return refuse_receive(NULL, wr, bad);
}

static int refuse_poll(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
	(void)cq, (void)count, (void)wc;
	return -vb_process_refuse_inherited();
}

static int refuse_notify(struct ibv_cq *cq, int solicited_only)
{
	(void)cq, (void)solicited_only;
	return vb_process_refuse_inherited();
}

/* Swapping the table keeps a test for inherited objects out of the data path. */
static void disown(struct vb_context *context)
{
	struct ibv_context_ops *ops = &context->verbs.context.ops;

	context->inherited = true;
	vb_list_remove(&context->node);
	vb_process_abandon(context);
	/* The observed calls make that test. */
	if (vb_observed())
		return;
	ops->post_send = refuse_send;
	ops->post_recv = refuse_receive;
	ops->post_srq_recv = refuse_shared;
	ops->poll_cq = refuse_poll;
	ops->req_notify_cq = refuse_notify;
	vb_list_each(qp, &context->objects[VB_QP], struct vb_qp, object.node)
		vb_builder_disown(qp);
	vb_list_each(cq, &context->objects[VB_CQ], struct vb_cq, object.node)
		vb_cq_disown(cq);
}

static void before_fork(void)
{
	vb_enter();
	vb_roster_before_fork();
}

static void stay_parent(void)
{
	vb_roster_after_fork(false);
	vb_leave();
}

static void become_child(void)
{
	struct vb_device *devices;
	int count = vb_devices(&devices);

	vb_roster_after_fork(true);
	vb_fd_close_all();
	vb_guard_inherit();
	for (int i = 0; i < count; i++) {
		vb_list_each(context, &devices[i].contexts, struct vb_context, node)
			disown(context);
		vb_process_abandon(devices[i].groups.next);
		vb_list_init(&devices[i].groups);
		devices[i].group_count = 0;
		devices[i].driver->forget();
	}
	vb_list_each(observer, &observers, struct vb_process_observer, node)
		observer->forget();
	vb_keys_forget();
	vb_xrc_forget();
	vb_traffic_forget();
	vb_engine_forget();
	vb_lock_forget();
	vb_leave();
}

int vb_process_watch(void)
{
	if (watching)
		return 0;
	watching = true;
	vb_lock_prepare();
	return -pthread_atfork(before_fork, stay_parent, become_child);
}

__attribute__((destructor)) static void before_exit(void)
{
	struct vb_device *devices;

	/* A signal handler may call exit from the middle of a verb. */
	if (!watching || vb_lock_is_mine())
		return;
	vb_enter();
	for (int i = 0, count = vb_devices(&devices); i < count; i++)
		if (!vb_list_empty(&devices[i].contexts) && devices[i].driver->exit)
			devices[i].driver->exit(&devices[i]);
	/* After the drivers: a peer that is told to disconnect no longer waits for their acks. */
	vb_list_each(observer, &observers, struct vb_process_observer, node)
		if (observer->exit)
			observer->exit();
	/* Valgrind reports the memory of a thread that is still running as lost. */
	vb_engine_stop_thread();
	vb_leave();
}
