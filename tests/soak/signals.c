/*
 * SIZE times, one side of a conversation is killed or stopped at a random moment. One process
 * survives them all, in either role, and must end as it began.
 */
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

#include "workers.h"

#define LONGEST_FUSE_US 2000
#define LONGEST_STOP_US 20000
#define AFTERWARDS (1U << 30)

enum fate {
	KILLED,
	STOPPED_AND_CONTINUED,
	STOPPED_AND_KILLED,
	STOPPED_AND_ABANDONED,
	FATES
};

struct scene {
	struct conversation *conversation, *aside;
	struct peer *survivor, *bystander, *victim;
	struct dice dice;
	unsigned int struck[FINISHED + 1];
};

/* The victim's own timer, unlike another process, strikes on time on a loaded machine. */
static void light_fuse(int signal, unsigned int microseconds)
{
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal };
	struct itimerspec when = { .it_value.tv_nsec = microseconds * 1000L };
	timer_t timer;

	assert_ok(timer_create(CLOCK_MONOTONIC, &event, &timer));
	assert_ok(timer_settime(timer, 0, &when, NULL));
}

static void kill_soon(unsigned int microseconds)
{
	light_fuse(SIGKILL, microseconds);
}

static void stop_soon(unsigned int microseconds)
{
	light_fuse(SIGSTOP, microseconds);
}

static void await_strike(struct scene *scene, int signal)
{
	struct peer *victim = scene->victim;
	int status = 0;

	await(waitpid(victim->pid, &status, WNOHANG | WUNTRACED) == victim->pid);
	if (!WIFSTOPPED(status))
		victim->pid = 0;
	assert_int_equal(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), signal);
}

static void talk_to_the_bystander(struct scene *scene, unsigned int number, bool by_hand)
{
	conversation_reset(scene->aside, AFTERWARDS + number, by_hand);
	if (number % 2)
		hold(scene->aside, scene->survivor, scene->bystander);
	else
		hold(scene->aside, scene->bystander, scene->survivor);
}

static void bury(struct scene *scene, struct side *side)
{
	release_now(scene->victim);
	scene->victim = NULL;
	side->gone = true;
	worker_await(scene->survivor);
}

static void strike(struct scene *scene, unsigned int number, bool by_hand)
{
	struct conversation *conversation = scene->conversation;
	struct dice *dice = &scene->dice;
	enum fate fate = roll(dice, 2) ? KILLED : 1 + roll(dice, FATES - 1);
	enum role role = roll(dice, 2);
	struct side *side = &conversation->sides[role];

	conversation_reset(conversation, number, by_hand);
	side->trap = fate == KILLED ? kill_soon : stop_soon;
	side->trap_step = roll(dice, 3) ? roll(dice, FINISHED) : TRANSFERRING;
	side->trap_argument = roll_scale(dice, LONGEST_FUSE_US);
	if (!scene->victim)
		scene->victim = worker_start(NULL);
	worker_begin(scene->survivor, conversation, !role);
	worker_begin(scene->victim, conversation, role);
	await_strike(scene, fate == KILLED ? SIGKILL : SIGSTOP);
	scene->struck[side->step]++;

	if (fate != KILLED)
		usleep(roll_scale(dice, LONGEST_STOP_US));
	if (fate == KILLED || fate == STOPPED_AND_KILLED) {
		bury(scene, side);
	} else if (fate == STOPPED_AND_CONTINUED) {
		peer_continue(scene->victim);
		worker_await(scene->survivor);
		worker_await(scene->victim);
		assert_succeeded(conversation);
	} else {
		/* Neither the teardown nor other traffic may wait for the victim. */
		conversation->sides[!role].abandon = true;
		worker_await(scene->survivor);
		talk_to_the_bystander(scene, number, by_hand);
		peer_continue(scene->victim);
		worker_await(scene->victim);
	}
}

static const struct way {
	const char *name;
	bool by_hand;
} ways[] = { { "through rdma_cm" }, { "by hand", true } };

static void survivor_is_unharmed(void **state)
{
	const struct way *way = *state;
	struct scene scene = { .dice = dice_for(UINT64_MAX - way->by_hand) };

	if (way->by_hand)
		require(MANUAL_CONNECT);
	scene.conversation = conversation_new();
	scene.aside = conversation_new();
	scene.survivor = worker_start(NULL);
	scene.bystander = worker_start(NULL);
	for (unsigned int i = 0; i < 4; i++)
		talk_to_the_bystander(&scene, i, way->by_hand);

	struct census before = worker_census(scene.survivor);

	for (unsigned int number = 0; number < soak_size; number++)
		strike(&scene, number, way->by_hand);
	if (scene.victim)
		release_now(scene.victim);
	talk_to_the_bystander(&scene, 0, way->by_hand);
	printf("struck in set-up %u, transfer %u, teardown %u, afterwards %u\n",
	       scene.struck[OPENING] + scene.struck[CREATING] + scene.struck[CONNECTING],
	       scene.struck[TRANSFERRING], scene.struck[DISCONNECTING] + scene.struck[DESTROYING],
	       scene.struck[FINISHED]);
	print_growth("survivor", before, assert_no_growth(scene.survivor, before));
	worker_dismiss(scene.bystander);
	worker_dismiss(scene.survivor);
	assert_fabric_is_empty();
}

RUN_SOAK(TABLE(survivor_is_unharmed, ways))
