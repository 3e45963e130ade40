/* What the files of verbena-check share. A finding is kept as the JSON object of its report. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include "check/rules.h"
#include "cli/cli.h"
#include "cli/json/text.h"
#include "config/config.h"
#include "config/supervisor.h"

/* findings.c */

/* `command` is the path of verbena, from which the manual is found. */
void vb_findings_start(const char *command);
/* `message` ends with a NUL, and has passed the test of its token. */
void vb_findings_receive(const char *message, size_t size, pid_t sender);
/* Prints what was held back, and the summary. Returns all that was printed. */
json_t *vb_findings_conclude(bool command_failed, long *errors, long *suppressed);

/* faults.c */

void vb_faults_expect(const struct vb_config *config);
void vb_faults_receive(const char *rule);
void vb_faults_conclude(void);

/* symbols.c */

/* Appends the frames at a return address: more than one if a call was inlined. */
void vb_frames_append(json_t *frames, const char *module, uintptr_t offset);

/* suppressions.c */

/*
 * Replaces the suppressions, which then point into `text`. That has a NUL after its `size` bytes.
 * Returns NULL, or a complaint to follow the file's name, which the caller frees.
 */
char *vb_suppressions_parse(char *text, size_t size);
void vb_suppressions_load(const char *path);
bool vb_is_suppressed(const json_t *finding);

/* report.c */

/* Returns false with errno. The name says whether it is SARIF. */
bool vb_report_write(FILE *file, const char *name, json_t *findings, long suppressed);
