#include "os/exhibit.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/fd.h"
#include "os/segment.h"

/* With no new way to write, a reader gains nothing that ptrace protection would have denied. */
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL)

#define IF_PRESENT(name, symbol)                                                                   \
	void name(const void *, size_t) __asm__(symbol) __attribute__((weak))

extern IF_PRESENT(asan_poison, "__asan_poison_memory_region");
extern IF_PRESENT(asan_unpoison, "__asan_unpoison_memory_region");
extern IF_PRESENT(lsan_add_roots, "__lsan_register_root_region");

int vb_exhibit_open(struct vb_exhibit *exhibit, const char *label, size_t size)
{
	int fd = vb_fd_own(vb_memory_file(label, size, true));

	if (fd < 0)
		return fd;
	void *memory = fchmod(fd, S_IRUSR) || ftruncate(fd, (off_t)size)
			       ? MAP_FAILED
			       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	if (memory == MAP_FAILED || fcntl(fd, F_ADD_SEALS, SEALS)) {
		int error = -errno;

		if (memory != MAP_FAILED)
			munmap(memory, size);
		vb_fd_close(fd);
		return error;
	}
	if (lsan_add_roots)
		lsan_add_roots(memory, size);
	*exhibit = (struct vb_exhibit){ memory, size, fd, MAP_FAILED };
	return 0;
}

void vb_exhibit_copy(struct vb_exhibit *exhibit, size_t used)
{
	exhibit->copy = mmap(NULL, exhibit->size, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	/* Not memcpy: sanitizers would object to the parts that are free, or another thread's. */
	if (exhibit->copy != MAP_FAILED &&
	    pread(exhibit->fd, exhibit->copy, used, 0) != (ssize_t)used)
		vb_exhibit_drop_copy(exhibit);
}

void vb_exhibit_become_copy(struct vb_exhibit *exhibit)
{
	/* Without a copy the child may see its parent's changes, but still cannot make any. */
	if (exhibit->copy == MAP_FAILED ||
	    mremap(exhibit->copy, exhibit->size, exhibit->size, MREMAP_MAYMOVE | MREMAP_FIXED,
		   exhibit->memory) == MAP_FAILED)
		(void)mmap(exhibit->memory, exhibit->size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_FIXED, exhibit->fd, 0);
	exhibit->copy = MAP_FAILED;
}

void vb_exhibit_drop_copy(struct vb_exhibit *exhibit)
{
	if (exhibit->copy != MAP_FAILED)
		munmap(exhibit->copy, exhibit->size);
	exhibit->copy = MAP_FAILED;
}

void vb_exhibit_allow(const void *start, size_t size)
{
	if (asan_unpoison)
		asan_unpoison(start, size);
}

void vb_exhibit_forbid(const void *start, size_t size)
{
	if (asan_poison)
		asan_poison(start, size);
}
