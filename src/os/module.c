#include "os/module.h"

#include <limits.h>
#include <link.h>
#include <stdlib.h>

#include "util/number.h"

static int match(struct dl_phdr_info *module, size_t size, void *argument)
{
	struct vb_module_address *at = argument;

	for (int i = 0; i < module->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &module->dlpi_phdr[i];

		if (segment->p_type == PT_LOAD &&
		    vb_range_holds(module->dlpi_addr + segment->p_vaddr, segment->p_memsz,
				   at->offset, 1)) {
			at->path = module->dlpi_name[0] ? module->dlpi_name : "/proc/self/exe";
			at->offset -= module->dlpi_addr;
			return 1;
		}
	}
	return 0;
}

struct vb_module_address vb_module_find(const void *address)
{
	static char absolute[PATH_MAX];
	struct vb_module_address at = { "", (uintptr_t)address };

	if (dl_iterate_phdr(match, &at))
		at.path = realpath(at.path, absolute) ?: "";
	return at;
}
