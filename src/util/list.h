/* Intrusive circular lists. A node that is on no list is all zeros. */
#pragma once

#include <stdbool.h>

#include "util/compiler.h"

struct vb_list {
	struct vb_list *next, *prev;
};

#define VB_LIST_INIT(head)                                                                         \
	{                                                                                          \
		&(head), &(head)                                                                   \
	}

static inline void vb_list_init(struct vb_list *head)
{
	head->next = head->prev = head;
}

static inline bool vb_list_empty(const struct vb_list *head)
{
	return head->next == head;
}

static inline bool vb_listed(const struct vb_list *node)
{
	return node->next != NULL;
}

static inline void vb_list_append(struct vb_list *head, struct vb_list *node)
{
	node->next = head;
	node->prev = head->prev;
	head->prev->next = node;
	head->prev = node;
}

/* Does nothing to a node that is on no list. */
static inline void vb_list_remove(struct vb_list *node)
{
	if (!vb_listed(node))
		return;
	node->prev->next = node->next;
	node->next->prev = node->prev;
	node->next = node->prev = NULL;
}

#define vb_list_first(head, type, member)                                                          \
	(vb_list_empty(head) ? NULL : vb_container_of((head)->next, type, member))

/* Declares `item`. The body may remove `item`, but no other node. */
#define vb_list_each(item, head, type, member)                                                     \
	for (type * item, *item##_next = vb_container_of((head)->next, type, member);              \
	     (item = item##_next, vb_list_node_at(item, offsetof(type, member)) != (head)) &&      \
	     (item##_next = vb_container_of(item->member.next, type, member), true);)

static inline struct vb_list *vb_list_node_at(void *item, size_t offset)
{
	return (struct vb_list *)(void *)((char *)item + offset);
}
