/* Programs that the dynamic loader will not preload into. */
#include "cli/cli.h"

#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "config/config.h"
#include "os/program.h"

static bool is_runnable(const char *path, struct stat *status)
{
	return !stat(path, status) && S_ISREG(status->st_mode) && !access(path, X_OK);
}

/* The file that execvp will choose, or NULL. The caller frees it. */
static char *locate(const char *name, struct stat *status)
{
	const char *folders = strchr(name, '/') ? "" : getenv("PATH") ?: "/bin:/usr/bin";

	for (size_t length;; folders += length + 1) {
		length = strcspn(folders, ":");
		char *path = vb_format("%.*s%s%s", (int)length, folders, length ? "/" : "", name);

		if (is_runnable(path, status))
			return path;
		free(path);
		if (!folders[length])
			return NULL;
	}
}

static bool gains_privilege(const char *path, const struct stat *status)
{
	struct statvfs mount;

	if (!statvfs(path, &mount) && (mount.f_flag & ST_NOSUID))
		return false;
	return ((status->st_mode & S_ISUID) && status->st_uid != getuid()) ||
	       ((status->st_mode & S_ISGID) && status->st_gid != getgid()) ||
	       (getuid() && vb_file_grants_capabilities(path));
}

static bool is_static(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ElfW(Ehdr) file;
	ElfW(Phdr) segment;
	bool lacks_loader = read(fd, &file, sizeof(file)) == sizeof(file) &&
			    !memcmp(file.e_ident, ELFMAG, SELFMAG) &&
			    file.e_phentsize == sizeof(segment);

	for (size_t i = 0; lacks_loader && i < file.e_phnum; i++)
		lacks_loader =
			pread(fd, &segment, sizeof(segment),
			      (off_t)(file.e_phoff + i * sizeof(segment))) == sizeof(segment) &&
			segment.p_type != PT_INTERP;
	close(fd);
	return lacks_loader;
}

void vb_warn_if_out_of_reach(const char *command)
{
	char text[VB_REASON_MAX];
	struct stat status;
	char *path = locate(command, &status);
	const char *why = NULL;

	if (path && gains_privilege(path, &status))
		why = "is setuid or has capabilities, so the loader keeps Verbena out of it. "
		      "If it starts your program, put `verbena run` after it";
	else if (path && is_static(path))
		why = "is linked statically, so Verbena cannot enter it. "
		      "Only dynamically linked programs that it starts will see the devices";
	if (why && vb_options_in_force()->verbosity != VB_QUIET) {
		(void)snprintf(text, sizeof(text), "%s", path);
		vb_make_printable(text);
		fprintf(stderr, "verbena: %s %s.\n", text, why);
	}
	free(path);
}
