/* ISA-L is loaded when a network device opens, so that the others need nothing but libc. */
#pragma once

/* Makes wire/crc.h work, or says why the device cannot open and gives -ELIBACC. */
int vb_isal_load(const char *device_name);
