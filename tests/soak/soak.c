#include "soak.h"

#include <sys/random.h>

unsigned long soak_size;
unsigned int soak_seed = 1;

static bool parse(const char *text, unsigned long *number)
{
	char *end;

	*number = strtoul(text, &end, 0);
	return end != text && !*end;
}

static bool parse_seed(const char *text)
{
	unsigned long seed;

	if (strcmp(text, "random") == 0)
		return getrandom(&soak_seed, sizeof(soak_seed), 0) == sizeof(soak_seed);
	if (!parse(text, &seed))
		return false;
	soak_seed = seed;
	return true;
}

int run_soak(const struct test *tests, size_t count, int argc, char **argv)
{
	if (argc < 2 || !parse(argv[1], &soak_size) || (argc > 2 && !parse_seed(argv[2]))) {
		fprintf(stderr, "usage: %s SIZE [SEED|random [PATTERN]]\n", argv[0]);
		return 2;
	}
	printf("size %lu, seed %u\n", soak_size, soak_seed);
	fflush(stdout);
	return run_suite(tests, count, argc > 3 ? argv[3] : NULL);
}

/* SplitMix64. */
static uint64_t draw(struct dice *dice)
{
	uint64_t mixed = dice->state += 0x9e3779b97f4a7c15;

	mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
	mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
	return mixed ^ mixed >> 31;
}

struct dice dice_for(uint64_t stream)
{
	struct dice dice = { soak_seed };

	dice.state = draw(&dice) ^ stream;
	return (struct dice){ draw(&dice) };
}

uint32_t roll(struct dice *dice, uint32_t sides)
{
	return draw(dice) % sides;
}

uint32_t roll_scale(struct dice *dice, uint32_t most)
{
	uint32_t bits = 32 - __builtin_clz(most);

	return 1 + roll(dice, most >> roll(dice, bits));
}
