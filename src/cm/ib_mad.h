/* The connection manager's messages as management datagrams. */
#pragma once

#include "cm/ib_message.h"
#include "wire/mad.h"
#include "wire/roce.h"

/* A REQ repeats the addresses of the route by which it goes. */
void vb_ib_mad_encode(uint8_t mad[VB_MAD_SIZE], const struct vb_ib_message *message,
		      const struct vb_route *route);
/* Returns false unless it is one of the vb_ib_kinds. */
bool vb_ib_mad_decode(const uint8_t *mad, size_t size, struct vb_ib_message *message);
