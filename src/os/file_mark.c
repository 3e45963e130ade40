/* A mark is a read lock on one byte, far beyond the end of any file. */
#include "os/file_mark.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#include "os/fd.h"

#define FIRST_MARK ((off_t)1 << 62)

int vb_file_mark(int fd, uint32_t mark, bool *shared)
{
	struct flock ours = { .l_type = F_RDLCK, .l_start = FIRST_MARK + mark, .l_len = 1 };
	struct flock theirs = ours;
	char path[32];

	/* A duplicate would share its locks with the caller's descriptor, and with its children's.
	 */
	(void)snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	int own = vb_fd_own(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));

	if (own < 0)
		return own;
	theirs.l_type = F_WRLCK;
	if (fcntl(own, F_OFD_SETLK, &ours) || fcntl(own, F_OFD_GETLK, &theirs)) {
		int error = -errno;

		vb_fd_close(own);
		return error;
	}
	*shared = theirs.l_type != F_UNLCK;
	return own;
}
