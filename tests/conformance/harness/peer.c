/* Child processes, and a socket to each. */
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "harness.h"

void tell(struct peer *peer, const void *data, size_t size)
{
	assert_int_equal(send(peer->socket, data, size, MSG_NOSIGNAL), size);
}

void hear(struct peer *peer, void *data, size_t size)
{
	/* The other side's own deadline passes first, and its failure says more. */
	assert_true(readable(peer->socket, 2 * DEADLINE_MS));
	assert_int_equal(recv(peer->socket, data, size, MSG_WAITALL), size);
}

void meet(struct peer *peer)
{
	char token = 0;

	tell(peer, &token, 1);
	hear(peer, &token, 1);
}

int peer_status(struct peer *peer)
{
	int status = 0;

	await(waitpid(peer->pid, &status, WNOHANG) == peer->pid);
	peer->pid = 0;
	return status;
}

void peer_join(struct peer *peer)
{
	assert_ok(peer_status(peer));
}

void peer_finish(struct peer *peer)
{
	meet(peer);
	peer_join(peer);
}

static void peer_signal(struct peer *peer, int signal)
{
	assert_true(peer->pid > 0);
	assert_ok(kill(peer->pid, signal));
}

void peer_kill(struct peer *peer)
{
	peer_signal(peer, SIGKILL);
	peer_status(peer);
}

void peer_stop(struct peer *peer)
{
	int status;

	peer_signal(peer, SIGSTOP);
	assert_int_equal(waitpid(peer->pid, &status, WUNTRACED), peer->pid);
	assert_true(WIFSTOPPED(status));
}

void peer_continue(struct peer *peer)
{
	peer_signal(peer, SIGCONT);
}

static void peer_release(void *object)
{
	struct peer *peer = object;

	if (peer->pid)
		peer_kill(peer);
	close(peer->socket);
	free(peer);
}

/* cmocka would answer a failure or a fault by running the remaining tests in the child. */
static void leave_cmocka(void)
{
	static const int faults[] = { SIGFPE, SIGILL, SIGSEGV, SIGBUS, SIGSYS };

	setenv("CMOCKA_TEST_ABORT", "1", 1);
	for (size_t i = 0; i < COUNT(faults); i++)
		signal(faults[i], SIG_DFL);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	forget_deferred();
}

/* ThreadSanitizer dies if a child's thread is given the stack of one of its parent's. */
static void outgrow_inherited_stacks(void)
{
	pthread_attr_t attr;
	size_t size;

	assert_ok(pthread_getattr_default_np(&attr));
	assert_ok(pthread_attr_getstacksize(&attr, &size));
	assert_ok(pthread_attr_setstacksize(&attr, 2 * size));
	assert_ok(pthread_setattr_default_np(&attr));
	pthread_attr_destroy(&attr);
}

struct peer *peer_fork(void (*body)(struct peer *parent, const void *arg), const void *arg)
{
	int sockets[2];

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));

	pid_t pid = fork();

	assert_true(pid >= 0);
	if (pid == 0) {
		close(sockets[0]);
		leave_cmocka();
		outgrow_inherited_stacks();
		body(&(struct peer){ .socket = sockets[1] }, arg);
		release_all();
		_exit(0);
	}
	close(sockets[1]);

	struct peer *peer = malloc(sizeof(*peer));

	*peer = (struct peer){ pid, sockets[0] };
	defer(peer_release, peer);
	return peer;
}

struct script {
	const struct setup *setup;
	void (*body)(struct end *);
};

static void connect_and_run(struct peer *parent, const void *arg)
{
	const struct script *script = arg;

	script->body(end_connect(parent, script->setup));
}

struct end *peer_start(const struct setup *setup, void (*body)(struct end *))
{
	return end_connect(peer_fork(connect_and_run, &(struct script){ setup, body }), setup);
}

void stay_passive(struct end *end)
{
	meet(end->peer);
}
