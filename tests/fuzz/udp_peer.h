/* A RoCE peer at 127.0.0.9, which sends to the host at 127.0.0.1. */
#pragma once

#include "host.h"
#include "wire/ib.h"
#include "wire/roce.h"

#define UDP_PEER_ADDRESS "127.0.0.9"

extern struct vb_route udp_peer_route;

/* Starts the host too. */
void udp_peer_start(void);
/* Builds a packet, perhaps damages it, and keeps it for the next flush. */
void udp_peer_add(struct input *in, struct vb_ib_packet packet);
/* Sends through the socket with right ICRCs, or hands all to the transport as one batch. */
void udp_peer_flush(struct input *in);
/* Takes one of the host's packets, which must be well formed. It lasts until the next call. */
bool udp_peer_hear(struct vb_ib_packet *packet);
