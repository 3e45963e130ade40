/* The `ib` driver. All of a process's `ib` devices together are one node on the fabric. */
#pragma once

#include "core/driver.h"
#include "core/engine.h"
#include "drivers/shm/fabric.h"
#include "drivers/shm/layout.h"

#define SHM_GIDS 4

struct shm_node {
	struct vb_source source;
	struct vb_list links;
	enum vb_attention attention;
	struct shm_status *status;
	int status_fd;
	uint32_t number;
	unsigned int open_devices;
	struct vb_claim claim;
	struct vb_claim enrolment; /* for multicast */
	struct vb_claim roster;	   /* for `verbena ls` in other containers */
	bool enrolled, greeted, offers_roster;
	struct vb_list strangers; /* sockets whose hello has not come */
	uint64_t pid_namespace;
	void *landmark;
	uint32_t last_index, qp_count, target_count;
	struct vb_list questions;		     /* about XRC targets, from threads that wait */
	struct shm_qp **replicas[SHM_LAST_NODE + 1]; /* by home, then by index */
	struct shm_link *link_to[SHM_LAST_NODE + 2];
	struct shm_qp *qps[SHM_QPS];
};

/* NULL while no `ib` device is open. */
extern struct shm_node *shm_node __attribute__((visibility("hidden")));
extern const struct vb_driver vb_shm_driver;

/* Shows peers which core the caller runs on. */
void shm_node_tell_core(void);

static inline uint32_t shm_node_of(uint32_t qpn)
{
	return qpn >> SHM_INDEX_BITS;
}

struct shm_name {
	char text[24];
};

struct shm_name shm_node_name(uint32_t number);

/* Every process sees the same ports: the nth `ib` device has LID n, and GIDs made from that. */
union ibv_gid shm_gid(uint16_t lid, uint8_t index);
/* Returns the GID's index on the port with this LID, or -1. */
int shm_gid_index(uint16_t lid, const union ibv_gid *gid);
