#include "core/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "core/hooks.h"
#include "core/lock.h"
#include "os/fd.h"

static enum vb_verbosity threshold = VB_ERRORS;

void vb_log_set_verbosity(enum vb_verbosity verbosity)
{
	threshold = verbosity;
}

void vb_log(enum vb_verbosity level, const char *format, ...)
{
	if (level > threshold)
		return;

	char line[512] = "verbena: ";
	size_t length = strlen(line);
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(line + length, sizeof(line) - length, format, arguments);
	va_end(arguments);
	/* Names and paths come from users, and must not steer their terminal. */
	for (; line[length]; length++)
		if ((unsigned char)line[length] < ' ' || line[length] == '\177')
			line[length] = '?';
	line[length] = '\n';
	vb_fd_write(STDERR_FILENO, line, length + 1);
}

void vb_log_refusal(int error, const char *format, ...)
{
	if (threshold < VB_DEBUG && !vb_observed())
		return;

	char why[VB_REASON_MAX];
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	vb_log_debug("%s", why);
	/* The ibv_wr_* calls come here without the lock. */
	bool locks = vb_observed() && !vb_lock_is_mine();

	if (locks)
		vb_lock();
	vb_hook(refused, error, why);
	if (locks)
		vb_unlock();
}
