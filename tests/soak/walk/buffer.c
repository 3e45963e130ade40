#include "walk.h"

static uint8_t *head_of(struct buffer buffer)
{
	return buffer.slot + SLOT - LONGEST_HEAD;
}

int buffer_describe(struct buffer buffer, uint32_t key, struct ibv_sge sges[2])
{
	int count = 0;

	if (buffer.head)
		sges[count++] = (struct ibv_sge){ (uintptr_t)head_of(buffer), buffer.head, key };
	sges[count++] =
		(struct ibv_sge){ (uintptr_t)buffer.slot, buffer.length - buffer.head, key };
	return count;
}

void buffer_fill(struct buffer buffer, const uint8_t *bytes)
{
	memcpy(head_of(buffer), bytes, buffer.head);
	memcpy(buffer.slot, bytes + buffer.head, buffer.length - buffer.head);
}

bool buffer_holds(struct buffer buffer, uint32_t skip, const uint8_t *bytes, uint32_t length)
{
	uint32_t in_head = MIN(buffer.head - skip, length);

	return !memcmp(head_of(buffer) + skip, bytes, in_head) &&
	       !memcmp(buffer.slot, bytes + in_head, length - in_head);
}
