/* fuzz [COUNT]: runs a target on seeded random inputs, with no need for libFuzzer. */
#include "fuzz.h"

#define LONGEST_INPUT 600

int main(int argc, char **argv)
{
	const struct fuzz_target *target = fuzz_start();
	long count = argc > 1 ? strtol(argv[1], NULL, 10) : 200;
	unsigned short seed[3] = { 1, 2, 3 };
	uint8_t bytes[LONGEST_INPUT];

	for (long round = 0; round < count; round++) {
		size_t size = nrand48(seed) % sizeof(bytes);

		for (size_t i = 0; i < size; i++)
			bytes[i] = (uint8_t)(nrand48(seed) >> 16);
		target->run(&(struct input){ bytes, size });
	}
	if (!(target->goals & ~goals_reached))
		return 0;
	fprintf(stderr, "%s never reached the goals %#x\n", target->name,
		target->goals & ~goals_reached);
	return 1;
}
