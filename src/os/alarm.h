/* A descriptor that is readable while another one is, or once a set time has passed. */
#pragma once

#include <stdint.h>

struct vb_alarm {
	int fd, timer;
};

int vb_alarm_open(struct vb_alarm *alarm, int watched);
void vb_alarm_close(const struct vb_alarm *alarm);
/* Silences the alarm, and has it ring after `delay`, which may be zero or VB_NEVER. */
void vb_alarm_set(const struct vb_alarm *alarm, uint64_t delay);
