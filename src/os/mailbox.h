/* Datagrams from any descendant of a process to that process. No file is involved. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/*
 * Returns the mailbox or -1. A name reaches it from a process that has closed its descriptors, and
 * `inherited`, which stays open across exec, from one in another network namespace.
 */
int vb_mailbox_open(const char *name, int *inherited);
/* Returns the size, or -1 if nothing waits. */
ssize_t vb_mailbox_receive(int mailbox, void *message, size_t size, pid_t *sender);
/* Blocks while the mailbox is full, and is no cancellation point. */
bool vb_mailbox_send(const char *name, int inherited, const void *message, size_t size);
