/* A writer that is stopped between its last check and process_vm_writev writes nothing. */
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "harness/harness.h"

#define LENGTH 64

static bool stops_before_the_call;

/* The library makes the call through this. */
__attribute__((visibility("default"))) long syscall(long number, ...)
{
	long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
	long word[6];
	va_list arguments;

	va_start(arguments, number);
	for (size_t i = 0; i < COUNT(word); i++)
		word[i] = va_arg(arguments, long);
	va_end(arguments);
	if (number == SYS_process_vm_writev && stops_before_the_call)
		raise(SIGSTOP);
	return next(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}

static void write_until_refused(struct end *end)
{
	struct ibv_wc wc;

	stops_before_the_call = true;
	fill(end->buf, LENGTH, 1);
	do {
		sleep_ms(2);
		post(end, .op = IBV_WR_RDMA_WRITE, .length = LENGTH);
		wc = next_completion(end->send_cq);
	} while (wc.status == IBV_WC_SUCCESS);
	assert_int_equal(wc.status, IBV_WC_REM_ACCESS_ERR);
	meet(end->peer);
}

static void nothing_lands_from_a_writer_stopped_at_the_call(void **state)
{
#ifndef __x86_64__
	skip();
#endif
	struct end *end = peer_start(DEFAULTS, write_until_refused);
	int status = 0;

	await(waitpid(end->peer->pid, &status, WNOHANG | WUNTRACED) > 0);
	assert_true(WIFSTOPPED(status));
	assert_ok(ibv_dereg_mr(end->mr));
	end->mr = NULL;
	memset(end->buf, 0, LENGTH);
	peer_continue(end->peer);
	peer_finish(end->peer);
	assert_zero(end->buf, LENGTH);
}

RUN_TESTS(TEST(nothing_lands_from_a_writer_stopped_at_the_call))
