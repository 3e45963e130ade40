/* Opening and examining the devices' files. Every other path goes straight on to libc. */
#undef _FORTIFY_SOURCE /* which would define these functions in the headers */

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "abi/call.h"
#include "abi/shim/path.h"

#define NOT_OURS INT_MIN
#define SYSFS_FILE_SIZE 4096 /* whatever it holds */

/* What programs call when they were fortified, or built against glibc before 2.33. */
int __open_2(const char *path, int flags);
char *__realpath_chk(const char *path, char *resolved, size_t size);
int __xstat(int version, const char *path, struct stat *status);
int __lxstat(int version, const char *path, struct stat *status);

VB_DEFINE_NEXT(open);
VB_DEFINE_NEXT(__open_2);
VB_DEFINE_NEXT(openat);
VB_DEFINE_NEXT(fopen);
VB_DEFINE_NEXT(stat);
VB_DEFINE_NEXT(lstat);
VB_DEFINE_NEXT(fstatat);
VB_DEFINE_NEXT(statx);
VB_DEFINE_NEXT(access);
VB_DEFINE_NEXT(eaccess);
VB_DEFINE_NEXT(faccessat);
VB_DEFINE_NEXT(readlink);
VB_DEFINE_NEXT(getxattr);
VB_DEFINE_NEXT(lgetxattr);
VB_DEFINE_NEXT(realpath);
VB_DEFINE_NEXT(__realpath_chk);

/* Gives `ours`, which is NOT_OURS or a result with a negative errno, or else `theirs`. */
#define EITHER(path, ours, theirs)                                                                 \
	({                                                                                         \
		int result_ = vb_path_may_be_ours(path) ? (ours) : NOT_OURS;                       \
		result_ == NOT_OURS ? (theirs) : vb_as_minus_one(result_);                         \
	})

/* Its callers are out of line, so that other paths need no room on the stack for a file. */
static int find(const char *path, struct vb_sysfs_file *file)
{
	int found = vb_sysfs_look_up(path, file);

	return found > 0 ? 0 : found ? found : NOT_OURS;
}

VB_COLD static int open_ours(const char *path, int flags)
{
	struct vb_sysfs_file file;
	int result = find(path, &file);

	if (result)
		return result;
	/* The kernel would resolve names relative to a folder's descriptor, so there is none. */
	if (S_ISDIR(file.mode))
		return -EOPNOTSUPP;
	if (flags & O_DIRECTORY)
		return -ENOTDIR;
	if (S_ISCHR(file.mode))
		result = next_open()("/dev/null", flags & (O_ACCMODE | O_CLOEXEC | O_NONBLOCK));
	else if ((flags & O_ACCMODE) == O_RDONLY)
		result = vb_sysfs_open(&file, flags & O_CLOEXEC);
	else
		return -EACCES;
	return result < 0 ? -errno : result;
}

#define MODE_AFTER(flags)                                                                          \
	({                                                                                         \
		va_list rest_;                                                                     \
		va_start(rest_, flags);                                                            \
		mode_t mode_ = (flags)&O_CREAT || ((flags)&O_TMPFILE) == O_TMPFILE                 \
				       ? va_arg(rest_, mode_t)                                     \
				       : 0;                                                        \
		va_end(rest_);                                                                     \
		mode_;                                                                             \
	})

VB_API VB_UNCHECKED int open(const char *path, int flags, ...)
{
	return EITHER(path, open_ours(path, flags), next_open()(path, flags, MODE_AFTER(flags)));
}

VB_API VB_UNCHECKED int __open_2(const char *path, int flags)
{
	return EITHER(path, open_ours(path, flags), next___open_2()(path, flags));
}

VB_API VB_UNCHECKED int openat(int folder, const char *path, int flags, ...)
{
	return EITHER(path, open_ours(path, flags),
		      next_openat()(folder, path, flags, MODE_AFTER(flags)));
}

VB_API VB_UNCHECKED FILE *fopen(const char *path, const char *mode)
{
	int fd = NOT_OURS;

	if (vb_path_may_be_ours(path))
		fd = open_ours(path, (strpbrk(mode, "wa+") ? O_RDWR : O_RDONLY) |
					     (strchr(mode, 'e') ? O_CLOEXEC : 0));
	if (fd == NOT_OURS)
		return next_fopen()(path, mode);
	FILE *stream = vb_as_errno(fd) ? NULL : fdopen(fd, mode);

	if (!stream && fd >= 0)
		close(fd);
	return stream;
}

VB_COLD static int stat_ours(const char *path, struct stat *status)
{
	struct vb_sysfs_file file;
	int error = find(path, &file);

	if (!error)
		*status = (struct stat){
			.st_ino = file.inode,
			.st_mode = file.mode,
			.st_nlink = 1,
			.st_size = S_ISREG(file.mode) ? SYSFS_FILE_SIZE : 0,
			.st_blksize = SYSFS_FILE_SIZE,
		};
	return error;
}

VB_COLD static int statx_ours(const char *path, struct statx *status)
{
	struct stat plain;
	int error = stat_ours(path, &plain);

	if (!error)
		*status = (struct statx){
			.stx_mask = STATX_BASIC_STATS,
			.stx_ino = plain.st_ino,
			.stx_mode = plain.st_mode,
			.stx_nlink = plain.st_nlink,
			.stx_size = plain.st_size,
			.stx_blksize = plain.st_blksize,
		};
	return error;
}

VB_API VB_UNCHECKED int stat(const char *path, struct stat *status)
{
	return EITHER(path, stat_ours(path, status), next_stat()(path, status));
}

VB_API VB_UNCHECKED int lstat(const char *path, struct stat *status)
{
	return EITHER(path, stat_ours(path, status), next_lstat()(path, status));
}

VB_API VB_UNCHECKED int __xstat(int version, const char *path, struct stat *status)
{
	return stat(path, status);
}

VB_API VB_UNCHECKED int __lxstat(int version, const char *path, struct stat *status)
{
	return lstat(path, status);
}

VB_API VB_UNCHECKED int fstatat(int folder, const char *path, struct stat *status, int flags)
{
	return EITHER(path, stat_ours(path, status), next_fstatat()(folder, path, status, flags));
}

VB_API VB_UNCHECKED int statx(int folder, const char *path, int flags, unsigned int mask,
			      struct statx *status)
{
	return EITHER(path, statx_ours(path, status),
		      next_statx()(folder, path, flags, mask, status));
}

VB_COLD static int access_ours(const char *path, int wanted)
{
	struct stat status;
	int error = stat_ours(path, &status);

	return error ? error : wanted & ~status.st_mode & S_IRWXO ? -EACCES : 0;
}

VB_API VB_UNCHECKED int access(const char *path, int wanted)
{
	return EITHER(path, access_ours(path, wanted), next_access()(path, wanted));
}

VB_API VB_UNCHECKED int eaccess(const char *path, int wanted)
{
	return EITHER(path, access_ours(path, wanted), next_eaccess()(path, wanted));
}

VB_API VB_UNCHECKED int faccessat(int folder, const char *path, int wanted, int flags)
{
	return EITHER(path, access_ours(path, wanted),
		      next_faccessat()(folder, path, wanted, flags));
}

/* Our files are no links and have no attributes, which is not the same as being absent. */
VB_COLD static int refuse_ours(const char *path, int reason)
{
	int error = access_ours(path, F_OK);

	return error ? error : -reason;
}

VB_API VB_UNCHECKED ssize_t readlink(const char *path, char *target, size_t size)
{
	return EITHER(path, refuse_ours(path, EINVAL), next_readlink()(path, target, size));
}

VB_API VB_UNCHECKED ssize_t getxattr(const char *path, const char *name, void *value, size_t size)
{
	return EITHER(path, refuse_ours(path, ENODATA), next_getxattr()(path, name, value, size));
}

VB_API VB_UNCHECKED ssize_t lgetxattr(const char *path, const char *name, void *value, size_t size)
{
	return EITHER(path, refuse_ours(path, ENODATA), next_lgetxattr()(path, name, value, size));
}

/* Before glibc 2.36, dlsym finds the oldest realpath, which refuses to allocate. */
VB_UNCHECKED static char *realpath_theirs(const char *path, char *resolved)
{
	return resolved ? next_realpath()(path, resolved) : canonicalize_file_name(path);
}

VB_COLD static char *realpath_ours(const char *path, char *resolved)
{
	struct vb_sysfs_file file;
	int error = find(path, &file);

	if (error)
		return error == NOT_OURS ? realpath_theirs(path, resolved)
					 : vb_as_null(error, NULL);
	return resolved ? memcpy(resolved, file.path, strlen(file.path) + 1) : strdup(file.path);
}

VB_API VB_UNCHECKED char *realpath(const char *path, char *resolved)
{
	return (vb_path_may_be_ours(path) ? realpath_ours : realpath_theirs)(path, resolved);
}

VB_API VB_UNCHECKED char *__realpath_chk(const char *path, char *resolved, size_t size)
{
	if (vb_path_may_be_ours(path) && size >= PATH_MAX)
		return realpath_ours(path, resolved);
	return next___realpath_chk()(path, resolved, size);
}

VB_ALSO_NAMED(open64, open);
VB_ALSO_NAMED(__open64_2, __open_2);
VB_ALSO_NAMED(openat64, openat);
VB_ALSO_NAMED(fopen64, fopen);
VB_ALSO_NAMED(stat64, stat);
VB_ALSO_NAMED(lstat64, lstat);
VB_ALSO_NAMED(__xstat64, __xstat);
VB_ALSO_NAMED(__lxstat64, __lxstat);
VB_ALSO_NAMED(fstatat64, fstatat);
VB_ALSO_NAMED(euidaccess, eaccess);
