/*
 * The connection manager on a fabric. cm.c carries its messages on links as SHM_CM frames,
 * cm_port.c holds this process's ports, and cm_owner.c finds who holds another.
 */
#pragma once

#include "cm/ib_message.h"
#include "drivers/shm/link.h"

extern const struct vb_cm_driver shm_cm_driver;

/* Both run with cancellation off. The bytes lie in shared memory. */
void shm_cm_receive(struct shm_link *link, const struct shm_arrival *arrival);
/* The link is about to be freed, and sends nothing more. */
void shm_cm_link_lost(struct shm_link *link);

struct shm_port_name {
	char text[VB_CLAIM_NAME_MAX];
};

/* A claim that tells whoever calls it our node's number, and hangs up when it is released. */
struct shm_port_claim {
	struct vb_claim claim;
	struct vb_list callers;
	bool held;
};

struct shm_binding {
	struct vb_cm_binding core;
	struct shm_port_claim own;
	/* For an IPv6 wildcard, the IPv4 one. For any other address, a mark that wildcards see. */
	struct shm_port_claim other;
};

struct shm_port_name shm_port_name(enum rdma_port_space space, const union vb_address *address);
int shm_port_bind(struct vb_cm_binding *core);
int shm_port_listen(struct vb_cm_binding *core);
void shm_port_unbind(struct vb_cm_binding *core);
int shm_block_hold(const struct vb_cm_driver *driver, uint32_t number, void *hold);
void shm_block_release(void *hold);

/* Returns the node that a request must go to. After -EINPROGRESS, vb_ib_resume follows. */
int shm_owner_find(const struct vb_ib_message *request);
void shm_owners_forget(void);
