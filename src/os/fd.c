#include "os/fd.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool *owned;
static size_t owned_size;

int vb_fd_borrow(int fd)
{
	if ((size_t)fd >= owned_size) {
		size_t size = 2 * (size_t)fd + 64;
		bool *grown = realloc(owned, size);

		if (!grown)
			return -ENOMEM;
		memset(grown + owned_size, 0, size - owned_size);
		owned = grown;
		owned_size = size;
	}
	owned[fd] = true;
	return 0;
}

void vb_fd_disown(int fd)
{
	if ((size_t)fd < owned_size)
		owned[fd] = false;
}

int vb_fd_own(int fd)
{
	if (fd < 0)
		return -errno;
	if (!vb_fd_borrow(fd))
		return fd;
	close(fd);
	return -ENOMEM;
}

void vb_fd_close(int fd)
{
	if (fd < 0)
		return;
	vb_fd_disown(fd);
	close(fd);
}

void vb_fd_close_all(void)
{
	for (size_t fd = 0; fd < owned_size; fd++)
		if (owned[fd])
			vb_fd_close((int)fd);
}

void vb_fd_write(int fd, const void *data, size_t size)
{
	int saved = errno;

	syscall(SYS_write, fd, data, size);
	errno = saved;
}
