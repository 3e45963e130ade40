/* The iWARP device: RDMAP, DDP and MPA on the kernel's TCP. */
#pragma once

#include "core/driver.h"

extern const struct vb_driver vb_iwarp_driver;

struct vb_qp *iw_find_qp(struct vb_device *device, uint32_t number);
