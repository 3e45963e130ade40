/* From addresses to functions and lines, by the files alone: the process may be gone. */
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/check/supervisor.h"

#define MODULES_OPEN 32

/* From libstdc++. */
char *demangle(const char *name, char *buffer, size_t *size, int *status) __asm__("__cxa_demangle");

static struct module {
	struct stat file;
	Dwfl *session;
	Dwfl_Module *symbols;
} modules[MODULES_OPEN];

static Dwfl_Module *open_module(const char *path)
{
	static const Dwfl_Callbacks callbacks = {
		.find_elf = dwfl_build_id_find_elf,
		.find_debuginfo = dwfl_standard_find_debuginfo,
		.section_address = dwfl_offline_section_address,
	};
	static unsigned int opened;
	struct stat file;

	if (stat(path, &file) || !S_ISREG(file.st_mode))
		return NULL;
	/* The command may build a program again under the same name. */
	for (struct module *known = modules; known < modules + MODULES_OPEN; known++)
		if (known->file.st_ino == file.st_ino && known->file.st_dev == file.st_dev &&
		    !memcmp(&known->file.st_mtim, &file.st_mtim, sizeof(file.st_mtim)))
			return known->symbols;

	struct module *module = &modules[opened++ % MODULES_OPEN];

	dwfl_end(module->session);
	*module = (struct module){ file, dwfl_begin(&callbacks), NULL };
	if (module->session) {
		module->symbols = dwfl_report_elf(module->session, path, path, -1, 0, true);
		dwfl_report_end(module->session, NULL, NULL);
	}
	return module->symbols;
}

/* Clang writes no table of address ranges, so the units are searched. */
static Dwarf_Die *find_unit(Dwfl_Module *module, Dwarf_Addr address, Dwarf_Addr *bias)
{
	Dwarf_Die *unit = dwfl_module_addrdie(module, address, bias);

	if (unit && dwarf_haspc(unit, address - *bias) > 0)
		return unit;
	for (unit = NULL; (unit = dwfl_module_nextcu(module, unit, bias));)
		if (dwarf_haspc(unit, address - *bias) > 0)
			break;
	return unit;
}

struct frame {
	const char *module, *function, *file, *folder;
	uintptr_t offset;
	int line;
};

static bool has_reached_main(const json_t *frames)
{
	const char *last =
		vb_json_get(json_array_get(frames, json_array_size(frames) - 1), "function");

	return last && (!strcmp(last, "main") || !strcmp(last, "start_thread") ||
			!strcmp(last, "__libc_start_call_main"));
}

/* A stack starts at the program's own call, not in Verbena or the RDMA headers. */
static bool is_ours(const struct frame *frame)
{
	return !fnmatch("*/lib/verbena/lib*.so*", frame->module, 0) ||
	       (frame->file && (!fnmatch("*/infiniband/verbs.h", frame->file, 0) ||
				!fnmatch("*/rdma/rdma_verbs.h", frame->file, 0)));
}

static void append(json_t *frames, const struct frame *frame)
{
	if (json_array_size(frames) ? has_reached_main(frames) : is_ours(frame))
		return;
	json_t *object = json_object();

	if (frame->function) {
		/* Without the suffix of a copy that the compiler made, or of a symbol's version. */
		char *name =
			vb_format("%.*s", (int)strcspn(frame->function, ".@"), frame->function);
		char *plain = strncmp(name, "_Z", 2) ? NULL : demangle(name, NULL, NULL, NULL);

		json_object_set_new(object, "function", vb_json_text(plain ?: name));
		free(plain);
		free(name);
	}
	if (frame->file && frame->line > 0) {
		bool relative = frame->file[0] != '/' && frame->folder;
		char *path = vb_format("%s%s%s", relative ? frame->folder : "", relative ? "/" : "",
				       frame->file);
		/* Builds out of tree name their sources by way of "..". */
		char *direct = path[0] == '/' ? realpath(path, NULL) : NULL;

		json_object_set_new(object, "file", vb_json_text(direct ?: path));
		json_object_set_new(object, "line", json_integer(frame->line));
		free(direct);
		free(path);
	}
	json_object_set_new(object, "module", vb_json_text(frame->module));
	json_object_set_new(object, "offset", json_sprintf("%#" PRIxPTR, frame->offset));
	json_array_append_new(frames, object);
}

static const char *text_of(Dwarf_Die *entry, unsigned int name)
{
	Dwarf_Attribute attribute;

	return dwarf_formstring(dwarf_attr_integrate(entry, name, &attribute));
}

static Dwarf_Word number_of(Dwarf_Die *entry, unsigned int name)
{
	Dwarf_Attribute attribute;
	Dwarf_Word value = 0;

	dwarf_formudata(dwarf_attr(entry, name, &attribute), &value);
	return value;
}

/* Appends each inlined function, and leaves `frame` at the call in the one that holds them. */
static void append_inlined(json_t *frames, struct frame *frame, Dwarf_Die *unit, Dwarf_Addr address)
{
	Dwarf_Die *innermost = NULL, *scopes = NULL;
	Dwarf_Files *files = NULL;
	int count = dwarf_getscopes(unit, address, &innermost) > 0
			    ? dwarf_getscopes_die(innermost, &scopes)
			    : 0;

	dwarf_getsrcfiles(unit, &files, NULL);
	for (int i = 0; i < count && dwarf_tag(&scopes[i]) != DW_TAG_subprogram; i++) {
		struct frame inlined = *frame;

		if (dwarf_tag(&scopes[i]) != DW_TAG_inlined_subroutine)
			continue;
		inlined.function =
			text_of(&scopes[i], DW_AT_linkage_name) ?: text_of(&scopes[i], DW_AT_name);
		append(frames, &inlined);
		frame->file =
			dwarf_filesrc(files, number_of(&scopes[i], DW_AT_call_file), NULL, NULL);
		frame->line = (int)number_of(&scopes[i], DW_AT_call_line);
	}
	free(innermost);
	free(scopes);
}

void vb_frames_append(json_t *frames, const char *module, uintptr_t offset)
{
	struct frame frame = { .module = module, .offset = offset };
	Dwfl_Module *symbols = open_module(module);
	/* A return address may belong to the line after the call. */
	Dwarf_Addr address = offset - 1, bias = 0;
	Dwarf_Die *unit = symbols ? find_unit(symbols, address, &bias) : NULL;
	GElf_Off distance;
	GElf_Sym symbol;

	if (symbols) {
		frame.function = dwfl_module_addrinfo(symbols, address, &distance, &symbol, NULL,
						      NULL, NULL);
		if (frame.function && distance >= symbol.st_size)
			frame.function = NULL;
	}
	if (unit) {
		Dwarf_Line *line = dwarf_getsrc_die(unit, address - bias);

		frame.folder = text_of(unit, DW_AT_comp_dir);
		frame.file = dwarf_linesrc(line, NULL, NULL);
		dwarf_lineno(line, &frame.line);
		append_inlined(frames, &frame, unit, address - bias);
	}
	append(frames, &frame);
}
