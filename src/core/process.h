/* What becomes of the library when the process forks or exits. */
#pragma once

/* Called once, before anything is opened. */
int vb_process_watch(void);
/* Keeps state that a forked child cannot free from looking like the program's leak. */
void vb_process_abandon(void *state);
