/* The observers, in the order in which they hear of each event. */
#include "core/hooks.h"

int (*const vb_observer_starters[])(const struct vb_config *config) = {
	NULL,
};
