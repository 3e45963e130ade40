/* The rules, which both a checked process and its supervisor know. */
#pragma once

enum vb_rule {
	VB_RULE_USE_AFTER_DESTROY,
	VB_RULE_DOUBLE_DESTROY,
	VB_RULE_DESTROYED_WHILE_POLLED,
	VB_RULE_LIVE_CHILDREN,
	VB_RULE_ID_BEFORE_QP,
	VB_RULE_QP_BEHIND_ID,
	VB_RULE_USED_AFTER_FORK,
	VB_RULE_BUFFER_RELEASED,
	VB_RULE_BUFFER_MODIFIED,
	VB_RULE_STALE_REGISTRATION,
	VB_RULE_UNACKNOWLEDGED_EVENTS,
	VB_RULE_ENDLESS_WAIT,
	VB_RULE_CQ_OVERRUN,
	VB_RULE_SEND_QUEUE_FULL,
	VB_RULE_LOCAL_ACCESS,
	VB_RULE_REMOTE_ACCESS,
	VB_RULE_RNR_EXHAUSTED,
	VB_RULE_PATH_MISMATCH,
	VB_RULE_MISSING_STAMP,
	VB_RULE_EARLY_OWNER,
	VB_RULE_HEADROOM_USED,
	VB_RULE_MALFORMED_ENTRY,
	VB_RULE_LEAK,
	VB_RULE_REFUSED_CALL,
	VB_RULE_FLUSHED_WORK,
	VB_RULES,
};

extern const struct vb_rule_text {
	const char *name, *summary, *fix;
} vb_rules[VB_RULES];

/* Only an error fails the run. */
enum vb_level {
	VB_LEVEL_ERROR,
	VB_LEVEL_WARNING,
	VB_LEVEL_NOTE,
	VB_LEVELS,
};

extern const char *const vb_level_names[VB_LEVELS];

enum vb_finding_flags {
	VB_FINDING_FATAL = 1,	    /* the process can never go on, so the supervisor ends it */
	VB_FINDING_PROVISIONAL = 2, /* a negative count may take it back */
	VB_FINDING_IF_FAILED = 4,   /* of interest only if the command fails */
};

#define VB_EXIT_FINDINGS 66
