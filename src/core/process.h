/* What becomes of the library when the process forks or exits. */
#pragma once

#include "util/list.h"

/* A layer above the core that has state of its own. */
struct vb_process_observer {
	struct vb_list node;
	/* In a forked child, whose descriptors are closed already: drop all state, touch none. */
	void (*forget)(void);
	/* Before the drivers hear of it. */
	void (*exit)(void);
};

/* Does nothing the second time. */
void vb_process_observe(struct vb_process_observer *observer);
/* Called once, before anything is opened. */
int vb_process_watch(void);
/* Keeps state that a forked child cannot free from looking like the program's leak. */
void vb_process_abandon(void *state);
/* Complains that a child used one of its parent's queues, and returns a positive errno. */
int vb_process_refuse_inherited(void);
