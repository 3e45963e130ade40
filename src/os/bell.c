#include "os/bell.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "os/fd.h"

int vb_bell_open(void)
{
	return vb_fd_own(eventfd(0, EFD_CLOEXEC));
}

void vb_bell_ring(int bell)
{
	const eventfd_t once = 1;

	vb_fd_write(bell, &once, sizeof(once));
}

void vb_bell_clear(int bell)
{
	eventfd_t rings;
	struct iovec into = { &rings, sizeof(rings) };

	/* O_NONBLOCK belongs to the program, so ask for it on this call alone. */
	syscall(SYS_preadv2, bell, &into, 1, -1L, -1L, RWF_NOWAIT);
}

int vb_bell_wait(int bell)
{
	eventfd_t rings;

	return read(bell, &rings, sizeof(rings)) < 0 ? -errno : 0;
}
