/*
 * Holding a port against other processes costs a descriptor. Ephemeral ports need only differ from
 * each other, so they come in blocks, with one hold a block.
 */
#include <errno.h>
#include <stdlib.h>

#include "cm/id.h"

#define BLOCK_PORTS 32U
#define FEW_BLOCKS 128
#define FEW_HELD 64

struct vb_cm_block {
	RB_ENTRY(vb_cm_block) node;
	const struct vb_cm_driver *driver;
	uint32_t number; /* counts through all port spaces */
	unsigned int users;
	max_align_t hold[];
};

static int compare(const struct vb_cm_block *a, const struct vb_cm_block *b)
{
	if (a->driver != b->driver)
		return (uintptr_t)a->driver < (uintptr_t)b->driver ? -1 : 1;
	return (a->number > b->number) - (a->number < b->number);
}

static struct {
	RB_HEAD(block_tree, vb_cm_block) tree;
	unsigned int count, users, held;
} blocks;

RB_GENERATE_INTERNAL(block_tree, vb_cm_block, node, compare, __attribute__((unused)) static)

void vb_cm_blocks_forget(void)
{
	blocks = (typeof(blocks)){ 0 };
}

static int open_block(const struct vb_cm_block *key, struct vb_cm_block **opened)
{
	/* A few long connections in each of many blocks would use up the descriptors. */
	if (blocks.count >= FEW_BLOCKS && blocks.users < blocks.count * BLOCK_PORTS / 2)
		return -EADDRINUSE;
	struct vb_cm_block *block = calloc(1, sizeof(*block) + key->driver->block_hold_size);
	int error =
		block ? key->driver->hold_block(key->driver, key->number, block->hold) : -ENOMEM;

	if (error) {
		free(block);
		return error;
	}
	*block = *key;
	RB_INSERT(block_tree, &blocks.tree, block);
	blocks.count++;
	*opened = block;
	return 0;
}

int vb_cm_block_join(struct vb_cm_binding *binding)
{
	const struct vb_cm_id *id = binding->id;
	struct vb_cm_block key = {
		.driver = binding->driver,
		.number = (id->rdma.ps << 16 | vb_address_port(vb_cm_local(id))) / BLOCK_PORTS,
	};
	struct vb_cm_block *block = RB_FIND(block_tree, &blocks.tree, &key);
	int error = block ? 0 : open_block(&key, &block);

	if (error)
		return error;
	if (vb_cm_remote(id)->any.sa_family != AF_UNSPEC)
		binding->duty = VB_CM_LEAVE_PORT;
	else if (blocks.held == FEW_HELD)
		binding->duty = VB_CM_CHECK_PORT;
	blocks.held += binding->duty == VB_CM_HOLD_PORT;
	blocks.users++;
	block->users++;
	binding->block = block;
	return 0;
}

void vb_cm_block_leave(struct vb_cm_binding *binding)
{
	struct vb_cm_block *block = binding->block;

	if (!block)
		return;
	blocks.held -= binding->duty == VB_CM_HOLD_PORT;
	blocks.users--;
	if (--block->users)
		return;
	RB_REMOVE(block_tree, &blocks.tree, block);
	blocks.count--;
	block->driver->release_block(block->hold);
	free(block);
}
