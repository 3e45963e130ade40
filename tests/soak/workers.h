/* Processes that hold conversations when the test tells them to. */
#pragma once

#include "conversation.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#else
#define SANITIZED false
#endif

/* Shared with the workers that are started afterwards. */
struct conversation *conversation_new(void);
void conversation_reset(struct conversation *conversation, unsigned int number, bool by_hand);
void assert_succeeded(const struct conversation *conversation);

/* release_now() kills it. `settle` may be NULL. */
struct peer *worker_start(void (*settle)(void));
void worker_begin(struct peer *worker, struct conversation *conversation, enum role role);
void worker_await(struct peer *worker);
/* Has it call exit(), and releases it. */
void worker_dismiss(struct peer *worker);
/* A whole conversation, which must succeed. */
void hold(struct conversation *conversation, struct peer *client, struct peer *server);

struct census {
	long descriptors, threads, mappings;
	long large_blocks;
	long heap, memory_files; /* in bytes */
};

struct census worker_census(struct peer *worker);
/* Waits until the worker holds no more than it did, and returns what it holds. */
struct census assert_no_growth(struct peer *worker, struct census before);
void print_growth(const char *who, struct census before, struct census after);

/* NULL for a fabric that has only a name. */
const char *fabric_folder(void);
void assert_fabric_is_empty(void);
