#include "trace/output.h"

#include <pthread.h>

#include "core/lock.h"
#include "core/log.h"
#include "os/fd.h"
#include "os/shared_file.h"

static int open_file(struct vb_output *output)
{
	char header[VB_FILE_PAGE];
	int fd = vb_shared_open(output->path);

	output->fd = fd < 0 ? fd : vb_fd_own(fd);
	if (output->fd < 0)
		return output->fd;
	output->is_open = true;
	return vb_shared_join(output->fd, header, output->format->make_header(header), false);
}

bool vb_output_enter(struct vb_output *output)
{
	vb_assert_locked();
	if (output->has_failed)
		return false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &output->cancel_state);
	int error = output->is_open ? 0 : open_file(output);

	if (error)
		vb_output_leave(output, error);
	return !error;
}

void vb_output_leave(struct vb_output *output, int error)
{
	output->has_failed = error;
	/* A full disk stops all the file's writers, and one message is enough. */
	if (error && (!output->is_open || vb_shared_be_first(output->fd)))
		vb_log_error("the %s stops here: cannot write %.300s: %s", output->format->name,
			     output->path, vb_format_trouble(error));
	pthread_setcancelstate(output->cancel_state, NULL);
}
