/*
 * XRC. A receive queue pair, or target, belongs to a domain rather than to a context, and programs
 * hold handles to it. Each request names an SRQ of that domain, and the target borrows that SRQ's
 * PD and CQ to serve it.
 */
#pragma once

#include "core/receive.h"

#define VB_XRC_SRQ_BITS 14
#define VB_SRQN_MASK 0xffffffU

/* A file; or with no file system, a random number. */
struct vb_xrc_identity {
	uint64_t file_system, file;
};

/* This process's part of a domain. */
struct vb_xrc_domain {
	struct vb_list node;
	struct vb_device *device;
	struct vb_xrc_identity identity;
	int fd;
	struct vb_list openings, targets;
	RB_HEAD(vb_target_tree, vb_qp) by_number;
};

struct vb_xrcd {
	struct ibv_xrcd ibv;
	struct vb_xrc_domain *domain;
	struct vb_list opening;
	struct vb_object object;
};

static inline struct vb_xrcd *vb_xrcd_of(struct ibv_xrcd *xrcd)
{
	return vb_container_of(xrcd, struct vb_xrcd, ibv);
}

/* xrc_domain.c */
VB_API int vb_xrcd_open(struct vb_context *context, const struct ibv_xrcd_init_attr *attr,
			struct vb_xrcd **opened);
VB_API int vb_xrcd_close(struct vb_xrcd *xrcd);
struct vb_xrc_domain *vb_xrc_domain_find(const struct vb_device *device,
					 struct vb_xrc_identity identity);
/* Any of the contexts that have it open. */
struct ibv_context *vb_xrc_domain_context(const struct vb_xrc_domain *domain);
VB_API int vb_xrc_srq_create(struct vb_context *context, struct ibv_srq_init_attr_ex *init,
			     struct vb_srq **created);
void vb_xrc_srq_remove(struct vb_srq *srq);
struct vb_srq *vb_xrc_srq_find(uint32_t number);
void vb_xrc_forget(void);

/* xrc_target.c: the program's handles */
int vb_xrc_handle_create(struct vb_context *context, struct ibv_qp_init_attr_ex *init,
			 struct vb_qp **created);
/* May drop the lock. */
VB_API int vb_xrc_handle_open(struct vb_context *context, const struct ibv_qp_open_attr *attr,
			      struct vb_qp **opened);
void vb_xrc_handle_close(struct vb_qp *handle);

/* The caller holds the new target. It has `number`, or if that is zero, one from the driver. */
int vb_xrc_target_create(struct vb_xrc_domain *domain, uint32_t number, struct vb_qp **created);
/* The last release destroys it, as does the end of its domain here. */
void vb_xrc_target_release(struct vb_qp *target);
void vb_xrc_target_destroy(struct vb_qp *target);

/* Makes the target serve this SRQ. Replies that it owes are checked against the new SRQ's PD. */
enum vb_fault vb_xrc_select(struct vb_qp *target, uint32_t srq_number);
/* Leaves it with no receives, and with no key that works. */
void vb_xrc_deselect(struct vb_qp *target);
