/* What the files of the verbena command share. */
#pragma once

#include <stdbool.h>

/* The last three are what env(1) and the shells use. */
enum vb_exit_status {
	VB_EXIT_USAGE = 2,
	VB_EXIT_FAILURE = 125,
	VB_EXIT_CANNOT_RUN = 126,
	VB_EXIT_NOT_FOUND = 127,
};

struct vb_config;

struct vb_duties {
	bool check, chaos, fail;
};

/* util.c */

__attribute__((format(printf, 2, 3))) _Noreturn void vb_die(enum vb_exit_status status,
							    const char *format, ...);
/* The caller frees the result. */
__attribute__((format(printf, 1, 2), returns_nonnull)) char *vb_format(const char *format, ...);
void vb_set_variable(const char *name, const char *value);
/* Reads the variables afresh, over the last result. Exits if one is wrong. */
const struct vb_config *vb_options_in_force(void);
/* What the options need a supervisor for, and no ancestor sees to. */
struct vb_duties vb_duties_open(const struct vb_config *config);
/* Returns the status for a command that has done its work, unless its output was lost. */
int vb_finish_output(void);
/* Adds to the end of a list in an allocated string, which starts as NULL. */
void vb_append(char **list, const char *separator, const char *item);

/* options.c */

/* Turns the leading flags into VERBENA_* variables and checks them all. Returns what follows. */
char **vb_take_options(char **arguments);
_Noreturn void vb_exit_with_help(void);

/* link.c */

void vb_try_link_drivers(void);

/* recording.c */

void vb_start_recordings(void);

/* preload.c */

/* The variables that vb_set_preload() may change, up to a NULL. */
extern const char *const vb_preload_variables[];

/* The caller frees the result. */
char *vb_library_folder(void);
/* Makes the programs started from this environment load our libraries. */
void vb_set_preload(void);

/* reach.c */

/* Only a warning, because such a program may merely start others. */
void vb_warn_if_out_of_reach(const char *command);

/* check.c */

/* Becomes the command's supervisor and never returns, unless it needs none or has one. */
void vb_supervise(char **command);
