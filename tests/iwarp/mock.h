/* A peer on loopback that the test plays itself, byte by byte. Released when the test ends. */
#pragma once

#include "harness/cm.h"
#include "wire/mpa.h"
#include "wire/rdmap.h"

struct mock {
	int socket;
	bool crc;
	struct end *end; /* Verbena's, once it has a queue pair */
	struct vb_mpa_start heard;
	uint32_t messages[VB_QUEUES];
	uint8_t input[VB_FPDU_MAX];
	/* FPDUs gather here until they are flushed. The newest starts at `newest`. */
	uint8_t output[MIB];
	size_t size, newest;
};

#define ANY_RTR (VB_MPA_RTR_SEND | VB_MPA_RTR_WRITE | VB_MPA_RTR_READ)

/* A start frame as Verbena's own, with any members overridden. */
#define START(...)                                                                                 \
	(&(struct vb_mpa_start){ .revision = 2,                                                    \
				 .enhanced = true,                                                 \
				 .peer_to_peer = true,                                             \
				 .rtr = ANY_RTR,                                                   \
				 .ird = 4,                                                         \
				 .ord = 4,                                                         \
				 __VA_ARGS__ })

/* As a client. */
struct mock *mock_dial(struct rdma_cm_id *listener);
/* Has Verbena accept the request that the listener is about to get, and reads the reply. */
void mock_be_accepted(struct mock *mock, struct rdma_cm_id *listener, const struct setup *setup);
/* All of that, up to ESTABLISHED. */
struct mock *mock_connect(bool crc, const struct setup *setup);
/* As a server: has Verbena connect, and reads its request. */
struct mock *mock_be_called(struct rdma_conn_param *param);

void mock_write(struct mock *mock, const void *bytes, size_t size);
void mock_send_start(struct mock *mock, const struct vb_mpa_start *start);
void mock_read_start(struct mock *mock, enum vb_mpa_kind kind);

/* Adds an FPDU, numbered in turn unless it has an MSN, and returns its ULPDU. */
uint8_t *mock_add(struct mock *mock, struct vb_segment segment);
#define SEGMENT(...) ((struct vb_segment){ .last = true, .opcode = __VA_ARGS__ })
uint8_t *mock_add_read(struct mock *mock, struct vb_read_request request);
uint8_t *mock_add_atomic(struct mock *mock, struct vb_atomic_request request);
/* After a change to the newest ULPDU. */
void mock_reseal(struct mock *mock, uint32_t ulpdu_size);
void mock_flush(struct mock *mock);

/* The payload lasts until the next call. */
struct vb_segment mock_read(struct mock *mock);
/* Skips other messages. The stream must end after it. */
struct vb_terminate mock_read_terminate(struct mock *mock);
void mock_expect_end(struct mock *mock);
#define mock_expect_silence(mock) assert_false(readable((mock)->socket, WATCH_MS))
