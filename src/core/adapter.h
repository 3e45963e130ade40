/* A layer that shows an object's queues to the program in another form, such as a card's rings. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct vb_cqe;

/* The core calls these only where it has left its quick way, so other queues pay nothing. */
struct vb_adapter {
	/* The object is being destroyed, and has forgotten the adapter. */
	void (*release)(struct vb_adapter *adapter);
	/* A queue pair's state is set. Nothing is flushed or emptied yet. */
	void (*moved)(struct vb_adapter *adapter, enum ibv_qp_state from);
	/* A receive queue is running out: add what the program has posted meanwhile. */
	void (*refill)(struct vb_adapter *adapter);
	/* A CQ is full: pop what the program has consumed meanwhile. */
	void (*make_room)(struct vb_adapter *adapter);
	/* This entry, at the CQ's head, is about to be published. It is never purged or moved. */
	void (*show)(struct vb_adapter *adapter, struct vb_cqe *entry, bool solicited);
};
