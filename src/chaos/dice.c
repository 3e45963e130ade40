#include "chaos/dice.h"

#define FIRST_TURNS 32
#define EARLY_TURNS 1024
#define HALVINGS 8

static bool on;
static uint64_t run_seed;

void vb_chaos_seed(uint64_t seed)
{
	on = true;
	run_seed = seed;
}

bool vb_chaos_is_on(void)
{
	return on;
}

/* One step of SplitMix64. */
static uint64_t mix(uint64_t value)
{
	value += UINT64_C(0x9e3779b97f4a7c15);
	value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
	return value ^ value >> 31;
}

uint64_t vb_chaos_draw(struct vb_chaos_question question)
{
	return mix(mix(mix(mix(run_seed) + question.topic) + question.subject) + question.turn);
}

static unsigned int odds_at(uint64_t turn)
{
	if (turn < FIRST_TURNS)
		return 3;
	return turn < EARLY_TURNS ? 16 : 256;
}

uint32_t vb_chaos_pick(struct vb_chaos_question question)
{
	uint64_t bits = vb_chaos_draw(question);

	return on && (uint32_t)bits % odds_at(question.turn) == 0 ? (uint32_t)(bits >> 32) : 0;
}

uint64_t vb_chaos_delay(struct vb_chaos_question question, uint64_t longest)
{
	uint32_t bits = vb_chaos_pick(question);

	return bits ? longest >> bits % HALVINGS : 0;
}
