#include "os/alarm.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "os/clock.h"

static int watch(int set, int fd)
{
	return epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN });
}

int vb_alarm_open(struct vb_alarm *alarm, int watched)
{
	alarm->fd = epoll_create1(EPOLL_CLOEXEC);
	if (alarm->fd < 0)
		return -errno;
	alarm->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
	if (alarm->timer >= 0 && !watch(alarm->fd, alarm->timer) && !watch(alarm->fd, watched))
		return 0;
	int error = -errno;

	vb_alarm_close(alarm);
	return error;
}

void vb_alarm_close(const struct vb_alarm *alarm)
{
	if (alarm->timer >= 0)
		close(alarm->timer);
	close(alarm->fd);
}

void vb_alarm_set(const struct vb_alarm *alarm, uint64_t delay)
{
	struct itimerspec when = { 0 };

	/* A time of zero would stop the timer, so "now" is the earliest absolute time. */
	if (delay != VB_NEVER)
		when.it_value = vb_timespec(delay ? delay : 1);
	timerfd_settime(alarm->timer, delay ? 0 : TFD_TIMER_ABSTIME, &when, NULL);
}
