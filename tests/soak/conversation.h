/*
 * One connection from set-up to teardown, as a careful program would have it. It may end in an
 * error, which is recorded. Wrong data, a lost completion and a hang fail the test.
 *
 * Both sides' buffers are in memory that they and the test share, so a completion can be checked
 * against what the target really holds, even a dead one.
 */
#pragma once

#include <stdatomic.h>

#include "soak.h"

#define MOST_ROUNDS 4
#define LONGEST_MESSAGE (3 * MIB / 2)

enum step {
	OPENING,
	CREATING,
	CONNECTING,
	TRANSFERRING,
	DISCONNECTING,
	DESTROYING,
	FINISHED,
};

enum role {
	CLIENT,
	SERVER,
};

struct side {
	/* If set, the side calls this as it begins that step. */
	void (*trap)(unsigned int argument);
	enum step trap_step;
	unsigned int trap_argument;
	atomic_bool abandon; /* tells it to stop waiting and tear down */

	_Atomic enum step step;
	atomic_bool gone; /* it has finished, or the test has seen it die */
	atomic_bool addressable, ready;
	in_port_t port;
	struct card card;

	char failure[160]; /* the first; empty for success */
	int error;	   /* its errno, if a call failed */
};

struct conversation {
	unsigned int number; /* with the seed, it decides all that the two do */
	bool by_hand;	     /* connected without rdma_cm */
	struct side sides[2];
	_Alignas(64) uint8_t buffers[2][(2 + 3 * MOST_ROUNDS) * LONGEST_MESSAGE];
};

void converse(struct conversation *conversation, enum role role);
