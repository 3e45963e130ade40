/* The options of `verbena run`, as the command and the library both read them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VB_MAX_DEVICES 16
#define VB_DEVICE_NAME_MAX 64
#define VB_INTERFACE_MAX 16
#define VB_FABRIC_NAME_MAX 32
#define VB_FABRIC_MAX 4096

enum vb_device_kind {
	VB_DEVICE_IB,
};

enum vb_verbosity {
	VB_QUIET,
	VB_ERRORS,
	VB_DEBUG,
};

struct vb_device_config {
	enum vb_device_kind kind;
	char name[VB_DEVICE_NAME_MAX];
	char interface[VB_INTERFACE_MAX]; /* empty if none was named */
};

struct vb_config {
	struct vb_device_config devices[VB_MAX_DEVICES];
	unsigned int device_count;
	uint32_t vendor_id;
	uint32_t part_id;
	char fabric[VB_FABRIC_MAX]; /* a name, or an absolute path if it holds a slash */
	enum vb_verbosity verbosity;
};

/* Reads the VERBENA_* variables over the defaults. On failure, `why` names the bad one. */
bool vb_config_load(struct vb_config *config, char *why, size_t why_size);
