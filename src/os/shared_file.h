/* A file that several processes add to at once. Each call returns a negative errno on failure. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Only its owner may read a file that this makes. Gives -EISDIR, or -ESPIPE for a pipe. */
int vb_shared_open(const char *path);
/*
 * Makes the descriptor one of the file's users, and gives an empty file its header. With `afresh`,
 * a file that has no other user is emptied first. Gives -EPROTO if it starts with anything else.
 */
int vb_shared_join(int fd, const void *header, size_t size, bool afresh);

/* Returns where the bytes went. After a failure, some may be there, up to the end of a block. */
off_t vb_shared_append(int fd, const void *data, size_t size);
/* If the bytes lie within one page, no signal can leave only some of them written. */
int vb_shared_overwrite(int fd, const void *data, size_t size, off_t offset);
off_t vb_shared_size(int fd);
/* Returns NULL with errno. A forked child does not get the mapping. */
void *vb_shared_map(int fd, off_t offset, size_t size);

/* A flag is any number. It stays up until the descriptor is closed. */
void vb_shared_raise_flag(int fd, uint64_t flag);
bool vb_shared_flag_is_up(int fd, uint64_t flag);
/* Both return false if another descriptor has done this. */
bool vb_shared_take_number(int fd, uint32_t number);
bool vb_shared_be_first(int fd);
/* Returns false while another descriptor has the turn. */
bool vb_shared_take_turn(int fd);
void vb_shared_end_turn(int fd);
