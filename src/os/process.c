#include "os/process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

bool vb_under_valgrind(void)
{
	const char *preload = getenv("LD_PRELOAD");

	return preload && strstr(preload, "/vgpreload_core");
}

uint64_t vb_pid_namespace(void)
{
	char self[16] = "";
	struct stat status;

	if (readlink("/proc/self", self, sizeof(self) - 1) < 0 ||
	    strtol(self, NULL, 10) != getpid() || stat("/proc/self/ns/pid", &status))
		return 0;
	return status.st_ino;
}

bool vb_process_is_dumpable(void)
{
	return prctl(PR_GET_DUMPABLE) == 1;
}

size_t vb_process_command(char *words, size_t size)
{
	FILE *file = fopen("/proc/self/cmdline", "re");

	if (!file)
		return 0;
	size = fread(words, 1, size, file);
	(void)fclose(file);
	return size;
}

pid_t vb_thread_id(void)
{
	return gettid();
}

bool vb_thread_may_be_writing(pid_t process, pid_t thread)
{
	char text[128];

	(void)snprintf(text, sizeof(text), "/proc/%d/task/%d/stat", process, thread);
	int fd = (int)syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return !syscall(SYS_tgkill, process, thread, 0);
	long size = syscall(SYS_read, fd, text, sizeof(text) - 1);

	syscall(SYS_close, fd);
	text[size > 0 ? size : 0] = '\0';
	const char *name_end = strrchr(text, ')');

	return name_end && (!strncmp(name_end, ") R", 3) || !strncmp(name_end, ") D", 3));
}

ssize_t vb_process_write(pid_t process, const struct iovec *from, size_t from_count,
			 const struct iovec *to, size_t to_count)
{
	/* Not through libc: sanitizers would read `to`, which another process may be changing. */
	long written = syscall(SYS_process_vm_writev, process, from, from_count, to, to_count, 0);

	return written < 0 ? -errno : written;
}
