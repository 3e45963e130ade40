/* The options of `verbena run`, as the command and the library both read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VB_MAX_DEVICES 16
#define VB_DEVICE_NAME_MAX 64
#define VB_INTERFACE_MAX 16
#define VB_DRIVER_MAX 1024
#define VB_DEVICE_TEXT_MAX (2 * VB_DRIVER_MAX + VB_DEVICE_NAME_MAX + 16)
#define VB_FABRIC_NAME_MAX 32
#define VB_FABRIC_MAX 4096
#define VB_REASON_MAX 256 /* enough for any `why` below */

/* Set for checked processes to "NAME FD TOKEN": how they reach their supervisor. "0" is none. */
#define VB_SUPERVISOR_VARIABLE "VERBENA_SUPERVISOR"
/* The same for the other two duties, which a nested run may take over one by one. */
#define VB_CHAOS_SUPERVISOR_VARIABLE "VERBENA_CHAOS_SUPERVISOR"
#define VB_FAIL_SUPERVISOR_VARIABLE "VERBENA_FAIL_SUPERVISOR"

enum vb_device_kind {
	VB_DEVICE_IB,
	VB_DEVICE_IWARP,
	VB_DEVICE_ROCE,
	VB_DEVICE_LINK,
};

enum vb_verbosity {
	VB_QUIET,
	VB_ERRORS,
	VB_DEBUG,
};

enum vb_crc_policy {
	VB_CRC_TO_OTHER_HOSTS,
	VB_CRC_ALWAYS,
	VB_CRC_IF_ASKED,
};

struct vb_device_config {
	enum vb_device_kind kind;
	char name[VB_DEVICE_NAME_MAX];
	char interface[VB_INTERFACE_MAX]; /* empty if none was named */
	char driver[VB_DRIVER_MAX];	  /* a link's file, as an absolute path */
};

struct vb_config {
	struct vb_device_config devices[VB_MAX_DEVICES];
	unsigned int device_count;
	uint32_t vendor_id;
	uint32_t part_id;
	char fabric[VB_FABRIC_MAX]; /* a name, or an absolute path if it holds a slash */
	char capture[VB_FABRIC_MAX], trace[VB_FABRIC_MAX]; /* absolute paths, or empty */
	enum vb_verbosity verbosity;
	bool check;
	char report[VB_FABRIC_MAX], suppressions[VB_FABRIC_MAX]; /* absolute, or empty */
	enum vb_crc_policy crc;					 /* this and the next are iWARP's */
	bool client_sends_first;
	bool chaos;
	uint32_t seed;
	char fail[VB_FABRIC_MAX]; /* as typed; chaos/rule.h reads it */
};

/* One option, which is both a flag of the command and an environment variable. */
struct vb_option {
	const char *flag;
	const char *variable;
	const char *argument; /* its name in the help; NULL for a switch */
	const char *help;
	const char *overrides; /* the variable of a switch that this flag turns off */
	bool is_list;	       /* a repeated flag adds to the list */
	bool (*parse)(struct vb_config *config, char *text, char *why, size_t why_size);
};

/* Ends with an entry whose flag is NULL. */
extern const struct vb_option vb_options[];

/* Applies one value. On failure, `why` says what is wrong with it, without naming the option. */
bool vb_option_apply(const struct vb_option *option, struct vb_config *config, const char *value,
		     char *why, size_t why_size);

/* Writes a device as --device takes it. */
void vb_device_format(const struct vb_device_config *device, char text[VB_DEVICE_TEXT_MAX]);

char *vb_trim(char *text);
/* Ends `text` at the first `separator`. Returns what followed it, trimmed, or NULL. */
char *vb_split(char *text, char separator);
/* Replaces the bytes that a terminal could obey instead of showing. */
void vb_make_printable(char *text);

/* Reads the VERBENA_* variables over the defaults. On failure, `why` names the bad one. */
bool vb_config_load(struct vb_config *config, char *why, size_t why_size);
