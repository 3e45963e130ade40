/*
 * Whether the program changes a buffer that the device owns. A digest is taken at the post, and
 * again when the device is done with the bytes or is about to overwrite any of them.
 */
#include <inttypes.h>
#include <string.h>

#include "check/check.h"
#include "os/process.h"

/*
 * A queue pair's first posts start late, so that a change just after one is never outrun. Such a
 * post waits for its thread's next call, or this long.
 */
#define DELAYED_STARTS 16
#define DELAY VB_MILLISECOND
/*
 * Nobody hurries to notice that unsignaled work is done, and a program may hear so from its peer
 * first. Only what is outstanding for longer than that can take is surely still the device's.
 */
#define UNNOTICED (20 * VB_MILLISECOND)
#define BLOCK 8192

typedef uint64_t lanes __attribute__((vector_size(16)));
#define LANES_PER_ROUND 4

static struct vb_ranges watched;
static struct vb_list delayed = VB_LIST_INIT(delayed);
static struct vb_timer delay_timer;
static bool reads_contents, delays_starts;

void vb_contents_prepare(const struct vb_config *config)
{
	/* Valgrind would object to our reading bytes that the program has never set. */
	reads_contents = !vb_under_valgrind();
	/* Those two hold requests back in their own way. */
	delays_starts = !config->chaos && !config->fail[0];
}

/*
 * Fletcher's sums, so that order counts. High bits are also added low down, since changes to them
 * would overflow and cancel. `size` is a multiple of a round's.
 */
static uint64_t digest_block(uint64_t digest, const lanes *block, size_t size)
{
	lanes sums[LANES_PER_ROUND] = { 0 }, weighted[LANES_PER_ROUND] = { 0 };

	for (size_t at = 0; at < size / sizeof(lanes); at += LANES_PER_ROUND) {
#pragma GCC unroll 4
		for (int i = 0; i < LANES_PER_ROUND; i++) {
			sums[i] += block[at + i] + (block[at + i] >> 32);
			weighted[i] += sums[i];
		}
	}
	for (int i = 0; i < LANES_PER_ROUND; i++)
		for (int half = 0; half < 2; half++)
			digest = vb_hash_mix(vb_hash_mix(digest, sums[i][half]), weighted[i][half]);
	return digest;
}

/* Returns false if the memory is gone. */
static bool take_digest(const struct vb_range *memory, uint64_t *digest)
{
	static lanes block[BLOCK / sizeof(lanes)];

	*digest = 0;
	if (memory->end - memory->start <= sizeof(*digest))
		return vb_guarded_copy(digest, (const void *)memory->start,
				       memory->end - memory->start);
	for (uintptr_t at = memory->start; at < memory->end; at += BLOCK) {
		size_t size = MIN(memory->end - at, BLOCK);
		size_t padded = roundup(size, LANES_PER_ROUND * sizeof(lanes));

		if (!vb_guarded_copy(block, (const void *)at, size))
			return false;
		memset((char *)block + size, 0, padded - size);
		*digest = digest_block(*digest, block, padded);
	}
	return true;
}

void vb_contents_watch(struct vb_buffer *buffer)
{
	buffer->watched = reads_contents && take_digest(&buffer->memory, &buffer->digest);
	if (buffer->watched)
		vb_ranges_add(&watched, &buffer->memory);
}

void vb_contents_ignore(struct vb_buffer *buffer)
{
	if (buffer->watched)
		vb_ranges_remove(&watched, &buffer->memory);
	buffer->watched = false;
}

static void verify(struct vb_buffer *buffer)
{
	struct vb_request *request = buffer->request;
	uint64_t digest;

	if (!buffer->watched || request->reported || !take_digest(&buffer->memory, &digest) ||
	    digest == buffer->digest)
		return;
	struct vb_finding finding = { .rule = VB_RULE_BUFFER_MODIFIED };

	vb_finding_request(&finding, request);
	vb_finding_history(&finding, request->queue);
	vb_finding_report(&finding,
			  "the program changed the %zu bytes at %#" PRIxPTR " while %s %#" PRIx64
			  " on %s %s",
			  (size_t)(buffer->memory.end - buffer->memory.start), buffer->memory.start,
			  request->operation, request->wr_id, request->queue->name,
			  request->is_sink ? "had yet to overwrite them" : "could still read them");
	request->reported = true;
}

static bool surely_owned(const struct vb_request *request)
{
	return request->signaled || request->is_sink || vb_now() - request->time > UNNOTICED;
}

static void verify_all(struct vb_request *request)
{
	for (unsigned int i = 0; i < request->buffer_count; i++)
		verify(&request->buffers[i]);
}

void vb_contents_verify(struct vb_request *request)
{
	if (surely_owned(request))
		verify_all(request);
}

void vb_contents_device_writes(uintptr_t start, uintptr_t end)
{
	vb_ranges_each(memory, &watched, start, end) {
		struct vb_buffer *buffer = vb_container_of(memory, struct vb_buffer, memory);

		if (surely_owned(buffer->request))
			verify(buffer);
		vb_contents_ignore(buffer);
	}
}

static void start(struct vb_record *record)
{
	struct vb_qp *qp = record->handle;
	uint32_t index = qp->sq.done;

	vb_list_remove(&record->queues.delayed);
	vb_list_each(request, &record->queues.sends, struct vb_request, node) {
		struct vb_send *send = vb_send_at(qp, index++);

		if (send->status == VB_SEND_HELD) {
			verify_all(request);
			send->status = IBV_WC_SUCCESS;
		}
	}
	vb_send_start(qp);
}

void vb_contents_start_delayed(bool all)
{
	/* Starting may drop the lock, so the list is read afresh each time. */
	for (struct vb_list *node = delayed.next; node != &delayed;) {
		struct vb_record *record = vb_container_of(node, struct vb_record, queues.delayed);

		node = node->next;
		if (all || record->queues.delayed_by == &vb_locker) {
			start(record);
			node = delayed.next;
		}
	}
}

static void delay_ends(struct vb_timer *timer)
{
	vb_contents_start_delayed(true);
}

void vb_contents_delay_start(struct vb_record *record, struct vb_send *send)
{
	const struct vb_qp *qp = record->handle;

	if (record->queues.starts_delayed == DELAYED_STARTS || !delays_starts ||
	    qp->state != IBV_QPS_RTS || !send->length || (send->flags & IBV_SEND_INLINE) ||
	    vb_list_empty(&record->queues.sends))
		return;
	send->status = VB_SEND_HELD;
	record->queues.starts_delayed++;
	record->queues.delayed_by = &vb_locker;
	if (!vb_listed(&record->queues.delayed))
		vb_list_append(&delayed, &record->queues.delayed);
	if (!vb_timer_running(&delay_timer) || delayed.next == delayed.prev)
		vb_timer_start(&delay_timer, DELAY, delay_ends);
}

void vb_contents_forget(void)
{
	watched = (struct vb_ranges){ 0 };
	delay_timer = (struct vb_timer){ 0 };
	vb_list_init(&delayed);
}
