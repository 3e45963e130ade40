/* A peer that is only a socket, on a loopback address that is in no GID table. */
#pragma once

#include "harness/harness.h"
#include "wire/ib.h"
#include "wire/roce.h"

#define MOCK_QPN 0x77
#define MOCK_PSN 0xfffffe /* both sides' first; it wraps at once */
#define MTU 1024	  /* as the harness sets it */

struct mock {
	int socket;
	struct vb_route route; /* from the mock */
	struct end *end;
	uint8_t bytes[8 * KIB];
	size_t size;
};

/* Holds port 4791 of an IPv4 address. */
struct mock *mock_open(const char *host);
/* With an end in RTS that is connected to it. */
struct mock *mock_connect(const struct setup *setup);

/* `psn` counts from MOCK_PSN. A QP number or P_Key of zero means the right one. */
#define PACKET(...) ((struct vb_ib_packet){ __VA_ARGS__ })
/* Leaves it in `bytes`, with a payload filled from its PSN. */
void mock_build(struct mock *mock, struct vb_ib_packet packet);
void mock_seal(struct mock *mock);
void mock_emit(const struct mock *mock);
void mock_send(struct mock *mock, struct vb_ib_packet packet);
void mock_ack(struct mock *mock, uint32_t psn, uint8_t syndrome);
/* A Write of the whole payload to the start of the end's buffer. */
struct vb_ib_packet write_of(const struct mock *mock, uint32_t psn, uint32_t size);

/* Waits for the next packet, checks its ICRC, and counts its PSN from MOCK_PSN. */
struct vb_ib_packet mock_next(struct mock *mock);
struct vb_ib_packet mock_expect(struct mock *mock, uint8_t opcode, uint32_t psn);
void mock_expect_ack(struct mock *mock, uint32_t psn, uint8_t syndrome);
#define mock_expect_nothing(mock) assert_false(readable((mock)->socket, WATCH_MS))
