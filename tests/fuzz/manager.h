/* The host's use of rdma_cm, and the messages of a peer that knows what it has been told. */
#pragma once

#include "cm/ib_message.h"
#include "host.h"

/* For each input. The host listens on 127.0.0.1, and calls `peer`. */
void manager_open(const char *peer);
void manager_close(void);
/* Connects, disconnects or destroys an id. */
void manager_act(struct input *in);
/* Accepts, rejects or ignores what has happened. */
void manager_answer(struct input *in);

/* A new request, or any other message about a connection that the peer has heard of. */
struct vb_ib_message manager_message(struct input *in);
void manager_overhear(const struct vb_ib_message *message);

/* Takes, reads and acknowledges an event, if there is one. Its pointers are then stale. */
bool manager_event(struct rdma_event_channel *channel, struct rdma_cm_event *event);
struct sockaddr *manager_address(const char *address, uint16_t port);
