/*
 * Payloads are copied into the batch, so that each packet's CRC matches its bytes even while the
 * program changes its memory, and so that the link gets one piece instead of two for each packet.
 */
#include "drivers/ibta/node.h"

void ibta_batch_flush(struct ibta_node *node)
{
	struct ibta_batch *batch = &node->batch;

	if (!batch->count)
		return;
	node->driver->link.send(batch->path.channel->state, VB_LINK_EVERYONE, &batch->path.route,
				batch->frames, batch->count);
	batch->count = batch->used = 0;
}

bool ibta_batch_fits(const struct ibta_batch *batch, const struct vb_ib_packet *packet)
{
	return batch->count < IBTA_BATCH_PACKETS &&
	       batch->used + vb_ib_size(packet->opcode, packet->size) <= IBTA_BATCH_BYTES;
}

uint8_t *ibta_packet_begin(const struct ibta_path *path, const struct vb_ib_packet *packet)
{
	struct ibta_node *node = path->channel->node;
	struct ibta_batch *batch = &node->batch;

	if (!batch->count || !ibta_batch_fits(batch, packet) ||
	    memcmp(&batch->path.route, &path->route, sizeof(path->route)) != 0) {
		ibta_batch_flush(node);
		batch->path = *path;
	}
	uint8_t *bytes = batch->bytes + batch->used;

	batch->frames[batch->count] =
		(struct vb_frame){ bytes, (uint32_t)vb_ib_size(packet->opcode, packet->size) };
	return vb_ib_build(bytes, packet);
}

uint8_t *ibta_packet_add(struct ibta_batch *batch)
{
	const struct vb_frame *frame = &batch->frames[batch->count++];

	batch->used += frame->size;
	return frame->bytes;
}
