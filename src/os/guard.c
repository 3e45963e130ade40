#include "os/guard.h"

#include <setjmp.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "os/process.h"
#include "util/number.h"

/* The built-in saves three words. Sanitizers keep a shadow stack, and must see the jump. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(__clang__)
typedef sigjmp_buf escape_t;
#define set_escape(escape) sigsetjmp(escape, 0)
#define take_escape(escape) siglongjmp(escape, 1)
/* ThreadSanitizer holds a lock during each atomic access, and a jump would leave it held. */
#define MAY_FAULT static __attribute__((no_sanitize("thread"), noinline))
#else
typedef void *escape_t[5];
#define set_escape(escape) __builtin_setjmp(escape)
#define take_escape(escape) __builtin_longjmp(escape, 1)
#define MAY_FAULT VB_INLINE
#endif

/* GCC expects a jump only out of a call. Without one in sight, it drops the place to land. */
VB_INLINE void seem_to_call(void)
{
	void (*function)(void) = NULL;

	__asm__("" : "+r"(function));
	if (__builtin_expect(function != NULL, 0))
		function();
}

/* The body of a function that returns whether `access` ran without a fault. */
#define GUARDED(access)                                                                            \
	escape_t escape;                                                                           \
	if (set_escape(escape))                                                                    \
		return false;                                                                      \
	seem_to_call();                                                                            \
	guarding = &escape;                                                                        \
	/* Both fences keep the compiler from moving the access off guard. */                      \
	atomic_signal_fence(memory_order_seq_cst);                                                 \
	access;                                                                                    \
	atomic_signal_fence(memory_order_seq_cst);                                                 \
	guarding = NULL;                                                                           \
	return true

#define SMALLEST_PAGE 4096
#define PROBES_PER_RANGE 256

/* libc's own name for sigaction, which the shim does not wrap. */
int libc_sigaction(int number, const struct sigaction *action,
		   struct sigaction *old) __asm__("__sigaction");

static _Thread_local escape_t *guarding __attribute__((tls_model("initial-exec")));
static _Atomic pid_t installed_in;
static struct sigaction program_segv, program_bus;

static struct sigaction *program_action(int number)
{
	return number == SIGSEGV ? &program_segv : &program_bus;
}

static void pass_to_program(int number, siginfo_t *info, void *context)
{
	const struct sigaction by_default = { .sa_handler = SIG_DFL };
	struct sigaction action = *program_action(number);
	bool sent = info->si_code <= 0;

	if (action.sa_handler == SIG_IGN && sent)
		return;
	if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
		/* A real fault repeats on return, so the core dump shows where it happened. */
		libc_sigaction(number, &by_default, NULL);
		if (sent)
			(void)raise(number);
		return;
	}
	if ((unsigned int)action.sa_flags & SA_RESETHAND)
		*program_action(number) = by_default;
	if (action.sa_flags & SA_SIGINFO)
		action.sa_sigaction(number, info, context);
	else
		action.sa_handler(number);
}

/* The linker marks the ends of the section that vb_guarded_move_word fills. */
#define BOUND(name) __asm__(name) __attribute__((weak, visibility("hidden")))
extern const struct vb_fixup first_fixup[] BOUND("__start_vb_fixups");
extern const struct vb_fixup end_of_fixups[] BOUND("__stop_vb_fixups");

static bool resume_at_fixup(ucontext_t *context)
{
#if defined(__x86_64__)
#define PLACE(field) ((greg_t)(&(field)) + (field))
	greg_t *at = &context->uc_mcontext.gregs[REG_RIP];

	for (const struct vb_fixup *fixup = first_fixup; fixup != end_of_fixups; fixup++) {
		if (*at >= PLACE(fixup->start) && *at < PLACE(fixup->end)) {
			*at = PLACE(fixup->resume);
			return true;
		}
	}
#endif
	return false;
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	escape_t *escape = guarding;

	if (info->si_code > 0 && resume_at_fixup(context))
		return;

	if (!escape || info->si_code <= 0) {
		pass_to_program(number, info, context);
		return;
	}
	guarding = NULL;
	pthread_sigmask(SIG_SETMASK, &((ucontext_t *)context)->uc_sigmask, NULL);
	take_escape(*escape);
}

void vb_guard_set_action(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction before = *program_action(number);

	if (action) {
		/* With the program's mask and stack, its handler runs as if called directly. */
		struct sigaction ours = *action;

		*program_action(number) = *action;
		ours.sa_sigaction = on_fault;
		ours.sa_flags =
			(ours.sa_flags & (SA_ONSTACK | SA_NODEFER | SA_RESTART)) | SA_SIGINFO;
		libc_sigaction(number, &ours, NULL);
	}
	if (old)
		*old = before;
}

static void take_over(int number)
{
	struct sigaction current;

	libc_sigaction(number, NULL, &current);
	if (current.sa_sigaction != on_fault)
		vb_guard_set_action(number, &current, NULL);
}

void vb_guard_install(void)
{
	pid_t self = getpid();

	if (atomic_exchange(&installed_in, self) == self)
		return;
	take_over(SIGSEGV);
	take_over(SIGBUS);
}

void vb_guard_inherit(void)
{
	if (installed_in)
		vb_guard_install();
}

/* Sanitizers set their handlers through the shim before they are ready to check anything. */
__attribute__((no_sanitize("address", "thread"))) bool vb_guard_holds(int number)
{
	/* A child of vfork has actions of its own, but shares our record of its parent's. */
	return (number == SIGSEGV || number == SIGBUS) && installed_in && installed_in == getpid();
}

__attribute__((no_sanitize("address", "thread"), noinline)) static void touch(volatile char *byte,
									      bool write)
{
	if (write)
		__atomic_fetch_add(byte, 0, __ATOMIC_RELAXED);
	else
		(void)*byte;
}

/* Present in any program that is built with a sanitizer. */
extern void sanitizer(void) __asm__("__sanitizer_print_stack_trace") __attribute__((weak));

/* A sanitizer's memcpy aborts at an address that no program can have, so fault before it looks. */
VB_INLINE void copy(char *to, const char *from, size_t size)
{
	if (vb_unlikely(sanitizer)) {
		touch(to, false);
		touch((char *)(uintptr_t)from, false);
	}
	memcpy(to, from, size);
}

/* The release stores keep the body, and every earlier write, ahead of the end. */
#define COPY_ENDING_WITH(type, to, from, size)                                                     \
	do {                                                                                       \
		size_t body = (size) - sizeof(type);                                               \
		type end;                                                                          \
		copy(to, from, body);                                                              \
		memcpy(&end, (from) + body, sizeof(end));                                          \
		__atomic_store_n((type *)(void *)((to) + body), end, __ATOMIC_RELEASE);            \
	} while (0)

MAY_FAULT void copy_in_order(char *to, const char *from, size_t size)
{
	uintptr_t limit = (uintptr_t)to + size;

	if (size >= 8 && limit % 8 == 0)
		COPY_ENDING_WITH(uint64_t, to, from, size);
	else if (size >= 4 && limit % 4 == 0)
		COPY_ENDING_WITH(uint32_t, to, from, size);
	else if (size)
		COPY_ENDING_WITH(uint8_t, to, from, size);
}

bool vb_guarded_copy_any(void *to, const void *from, size_t size)
{
	GUARDED(size ? copy(to, from, size) : (void)0);
}

bool vb_guarded_copy_any_in_order(void *to, const void *from, size_t size)
{
	GUARDED(copy_in_order(to, from, size));
}

MAY_FAULT uint64_t fetch_add(uint64_t *word, uint64_t add)
{
	return atomic_fetch_add((_Atomic uint64_t *)word, add);
}

MAY_FAULT uint64_t compare_swap(uint64_t *word, uint64_t compare, uint64_t swap)
{
	atomic_compare_exchange_strong((_Atomic uint64_t *)word, &compare, swap);
	return compare;
}

bool vb_guarded_fetch_add(uint64_t *word, uint64_t add, uint64_t *old)
{
	GUARDED(*old = fetch_add(word, add));
}

bool vb_guarded_compare_swap(uint64_t *word, uint64_t compare, uint64_t swap, uint64_t *old)
{
	GUARDED(*old = compare_swap(word, compare, swap));
}

static bool can_touch(char *byte, bool write)
{
	GUARDED(touch(byte, write));
}

static void touch_pages(char *bytes, size_t size)
{
	for (size_t offset = 0; offset < size; offset += SMALLEST_PAGE)
		touch(bytes + offset, false);
	touch(bytes + size - 1, false);
}

bool vb_guarded_readable(const void *start, size_t size)
{
	GUARDED(touch_pages((char *)(uintptr_t)start, size));
}

/* The kernel finds holes at the cost of one look per mapping; rights are sampled. */
bool vb_guarded_probe(void *start, size_t size, bool write)
{
	size_t page = (size_t)getpagesize();
	size_t lead = (uintptr_t)start % page;
	size_t stride = MAX(page, size / PROBES_PER_RANGE);
	char *bytes = start;

	/* Valgrind takes msync for a read of every byte. */
	if (!vb_under_valgrind() && msync(bytes - lead, lead + size, MS_ASYNC))
		return false;
	for (size_t offset = 0; offset < size; offset += stride)
		if (!can_touch(bytes + offset, write))
			return false;
	return can_touch(bytes + size - 1, write);
}
