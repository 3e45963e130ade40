/* The rules of --fail, as text and as data. The command and the library both read them here. */
#pragma once

#include <infiniband/verbs.h>

#include "config/config.h"

#define VB_FAIL_MAX_RULES 32
#define VB_FAIL_TEXT_MAX 128

enum vb_fail_kind {
	VB_FAIL_CALL,
	VB_FAIL_SEND,
	VB_FAIL_RECEIVE,
	VB_FAIL_MEMLOCK,
	/* These begin at a send or at a time. */
	VB_FAIL_PORT_DOWN,
	VB_FAIL_LINK_CUT,
	VB_FAIL_LINK_DELAY,
	VB_FAIL_REMOVE,
};

/* What a verb's handle is, and so how to find its device. */
enum vb_verb_subject {
	VB_ON_NOTHING,
	VB_ON_CONTEXT,
	VB_ON_OBJECT,
	VB_ON_QP,
	VB_ON_CM_ID,
};

/* A call that has a way to report failure. */
struct vb_verb {
	const char *name;
	enum vb_verb_subject subject;
	bool outlives_device;
	bool needs_link;
};

/* Ends with an entry whose name is NULL. */
extern const struct vb_verb vb_verbs[];
const struct vb_verb *vb_verb_find(const char *name);

struct vb_fail_rule {
	char text[VB_FAIL_TEXT_MAX];
	enum vb_fail_kind kind;
	const struct vb_verb *verb;
	const struct vb_device_config *device; /* NULL for any */
	uint64_t qp;			       /* its place in the order of creation; 0 for any */
	uint64_t nth;			       /* 0 if it begins at `time` instead */
	bool onwards;
	uint64_t time;
	uint64_t value; /* an errno, a status, bytes, or nanoseconds, of which 0 is for good */
};

struct vb_fail_rules {
	struct vb_fail_rule list[VB_FAIL_MAX_RULES];
	unsigned int count;
};

/* One line for each form, up to a NULL. */
extern const char *const vb_fail_forms[];

/* Reads `config->fail`. On failure, `why` quotes the bad rule and says what is wrong with it. */
bool vb_fail_rules_parse(struct vb_fail_rules *rules, const struct vb_config *config, char *why,
			 size_t why_size);
