#include "core/hooks.h"

#include "core/lock.h"
#include "core/roster.h"
#include "core/tap.h"

struct vb_observer *vb_observers;
const struct vb_tap *vb_tap;

int vb_observers_start(const struct vb_config *config)
{
	int error = 0;

	for (size_t i = 0; !error && vb_observer_starters[i]; i++)
		error = vb_observer_starters[i](config);
	return error;
}

void vb_observe(struct vb_observer *observer)
{
	struct vb_observer **last = &vb_observers;

	vb_assert_locked();
	while (*last && *last != observer)
		last = &(*last)->next;
	*last = observer;
}

int vb_call_begin(const struct vb_call *call)
{
	return vb_hook_ask(calling, call);
}

int vb_call_uses(void *handle)
{
	return vb_hook_ask(uses, handle);
}

void vb_call_end(const struct vb_call *call, int result)
{
	vb_hook(returned, call, result);
}

void vb_handle_free(void *handle)
{
	bool enters = !vb_lock_is_mine();

	if (enters)
		vb_enter();
	vb_roster_hide(handle);
	if (!vb_hook_ask(keeps, handle, handle))
		vb_roster_free(handle);
	if (enters)
		vb_leave();
}

void vb_events_acknowledged(const struct vb_call *call, enum vb_event_kind kind, unsigned int count)
{
	if (!vb_observed())
		return;
	vb_enter();
	if (!vb_call_begin(call))
		vb_hook(acknowledged, kind, call->handle, count);
	vb_call_end(call, 0);
	vb_leave();
}
