/* The driver for each kind of device. */
#include "core/driver.h"
#include "drivers/iwarp/device.h"
#include "drivers/shm/node.h"
#include "drivers/udp/udp.h"

const struct vb_driver *const vb_drivers[] = {
	[VB_DEVICE_IB] = &vb_shm_driver,
	[VB_DEVICE_IWARP] = &vb_iwarp_driver,
	[VB_DEVICE_ROCE] = &vb_udp_driver.verbs,
};
