/* What the soak tests share. Each is run as PROGRAM SIZE [SEED [PATTERN]]. */
#pragma once

#include "harness/harness.h"

/* How much to do, in the program's own unit. */
extern unsigned long soak_size;
extern unsigned int soak_seed;

/* Defines main(). Without a seed it takes 1; the seed "random" draws one. */
#define RUN_SOAK(...)                                                                              \
	int main(int argc, char **argv)                                                            \
	{                                                                                          \
		static const struct test tests[] = { __VA_ARGS__ };                                \
		return run_soak(tests, COUNT(tests), argc, argv);                                  \
	}

int run_soak(const struct test *tests, size_t count, int argc, char **argv);

/* A stream of numbers that depends only on the seed and on `stream`. */
struct dice {
	uint64_t state;
};

struct dice dice_for(uint64_t stream);
/* From 0 to sides - 1. */
uint32_t roll(struct dice *dice, uint32_t sides);
/* From 1 to `most`, with each power of two about as likely as another. */
uint32_t roll_scale(struct dice *dice, uint32_t most);
