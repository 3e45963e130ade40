#include "drivers/isal.h"

#include <dlfcn.h>
#include <errno.h>

#include "core/log.h"
#include "wire/crc.h"

int vb_isal_load(const char *device_name)
{
	void *library = dlopen("libisal.so.2", RTLD_NOW | RTLD_LOCAL);
	struct vb_crc_routines routines = { 0 };

	if (library) {
		routines.iscsi = dlsym(library, "crc32_iscsi");
		routines.gzip = dlsym(library, "crc32_gzip_refl");
	}
	if (!routines.iscsi || !routines.gzip) {
		vb_log_error("%s needs ISA-L (the package libisal2) for its CRCs: %s", device_name,
			     dlerror());
		return -ELIBACC;
	}
	vb_crc_use(routines);
	return 0;
}
