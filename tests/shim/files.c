/* The devices' files agree with the verbs, and all other paths behave as ever. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <arpa/inet.h>
#include <cmocka.h>
#include <dirent.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#define FIRST "/sys/class/infiniband/first"

#define assert_fails(call, error)                                                                  \
	do {                                                                                       \
		assert_true(call);                                                                 \
		assert_int_equal(errno, error);                                                    \
	} while (0)

static const char *first_line(const char *folder, const char *name)
{
	static char line[PATH_MAX];

	(void)snprintf(line, sizeof(line), "%s/%s", folder, name);
	FILE *file = fopen(line, "re");

	assert_non_null(file);
	assert_non_null(fgets(line, sizeof(line), file));
	assert_int_equal(fclose(file), 0);
	line[strcspn(line, "\n")] = '\0';
	return line;
}

static void check_device(struct ibv_device *device)
{
	struct ibv_context *context = ibv_open_device(device);
	struct ibv_port_attr port;
	struct stat status;
	char path[PATH_MAX];

	assert_int_equal(ibv_query_port(context, 1, &port), 0);
	assert_int_equal(strtol(first_line(device->ibdev_path, "ports/1/lid"), NULL, 16), port.lid);
	assert_string_equal(first_line(device->dev_path, "ibdev"), device->name);
	assert_string_equal(realpath(device->ibdev_path, path), device->ibdev_path);
	for (int index = 0; index < port.gid_tbl_len; index++) {
		union ibv_gid gid, shown;

		(void)snprintf(path, sizeof(path), "ports/1/gids/%d", index);
		assert_int_equal(inet_pton(AF_INET6, first_line(device->ibdev_path, path), &shown),
				 1);
		assert_int_equal(ibv_query_gid(context, 1, index, &gid), 0);
		assert_memory_equal(&gid, &shown, sizeof(gid));
	}
	(void)snprintf(path, sizeof(path), "/dev/infiniband/%s", device->dev_name);
	assert_int_equal(stat(path, &status), 0);
	assert_true(S_ISCHR(status.st_mode));
	assert_int_equal(access(path, R_OK | W_OK), 0);
	assert_int_equal(ibv_close_device(context), 0);
}

static void files_agree_with_the_verbs(void **state)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);

	assert_int_equal(count, 2);
	for (int i = 0; i < count; i++)
		check_device(devices[i]);
	ibv_free_device_list(devices);
}

static void misuse_fails_as_in_sysfs(void **state)
{
	char long_path[3 * PATH_MAX];
	struct stat status;

	assert_fails(open(FIRST "/node_guid", O_WRONLY) < 0, EACCES);
	assert_fails(access(FIRST "/node_guid", W_OK), EACCES);
	assert_fails(open(FIRST "/new", O_WRONLY | O_CREAT, 0600) < 0, ENOENT);
	assert_fails(stat(FIRST "/ports/2", &status), ENOENT);
	assert_fails(stat(FIRST "/ports/1/gids/999", &status), ENOENT);
	assert_fails(stat(FIRST "/node_guid/", &status), ENOTDIR);
	assert_fails(!opendir(FIRST "/node_guid"), ENOTDIR);
	assert_fails(stat("/sys/class/infiniband/firs", &status), ENOENT);
	(void)snprintf(long_path, sizeof(long_path), FIRST "/%0*d", 2 * PATH_MAX, 0);
	assert_fails(stat(long_path, &status), ENOENT);
}

static void folders_are_read_in_every_way(void **state)
{
	DIR *folder = opendir("/sys/class/infiniband/");
	struct dirent **entries;

	assert_string_equal(readdir(folder)->d_name, ".");
	assert_string_equal(readdir64(folder)->d_name, "..");
	long position = telldir(folder);

	assert_string_equal(readdir(folder)->d_name, "first");
	assert_int_equal(readdir(folder)->d_type, DT_DIR);
	assert_null(readdir(folder));
	seekdir(folder, position);
	assert_string_equal(readdir(folder)->d_name, "first");
	rewinddir(folder);
	assert_string_equal(readdir(folder)->d_name, ".");
	assert_int_equal(closedir(folder), 0);

	for (int round = 0; round < 200; round++) {
		assert_int_equal(scandir(FIRST "/ports", &entries, NULL, alphasort), 3);
		assert_string_equal(entries[2]->d_name, "1");
		for (int i = 0; i < 3; i++)
			free(entries[i]);
		free(entries);
	}
}

static void other_paths_are_untouched(void **state)
{
	struct stat status;

	umask(0);
	int fd = open("/tmp", O_TMPFILE | O_RDWR, 0640);

	assert_int_equal(fstatat(fd, "", &status, AT_EMPTY_PATH), 0);
	assert_int_equal(status.st_mode, S_IFREG | 0640);
	close(fd);
	assert_fails(stat("/sys/class/infinibandit", &status), ENOENT);
	char *resolved = realpath("/.", NULL);

	assert_string_equal(resolved, "/");
	free(resolved);
	errno = EDOM;
	assert_int_equal(stat(FIRST, &status), 0);
	assert_int_equal(errno, EDOM);
}

/* Rust's library does this to learn whether the kernel has the call. */
__attribute__((no_sanitize("undefined"))) static void a_null_path_is_passed_on(void **state)
{
	void *volatile nothing = NULL;

	// NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker)
	assert_fails(statx(0, nothing, 0, STATX_ALL, nothing), EFAULT);
}

static volatile sig_atomic_t handled, missed;

static void look_from_handler(int number)
{
	int saved = errno;

	missed += access("/", F_OK) != 0;
	(void)access(FIRST, F_OK);
	handled++;
	errno = saved;
}

static void a_handler_may_interrupt_a_look_up(void **state)
{
	const struct itimerval often = { { 0, 200 }, { 0, 200 } }, never = { 0 };
	const struct sigaction action = { .sa_handler = look_from_handler };

	assert_int_equal(sigaction(SIGALRM, &action, NULL), 0);
	setitimer(ITIMER_REAL, &often, NULL);
	while (handled < 500)
		assert_int_equal(access(FIRST "/ports/1/state", R_OK), 0);
	setitimer(ITIMER_REAL, &never, NULL);
	assert_int_equal(missed, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(misuse_fails_as_in_sysfs),
		cmocka_unit_test(files_agree_with_the_verbs),
		cmocka_unit_test(folders_are_read_in_every_way),
		cmocka_unit_test(other_paths_are_untouched),
		cmocka_unit_test(a_null_path_is_passed_on),
		cmocka_unit_test(a_handler_may_interrupt_a_look_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
