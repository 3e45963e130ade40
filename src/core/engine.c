#include "core/engine.h"

#include <sched.h>

#include "core/lock.h"
#include "core/log.h"
#include "core/timer.h"
#include "core/watch.h"
#include "os/bell.h"
#include "os/clock.h"
#include "os/fd.h"
#include "os/process.h"
#include "os/thread.h"
#include "util/bet.h"
#include "util/number.h"

/* A quicker tick disturbs the polling program more than it helps. */
#define TICK VB_MILLISECOND
#define FULL_SPIN (50 * VB_MICROSECOND)
#define SPIN_RETRY_EVERY 16
#define WATCH_EVERY (200 * VB_MICROSECOND)
#define PASSES_PER_CLOCK 16
#define EMPTY_POLLS_TO_AWAIT 3
#define EMPTY_POLLS_PER_CLOCK 128
#define EMPTY_POLLS_PER_YIELD 4096
#define EMPTY_POLLS_PER_EAGER_YIELD 32
#define EAGER_YIELDS 32
#define YIELD_THAT_WAS_TAKEN (2 * VB_MICROSECOND)
#define YIELD_THAT_WAS_KEPT (200 * VB_MICROSECOND)
#define SEEK_CORE_EVERY (500 * VB_MICROSECOND)

static struct {
	struct vb_list sources;
	enum vb_attention attention;
	/* The program polled since the engine last looked. The engine looks without the lock. */
	atomic_bool polled;
	bool program_woken, program_spins_outside;
	struct vb_bet core_comes_back;
	unsigned int empty_polls, eager_yields;
	unsigned int peer_core; /* plus one, so that zero is none */
	uint64_t sought_core_at;
	unsigned int holders;
	/* Counts stops, so that a thread that is being joined knows it from its successor. */
	uintptr_t life;
	bool running;
	pthread_t thread;
	int bell, watches;
	uint64_t sleeps_until; /* zero while the thread is awake or ticking */
} engine = { .sources = VB_LIST_INIT(engine.sources) };

uint64_t vb_spin_budget(const struct vb_spin *spin)
{
	return FULL_SPIN >> MIN(spin->misses % SPIN_RETRY_EVERY, 5);
}

bool vb_progress(enum vb_pass pass)
{
	bool worked = false;

	vb_assert_locked();
	vb_list_each(source, &engine.sources, struct vb_source, node)
		worked |= source->progress(source, pass);
	return worked;
}

static void announce(enum vb_attention attention)
{
	if (engine.attention == attention)
		return;
	engine.attention = attention;
	vb_list_each(source, &engine.sources, struct vb_source, node)
		source->attend(source, attention);
}

static void announce_awaiting(bool awaiting)
{
	vb_list_each(source, &engine.sources, struct vb_source, node)
		source->await(source, awaiting);
}

/* Returns whether work was found, in which case there may be more that nobody will ring for. */
static bool announce_sleep(void)
{
	vb_program_found(true);
	announce(VB_ASLEEP);
	/* Pairs with a peer's fence: either it sees VB_ASLEEP, or this pass sees its work. */
	atomic_thread_fence(memory_order_seq_cst);
	return vb_progress(VB_PASS_THOROUGH);
}

static bool program_polled(void)
{
	return atomic_load_explicit(&engine.polled, memory_order_relaxed);
}

static void set_program_polled(bool polled)
{
	atomic_store_explicit(&engine.polled, polled, memory_order_relaxed);
}

static void let_others_in(void)
{
	vb_unlock();
	vb_lock_politely();
}

/* Returns how long the core was away. */
static uint64_t yield_core(void)
{
	uint64_t start = vb_now();

	vb_unlock();
	sched_yield();
	uint64_t away = vb_now() - start;

	vb_lock();
	return away;
}

void vb_peer_runs_on(int core)
{
	engine.peer_core = (unsigned int)core + 1;
}

/*
 * To spin would only keep out a requester that shares our core. Returns false if the core went to
 * somebody who keeps it: then only a sleeper gets it back promptly.
 */
static bool make_way_for_peer(uint64_t now)
{
	if (engine.peer_core != (unsigned int)vb_thread_core() + 1)
		return true;
	if (now - engine.sought_core_at > SEEK_CORE_EVERY) {
		engine.sought_core_at = now;
		if (vb_thread_leave_shared_core())
			return true;
	}
	return yield_core() < YIELD_THAT_WAS_KEPT;
}

/*
 * A yield gives up the rest of a turn. With its short turns, the engine would have to yield a dozen
 * times for each yield of a program that shares its core.
 */
static void take_equal_turns(bool equal)
{
	static _Thread_local bool taking;

	if (taking != equal)
		vb_thread_take_short_turns(!equal);
	taking = equal;
}

/* The program may be waiting for this very core. One that never yields would keep it too long. */
static void lend_core(void)
{
	if (!engine.program_spins_outside || !vb_bet_place(&engine.core_comes_back))
		return;
	uint64_t away = yield_core();

	vb_bet_settle(&engine.core_comes_back, away < YIELD_THAT_WAS_KEPT);
	if (away > YIELD_THAT_WAS_TAKEN)
		take_equal_turns(away < YIELD_THAT_WAS_KEPT);
}

/* Spins while traffic flows, until the program takes over or is about to. */
static void serve(uintptr_t life, struct vb_spin *spin)
{
	uint64_t now = vb_now(), last_work = now, last_watch = now;
	bool waited = false;

	announce(VB_SERVING);
	while (now - last_work < vb_spin_budget(spin)) {
		bool worked = false;

		if (waited)
			lend_core();
		if (engine.life != life)
			return;
		for (int pass = 0; pass < PASSES_PER_CLOCK && !worked; pass++) {
			worked = vb_progress(VB_PASS_THOROUGH);
			/* Only work that came while we waited shows that waiting pays. */
			if (worked && waited)
				spin->misses = 0;
			waited = !worked;
			let_others_in();
			if (!worked && pass == 0 && !make_way_for_peer(now))
				return;
			if (program_polled() || engine.program_woken || engine.life != life)
				return;
		}
		now = vb_now();
		if (worked)
			last_work = now;
		vb_timers_run(now);
		if (now - last_watch > WATCH_EVERY) {
			vb_watches_run();
			last_watch = now;
		}
	}
	spin->misses++;
}

/* Sleeps without the lock. Ticking, it stays away for as long as the program keeps polling. */
static bool rest(uintptr_t life, bool ticking)
{
	struct pollfd wakers[] = { { engine.bell, POLLIN, 0 }, { engine.watches, POLLIN, 0 } };
	uint64_t deadline = vb_timers_next(), now = vb_now();
	int ready;

	engine.sleeps_until = ticking ? 0 : deadline;
	vb_unlock();
	take_equal_turns(false);
	do {
		uint64_t span = MIN(deadline - MIN(now, deadline), ticking ? TICK : VB_NEVER);
		struct timespec timeout = vb_timespec(span);

		if (ticking)
			set_program_polled(false);
		ready = ppoll(wakers, vb_count_of(wakers), &timeout, NULL);
		now = vb_now();
		deadline = vb_timers_next();
	} while (ticking && !ready && now < deadline && program_polled());
	if (wakers[0].revents)
		vb_bell_clear(wakers[0].fd);
	vb_lock();
	if (engine.life != life)
		return false;
	engine.sleeps_until = 0;
	if (wakers[1].revents)
		vb_watches_run();
	vb_timers_run(now);
	return wakers[0].revents;
}

static pid_t own_thread;

bool vb_engine_is_thread(pid_t thread)
{
	return thread == own_thread;
}

static void *run(void *argument)
{
	uintptr_t life = (uintptr_t)argument;
	struct vb_spin spin = { 0 };

	vb_thread_ask_for_prompt_wakeups();
	vb_lock();
	own_thread = vb_thread_id();
	while (engine.life == life) {
		bool ticking = program_polled();

		if (ticking)
			announce(VB_POLLED);
		if (ticking || !announce_sleep()) {
			bool rung = rest(life, ticking);

			/* A peer rings a polled process only after waiting for it in vain. */
			if (rung && engine.attention == VB_POLLED)
				set_program_polled(false);
		}
		if (engine.life != life)
			break;
		engine.program_woken = false;
		if (program_polled())
			vb_progress(VB_PASS_THOROUGH);
		else
			serve(life, &spin);
	}
	vb_unlock();
	return NULL;
}

void vb_program_polls(void)
{
	set_program_polled(true);
	vb_progress(VB_PASS_PATIENT);
}

/* An engine that filled the queue faster than the program empties it would otherwise never stop. */
void vb_program_takes(void)
{
	if (vb_unlikely(engine.attention == VB_SERVING))
		set_program_polled(true);
}

/* What the program waits for may need this very core. If it has lately, offer it sooner. */
static void offer_core(void)
{
	bool taken = yield_core() > YIELD_THAT_WAS_TAKEN;

	engine.eager_yields =
		taken ? EAGER_YIELDS : engine.eager_yields - (engine.eager_yields != 0);
}

static bool is_time_to_look_up(void)
{
	return engine.eager_yields ? engine.empty_polls % EMPTY_POLLS_PER_EAGER_YIELD == 0
				   : engine.empty_polls % EMPTY_POLLS_PER_CLOCK == 0;
}

bool vb_program_found(bool something)
{
	if (something) {
		if (engine.empty_polls >= EMPTY_POLLS_TO_AWAIT)
			announce_awaiting(false);
		engine.empty_polls = 0;
	} else if (++engine.empty_polls == EMPTY_POLLS_TO_AWAIT) {
		announce_awaiting(true);
	} else if (is_time_to_look_up()) {
		if (vb_timers_next() != VB_NEVER)
			vb_timers_run(vb_now());
		if (engine.eager_yields || engine.empty_polls % EMPTY_POLLS_PER_YIELD == 0) {
			offer_core();
			return true;
		}
	}
	return false;
}

static void hand_back(void)
{
	if (announce_sleep() && vb_progress(VB_PASS_THOROUGH))
		vb_bell_ring(engine.bell);
}

void vb_program_may_sleep(void)
{
	set_program_polled(false);
	if (engine.attention == VB_POLLED)
		hand_back();
}

enum vb_attention vb_linger_begin(void)
{
	enum vb_attention before = engine.attention;

	if (before == VB_ASLEEP)
		announce(VB_POLLED);
	announce_awaiting(true);
	return before;
}

void vb_linger_end(enum vb_attention before)
{
	engine.empty_polls = 0;
	announce_awaiting(false);
	if (before == VB_ASLEEP)
		hand_back();
}

void vb_program_woken(void)
{
	engine.program_woken = true;
}

void vb_program_spins_outside(bool may)
{
	engine.program_spins_outside = may;
}

void vb_program_spins(uint64_t duration, bool (*is_over)(void *wait), void *wait)
{
	uint64_t deadline = VB_NEVER;

	for (unsigned int pass = 1; !is_over(wait); pass++) {
		if (pass % PASSES_PER_CLOCK == 0) {
			uint64_t now = vb_now();

			if (now > deadline)
				return;
			deadline = MIN(deadline, now + duration);
			vb_timers_run(now);
		}
		vb_program_polls();
		let_others_in();
	}
}

void vb_engine_wake_by(uint64_t deadline)
{
	if (deadline < engine.sleeps_until) {
		engine.sleeps_until = 0;
		vb_bell_ring(engine.bell);
	}
}

int vb_engine_bell(void)
{
	return engine.bell;
}

void vb_source_add(struct vb_source *source)
{
	vb_assert_locked();
	vb_list_append(&engine.sources, &source->node);
	source->attend(source, engine.attention);
}

void vb_source_add_first(struct vb_source *source)
{
	vb_source_add(source);
	vb_list_remove(&source->node);
	vb_list_append(engine.sources.next, &source->node);
}

void vb_source_remove(struct vb_source *source)
{
	vb_assert_locked();
	vb_list_remove(&source->node);
}

int vb_engine_hold(void)
{
	vb_assert_locked();
	if (engine.holders++)
		return 0;
	engine.bell = vb_bell_open();
	engine.watches = vb_watches_open();
	int error = MIN(engine.bell, engine.watches);

	if (error >= 0) {
		error = vb_thread_start(&engine.thread, "verbena", run, (void *)engine.life);
		if (error)
			vb_log_error("cannot start a thread: out of memory, or of processes");
	}
	engine.running = !error;
	if (error)
		vb_engine_release();
	return error;
}

void vb_engine_stop_thread(void)
{
	pthread_t thread = engine.thread;

	if (!engine.running)
		return;
	engine.running = false;
	engine.life++;
	engine.sleeps_until = 0;
	vb_bell_ring(engine.bell);
	vb_unlock();
	pthread_join(thread, NULL);
	vb_lock();
}

void vb_engine_release(void)
{
	int bell = engine.bell, watches = engine.watches;

	vb_assert_locked();
	if (--engine.holders)
		return;
	vb_engine_stop_thread();
	vb_fd_close(bell);
	vb_fd_close(watches);
}

void vb_engine_forget(void)
{
	engine = (typeof(engine)){ .sources = VB_LIST_INIT(engine.sources) };
	vb_timers_forget();
}
