#include "arena.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "core/newer.h"

#define GUARD 256
#define MOST_LOANS 64
#define WINDOW_MARGIN 64
#define REMOTE (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define EVERY_RIGHT (IBV_ACCESS_LOCAL_WRITE | REMOTE)

static const struct {
	uint32_t length;
	unsigned int access;
} plans[ZONES] = {
	[ZONE_OPEN] = { 5003, EVERY_RIGHT },
	[ZONE_WINDOW] = { 600, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND },
	[ZONE_READ_ONLY] = { 600, IBV_ACCESS_REMOTE_READ },
	[ZONE_FOREIGN] = { 600, EVERY_RIGHT },
	[ZONE_STALE] = { 600, EVERY_RIGHT },
	[ZONE_LOCAL] = { 24 << 10, IBV_ACCESS_LOCAL_WRITE },
	[ZONE_BULK] = { 2 << 20, IBV_ACCESS_REMOTE_READ },
};

static _Alignas(64) uint8_t memory[34 << 10];
static uint8_t expected[sizeof(memory)], *bulk;

static struct {
	struct ibv_pd *other_pd;
	struct ibv_mr *regions[ZONES];
	struct ibv_mw *window;
	struct aim zones[ZONES];
	struct loan {
		size_t at, length;
	} loans[MOST_LOANS];
	size_t loan_count;
} arena;

/* So that AddressSanitizer sees reads beyond the peer's rights, too. */
static void poison_guards(void)
{
	ASAN_POISON_MEMORY_REGION(memory, sizeof(memory));
	for (enum zone zone = 0; zone < ZONE_BULK; zone++)
		if (arena.regions[zone] && zone != ZONE_FOREIGN)
			ASAN_UNPOISON_MEMORY_REGION((void *)arena.zones[zone].address,
						    arena.zones[zone].length);
}

static void deregister(enum zone zone)
{
	check(!arena.regions[zone] || !ibv_dereg_mr(arena.regions[zone]));
	arena.regions[zone] = NULL;
}

static void register_zone(enum zone zone, struct ibv_pd *pd, uint8_t *start)
{
	bool flushes = zone == ZONE_OPEN && pd->context->device->node_type == IBV_NODE_CA;
	struct ibv_mr *mr = ibv_reg_mr(pd, start, plans[zone].length,
				       plans[zone].access | (flushes ? VB_ACCESS_FLUSH_GLOBAL : 0));

	check(mr);
	arena.regions[zone] = mr;
	arena.zones[zone] = (struct aim){ (uintptr_t)start, mr->rkey, plans[zone].length };
}

void arena_open(struct ibv_pd *pd)
{
	uint8_t *next = memory + GUARD;

	bulk = bulk
		       ?: mmap(NULL, plans[ZONE_BULK].length, PROT_READ, MAP_PRIVATE | MAP_ANON, -1,
			       0);
	ASAN_UNPOISON_MEMORY_REGION(memory, sizeof(memory));
	memset(memory, 0xa5, sizeof(memory));
	memcpy(expected, memory, sizeof(memory));
	arena = (typeof(arena)){ .other_pd = ibv_alloc_pd(pd->context),
				 .window = ibv_alloc_mw(pd, IBV_MW_TYPE_2) };
	check(arena.other_pd && arena.window);
	for (enum zone zone = 0; zone < ZONE_BULK; zone++) {
		register_zone(zone, zone == ZONE_FOREIGN ? arena.other_pd : pd, next);
		next += roundup(plans[zone].length, 8) + GUARD;
	}
	check(next <= memory + sizeof(memory));
	register_zone(ZONE_BULK, pd, bulk);
	deregister(ZONE_STALE);

	struct aim *window = &arena.zones[ZONE_WINDOW];

	*window = (struct aim){ window->address + WINDOW_MARGIN, ibv_inc_rkey(arena.window->rkey),
				window->length - 2 * WINDOW_MARGIN };
	arena_lend(arena.zones[ZONE_OPEN].address, arena.zones[ZONE_OPEN].length);
	poison_guards();
}

void arena_close(void)
{
	arena_check();
	goals_reached |= expected[GUARD] != expected[0] ? GOAL_WRITTEN : 0;
	check(!ibv_dealloc_mw(arena.window));
	for (enum zone zone = 0; zone < ZONES; zone++)
		deregister(zone);
	check(!ibv_dealloc_pd(arena.other_pd));
}

struct aim arena_zone(enum zone zone)
{
	return arena.zones[zone];
}

struct aim arena_aim(struct input *in, uint32_t length)
{
	struct aim zone = arena.zones[take_chance(in, 8) ? take_below(in, ZONES) : ZONE_OPEN];
	uint32_t room = zone.length - MIN(length, zone.length);
	uint32_t offsets[] = { 0, room & ~7U, room, take_below(in, room + 1) & ~7U };

	zone.address += take_from(in, offsets);
	zone.address = take_near(in, zone.address);
	zone.key = take_near(in, zone.key);
	zone.length = length;
	return zone;
}

static struct loan *find_loan(uint64_t address)
{
	for (size_t i = 0; i < arena.loan_count; i++)
		if (arena.loans[i].at == address - (uintptr_t)memory)
			return &arena.loans[i];
	return NULL;
}

void arena_lend(uint64_t address, uint32_t length)
{
	check(arena.loan_count < MOST_LOANS);
	if (!find_loan(address))
		arena.loans[arena.loan_count++] =
			(struct loan){ address - (uintptr_t)memory, length };
}

static void accept_changes(const struct loan *loan)
{
	memcpy(expected + loan->at, memory + loan->at, loan->length);
}

void arena_reclaim(uint64_t address)
{
	struct loan *loan = find_loan(address);

	if (!loan)
		return;
	accept_changes(loan);
	*loan = arena.loans[--arena.loan_count];
}

void arena_bind_window(struct ibv_send_wr *wr)
{
	struct aim window = arena.zones[ZONE_WINDOW];

	wr->bind_mw.mw = arena.window;
	wr->bind_mw.rkey = window.key;
	wr->bind_mw.bind_info = (struct ibv_mw_bind_info){ arena.regions[ZONE_WINDOW],
							   window.address, window.length, REMOTE };
	arena_lend(window.address, window.length);
}

void arena_deregister_open_zone(void)
{
	deregister(ZONE_OPEN);
	arena_reclaim(arena.zones[ZONE_OPEN].address);
	poison_guards();
}

void arena_check(void)
{
	ASAN_UNPOISON_MEMORY_REGION(memory, sizeof(memory));
	for (size_t i = 0; i < arena.loan_count; i++)
		accept_changes(&arena.loans[i]);
	check(!memcmp(memory, expected, sizeof(memory)));
	poison_guards();
}
