#include "check/finding.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/supervisor.h"
#include "core/lock.h"
#include "core/log.h"
#include "os/mailbox.h"
#include "os/module.h"
#include "os/program.h"
#include "util/number.h"

#define KINDS_REMEMBERED 1024
/* Later repeats are counted in ever larger batches, so a crash may lose some. */
#define REPEATS_SENT_SINGLY 64

static struct repeat {
	uint64_t local_key, key;
	long count, sent;
} repeats[KINDS_REMEMBERED];

static struct vb_mail_address supervisor;

static struct {
	char bytes[VB_MESSAGE_MAX];
	size_t size;
} message;

/* Errors that no supervisor has heard of, so that this process must fail by itself. */
static long unheard_errors;

void vb_findings_prepare(void)
{
	supervisor = vb_mail_address_in(VB_SUPERVISOR_VARIABLE);
}

void vb_finding_place(struct vb_finding *finding, const struct vb_stack *stack, const char *format,
		      ...)
{
	va_list arguments;

	if (!stack || finding->place_count == VB_MOST_PLACES)
		return;
	struct vb_place *place = &finding->places[finding->place_count++];

	place->stack = stack;
	va_start(arguments, format);
	(void)vsnprintf(place->label, sizeof(place->label), format, arguments);
	va_end(arguments);
}

/* A field that does not fit is left out. */
VB_PRINTF(2) static void add_field(enum vb_field tag, const char *format, ...)
{
	size_t room = sizeof(message.bytes) - message.size;
	va_list arguments;

	if (room < 2)
		return;
	message.bytes[message.size] = (char)tag;
	va_start(arguments, format);
	size_t length =
		(size_t)vsnprintf(message.bytes + message.size + 1, room - 1, format, arguments);

	va_end(arguments);
	if (length < room - 1)
		message.size += length + 2;
}

static void begin_message(struct repeat *repeat)
{
	vb_assert_locked();
	message.size = 0;
	add_field(VB_FIELD_TOKEN, "%s", supervisor.token);
	add_field(VB_FIELD_KEY, "%016" PRIx64, repeat->key);
	add_field(VB_FIELD_COUNT, "%ld", repeat->count - repeat->sent);
	repeat->sent = repeat->count;
}

static bool send_message(void)
{
	return vb_mailbox_send(&supervisor, message.bytes, message.size);
}

static void send_count(struct repeat *repeat)
{
	if (repeat->count == repeat->sent)
		return;
	begin_message(repeat);
	send_message();
}

static unsigned int places_in_key(const struct vb_finding *finding)
{
	return finding->first_place_folds ? MIN(finding->place_count, 1) : finding->place_count;
}

static uint64_t key_for_all_processes(const struct vb_finding *finding, uint64_t key)
{
	for (unsigned int i = 0; i < places_in_key(finding); i++) {
		const struct vb_stack *stack = finding->places[i].stack;

		for (unsigned int frame = 0; frame < stack->depth; frame++) {
			struct vb_module_address at = vb_module_find(stack->frames[frame]);

			key = vb_hash_mix(key, at.offset);
			while (*at.path)
				key = vb_hash_mix(key, (unsigned char)*at.path++);
		}
	}
	return key;
}

static void add_place(const struct vb_place *place)
{
	add_field(VB_FIELD_PLACE, "%s", place->label);
	for (unsigned int frame = 0; frame < place->stack->depth; frame++) {
		struct vb_module_address at = vb_module_find(place->stack->frames[frame]);

		add_field(VB_FIELD_FRAME, "%#" PRIxPTR " %s", at.offset, at.path);
	}
}

static void print_unsupervised(const struct vb_finding *finding, const char *text)
{
	if (finding->flags & (VB_FINDING_PROVISIONAL | VB_FINDING_IF_FAILED))
		return;
	vb_log(VB_QUIET, "%s: %s: %s", vb_level_names[finding->level], vb_rules[finding->rule].name,
	       text);
	for (const char *field = message.bytes; field < message.bytes + message.size;
	     field += strlen(field) + 1)
		if (*field == VB_FIELD_PLACE || *field == VB_FIELD_FRAME)
			vb_log(VB_QUIET, *field == VB_FIELD_PLACE ? "  %s:" : "    %s", field + 1);
	unheard_errors += finding->level == VB_LEVEL_ERROR;
	if (finding->flags & VB_FINDING_FATAL)
		abort();
}

static void send_first(const struct vb_finding *finding, struct repeat *repeat, const char *text)
{
	begin_message(repeat);
	add_field(VB_FIELD_RULE, "%d %d %u", finding->rule, finding->level, finding->flags);
	add_field(VB_FIELD_PROGRAM, "%s", vb_program_name());
	add_field(VB_FIELD_TEXT, "%s", text);
	for (unsigned int i = 0; i < finding->place_count; i++)
		add_place(&finding->places[i]);
	if (!send_message())
		print_unsupervised(finding, text);
}

uint64_t vb_finding_report(const struct vb_finding *finding, const char *format, ...)
{
	const uint64_t kind = vb_hash_mix(finding->rule + 1, (uint64_t)finding->level << 32);
	uint64_t local_key = kind;
	int saved_errno = errno;
	char text[512];
	va_list arguments;

	for (unsigned int i = 0; i < places_in_key(finding); i++)
		local_key = vb_hash_mix(local_key, finding->places[i].stack->hash);

	struct repeat *repeat = &repeats[local_key % KINDS_REMEMBERED];

	if (repeat->local_key == local_key && !(finding->flags & VB_FINDING_FATAL)) {
		if (++repeat->count <= REPEATS_SENT_SINGLY ||
		    (finding->flags & VB_FINDING_PROVISIONAL) || repeat->count == 2 * repeat->sent)
			send_count(repeat);
	} else {
		send_count(repeat);
		*repeat = (struct repeat){ local_key, key_for_all_processes(finding, kind),
					   .count = 1 };
		va_start(arguments, format);
		(void)vsnprintf(text, sizeof(text), format, arguments);
		va_end(arguments);
		send_first(finding, repeat, text);
	}
	errno = saved_errno;
	return repeat->key;
}

void vb_finding_retract(uint64_t key)
{
	send_count(&(struct repeat){ .key = key, .count = -1 });
}

void vb_findings_exit(void)
{
	for (size_t i = 0; i < KINDS_REMEMBERED; i++)
		send_count(&repeats[i]);
}

/* After the library's other work at exit, which has the default priority. */
__attribute__((destructor(101))) static void fail_if_unheard(void)
{
	if (!unheard_errors)
		return;
	(void)fflush(NULL);
	_exit(VB_EXIT_FINDINGS);
}

void vb_findings_forget(void)
{
	memset(repeats, 0, sizeof(repeats));
	unheard_errors = 0;
}
