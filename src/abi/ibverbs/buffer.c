/* Buffers that the device allocates. Any memory suits ours, so they come from the heap. */
#include "abi/ibverbs/undeclared.h"

#include <stdlib.h>
#include <unistd.h>

struct ibv_buf {
	struct ibv_pd *pd;
	void *start;
	size_t size;
};

void *ibv_alloc_buf(struct ibv_pd *pd, size_t size, struct ibv_buf **buf)
{
	struct ibv_buf *buffer = malloc(sizeof(*buffer));

	if (!buffer)
		return NULL;
	*buffer = (struct ibv_buf){ .pd = pd, .size = size };
	if (posix_memalign(&buffer->start, sysconf(_SC_PAGESIZE), size)) {
		free(buffer);
		errno = ENOMEM;
		return NULL;
	}
	*buf = buffer;
	return buffer->start;
}

void ibv_free_buf(struct ibv_buf *buf)
{
	free(buf->start);
	free(buf);
}

struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buf, void *addr, size_t length,
			      int access)
{
	/* An address below the buffer wraps to an offset past its end. */
	size_t offset = (uintptr_t)addr - (uintptr_t)buf->start;

	if (pd != buf->pd || offset > buf->size || length > buf->size - offset) {
		errno = EINVAL;
		return NULL;
	}
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

/* ENODATA means that no DMA-buf backs the buffer. */
int ibv_export_buf_dmabuf_fd(struct ibv_buf *buf)
{
	errno = ENODATA;
	return -1;
}
