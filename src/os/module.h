/* The program and its libraries, as the dynamic loader has placed them. */
#pragma once

#include <stdint.h>

struct vb_module_address {
	const char *path; /* empty if no module holds the address; valid until the next call */
	uintptr_t offset; /* as the module's own symbols count */
};

struct vb_module_address vb_module_find(const void *address);
