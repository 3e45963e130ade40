#include "drivers/shm/node.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/process.h"
#include "core/roster.h"
#include "drivers/shm/cm.h"
#include "drivers/shm/direct.h"
#include "drivers/shm/qp.h"
#include "drivers/shm/xrc.h"
#include "os/fd.h"
#include "os/process.h"
#include "os/random.h"
#include "os/segment.h"
#include "os/thread.h"

#define LINK_LOCAL_PREFIX UINT64_C(0xfe80000000000000)

struct shm_node *shm_node;

struct shm_name shm_node_name(uint32_t number)
{
	struct shm_name name;

	(void)snprintf(name.text, sizeof(name.text), "node-%u", number);
	return name;
}

union ibv_gid shm_gid(uint16_t lid, uint8_t index)
{
	return (union ibv_gid){
		.global = { htobe64(LINK_LOCAL_PREFIX),
			    htobe64(vb_device_guid(VB_DEVICE_IB, lid - 1U) | index) },
	};
}

int shm_gid_index(uint16_t lid, const union ibv_gid *gid)
{
	uint8_t index = gid->raw[sizeof(gid->raw) - 1];
	union ibv_gid expected = shm_gid(lid, index);

	return index < SHM_GIDS && !memcmp(gid->raw, expected.raw, sizeof(gid->raw)) ? index : -1;
}

static void describe(struct vb_device *device)
{
	device->attr.max_qp = SHM_QPS;
	device->port.link_layer = IBV_LINK_LAYER_INFINIBAND;
	device->port.lid = (uint16_t)(device->index + 1);
	device->port.sm_lid = 1;
	device->port.subnet_timeout = 13;
	device->port.gid_tbl_len = 2 * SHM_GIDS; /* as on a card, some entries are empty */
}

static int query_gid(const struct vb_device *device, uint32_t index, struct ibv_gid_entry *entry)
{
	if (index >= SHM_GIDS)
		return -ENODATA;
	entry->gid = shm_gid(device->port.lid, (uint8_t)index);
	entry->gid_type = IBV_GID_TYPE_IB;
	return 0;
}

static void attend(struct vb_source *source, enum vb_attention attention)
{
	_Atomic uint32_t *word = &shm_node->status->attention;
	uint32_t changes =
		(atomic_load_explicit(word, memory_order_relaxed) | SHM_ATTENTION_MASK) + 1;

	shm_node->attention = attention;
	atomic_store_explicit(word, changes | attention, memory_order_relaxed);
}

void shm_node_tell_core(void)
{
	int core = vb_thread_core();

	/* A store would take the line from the peers that read it. */
	if (atomic_load_explicit(&shm_node->status->core, memory_order_relaxed) != core)
		atomic_store_explicit(&shm_node->status->core, core, memory_order_relaxed);
}

static void await(struct vb_source *source, bool awaiting)
{
	if (awaiting)
		shm_node_tell_core();
	atomic_store_explicit(&shm_node->status->awaiting, awaiting, memory_order_relaxed);
}

/* Starting at random makes it unlikely that a stale QP number reaches a new process. */
static int claim_number(struct shm_node *node)
{
	uint32_t start = (uint32_t)(vb_random() % SHM_LAST_NODE);

	for (uint32_t tried = 0; tried < SHM_LAST_NODE; tried++) {
		node->number = (start + tried) % SHM_LAST_NODE + 1;
		int error = vb_fabric_claim(&node->claim, shm_node_name(node->number).text,
					    shm_link_answer);

		if (error != -EADDRINUSE)
			return error;
	}
	return -EUSERS;
}

static void free_node(void)
{
	vb_segment_unmap(shm_node->status, sizeof(*shm_node->status));
	vb_segment_unmap(shm_node->landmark, 1);
	vb_fd_close(shm_node->status_fd);
	vb_fabric_leave();
	for (size_t home = 0; home < vb_count_of(shm_node->replicas); home++)
		free(shm_node->replicas[home]);
	free(shm_node);
	shm_node = NULL;
}

static int join(struct shm_node *node, const char *fabric)
{
	vb_list_init(&node->links);
	vb_list_init(&node->strangers);
	vb_list_init(&node->questions);
	node->status_fd = -1;
	int error = vb_fabric_join(fabric);

	if (error)
		return error;
	node->status_fd = vb_segment_create("verbena-status", sizeof(*node->status));
	if (node->status_fd < 0)
		return node->status_fd;
	node->status = vb_segment_map(node->status_fd, sizeof(*node->status), true);
	if (!node->status)
		return -errno;
	/* Neither valgrind nor an observer would see what another process writes. */
	if (VB_PROCESS_WRITE_IS_ORDERED && !vb_under_valgrind() && !vb_observed())
		node->landmark = vb_segment_map_landmark();
	node->pid_namespace = node->landmark ? vb_pid_namespace() : 0;
	return claim_number(node);
}

static void send_roster(struct vb_claim *claim, int socket)
{
	vb_roster_send(socket);
	vb_fd_close(socket);
}

static int open_device(struct vb_device *device)
{
	const char *fabric = vb_process_config()->fabric;

	if (shm_node) {
		shm_node->open_devices++;
		return 0;
	}
	shm_node = calloc(1, sizeof(*shm_node));
	if (!shm_node)
		return -ENOMEM;
	int error = join(shm_node, fabric);

	if (error) {
		vb_log_error("%s: cannot join the fabric '%s': %s", device->ibv.name, fabric,
			     strerror(-error));
		free_node();
		return error;
	}
	shm_node->open_devices = 1;
	shm_node->offers_roster =
		strchr(fabric, '/') &&
		!vb_fabric_claim(&shm_node->roster, vb_roster_name(), send_roster);
	shm_node->source = (struct vb_source){ .progress = shm_links_progress,
					       .attend = attend,
					       .await = await };
	vb_source_add(&shm_node->source);
	return 0;
}

static void close_device(struct vb_device *device)
{
	if (--shm_node->open_devices)
		return;
	vb_source_remove(&shm_node->source);
	if (shm_node->enrolled)
		vb_fabric_release(&shm_node->enrolment);
	if (shm_node->offers_roster)
		vb_fabric_release(&shm_node->roster);
	vb_fabric_release(&shm_node->claim);
	shm_links_close();
	free_node();
}

static void exit_process(struct vb_device *device)
{
	vb_fabric_sweep(true);
}

static void forget(void)
{
	vb_process_abandon(shm_node);
	shm_node = NULL;
	shm_owners_forget();
	vb_fabric_forget();
}

static int create_qp(struct vb_qp *qp)
{
	struct shm_node *node = shm_node;

	if (qp->ibv.qp_num)
		return shm_replica_add(shm_qp_of(qp));
	if (node->qp_count == SHM_QPS)
		return vb_refuse(ENOMEM, "a process can have %u QPs on a fabric", SHM_QPS);
	do
		node->last_index = (node->last_index + 1) % SHM_QPS;
	while (node->qps[node->last_index]);
	node->qps[node->last_index] = shm_qp_of(qp);
	node->qp_count++;
	node->target_count += qp->ibv.qp_type == IBV_QPT_XRC_RECV;
	qp->ibv.qp_num = node->number << SHM_INDEX_BITS | node->last_index;
	return 0;
}

static void destroy_qp(struct vb_qp *qp)
{
	if (qp->ibv.qp_type == IBV_QPT_XRC_RECV)
		shm_target_remove(shm_qp_of(qp));
	if (shm_node_of(qp->ibv.qp_num) != shm_node->number)
		return;
	shm_node->qps[qp->ibv.qp_num % SHM_QPS] = NULL;
	shm_node->target_count -= qp->ibv.qp_type == IBV_QPT_XRC_RECV;
	shm_node->qp_count--;
}

static uint32_t first_srq_number(const struct vb_device *device)
{
	return shm_node->number << SHM_INDEX_BITS;
}

static void revoke_grants(struct vb_device *device)
{
	vb_list_each(link, &shm_node->links, struct shm_link, node)
		shm_direct_revoke(link);
}

const struct vb_driver vb_shm_driver = {
	.node_type = IBV_NODE_CA,
	.transport = IBV_TRANSPORT_IB,
	.qp_types = VB_BIT(IBV_QPT_RC) | VB_BIT(IBV_QPT_UC) | VB_BIT(IBV_QPT_UD) |
		    VB_BIT(IBV_QPT_XRC_SEND) | VB_BIT(IBV_QPT_XRC_RECV),
	.opcodes = (VB_BIT(IBV_WR_ATOMIC_FETCH_AND_ADD + 1) - 1) | VB_BIT(IBV_WR_SEND_WITH_INV) |
		   VB_BIT(VB_WR_FLUSH) | VB_BIT(IBV_WR_ATOMIC_WRITE),
	.qp_size = sizeof(struct shm_qp),
	.cm = &shm_cm_driver,
	.describe = describe,
	.query_gid = query_gid,
	.open = open_device,
	.close = close_device,
	.exit = exit_process,
	.forget = forget,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.moved = shm_qp_moved,
	.cut_off = shm_qp_cut_off,
	.transmit = shm_qp_transmit,
	.revoke = revoke_grants,
	.join_group = shm_group_join,
	.leave_group = shm_group_leave,
	.prepare_groups = shm_groups_prepare,
	.first_srq_number = first_srq_number,
	.seek_target = shm_target_seek,
	.handles_changed = shm_target_handles_changed,
};
