/*
 * Writes the drivers' packets as pcapng, into a file that other processes may be adding to.
 *
 * A kill or a full disk can end a write at any page, and a cut block would spoil all that follows.
 * A lock would let a stopped process hold up the others. So room is taken by appending small
 * filler blocks, which may be cut anywhere, and those are then turned into packets in memory.
 */
#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/hooks.h"
#include "core/tap.h"
#include "os/clock.h"
#include "os/guard.h"
#include "os/segment.h"
#include "os/shared_file.h"
#include "trace/output.h"
#include "trace/trace.h"
#include "util/number.h"
#include "wire/bytes.h"

#define BATCH_SIZE (128U << 10)
#define WINDOW_STEP ((off_t)1 << 20)
#define WINDOW_SIZE ((size_t)WINDOW_STEP + BATCH_SIZE)
#define SMALLEST_BLOCK 12U
#define MOST_PADDING (SMALLEST_BLOCK + VB_CAPTURE_GRAIN)
#define EDGE sizeof(uint64_t)
#define ERF_SIZE 16
#define ERF_INFINIBAND 21
#define ERF_LENGTH_VARIES 0x04

struct packet_block {
	uint32_t type, size, interface;
	uint32_t time_high, time_low;
	uint32_t kept, length;
};

static struct vb_output output = { .format = &vb_capture_format };

static struct {
	uint8_t *batch, *fillers;
	uint32_t used;
	uint8_t *window;
	off_t window_at;
} capture;

static void put_block(uint8_t *at, uint32_t type, uint32_t size)
{
	memcpy(at, (uint32_t[]){ type, size }, 2 * sizeof(uint32_t));
	memcpy(at + size - sizeof(size), &size, sizeof(size));
}

/* A block's size stands at both its ends, so they must change together: by two adjacent stores. */
static bool set_edges(uint8_t *run, uint32_t size, const void *first, const void *last)
{
	return vb_guarded_move_word(run + size - EDGE, last) && vb_guarded_move_word(run, first);
}

/* The first step changes nothing, but takes the page faults that would part the later stores. */
static bool replace_fillers(uint8_t *run, uint32_t size)
{
	const uint32_t one_filler[] = { VB_BLOCK_FILLER, size };

	return set_edges(run, size, capture.fillers, capture.fillers + EDGE) &&
	       set_edges(run, size, one_filler, one_filler) &&
	       vb_guarded_copy(run + EDGE, capture.batch + EDGE, size - 2 * EDGE) &&
	       set_edges(run, size, capture.batch, capture.batch + size - EDGE);
}

static int write_batch(uint32_t size)
{
	off_t at = vb_shared_append(output.fd, capture.fillers, size);

	if (at < 0)
		return (int)at;
	if (!capture.window || capture.window_at != at - at % WINDOW_STEP) {
		vb_segment_unmap(capture.window, WINDOW_SIZE);
		capture.window_at = at - at % WINDOW_STEP;
		capture.window = vb_shared_map(output.fd, capture.window_at, WINDOW_SIZE);
		if (!capture.window)
			return -errno;
	}
	return replace_fillers(capture.window + at % WINDOW_STEP, size) ? 0 : -EIO;
}

static void flush(void)
{
	uint32_t used = capture.used, size = used;

	capture.used = 0;
	if (used % VB_CAPTURE_GRAIN) {
		size = roundup(used + SMALLEST_BLOCK, VB_CAPTURE_GRAIN);
		memset(capture.batch + used, 0, size - used);
		put_block(capture.batch + used, VB_BLOCK_FILLER, size - used);
	}
	if (size && vb_output_enter(&output))
		vb_output_leave(&output, write_batch(size));
}

static uint8_t *add_block(enum vb_medium medium, size_t length, uint64_t now)
{
	uint32_t size = (uint32_t)(sizeof(struct packet_block) + roundup(length, 4) + sizeof(size));
	const struct packet_block header = { VB_BLOCK_PACKET,	    size,	   medium,
					     (uint32_t)(now >> 32), (uint32_t)now, (uint32_t)length,
					     (uint32_t)length };

	assert(length <= VB_TAP_LONGEST);
	if (capture.used + size + MOST_PADDING > BATCH_SIZE)
		flush();
	uint8_t *block = capture.batch + capture.used;

	capture.used += size;
	memcpy(block + size - EDGE, (uint32_t[]){ 0, size }, EDGE);
	memcpy(block, &header, sizeof(header));
	return block + sizeof(header);
}

static uint8_t *add(enum vb_medium medium, size_t length)
{
	uint64_t now = vb_wall_time(vb_now());

	if (medium == VB_MEDIUM_IP)
		return add_block(medium, length, now);
	uint8_t *erf = add_block(medium, ERF_SIZE + length, now);

	vb_put_le32(erf, (uint32_t)((now % VB_SECOND << 32) / VB_SECOND));
	vb_put_le32(erf + 4, (uint32_t)(now / VB_SECOND));
	erf[8] = ERF_INFINIBAND;
	erf[9] = ERF_LENGTH_VARIES;
	vb_put_be16(erf + 10, (uint16_t)(ERF_SIZE + length));
	vb_put_be16(erf + 12, 0);
	vb_put_be16(erf + 14, (uint16_t)length);
	return erf + ERF_SIZE;
}

/* FNV-1a */
static uint64_t flag_for(const uint8_t *name, size_t size)
{
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	while (size--)
		hash = (hash ^ *name++) * UINT64_C(0x100000001b3);
	return hash;
}

static void announce(const void *name, size_t size)
{
	if (!vb_output_enter(&output))
		return;
	vb_shared_raise_flag(output.fd, flag_for(name, size));
	vb_output_leave(&output, 0);
}

static bool is_announced(const void *name, size_t size)
{
	if (!vb_output_enter(&output))
		return true;
	bool announced = vb_shared_flag_is_up(output.fd, flag_for(name, size));

	vb_output_leave(&output, 0);
	return announced;
}

static void forget(void)
{
	output.is_open = false;
	capture.window = NULL;
}

int vb_capture_start(const struct vb_config *config)
{
	static const struct vb_tap tap = { add, flush, announce, is_announced };
	static struct vb_process_observer process_observer = { .forget = forget };
	/* It needs no hook, but being observed turns direct writes off. */
	static struct vb_observer observer;

	if (!config->capture[0] || vb_tap)
		return 0;
	capture.batch = calloc(2, BATCH_SIZE);
	if (!capture.batch)
		return -ENOMEM;
	capture.fillers = capture.batch + BATCH_SIZE;
	for (uint32_t at = 0; at < BATCH_SIZE; at += VB_CAPTURE_GRAIN)
		put_block(capture.fillers + at, VB_BLOCK_FILLER, VB_CAPTURE_GRAIN);
	output.path = config->capture;
	if (vb_output_enter(&output))
		vb_output_leave(&output, 0);
	vb_process_observe(&process_observer);
	vb_observe(&observer);
	vb_tap = &tap;
	return 0;
}
