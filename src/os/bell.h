/* A descriptor that is readable from when it is rung until it is heard. */
#pragma once

int vb_bell_open(void);
void vb_bell_ring(int bell);
/* Silences the bell, rung or not, without blocking. */
void vb_bell_clear(int bell);
/* Blocks as read(2) does: O_NONBLOCK, signals and cancellation all apply. */
int vb_bell_wait(int bell);
