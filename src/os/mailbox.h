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

/* How a descendant reaches a mailbox. Its messages must begin with the token. */
struct vb_mail_address {
	char name[64], token[32];
	int inherited;
};

/* From a variable that holds "NAME FD TOKEN". Without one, the name is empty. */
struct vb_mail_address vb_mail_address_in(const char *variable);
/* Blocks while the mailbox is full, and is no cancellation point. */
bool vb_mailbox_send(const struct vb_mail_address *to, const void *message, size_t size);
