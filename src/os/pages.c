#include "os/pages.h"

#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static long call_on_pages(long number, void *start, size_t size, int argument)
{
	size_t lead = (uintptr_t)start % (size_t)getpagesize();

	return syscall(number, (uintptr_t)start - lead, lead + size, argument);
}

void vb_pages_populate(void *start, size_t size, bool to_write)
{
	call_on_pages(SYS_madvise, start, size,
		      to_write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

void vb_pages_discard(void *start, size_t size)
{
	size_t page = (size_t)getpagesize(), lead = -(uintptr_t)start % page;

	if (size > lead)
		call_on_pages(SYS_madvise, (char *)start + lead, (size - lead) / page * page,
			      MADV_DONTNEED);
}

bool vb_pages_persist(void *start, size_t size)
{
	return !call_on_pages(SYS_msync, start, size, MS_SYNC);
}
