/* The driver for each kind of device. */
#include "core/driver.h"
#include "drivers/iwarp/device.h"
#include "drivers/link/link.h"
#include "drivers/shm/node.h"
#include "drivers/udp/udp.h"

const struct vb_driver *vb_driver_for(const struct vb_device_config *config)
{
	static const struct vb_driver *const built_in[] = {
		[VB_DEVICE_IB] = &vb_shm_driver,
		[VB_DEVICE_IWARP] = &vb_iwarp_driver,
		[VB_DEVICE_ROCE] = &vb_udp_driver.verbs,
	};

	return config->kind == VB_DEVICE_LINK ? vb_link_driver(config) : built_in[config->kind];
}
