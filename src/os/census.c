#include "os/census.h"

#include <dirent.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/process.h"

/* ThreadSanitizer keeps a thread of its own. */
extern void tsan_init(void) __asm__("__tsan_init") __attribute__((weak));

static bool waits_for_a_thread(pid_t thread)
{
	char path[64];
	long call = 0;
	uintmax_t operation = 0, value = 0, timeout = 0;

	(void)snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", thread);
	FILE *file = fopen(path, "re");

	if (!file)
		return false;
	int fields = fscanf(file, "%ld %*x %jx %jx %jx", &call, &operation, &value, &timeout);

	(void)fclose(file);
	/* Another process may end a shared wait. That of pthread_join is on the thread's id. */
	if (!(operation & FUTEX_PRIVATE_FLAG) && !vb_thread_exists((pid_t)value))
		return false;
	operation &= (uintmax_t)FUTEX_CMD_MASK;
	return fields == 4 && call == SYS_futex && !timeout &&
	       (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET);
}

int vb_threads_at_large(bool (*is_excused)(pid_t thread))
{
	DIR *tasks = vb_pid_namespace() ? opendir("/proc/self/task") : NULL;
	int count = tsan_init ? -1 : 0;

	if (!tasks)
		return -1;
	for (const struct dirent *entry; (entry = readdir(tasks));) {
		pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);

		count += thread && thread != gettid() && !is_excused(thread) &&
			 !waits_for_a_thread(thread);
	}
	closedir(tasks);
	return count;
}

int vb_threads_count(void)
{
	struct stat tasks;

	/* A folder has two links, and one for each folder in it. */
	return stat("/proc/self/task", &tasks) ? -1 : (int)tasks.st_nlink - 2 - (tsan_init != NULL);
}

bool vb_thread_exists(pid_t thread)
{
	return !tgkill(getpid(), thread, 0);
}
