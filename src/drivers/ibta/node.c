#include "drivers/ibta/node.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "core/log.h"
#include "core/process.h"
#include "core/xrc.h"
#include "drivers/ibta/qp.h"
#include "os/random.h"

static struct vb_list nodes = VB_LIST_INIT(nodes);

static const char *const drop_reasons[IBTA_DROPS] = {
	[IBTA_DROP_MALFORMED] = "it is malformed",
	[IBTA_DROP_CORRUPT] = "its ICRC is wrong",
	[IBTA_DROP_PKEY] = "its P_Key is wrong",
	[IBTA_DROP_QKEY] = "its Q_Key is wrong",
	[IBTA_DROP_NO_QP] = "no QP of its type has its QP number",
	[IBTA_DROP_STRANGER] = "its addresses are not those of the QP's path",
	[IBTA_DROP_STATE] = "the QP's state lets nothing in",
	[IBTA_DROP_SEQUENCE] = "its PSN is out of sequence",
	[IBTA_DROP_NO_RECEIVE] = "no receive is posted",
	[IBTA_DROP_REFUSED] = "its unreliable QP refused it",
	[IBTA_DROP_OVERLOAD] = "too many are waiting",
};

struct ibta_node *ibta_node_of(const struct vb_driver *driver)
{
	vb_list_each(node, &nodes, struct ibta_node, entry)
		if (&node->driver->verbs == driver)
			return node;
	return NULL;
}

void ibta_drop(struct ibta_node *node, enum ibta_drop why)
{
	struct ibv_port_attr *port = &node->device->port;
	uint64_t count = ++node->drops[why];

	port->bad_pkey_cntr += why == IBTA_DROP_PKEY;
	port->qkey_viol_cntr += why == IBTA_DROP_QKEY;
	/* A flood must not fill the log. */
	if (powerof2(count))
		vb_log_debug("%s: dropped a packet because %s (%" PRIu64 " so far)",
			     node->device->ibv.name, drop_reasons[why], count);
}

void ibta_link_drops(const struct ibta_driver *driver, enum ibta_drop why)
{
	ibta_drop(ibta_node_of(&driver->verbs), why);
}

static int start_node(struct vb_device *device)
{
	const struct ibta_driver *driver =
		vb_container_of(device->driver, struct ibta_driver, verbs);
	struct ibta_node *node = calloc(1, sizeof(*node));
	char why[VB_LINK_WHY];

	if (!node)
		return -ENOMEM;
	int block = driver->join(why);

	if (block < 0) {
		vb_log_error("%s: %s", device->ibv.name, why);
		free(node);
		return block;
	}
	node->driver = driver;
	node->device = device;
	node->open_devices = 1;
	node->block = (uint32_t)block;
	/* So that packets for an earlier owner of the block are unlikely to find a QP. */
	node->last_index = (uint32_t)(vb_random() % IBTA_QPS);
	vb_list_init(&node->channels);
	vb_list_init(&node->peers);
	vb_list_init(&node->due);
	vb_list_init(&node->later);
	vb_list_init(&node->mail);
	vb_list_append(&nodes, &node->entry);
	return 0;
}

int ibta_open(struct vb_device *device)
{
	struct ibta_node *node = ibta_node_of(device->driver);

	if (!node)
		return start_node(device);
	node->open_devices++;
	return 0;
}

static void report_drops(const struct ibta_node *node)
{
	for (int why = 0; why < IBTA_DROPS; why++)
		if (node->drops[why])
			vb_log_debug("%s: in all, %" PRIu64
				     " times a packet was dropped because %s",
				     node->device->ibv.name, node->drops[why], drop_reasons[why]);
}

void ibta_close(struct vb_device *device)
{
	struct ibta_node *node = ibta_node_of(device->driver);

	if (--node->open_devices)
		return;
	report_drops(node);
	ibta_mail_discard(node);
	ibta_channels_close(node);
	node->driver->leave();
	vb_list_remove(&node->entry);
	free(node);
}

void ibta_exit(struct vb_device *device)
{
	struct ibta_node *node = ibta_node_of(device->driver);

	vb_progress(VB_PASS_THOROUGH);
	for (uint32_t index = 0; index < IBTA_QPS; index++)
		if (node->qps[index])
			ibta_ack_last(node->qps[index]);
	if (device == node->device)
		report_drops(node);
}

void ibta_forget(void)
{
	vb_list_each(node, &nodes, struct ibta_node, entry) {
		if (node->driver->link.forget)
			node->driver->link.forget();
		vb_list_remove(&node->entry);
		vb_process_abandon(node);
	}
}

int ibta_create_qp(struct vb_qp *qp)
{
	struct ibta_node *node = ibta_node_of(qp->driver);

	if (node->qp_count == IBTA_QPS - 1)
		return vb_refuse(ENOMEM, "a process can have %u QPs on %s", IBTA_QPS - 1,
				 qp->device->ibv.name);
	do
		node->last_index = (node->last_index + 1) % IBTA_QPS;
	while (!node->last_index || node->qps[node->last_index]);
	node->qps[node->last_index] = ibta_qp_of(qp);
	node->qp_count++;
	ibta_qp_of(qp)->node = node;
	qp->ibv.qp_num = node->block << IBTA_INDEX_BITS | node->last_index;
	/* Its peer would take the receipt of the number's last owner for its own. */
	if (node->driver->write_receipt)
		node->driver->write_receipt(qp->ibv.qp_num, 0, 0);
	return 0;
}

void ibta_destroy_qp(struct vb_qp *qp)
{
	struct ibta_node *node = ibta_qp_of(qp)->node;

	node->qps[qp->ibv.qp_num % IBTA_QPS] = NULL;
	node->qp_count--;
}

uint32_t ibta_first_srq_number(const struct vb_device *device)
{
	return ibta_node_of(device->driver)->block << VB_XRC_SRQ_BITS;
}
