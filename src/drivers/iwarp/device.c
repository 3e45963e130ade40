#include "drivers/iwarp/device.h"

#include <errno.h>
#include <net/if.h>

#include "core/log.h"
#include "drivers/isal.h"
#include "drivers/iwarp/conn.h"
#include "drivers/iwarp/port.h"

#define READ_DEPTH 128 /* as siw's, whose programs may ask for all of it */
#define LAST_QP_NUMBER 0xffffff
#define FIRST_QP_NUMBER 2
#define MAC_SIZE 6

static unsigned int open_devices;
static uint32_t last_qp_number = FIRST_QP_NUMBER - 1;

static int compare(const struct iw_qp *a, const struct iw_qp *b)
{
	return (int)a->core.ibv.qp_num - (int)b->core.ibv.qp_num;
}

static RB_HEAD(qp_tree, iw_qp) qps;
RB_GENERATE_INTERNAL(qp_tree, iw_qp, by_number, compare, __attribute__((unused)) static)

static void describe(struct vb_device *device)
{
	struct ibv_device_attr *attr = &device->attr;

	attr->device_cap_flags &= ~(unsigned int)IBV_DEVICE_RC_RNR_NAK_GEN;
	attr->max_sge_rd = 1;
	attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = READ_DEPTH;
	attr->max_ah = 0;
}

/* An iWARP GID is a MAC address, and addresses nothing. This one is made from the GUID. */
static int query_gid(const struct vb_device *device, uint32_t index, struct ibv_gid_entry *entry)
{
	const uint8_t *guid = (const uint8_t *)&device->attr.node_guid;

	memcpy(entry->gid.raw, guid, MAC_SIZE / 2);
	memcpy(entry->gid.raw + MAC_SIZE / 2, guid + 4, MAC_SIZE / 2);
	entry->gid_type = IBV_GID_TYPE_IB;
	return 0;
}

static int open_device(struct vb_device *device)
{
	const char *interface = device->config->interface;

	if (interface[0] && !if_nametoindex(interface)) {
		vb_log_error("%s: there is no network interface '%s'", device->ibv.name, interface);
		return -ENODEV;
	}
	int error = vb_isal_load(device->ibv.name);

	open_devices += !error;
	return error;
}

static void close_device(struct vb_device *device)
{
	if (!--open_devices)
		iw_conns_finish();
}

static void exit_process(struct vb_device *device)
{
	iw_conns_finish();
}

static void forget(void)
{
	open_devices = 0;
	RB_INIT(&qps);
	iw_conns_forget();
	iw_ports_forget();
}

struct vb_qp *iw_find_qp(struct vb_device *device, uint32_t number)
{
	struct iw_qp *qp = RB_ROOT(&qps);

	while (qp && qp->core.ibv.qp_num != number)
		qp = qp->core.ibv.qp_num < number ? RB_RIGHT(qp, by_number)
						  : RB_LEFT(qp, by_number);
	return qp && qp->core.device == device ? &qp->core : NULL;
}

static int create_qp(struct vb_qp *qp)
{
	do {
		last_qp_number =
			last_qp_number == LAST_QP_NUMBER ? FIRST_QP_NUMBER : last_qp_number + 1;
		qp->ibv.qp_num = last_qp_number;
	} while (RB_INSERT(qp_tree, &qps, iw_qp_of(qp)));
	return 0;
}

/* Its connection ended when it moved to RESET. */
static void destroy_qp(struct vb_qp *qp)
{
	RB_REMOVE(qp_tree, &qps, iw_qp_of(qp));
}

/* The kernel's TCP cannot be made to stall, so the connection ends as if it had timed out. */
static void cut_off(struct vb_qp *qp)
{
	if (iw_qp_of(qp)->conn)
		vb_qp_fail(qp, IBV_EVENT_QP_FATAL, "--fail has taken its link away");
}

const struct vb_driver vb_iwarp_driver = {
	.node_type = IBV_NODE_RNIC,
	.transport = IBV_TRANSPORT_IWARP,
	.qp_types = VB_BIT(IBV_QPT_RC),
	.opcodes = VB_BIT(IBV_WR_SEND) | VB_BIT(IBV_WR_SEND_WITH_INV) | VB_BIT(IBV_WR_RDMA_WRITE) |
		   VB_BIT(IBV_WR_RDMA_READ) | VB_BIT(IBV_WR_ATOMIC_CMP_AND_SWP) |
		   VB_BIT(IBV_WR_ATOMIC_FETCH_AND_ADD),
	.read_sink_access = IBV_ACCESS_REMOTE_WRITE,
	.qp_size = sizeof(struct iw_qp),
	.cm = &iw_cm_driver,
	.describe = describe,
	.query_gid = query_gid,
	.open = open_device,
	.close = close_device,
	.exit = exit_process,
	.forget = forget,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.moved = iw_qp_moved,
	.cut_off = cut_off,
	.transmit = iw_pace_posted,
};
