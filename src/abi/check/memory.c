/* The calls by which a program gives memory back. Only --check loads these wrappers. */
#include <dlfcn.h>
#include <errno.h>
#include <gnu/libc-version.h>
#include <link.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check/release.h"

/* Sanitizers come through here before they are ready to check anything. */
#define WRAPPER VB_API VB_UNCHECKED

/* NULL only while it is being looked up, because dlsym may call free. */
#define NEXT(function)                                                                             \
	({                                                                                         \
		static void *next_;                                                                \
		(typeof(&(function)))(__atomic_load_n(&next_, __ATOMIC_RELAXED)                    \
					      ?: find_next(&next_, #function));                    \
	})

#define RELEASE(name, memory, size)                                                                \
	{                                                                                          \
		name, __builtin_return_address(0), (uintptr_t)(memory),                            \
			(uintptr_t)(memory) + (size), 0                                            \
	}

static atomic_bool ready;
static uintptr_t libc_start, libc_size; /* of its code */

VB_UNCHECKED static void *find_next(void **next, const char *name)
{
	static _Thread_local __attribute__((tls_model("initial-exec"))) volatile bool finding;
	bool nested = finding;

	finding = true;
	void *found = nested && !__builtin_strcmp(name, "free") ? NULL : dlsym(RTLD_NEXT, name);

	finding = nested;
	__atomic_store_n(next, found, __ATOMIC_RELAXED);
	return found;
}

static int find_libc(struct dl_phdr_info *module, size_t size, void *unused)
{
	for (int i = 0; i < module->dlpi_phnum; i++) {
		libc_start = module->dlpi_addr + module->dlpi_phdr[i].p_vaddr;
		libc_size = module->dlpi_phdr[i].p_memsz;
		if (module->dlpi_phdr[i].p_type == PT_LOAD &&
		    (uintptr_t)gnu_get_libc_version - libc_start < libc_size)
			return 1;
	}
	libc_size = 0;
	return 0;
}

__attribute__((constructor)) static void become_ready(void)
{
	dl_iterate_phdr(find_libc, NULL);
	ready = true;
}

/* libc frees only its own memory, and does so in threads that sanitizers do not know yet. */
#define WATCHED()                                                                                  \
	(ready && (uintptr_t)__builtin_return_address(0) - libc_start >= libc_size &&              \
	 vb_release_is_watched())

static uintptr_t page_below(uintptr_t address)
{
	return address & -(uintptr_t)getpagesize();
}

static uintptr_t page_above(uintptr_t address)
{
	return page_below(address + (uintptr_t)getpagesize() - 1);
}

/* Gives 1 if the page is in memory, 0 if it is not, and -1 if it is not even mapped. */
static int presence(uintptr_t page)
{
	int saved_errno = errno;
	unsigned char state = 0;
	int result = mincore((void *)page, 1, &state) ? -1 : state & 1;

	errno = saved_errno;
	return result;
}

/* An allocator unmaps large blocks, and shrinks its heap, by calls that we cannot wrap. */
static void after_free(struct vb_release *release)
{
	uintptr_t low = page_below(release->start), high = page_below(release->end - 1);

	if (high == low || presence(high) >= 0)
		return;
	while (low != high) {
		uintptr_t middle = page_below(low + (high - low) / 2);

		if (presence(middle) < 0)
			high = middle;
		else
			low = page_above(middle + 1);
	}
	release->start = high;
	vb_release_pages(release);
}

static void pages_go(struct vb_release *release)
{
	vb_release_bytes(release);
	vb_release_pages(release);
}

WRAPPER void free(void *memory)
{
	typeof(&free) next = NEXT(free);
	bool told = memory && WATCHED();
	struct vb_release release = RELEASE("free", memory, told ? malloc_usable_size(memory) : 0);

	told = told && vb_release_begin(&release);
	if (told)
		vb_release_bytes(&release);
	if (next)
		next(memory);
	if (told)
		after_free(&release);
}

WRAPPER void *realloc(void *memory, size_t size)
{
	bool told = memory && WATCHED();
	struct vb_release release =
		RELEASE("realloc", memory, told ? malloc_usable_size(memory) : 0);

	told = told && vb_release_begin(&release);
	void *moved = NEXT(realloc)(memory, size);

	if (told && (uintptr_t)moved != release.start && (moved || !size)) {
		vb_release_bytes(&release);
		after_free(&release);
	}
	return moved;
}

WRAPPER int munmap(void *memory, size_t size)
{
	bool told = WATCHED();
	struct vb_release release = RELEASE("munmap", memory, told ? page_above(size) : 0);

	told = told && release.start == page_below(release.start) && vb_release_begin(&release);
	if (told)
		vb_release_bytes(&release);
	int result = NEXT(munmap)(memory, size);

	if (told && !result)
		vb_release_pages(&release);
	return result;
}

#define WRAP_MMAP(function, offset_type)                                                           \
	WRAPPER void *function(void *memory, size_t size, int rights, int flags, int fd,           \
			       offset_type offset)                                                 \
	{                                                                                          \
		bool told = (flags & MAP_FIXED) && WATCHED();                                      \
		struct vb_release release = RELEASE("mmap", memory, told ? page_above(size) : 0);  \
                                                                                                   \
		told = told && vb_release_begin(&release);                                         \
		void *mapped = NEXT(function)(memory, size, rights, flags, fd, offset);            \
                                                                                                   \
		if (told && mapped != MAP_FAILED)                                                  \
			pages_go(&release);                                                        \
		return mapped;                                                                     \
	}

WRAP_MMAP(mmap, off_t)
WRAP_MMAP(mmap64, off64_t)

WRAPPER void *mremap(void *memory, size_t size, size_t new_size, int flags, ...)
{
	bool told = WATCHED();
	struct vb_release release = RELEASE("mremap", memory, told ? page_above(size) : 0);
	va_list arguments;

	va_start(arguments, flags);
	void *wanted = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;

	va_end(arguments);
	told = told && vb_release_begin(&release);
	void *moved = NEXT(mremap)(memory, size, new_size, flags, wanted);

	if (told && moved == memory)
		release.start += page_above(new_size);
	if (told && moved != MAP_FAILED && release.start < release.end)
		pages_go(&release);
	return moved;
}

WRAPPER int madvise(void *memory, size_t size, int advice)
{
	bool told = (advice == MADV_DONTNEED || advice == MADV_REMOVE) && WATCHED();
	struct vb_release release = RELEASE("madvise", memory, told ? page_above(size) : 0);

	told = told && vb_release_begin(&release);
	int result = NEXT(madvise)(memory, size, advice);

	/* A shared mapping keeps its pages. */
	if (told && !result && presence(release.start) == 0)
		pages_go(&release);
	return result;
}
