/* Preloaded under QEMU, whose version 7 lacks the one use of preadv2 in os/bell.c. */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

long syscall(long number, ...)
{
	typeof(syscall) *real = dlsym(RTLD_NEXT, "syscall");
	va_list arguments;
	long a[6];

	va_start(arguments, number);
	for (int i = 0; i < 6; i++)
		a[i] = va_arg(arguments, long);
	va_end(arguments);
	long result = real(number, a[0], a[1], a[2], a[3], a[4], a[5]);

	if (number != SYS_preadv2 || result >= 0 || errno != ENOSYS)
		return result;
	struct pollfd bell = { .fd = (int)a[0], .events = POLLIN };

	if (real(SYS_ppoll, &bell, 1, &(struct timespec){ 0 }, NULL, 0) == 1)
		return real(SYS_readv, a[0], a[1], a[2]);
	errno = EAGAIN;
	return -1;
}
