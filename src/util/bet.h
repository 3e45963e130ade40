/* A guess that is tried less often the more often it has been wrong. It starts as zeros. */
#pragma once

#include "util/number.h"

struct vb_bet {
	uint16_t losses, sit_out;
};

static inline bool vb_bet_place(struct vb_bet *bet)
{
	if (!bet->sit_out)
		return true;
	bet->sit_out--;
	return false;
}

static inline void vb_bet_settle(struct vb_bet *bet, bool won)
{
	bet->losses = won ? 0 : MIN(bet->losses + 1, 10);
	bet->sit_out = (uint16_t)((1U << bet->losses) / 4);
}
