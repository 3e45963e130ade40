#include "core/device.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/device_memory.h"
#include "core/hooks.h"
#include "core/lock.h"
#include "core/log.h"
#include "core/process.h"
#include "os/clock.h"

#define GUID_BASE UINT64_C(0x0276626e61000000) /* locally administered: 02, then "vbna" */

static struct vb_config config;
static struct vb_device *_Atomic all_devices;

static const struct ibv_device_attr default_attr = {
	.fw_ver = "1.0.0",
	.max_mr_size = UINT64_MAX,
	.page_size_cap = ~UINT64_C(0xfff),
	.max_qp = 1 << 16,
	.max_qp_wr = 1 << 15,
	.device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID |
			    IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SRQ_RESIZE |
			    IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
	.max_sge = VB_MAX_SGE,
	.max_sge_rd = VB_MAX_SGE,
	.max_cq = 1 << 16,
	.max_cqe = (1 << 22) - 1,
	.max_mr = 1 << 20,
	.max_mw = 1 << 20,
	.max_pd = 1 << 16,
	.max_qp_rd_atom = 16,
	.max_qp_init_rd_atom = 16,
	.max_res_rd_atom = 1 << 20,
	.atomic_cap = IBV_ATOMIC_GLOB,
	.max_ah = 1 << 20,
	.max_srq = 1 << 16,
	.max_srq_wr = 1 << 15,
	.max_srq_sge = VB_MAX_SGE,
	.max_pkeys = 1,
	.local_ca_ack_delay = 12,
	.phys_port_cnt = 1,
};

static const struct ibv_port_attr default_port = {
	.state = IBV_PORT_ACTIVE,
	.max_mtu = IBV_MTU_4096,
	.active_mtu = IBV_MTU_4096,
	.gid_tbl_len = 1,
	.port_cap_flags = IBV_PORT_CM_SUP,
	.max_msg_sz = 1U << 31,
	.pkey_tbl_len = 1,
	.max_vl_num = 1,
	.active_width = 2,  /* 4X */
	.active_speed = 32, /* 25 Gb/s a lane */
	.phys_state = 5,    /* link up */
	.link_layer = IBV_LINK_LAYER_ETHERNET,
};

uint64_t vb_device_guid(enum vb_device_kind kind, unsigned int index)
{
	return GUID_BASE | kind << 16 | (uint8_t)(index + 1) << 8;
}

/* What follows from the driver's table. */
static void describe_features(struct vb_device *device)
{
	const struct vb_driver *driver = device->driver;
	struct ibv_device_attr *attr = &device->attr;

	if (driver->opcodes & VB_BIT(IBV_WR_SEND_WITH_INV))
		attr->device_cap_flags |= IBV_DEVICE_MEM_MGT_EXTENSIONS;
	if (driver->qp_types & VB_BIT(IBV_QPT_XRC_RECV))
		attr->device_cap_flags |= IBV_DEVICE_XRC;
	if (driver->join_group) {
		attr->max_mcast_grp = 1 << 10;
		attr->max_mcast_qp_attach = 1 << 8;
		attr->max_total_mcast_qp_attach = attr->max_mcast_grp * attr->max_mcast_qp_attach;
	}
}

static void describe(struct vb_device *device, unsigned int position)
{
	const struct vb_device_config *own = &config.devices[position];
	struct ibv_device *ibv = &device->ibv;

	device->config = own;
	for (unsigned int i = 0; i < position; i++)
		device->index += config.devices[i].kind == own->kind;
	vb_list_init(&device->contexts);
	vb_list_init(&device->groups);

	ibv->node_type = device->driver->node_type;
	ibv->transport_type = device->driver->transport;
	(void)snprintf(ibv->name, sizeof(ibv->name), "%s", own->name);
	(void)snprintf(ibv->dev_name, sizeof(ibv->dev_name), "verbena%u", position);
	(void)snprintf(ibv->dev_path, sizeof(ibv->dev_path),
		       "/sys/class/infiniband_verbs/verbena%u", position);
	(void)snprintf(ibv->ibdev_path, sizeof(ibv->ibdev_path), "/sys/class/infiniband/%s",
		       own->name);

	device->attr = default_attr;
	device->attr.vendor_id = config.vendor_id;
	device->attr.vendor_part_id = config.part_id;
	device->attr.node_guid = htobe64(vb_device_guid(own->kind, device->index));
	device->attr.sys_image_guid = device->attr.node_guid;
	device->port = default_port;
	describe_features(device);
	device->driver->describe(device);
}

static int discover(void)
{
	char why[400];

	if (!vb_config_load(&config, why, sizeof(why))) {
		vb_log_error("%s", why);
		return -EINVAL;
	}
	vb_log_set_verbosity(config.verbosity);

	const unsigned int count = config.device_count;
	struct vb_device *devices = calloc(count, sizeof(*devices));
	int error = devices ? vb_process_watch() : -ENOMEM;

	for (unsigned int i = 0; i < count && !error; i++) {
		devices[i].driver = vb_driver_for(&config.devices[i]);
		error = devices[i].driver ? 0 : -EINVAL;
	}
	if (!error)
		error = vb_observers_start(&config);
	if (error) {
		free(devices);
		return error;
	}
	for (unsigned int i = 0; i < count; i++)
		describe(&devices[i], i);
	all_devices = devices;
	return 0;
}

int vb_devices(struct vb_device **devices)
{
	vb_assert_locked();
	int error = all_devices ? 0 : discover();

	*devices = all_devices;
	return error ? error : (int)config.device_count;
}

bool vb_devices_are_known(void)
{
	return all_devices;
}

const struct vb_config *vb_process_config(void)
{
	return &config;
}

/* Nothing is ever pinned, so whatever works at all works on demand. */
static uint32_t on_demand_operations(const struct vb_driver *driver, enum ibv_qp_type type)
{
	static const uint32_t operations[] = {
		[IBV_WR_SEND] =
			IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV,
		[IBV_WR_RDMA_WRITE] = IBV_ODP_SUPPORT_WRITE,
		[IBV_WR_RDMA_READ] = IBV_ODP_SUPPORT_READ,
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_ODP_SUPPORT_ATOMIC,
		[VB_WR_FLUSH] = VB_ODP_FLUSH,
		[IBV_WR_ATOMIC_WRITE] = VB_ODP_ATOMIC_WRITE,
	};
	uint32_t supported = 0;

	for (unsigned int opcode = 0; opcode < vb_count_of(operations); opcode++)
		if (vb_driver_opcodes(driver, type) & VB_BIT(opcode))
			supported |= operations[opcode];
	return supported;
}

struct ibv_device_attr_ex vb_device_attr_ex(const struct vb_device *device)
{
	const struct vb_driver *driver = device->driver;
	const uint16_t word =
		device->attr.atomic_cap ? IBV_PCI_ATOMIC_OPERATION_8_BYTE_SIZE_SUP : 0;

	return (struct ibv_device_attr_ex){
		.orig_attr = device->attr,
		.odp_caps = { IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
			      { on_demand_operations(driver, IBV_QPT_RC),
				on_demand_operations(driver, IBV_QPT_UC),
				on_demand_operations(driver, IBV_QPT_UD) } },
		.xrc_odp_caps = on_demand_operations(driver, IBV_QPT_XRC_SEND),
		.completion_timestamp_mask = UINT64_MAX,
		.hca_core_clock = VB_SECOND / 1000, /* in kHz; a tick is a nanosecond */
		.device_cap_flags_ex =
			device->attr.device_cap_flags |
			(driver->opcodes & VB_BIT(VB_WR_FLUSH) ? VB_DEVICE_FLUSH : 0) |
			(driver->opcodes & VB_BIT(IBV_WR_ATOMIC_WRITE) ? VB_DEVICE_ATOMIC_WRITE
								       : 0),
		.max_dm_size = VB_DEVICE_MEMORY_SIZE,
		.pci_atomic_caps = { .fetch_add = word, .compare_swap = word },
		.phys_port_cnt_ex = device->attr.phys_port_cnt,
	};
}

unsigned int vb_driver_opcodes(const struct vb_driver *driver, enum ibv_qp_type type)
{
	const unsigned int datagram = VB_BIT(IBV_WR_SEND) | VB_BIT(IBV_WR_SEND_WITH_IMM);
	const unsigned int unreliable = datagram | VB_BIT(IBV_WR_SEND_WITH_INV) |
					VB_BIT(IBV_WR_RDMA_WRITE) |
					VB_BIT(IBV_WR_RDMA_WRITE_WITH_IMM);

	if (!(driver->qp_types & VB_BIT(type)))
		return 0;
	if (type == IBV_QPT_UD)
		return driver->opcodes & datagram;
	if (type == IBV_QPT_UC)
		return (driver->opcodes & unreliable & ~driver->reliable_only) | VB_LOCAL_OPCODES;
	return driver->opcodes | VB_LOCAL_OPCODES;
}

int vb_query_gid(const struct vb_device *device, uint32_t port, uint32_t index,
		 struct ibv_gid_entry *entry)
{
	if (port != VB_PORT || index >= (uint32_t)device->port.gid_tbl_len)
		return vb_refuse(EINVAL, "%s has no GID %u on port %u", device->ibv.name, index,
				 port);
	*entry = (struct ibv_gid_entry){ .gid_index = index, .port_num = port };
	return device->driver->query_gid(device, index, entry);
}
