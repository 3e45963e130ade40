/*
 * A fuzz target is one file in targets/ that ends with FUZZ_TARGET. It reads its input as a list
 * of choices. Zeros choose what is valid, and so do most random bytes, so that both libFuzzer and
 * the seeded run of `make test` get past keys, sequence numbers and checksums.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "util/compiler.h"

/* What is left of the input. Past its end, every choice is zero. */
struct input {
	const uint8_t *bytes;
	size_t size;
};

/* Signs that a target gets as deep as it should. The seeded run fails without them. */
enum goal {
	GOAL_ACCEPTED = 1 << 0, /* a text, or a connection */
	GOAL_REFUSED = 1 << 1,
	GOAL_WRITTEN = 1 << 2,
	GOAL_RECEIVED = 1 << 3,
	GOAL_SENT = 1 << 4,
	GOAL_FETCHED = 1 << 5,
	GOAL_TRAFFIC = GOAL_REFUSED | GOAL_WRITTEN | GOAL_RECEIVED | GOAL_SENT | GOAL_FETCHED,
};

struct fuzz_target {
	const char *name;    /* that of its file */
	void (*start)(void); /* once, if it is set */
	void (*run)(struct input *in);
	unsigned int goals;
};

#define FUZZ_TARGET(...)                                                                           \
	static const struct fuzz_target target_ = { __VA_ARGS__ };                                 \
	static const struct fuzz_target *const entry_                                              \
		__attribute__((used, section("fuzz_targets"))) = &target_

extern unsigned int goals_reached;

/* Finds the target that FUZZ_TARGET names in the environment, and starts it. */
const struct fuzz_target *fuzz_start(void);

_Noreturn void fuzz_fail(const char *file, int line, const char *claim);
#define check(claim) ((claim) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #claim))

void take_bytes(struct input *in, void *to, size_t size);
/* A number of up to eight bytes. */
uint64_t take(struct input *in, size_t size);
uint32_t take_below(struct input *in, uint32_t limit);
/* True for one byte in `odds`, and never for zero. */
bool take_chance(struct input *in, unsigned int odds);
#define take_from(in, array) ((array)[take_below(in, vb_count_of(array))])
/* Mostly the value itself, otherwise one that is near it, or any. */
uint64_t take_near(struct input *in, uint64_t value);
/* Mostly leaves the bytes alone, and otherwise changes a few. */
void damage(struct input *in, void *bytes, size_t size);

/* A copy whose ends AddressSanitizer guards. The caller frees it. */
void *exact_copy(const void *bytes, size_t size);
/* Reads every byte, for AddressSanitizer to see. */
void touch(const void *bytes, size_t size);

/* The library's clock moves only a microsecond for each look, and by this. */
void skip_time(uint64_t nanoseconds);
