/* Users and flags are locks on single bytes, which change nothing in the file. */
#include "os/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define SIGNATURE_SIZE 64

enum byte {
	JOINING,
	USERS,
	FIRST,
	TURN,
	NUMBERS,
};

#define FLAGS (NUMBERS + (off_t)UINT32_MAX + 1)

static int lock(int fd, int command, short type, off_t byte)
{
	struct flock range = { .l_type = type, .l_start = byte, .l_len = 1 };

	while (fcntl(fd, command, &range))
		if (errno != EINTR)
			return -errno;
	return 0;
}

int vb_shared_open(const char *path)
{
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY, S_IRUSR | S_IWUSR);

	if (fd < 0)
		return -errno;
	if (lseek(fd, 0, SEEK_CUR) >= 0)
		return fd;
	close(fd);
	return -ESPIPE;
}

off_t vb_shared_size(int fd)
{
	off_t size = lseek(fd, 0, SEEK_END);

	return size < 0 ? -errno : size;
}

static int outcome(ssize_t written, size_t size)
{
	if (written < 0)
		return -errno;
	return (size_t)written == size ? 0 : -ENOSPC;
}

static int append(int fd, const void *data, size_t size)
{
	return outcome(
		pwritev2(fd, &(struct iovec){ (void *)(uintptr_t)data, size }, 1, -1, RWF_APPEND),
		size);
}

/* Passing RLIMIT_FSIZE raises a signal that would end the program. */
static int append_under_limit(int fd, const void *data, size_t size, rlim_t limit)
{
	sigset_t too_big, before;

	sigemptyset(&too_big);
	sigaddset(&too_big, SIGXFSZ);
	pthread_sigmask(SIG_BLOCK, &too_big, &before);
	int error = append(fd, data, size);

	if (error == -EFBIG)
		sigtimedwait(&too_big, NULL, &(struct timespec){ 0 });
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error && (rlim_t)vb_shared_size(fd) >= limit ? -EFBIG : error;
}

off_t vb_shared_append(int fd, const void *data, size_t size)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	getrlimit(RLIMIT_FSIZE, &limit);
	int error = limit.rlim_cur == RLIM_INFINITY
			    ? append(fd, data, size)
			    : append_under_limit(fd, data, size, limit.rlim_cur);

	if (error)
		return error;
	off_t end = lseek(fd, 0, SEEK_CUR);

	return end < (off_t)size ? -ESPIPE : end - (off_t)size;
}

int vb_shared_overwrite(int fd, const void *data, size_t size, off_t offset)
{
	return outcome(pwrite(fd, data, size, offset), size);
}

static int prepare(int fd, const void *header, size_t size, bool afresh)
{
	char start[SIGNATURE_SIZE];

	if (afresh && !lock(fd, F_OFD_SETLK, F_WRLCK, USERS) && vb_shared_size(fd) > 0 &&
	    ftruncate(fd, 0))
		return -errno;
	int error = lock(fd, F_OFD_SETLK, F_RDLCK, USERS);

	if (error)
		return error;
	if (!vb_shared_size(fd)) {
		/* A device such as /dev/full takes only a plain write. */
		struct stat status;

		if (!fstat(fd, &status) && !S_ISREG(status.st_mode))
			return vb_shared_overwrite(fd, header, size, 0) ?: -ENODEV;
		return (int)vb_shared_append(fd, header, size);
	}
	return pread(fd, start, sizeof(start), 0) == sizeof(start) &&
			       !memcmp(start, header, sizeof(start))
		       ? 0
		       : -EPROTO;
}

int vb_shared_join(int fd, const void *header, size_t size, bool afresh)
{
	int error = lock(fd, F_OFD_SETLKW, F_WRLCK, JOINING) ?: prepare(fd, header, size, afresh);

	lock(fd, F_OFD_SETLK, F_UNLCK, JOINING);
	return error;
}

void *vb_shared_map(int fd, off_t offset, size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);

	if (memory == MAP_FAILED)
		return NULL;
	madvise(memory, size, MADV_DONTFORK);
	return memory;
}

static off_t byte_of(uint64_t flag)
{
	return FLAGS + (off_t)(flag % (UINT64_C(1) << 62));
}

void vb_shared_raise_flag(int fd, uint64_t flag)
{
	lock(fd, F_OFD_SETLK, F_RDLCK, byte_of(flag));
}

bool vb_shared_flag_is_up(int fd, uint64_t flag)
{
	struct flock range = { .l_type = F_WRLCK, .l_start = byte_of(flag), .l_len = 1 };

	/* Asked as the process rather than as the descriptor, so that our own flags count too. */
	return !fcntl(fd, F_GETLK, &range) && range.l_type != F_UNLCK;
}

bool vb_shared_take_number(int fd, uint32_t number)
{
	return lock(fd, F_OFD_SETLK, F_WRLCK, NUMBERS + (off_t)number) != -EAGAIN;
}

bool vb_shared_take_turn(int fd)
{
	return lock(fd, F_OFD_SETLK, F_WRLCK, TURN) != -EAGAIN;
}

void vb_shared_end_turn(int fd)
{
	lock(fd, F_OFD_SETLK, F_UNLCK, TURN);
}

bool vb_shared_be_first(int fd)
{
	return lock(fd, F_OFD_SETLK, F_WRLCK, FIRST) != -EAGAIN;
}
