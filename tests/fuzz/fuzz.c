#include "fuzz.h"

#include <stdatomic.h>

#include "os/clock.h"

extern const struct fuzz_target *const __start_fuzz_targets[], *const __stop_fuzz_targets[];

unsigned int goals_reached;
static _Atomic uint64_t now = VB_SECOND;

const struct fuzz_target *fuzz_start(void)
{
	const char *name = getenv("FUZZ_TARGET");
	const struct fuzz_target *const *entry = __start_fuzz_targets;

	while (entry != __stop_fuzz_targets && (!name || strcmp((*entry)->name, name) != 0))
		entry++;
	if (entry == __stop_fuzz_targets) {
		fprintf(stderr, "set FUZZ_TARGET to the name of a file in tests/fuzz/targets\n");
		exit(2);
	}
	if ((*entry)->start)
		(*entry)->start();
	return *entry;
}

void fuzz_fail(const char *file, int line, const char *claim)
{
	fprintf(stderr, "%s:%d: not true: %s\n", file, line, claim);
	abort();
}

void take_bytes(struct input *in, void *to, size_t size)
{
	size_t present = MIN(size, in->size);

	memset(to, 0, size);
	memcpy(to, in->bytes, present);
	in->bytes += present;
	in->size -= present;
}

uint64_t take(struct input *in, size_t size)
{
	uint64_t value = 0;

	for (size_t i = 0; i < size && in->size; i++, in->size--)
		value |= (uint64_t)*in->bytes++ << 8 * i;
	return value;
}

uint32_t take_below(struct input *in, uint32_t limit)
{
	return (uint32_t)take(in, limit <= 1 << 8 ? 1 : limit <= 1 << 16 ? 2 : 4) % limit;
}

bool take_chance(struct input *in, unsigned int odds)
{
	return take(in, 1) % odds == odds - 1;
}

uint64_t take_near(struct input *in, uint64_t value)
{
	if (!take_chance(in, 32))
		return value;
	switch (take_below(in, 3)) {
	case 0:
		return value + take_below(in, 33) - 16;
	case 1:
		return value ^ UINT64_C(1) << take_below(in, 64);
	default:
		return take(in, sizeof(value));
	}
}

void damage(struct input *in, void *bytes, size_t size)
{
	for (unsigned int odds = 16; size && take_chance(in, odds); odds = 2) {
		uint8_t *byte = (uint8_t *)bytes + take_below(in, size);

		*byte += take(in, 1);
	}
}

void *exact_copy(const void *bytes, size_t size)
{
	void *copy = malloc(size);

	check(copy);
	return memcpy(copy, bytes, size);
}

void touch(const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		(void)((const volatile uint8_t *)bytes)[i];
}

void skip_time(uint64_t nanoseconds)
{
	now += nanoseconds;
}

/* The linker sends the library's calls here. libFuzzer keeps to the wall clock. */
int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
	if (clock != CLOCK_MONOTONIC)
		return __real_clock_gettime(clock, time);
	*time = vb_timespec(atomic_fetch_add(&now, VB_MICROSECOND));
	return 0;
}
