/* Calls the processes that /proc does not show, on their sockets in the fabric's folder. */
#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/look/survey.h"
#include "drivers/shm/fabric.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "util/number.h"

#define SOCKET_START VB_FABRIC_FILE_PREFIX VB_ROSTER_NAME_START
#define PATIENCE (500 * VB_MILLISECOND)

static bool hangs_up_by(int socket, uint64_t deadline)
{
	uint64_t now = vb_now();

	return poll(&(struct pollfd){ .fd = socket }, 1,
		    now < deadline ? (int)((deadline - now) / VB_MILLISECOND) : 0) == 1;
}

static void read_answer(json_t *survey, const struct vb_survey_options *options, int socket)
{
	struct vb_roster_card card = { 0 };
	struct vb_volumes volumes = { 0 };
	int fds[VB_LOCAL_MAX_FDS];

	while (vb_local_receive(socket, &card, sizeof(card), fds) > 0)
		for (size_t i = 0; i < vb_count_of(fds); i++)
			vb_volumes_add(&volumes, fds[i]);
	card.host[sizeof(card.host) - 1] = '\0';
	card.name[sizeof(card.name) - 1] = '\0';
	card.command[sizeof(card.command) - 1] = '\0';
	json_t *process = vb_describe_process(card.pid, card.name, card.command,
					      MIN(card.command_size, sizeof(card.command)));

	json_object_set_new(process, "container", vb_json_text(card.host));
	/* If it has a PID here, /proc has told of it. */
	volumes.foreign &= !vb_local_peer(socket);
	vb_survey_add(survey, options, process, &volumes);
}

void vb_survey_containers(json_t *survey, const struct vb_survey_options *options,
			  const json_t *seen)
{
	DIR *files = opendir(options->fabric);
	json_int_t silent = 0;

	if (!files)
		return;
	const struct vb_folder folder = { options->fabric, dirfd(files) };
	json_t *calls = json_array();

	/* All at once, so that stopped processes cost one wait between them. */
	for (const struct dirent *file; (file = readdir(files));) {
		if (strncmp(file->d_name, SOCKET_START, strlen(SOCKET_START)) != 0 ||
		    json_object_get(seen, file->d_name + strlen(VB_FABRIC_FILE_PREFIX)))
			continue;
		int socket = vb_local_connect(&folder, file->d_name);

		if (socket >= 0)
			json_array_append_new(calls, json_integer(socket));
		else
			silent += socket != -ECONNREFUSED && socket != -EACCES;
	}
	closedir(files);
	uint64_t deadline = vb_now() + PATIENCE;

	vb_json_each(call, calls) {
		int socket = (int)json_integer_value(call);

		if (hangs_up_by(socket, deadline))
			read_answer(survey, options, socket);
		else
			silent++;
		vb_fd_close(socket);
	}
	json_decref(calls);
	json_object_set_new(survey, "silent", json_integer(silent));
}
