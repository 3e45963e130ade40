/* Listing the devices' folders. Every call that takes a DIR is here, since ours are not libc's. */
#include <dirent.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "abi/call.h"
#include "abi/shim/path.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* programs still call readdir_r */

#define LISTINGS_MAX 64

typedef int filter_fn(const struct dirent *);
typedef int order_fn(const struct dirent **, const struct dirent **);

struct listing {
	struct vb_sysfs_file folder;
	size_t at;
	struct dirent entry;
};

/* A DIR of ours is the address of a slot, so one comparison tells it from libc's. */
static struct listing *_Atomic slots[LISTINGS_MAX];

VB_DEFINE_NEXT(opendir);
VB_DEFINE_NEXT(closedir);
VB_DEFINE_NEXT(readdir);
VB_DEFINE_NEXT(readdir_r);
VB_DEFINE_NEXT(rewinddir);
VB_DEFINE_NEXT(seekdir);
VB_DEFINE_NEXT(telldir);
VB_DEFINE_NEXT(dirfd);
VB_DEFINE_NEXT(scandir);

VB_UNCHECKED static struct listing *listing_of(DIR *folder)
{
	size_t offset = (uintptr_t)folder - (uintptr_t)slots;

	return offset < sizeof(slots) ? slots[offset / sizeof(slots[0])] : NULL;
}

static DIR *give_slot(struct listing *listing)
{
	for (size_t i = 0; i < LISTINGS_MAX; i++) {
		struct listing *none = NULL;

		if (atomic_compare_exchange_strong(&slots[i], &none, listing))
			return (DIR *)&slots[i];
	}
	return vb_as_null(-EMFILE, NULL);
}

VB_COLD static DIR *opendir_ours(const char *path)
{
	struct listing *listing = calloc(1, sizeof(*listing));
	int found = listing ? vb_sysfs_look_up(path, &listing->folder) : -ENOMEM;

	if (found > 0 && !S_ISDIR(listing->folder.mode))
		found = -ENOTDIR;
	DIR *folder = found > 0 ? give_slot(listing) : NULL;

	if (folder)
		return folder; // NOLINT(clang-analyzer-unix.Malloc): the slot holds it
	free(listing);
	return found ? vb_as_null(found, NULL) : next_opendir()(path);
}

VB_API VB_UNCHECKED DIR *opendir(const char *path)
{
	return vb_path_may_be_ours(path) ? opendir_ours(path) : next_opendir()(path);
}

VB_API VB_UNCHECKED int closedir(DIR *folder)
{
	if (!listing_of(folder))
		return next_closedir()(folder);
	free(atomic_exchange((struct listing * _Atomic *)folder, NULL));
	return 0;
}

static struct dirent *read_ours(struct listing *listing)
{
	if (listing->at >= listing->folder.size)
		return NULL;
	const char *record = listing->folder.content + listing->at;
	size_t name_size = strlen(record + 1) + 1;

	listing->at += 1 + name_size;
	listing->entry = (struct dirent){
		.d_ino = listing->folder.inode + listing->at,
		.d_off = (off_t)listing->at,
		.d_reclen = (unsigned short)(offsetof(struct dirent, d_name) + name_size),
		.d_type = (unsigned char)record[0],
	};
	memcpy(listing->entry.d_name, record + 1, name_size);
	return &listing->entry;
}

VB_API VB_UNCHECKED struct dirent *readdir(DIR *folder)
{
	struct listing *listing = listing_of(folder);

	return listing ? read_ours(listing) : next_readdir()(folder);
}

VB_API VB_UNCHECKED int readdir_r(DIR *folder, struct dirent *entry, struct dirent **result)
{
	struct listing *listing = listing_of(folder);

	if (!listing)
		return next_readdir_r()(folder, entry, result);
	const struct dirent *next = read_ours(listing);

	*result = next ? memcpy(entry, next, next->d_reclen) : NULL;
	return 0;
}

VB_API VB_UNCHECKED void seekdir(DIR *folder, long position)
{
	struct listing *listing = listing_of(folder);

	if (listing)
		listing->at = (size_t)position;
	else
		next_seekdir()(folder, position);
}

VB_API VB_UNCHECKED void rewinddir(DIR *folder)
{
	if (listing_of(folder))
		seekdir(folder, 0);
	else
		next_rewinddir()(folder);
}

VB_API VB_UNCHECKED long telldir(DIR *folder)
{
	struct listing *listing = listing_of(folder);

	return listing ? (long)listing->at : next_telldir()(folder);
}

VB_API VB_UNCHECKED int dirfd(DIR *folder)
{
	return listing_of(folder) ? vb_as_minus_one(-ENOTSUP) : next_dirfd()(folder);
}

static int collect(DIR *folder, struct dirent ***entries, filter_fn *filter)
{
	struct dirent **all = NULL;
	int count = 0;

	for (const struct dirent *entry; (entry = readdir(folder));) {
		if (filter && !filter(entry))
			continue;
		struct dirent **grown = reallocarray(all, (size_t)count + 1, sizeof(void *));

		all = grown ? grown : all;
		if (!grown || !(all[count] = malloc(sizeof(*entry)))) {
			while (count)
				free(all[--count]);
			free(all);
			return -ENOMEM;
		}
		memcpy(all[count++], entry, entry->d_reclen);
	}
	*entries = all;
	return count;
}

VB_API VB_UNCHECKED int scandir(const char *path, struct dirent ***entries, filter_fn *filter,
				order_fn *order)
{
	if (!vb_path_may_be_ours(path))
		return next_scandir()(path, entries, filter, order);
	DIR *folder = opendir_ours(path);

	if (!folder)
		return -1;
	int count = collect(folder, entries, filter);

	closedir(folder);
	if (count > 0 && order)
		qsort(*entries, (size_t)count, sizeof(void *), (__compar_fn_t)order);
	return vb_as_minus_one(count);
}

VB_ALSO_NAMED(readdir64, readdir);
VB_ALSO_NAMED(readdir64_r, readdir_r);
VB_ALSO_NAMED(scandir64, scandir);
