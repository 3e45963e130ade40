#include "os/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/fd.h"
#include "os/random.h"

int vb_memory_file(const char *label, size_t size, bool close_on_exec)
{
	struct rlimit limit;

	/* Growing beyond it would raise a signal that ends the program. */
	if (getrlimit(RLIMIT_FSIZE, &limit) || size > limit.rlim_cur) {
		errno = EFBIG;
		return -1;
	}
	return memfd_create(label, MFD_ALLOW_SEALING | (close_on_exec ? MFD_CLOEXEC : 0));
}

int vb_segment_create(const char *label, size_t size)
{
	int fd = vb_fd_own(vb_memory_file(label, size, true));

	if (fd >= 0 && (ftruncate(fd, (off_t)size) ||
			fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))) {
		int error = -errno;

		vb_fd_close(fd);
		return error;
	}
	return fd;
}

static void *map(void *where, size_t size, int protection, int flags, int fd)
{
	void *memory = mmap(where, size, protection, flags, fd, 0);

	if (memory == MAP_FAILED)
		return NULL;
	madvise(memory, size, MADV_DONTFORK);
	return memory;
}

int vb_segment_of_text(const char *text, size_t size, bool close_on_exec)
{
	int fd = vb_memory_file("verbena-text", size, close_on_exec);

	if (fd < 0 || (pwrite(fd, text, size, 0) == (ssize_t)size &&
		       !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)))
		return fd;
	close(fd);
	return -1;
}

void *vb_segment_map(int fd, size_t size, bool writable)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat status;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) ||
	    (size_t)status.st_size != size) {
		errno = EPROTO;
		return NULL;
	}
	return map(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd);
}

void *vb_segment_map_landmark(void)
{
	/* Between 64 and 320 GiB: above fixed programs' heaps, below where Linux starts mapping. */
	uintptr_t where = ((UINT64_C(1) << 36) + (vb_random() >> 26)) & ~(uintptr_t)0xffff;
	void *page = map((void *)where, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);

	if (page && (uintptr_t)page != where) {
		munmap(page, 1);
		return NULL;
	}
	return page;
}

void vb_segment_unmap(const void *memory, size_t size)
{
	if (memory)
		munmap((void *)(uintptr_t)memory, size);
}
