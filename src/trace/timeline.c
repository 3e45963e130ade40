/*
 * A process appends a page of spaces, and then writes its events into that page one by one. So no
 * event waits in memory and none is ever cut, whatever becomes of the process or of the disk. The
 * format lets events come in any order, and lets the closing bracket be missing.
 */
#include "trace/timeline.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/process.h"
#include "os/clock.h"
#include "os/process.h"
#include "os/program.h"
#include "os/shared_file.h"
#include "os/thread.h"
#include "trace/output.h"

#define END_SIZE ((off_t)sizeof(VB_TRACE_END) - 1)
#define LONGEST_ARGUMENTS 1024
#define LONGEST_EVENT (LONGEST_ARGUMENTS + 320)
#define PID_STEP 10000000 /* above any PID */
#define TURN_NAP (50 * VB_MICROSECOND)
#define TURN_PATIENCE (100 * VB_MILLISECOND)

static struct vb_output output = { .format = &vb_trace_format };

static struct {
	off_t at, end; /* what is left of our page */
	pid_t pid;     /* zero until the process has been named */
	pid_t shift;   /* of that, and of its threads' ids */
	bool is_turn_stuck;
} timeline;

static int write_end(const char *text, off_t size)
{
	return size < END_SIZE ? -EIO : vb_shared_overwrite(output.fd, text, 1, size - END_SIZE);
}

static int append_page(void)
{
	char page[VB_FILE_PAGE];
	off_t size = vb_shared_size(output.fd);
	/* First, since Perfetto would stop at a bracket that a kill left in the middle. */
	int error = write_end(" ", size);

	if (error)
		return error;
	memset(page, ' ', sizeof(page));
	memcpy(page + sizeof(page) - END_SIZE, VB_TRACE_END, END_SIZE);
	off_t at = vb_shared_append(output.fd, page, sizeof(page));

	if (at < 0) {
		write_end(VB_TRACE_END, vb_shared_size(output.fd));
		return (int)at;
	}
	timeline.at = at;
	timeline.end = at + (off_t)sizeof(page) - END_SIZE;
	/* A process without the turn may have added a page meanwhile. */
	return at == size ? 0 : write_end(" ", at);
}

/* A process that is stopped in its turn holds up each of the others only once. */
static void await_turn(void)
{
	uint64_t deadline = timeline.is_turn_stuck ? 0 : vb_now() + TURN_PATIENCE;

	while ((timeline.is_turn_stuck = !vb_shared_take_turn(output.fd)) && vb_now() < deadline)
		vb_thread_nap(TURN_NAP);
}

/* Of two that append at once, one has to erase the other's bracket, and may be killed first. */
static int take_page(void)
{
	await_turn();
	int error = append_page();

	vb_shared_end_turn(output.fd);
	return error;
}

static int write_event(const char *text, int length)
{
	int error = timeline.at + length > timeline.end ? take_page() : 0;

	if (error)
		return error;
	timeline.at += length;
	return vb_shared_overwrite(output.fd, text, (size_t)length, timeline.at - length);
}

struct vb_json_string vb_timeline_escape(const char *text)
{
	struct vb_json_string escaped;
	char *to = escaped.text;

	for (; *text && to < escaped.text + sizeof(escaped.text) - 2; text++) {
		if (*text == '"' || *text == '\\')
			*to++ = '\\';
		*to++ = *text >= ' ' && *text <= '~' ? *text : (char)'?';
	}
	*to = '\0';
	return escaped;
}

static int name_process(void)
{
	char text[LONGEST_EVENT];

	/* Processes of two containers may have one PID, and Perfetto would take them for one. */
	while (!vb_shared_take_number(output.fd, (uint32_t)(getpid() + timeline.shift)) &&
	       timeline.shift < INT32_MAX - 2 * PID_STEP)
		timeline.shift += PID_STEP;
	timeline.pid = getpid() + timeline.shift;
	return write_event(text, snprintf(text, sizeof(text),
					  ",{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,"
					  "\"tid\":%d,\"ts\":0,\"args\":{\"name\":\"%s\"}}\n",
					  timeline.pid, timeline.pid,
					  vb_timeline_escape(vb_program_name()).text));
}

void vb_timeline_add(char phase, uint64_t id, const char *name, const char *format, ...)
{
	char members[LONGEST_ARGUMENTS], scope[48] = "\"s\":\"p\"", text[LONGEST_EVENT];
	uint64_t now = vb_now();
	va_list arguments;

	if (!vb_output_enter(&output))
		return;
	int error = timeline.pid ? 0 : name_process();

	va_start(arguments, format);
	(void)vsnprintf(members, sizeof(members), format, arguments);
	va_end(arguments);
	if (phase != 'i')
		(void)snprintf(scope, sizeof(scope), "\"id2\":{\"local\":\"%#" PRIx64 "\"}", id);
	int length = snprintf(text, sizeof(text),
			      ",{\"ph\":\"%c\",\"name\":\"%.80s\",\"cat\":\"rdma\",%s,\"pid\":%d,"
			      "\"tid\":%d,\"ts\":%" PRIu64 ".%03" PRIu64 ",\"args\":{%s}}\n",
			      phase, name, scope, timeline.pid, vb_thread_id() + timeline.shift,
			      now / VB_MICROSECOND, now % VB_MICROSECOND, members);

	vb_output_leave(&output, error ?: write_event(text, length));
}

static void forget(void)
{
	output.is_open = false;
	memset(&timeline, 0, sizeof(timeline));
}

void vb_timeline_start(const char *path)
{
	static struct vb_process_observer process_observer = { .forget = forget };

	output.path = path;
	if (vb_output_enter(&output))
		vb_output_leave(&output, 0);
	vb_process_observe(&process_observer);
}
