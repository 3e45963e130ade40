/*
 * verbena-check VERBENA COMMAND...: the parent that `verbena run` becomes for --check, --chaos or
 * --fail. It is a program of its own so that the verbena command needs only libc.
 */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/check/supervisor.h"
#include "config/config.h"
#include "os/family.h"
#include "os/mailbox.h"
#include "os/random.h"

/* How long the command's background processes get. Some, such as build servers, never end. */
#define LINGER (5 * VB_SECOND)

static struct {
	int mailbox, signals;
	char token[17];
	struct vb_duties duties;
	pid_t command; /* zero once it has ended */
	int status;
	uint64_t deadline;
} run = { .deadline = VB_NEVER };

static void read_messages(void)
{
	static char message[VB_MESSAGE_MAX + 1];
	pid_t sender;

	for (ssize_t size;
	     (size = vb_mailbox_receive(run.mailbox, message, VB_MESSAGE_MAX, &sender)) >= 0;) {
		message[size] = '\0';
		/* Any process on the host can see the mailbox's name. */
		if (message[0] != VB_FIELD_TOKEN || strcmp(message + 1, run.token) != 0)
			continue;
		size_t next = strlen(message) + 1;

		if (next < (size_t)size && message[next] == VB_FIELD_FIRED)
			vb_faults_receive(message + next + 1);
		else
			vb_findings_receive(message, (size_t)size, sender);
	}
}

/* Returns whether any descendant is left. */
static bool reap(void)
{
	int status;
	pid_t child;

	while ((child = waitpid(-1, &status, WNOHANG)) > 0) {
		if (child != run.command)
			continue;
		run.command = 0;
		run.status = status;
		run.deadline = run.duties.check || run.duties.fail ? vb_now() + LINGER : 0;
	}
	return child == 0;
}

static void relay_signals(void)
{
	struct vb_signal signal;

	while (vb_signal_queue_take(run.signals, &signal)) {
		if (signal.number == SIGCHLD)
			continue;
		if (!run.command)
			run.deadline = 0;
		/* The terminal signals the whole group by itself. */
		else if (!signal.from_kernel && signal.sender != run.command)
			kill(run.command, signal.number);
	}
}

static void supervise(void)
{
	struct pollfd sources[] = { { run.mailbox, POLLIN, 0 }, { run.signals, POLLIN, 0 } };
	bool anyone;

	for (uint64_t now; (anyone = reap()) && (now = vb_now()) < run.deadline;) {
		poll(sources, 2,
		     run.command ? -1 : (int)((run.deadline - now) / VB_MILLISECOND) + 1);
		relay_signals();
		read_messages();
	}
	read_messages();
	if (anyone && (run.duties.check || run.duties.fail))
		fputs("verbena: the command has left processes running; they now report by themselves\n",
		      stderr);
}

/* `verbena run` sees our address, and so goes on to run the command. */
static _Noreturn void become_command(char **argv, int argc, pid_t parent)
{
	char **words = calloc((size_t)argc + 2, sizeof(*words));

	if (!words || vb_die_with_parent() || getppid() != parent)
		_exit(VB_EXIT_FAILURE);
	words[0] = argv[1];
	words[1] = vb_format("run");
	words[2] = vb_format("--");
	memcpy(words + 3, argv + 2, ((size_t)argc - 2) * sizeof(*words));
	execv(words[0], words);
	vb_die(VB_EXIT_FAILURE, "cannot run %s: %s", words[0], strerror(errno));
}

static void start(char **argv, int argc)
{
	static const int relayed[] = { SIGCHLD, SIGHUP,	 SIGINT,  SIGQUIT,
				       SIGTERM, SIGUSR1, SIGUSR2, SIGALRM };
	char *name = vb_format("verbena-check-%016" PRIx64, vb_random());
	sigset_t signals, before;
	pid_t self = getpid();
	int inherited;

	snprintf(run.token, sizeof(run.token), "%016" PRIx64, vb_random());
	run.mailbox = vb_mailbox_open(name, &inherited);
	sigemptyset(&signals);
	for (size_t i = 0; i < sizeof(relayed) / sizeof(relayed[0]); i++)
		sigaddset(&signals, relayed[i]);
	sigprocmask(SIG_BLOCK, &signals, &before);
	run.signals = vb_signal_queue_open(&signals);

	/* While it is ignored, children leave no status. */
	sighandler_t on_child = signal(SIGCHLD, SIG_DFL);

	if (run.mailbox < 0 || run.signals < 0 || vb_adopt_orphans() || (run.command = fork()) < 0)
		vb_die(VB_EXIT_FAILURE, "cannot start to check: %s", strerror(errno));
	if (!run.command) {
		const char *address = vb_format("%s %d %s", name, inherited, run.token);

		if (run.duties.check)
			vb_set_variable(VB_SUPERVISOR_VARIABLE, address);
		if (run.duties.chaos)
			vb_set_variable(VB_CHAOS_SUPERVISOR_VARIABLE, address);
		if (run.duties.fail)
			vb_set_variable(VB_FAIL_SUPERVISOR_VARIABLE, address);
		/* A run inside this one must not overwrite our report. */
		unsetenv("VERBENA_REPORT");
		signal(SIGCHLD, on_child);
		sigprocmask(SIG_SETMASK, &before, NULL);
		become_command(argv, argc, self);
	}
	free(name);
	/* The reader of our messages may go before the report is written. */
	signal(SIGPIPE, SIG_IGN);
}

/* To be told to stop, as servers are, is no failure. */
static bool has_failed(void)
{
	int number = WIFSIGNALED(run.status) ? WTERMSIG(run.status) : 0;

	return run.status && number != SIGTERM && number != SIGINT && number != SIGHUP;
}

static void die_like_the_command(int number)
{
	sigset_t only;

	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	signal(number, SIG_DFL);
	sigemptyset(&only);
	sigaddset(&only, number);
	sigprocmask(SIG_UNBLOCK, &only, NULL);
	raise(number);
}

int main(int argc, char **argv)
{
	long errors, suppressed;
	FILE *report = NULL;

	if (argc < 3)
		vb_die(VB_EXIT_USAGE, "this program is part of: verbena run --check COMMAND");
	const struct vb_config *config = vb_options_in_force();

	if (config->suppressions[0]) {
		vb_suppressions_load(config->suppressions);
		vb_set_variable("VERBENA_SUPPRESS", config->suppressions);
	}
	if (config->report[0] && !(report = fopen(config->report, "we")))
		vb_die(VB_EXIT_USAGE, "cannot write %s: %s", config->report, strerror(errno));
	run.duties = vb_duties_open(config);
	if (run.duties.check)
		vb_set_variable("VERBENA_CHECK", "1");
	if (run.duties.fail)
		vb_faults_expect(config);
	vb_findings_start(argv[1]);
	start(argv, argc);
	/* With this, elfutils would ask servers on the network for symbols. */
	unsetenv("DEBUGINFOD_URLS");
	supervise();

	json_t *findings = vb_findings_conclude(has_failed(), &errors, &suppressed);

	if (report && !vb_report_write(report, config->report, findings, suppressed))
		vb_die(VB_EXIT_FAILURE, "cannot write %s: %s", config->report, strerror(errno));
	json_decref(findings);
	vb_faults_conclude();
	if (run.duties.chaos && (errors || run.status))
		fprintf(stderr, "verbena: the run failed under --chaos %" PRIu32 "\n",
			config->seed);
	if (errors)
		return VB_EXIT_FINDINGS;
	if (WIFSIGNALED(run.status))
		die_like_the_command(WTERMSIG(run.status));
	return WIFSIGNALED(run.status) ? 128 + WTERMSIG(run.status) : WEXITSTATUS(run.status);
}
