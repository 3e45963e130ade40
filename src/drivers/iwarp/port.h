/* rdma_cm's ports, which are real TCP ports. */
#pragma once

#include "cm/driver.h"

extern const struct vb_cm_driver iw_cm_driver;

/* Starts to connect from the id's port to its peer's. Returns the socket, which is the caller's. */
int iw_port_dial(const struct vb_cm_id *id);
void iw_ports_forget(void);
