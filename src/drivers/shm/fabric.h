/*
 * A fabric is a space of names that one user's processes claim, and connect to. A fabric given by
 * name lives in the network namespace and needs no file; one given as a folder holds sockets.
 */
#pragma once

#include <stdbool.h>

#include "core/watch.h"
#include "util/list.h"

#define VB_CLAIM_NAME_MAX 56
#define VB_FABRIC_FILE_PREFIX "verbena."

/* A name that is ours until it is released or the process ends. */
struct vb_claim {
	struct vb_list node;
	char name[VB_CLAIM_NAME_MAX];
	struct vb_watch watch;
	/* Takes over the socket of a process that connected. Without it, callers are hung up on. */
	void (*called)(struct vb_claim *claim, int socket);
};

int vb_fabric_join(const char *fabric);
void vb_fabric_leave(void);
void vb_fabric_forget(void);
/* Removes the files of processes that died, and with `ours_too`, those of this one. */
void vb_fabric_sweep(bool ours_too);

/* Gives -EADDRINUSE if a live process has the name. */
int vb_fabric_claim(struct vb_claim *claim, const char *name,
		    void (*called)(struct vb_claim *claim, int socket));
void vb_fabric_release(struct vb_claim *claim);
/* Returns a socket, even while the owner is stopped. Gives -ECONNREFUSED if there is none. */
int vb_fabric_call(const char *name);
