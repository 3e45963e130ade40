/* Asynchronous events, the library's messages and the process's resources. */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include "harness.h"

#define MESSAGE_PREFIX "verbena: "

/* Events read while looking for another. They come in no fixed order. */
static struct ibv_async_event early[64];
static size_t early_count;

static int captured = -1, real_stderr = -1;

bool readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, timeout_ms) == 1;
}

void set_nonblocking(int fd)
{
	assert_ok(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK));
}

static void forget_events(void *unused)
{
	early_count = 0;
}

bool take_event(struct ibv_context *context, enum ibv_event_type type, const void *element)
{
	while (readable(context->async_fd, 0)) {
		assert_true(early_count < COUNT(early));
		if (early_count == 0)
			defer(forget_events, early);
		assert_ok(ibv_get_async_event(context, &early[early_count]));
		ibv_ack_async_event(&early[early_count++]);
	}
	for (size_t i = 0; i < early_count; i++) {
		if (early[i].event_type == type && early[i].element.qp == element) {
			early[i] = early[--early_count];
			return true;
		}
	}
	return false;
}

bool is_asleep(pid_t id)
{
	char path[64], state = 0;

	snprintf(path, sizeof(path), "/proc/%d/stat", id);

	FILE *file = fopen(path, "r");

	assert_non_null(file);
	assert_int_equal(fscanf(file, "%*d (%*[^)]) %c", &state), 1);
	fclose(file);
	return state == 'S';
}

static char *captured_text(void)
{
	static char text[64 * KIB];
	ssize_t length = pread(captured, text, sizeof(text) - 1, 0);

	assert_true(length >= 0);
	text[length] = '\0';
	return text;
}

static void end_capture(void *unused)
{
	dup2(real_stderr, STDERR_FILENO);
	fputs(captured_text(), stderr);
	close(real_stderr);
	close(captured);
}

void capture_messages(void)
{
	captured = memfd_create("stderr", 0);
	real_stderr = dup(STDERR_FILENO);
	assert_ok(fcntl(captured, F_SETFL, O_APPEND));
	assert_int_equal(dup2(captured, STDERR_FILENO), STDERR_FILENO);
	defer(end_capture, &captured);
}

unsigned int count_messages(const char *text)
{
	char *rest = captured_text(), *line;
	unsigned int count = 0;

	while ((line = strsep(&rest, "\n")))
		count += strstr(line, MESSAGE_PREFIX) == line && strcasestr(line, text);
	return count;
}

unsigned int count_entries(const char *directory)
{
	DIR *dir = opendir(directory);
	unsigned int count = 0;

	assert_non_null(dir);
	for (struct dirent *entry; (entry = readdir(dir));)
		count += strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
	closedir(dir);
	return count;
}
