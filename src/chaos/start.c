#include "chaos/chaos.h"

static void forget(void)
{
	vb_shadows_forget();
	vb_cm_delays_forget();
	vb_outages_forget();
	vb_plans_reset();
}

/* What is still held back has not completed, so nothing is owed for it. */
static void exit_process(void)
{
}

int vb_chaos_start(const struct vb_config *config)
{
	static struct vb_process_observer process = { .forget = forget, .exit = exit_process };
	bool fails = config->fail[0];

	if (!config->chaos && !fails)
		return 0;
	int error = vb_plans_load(config);

	if (error)
		return error;
	vb_process_observe(&process);
	vb_observe(&vb_shadow_maker);
	if (fails) {
		vb_observe(&vb_outage_observer);
		vb_observe(&vb_fail_observer);
	}
	vb_observe(&vb_gate_observer);
	if (config->chaos) {
		vb_chaos_seed(config->seed);
		vb_observe(&vb_completion_observer);
		vb_observe(&vb_event_observer);
		vb_observe(&vb_packet_observer);
	}
	vb_observe(&vb_shadow_reaper);
	return 0;
}
