/* Traffic to memory that went away while registered gives an error and a message, not a crash. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "harness/harness.h"

#define LENGTH (128 * KIB)

enum loss {
	UNMAPPED,
	READ_ONLY,
	TRUNCATED
};

/* A region of LENGTH bytes, whose last page is then lost. */
static struct ibv_mr *damaged_region(struct end *end, enum loss loss)
{
	int file = memfd_create("region", 0);
	uint8_t *memory = pages(LENGTH + PAGE), *last = memory + LENGTH - PAGE;

	assert_ok(ftruncate(file, LENGTH));
	assert_ptr_equal(
		mmap(memory, LENGTH, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0),
		memory);

	struct ibv_mr *mr = region(end->pd, memory, LENGTH, FULL_ACCESS);

	if (loss == UNMAPPED)
		assert_ok(munmap(last, PAGE));
	else if (loss == READ_ONLY)
		assert_ok(mprotect(last, PAGE, PROT_READ));
	else
		assert_ok(ftruncate(file, LENGTH - PAGE));
	close(file);
	return mr;
}

static const struct access {
	const char *name;
	enum ibv_wr_opcode op;
	size_t length;
	bool at_target;
	enum loss loss;
} accesses[] = {
	{ "source of a small send", IBV_WR_SEND, 8 },
	{ "source of a large write", IBV_WR_RDMA_WRITE, LENGTH },
	{ "sink of a read", IBV_WR_RDMA_READ, LENGTH },
	{ "result of an atomic", IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
	{ "receive buffer", IBV_WR_SEND, LENGTH, true },
	{ "target of a small write", IBV_WR_RDMA_WRITE, 8, true },
	{ "target of a large write", IBV_WR_RDMA_WRITE, LENGTH, true },
	{ "target of a read", IBV_WR_RDMA_READ, LENGTH, true },
	{ "target of an add", IBV_WR_ATOMIC_FETCH_AND_ADD, 8, true },
	{ "target of a swap", IBV_WR_ATOMIC_CMP_AND_SWP, 8, true },
	{ "target made read-only", IBV_WR_RDMA_WRITE, 8, true, READ_ONLY },
	{ "target file truncated", IBV_WR_RDMA_READ, 8, true, TRUNCATED },
};

static void lend_region(struct peer *parent, const void *arg)
{
	const struct access *row = arg;
	struct end *end = end_connect(parent, SETUP(.size = LENGTH));

	meet(parent);

	struct ibv_mr *mr = row->at_target ? damaged_region(end, row->loss) : end->mr;

	post_recv(end, .length = LENGTH, .local = mr);
	tell(parent, mr, sizeof(*mr));
	meet(parent);
	if (row->at_target)
		await(qp_state(end) == IBV_QPS_ERR);
}

static void lost_memory(void **state)
{
	const struct access *row = *state;

	require_opcode(row->op);
	capture_messages();

	struct end *end = end_connect(peer_fork(lend_region, row), SETUP(.size = LENGTH));
	size_t offset = LENGTH - row->length;
	struct ibv_mr remote;

	/* Lets the library map what it needs now, so that nothing moves into the hole. */
	write_and_read_back(end);
	meet(end->peer);
	hear(end->peer, &remote, sizeof(remote));
	post(end, .op = row->op, .length = row->length, .offset = offset, .remote_offset = offset,
	     .remote = &remote, .local = row->at_target ? NULL : damaged_region(end, row->loss));

	enum ibv_wc_status status = next_completion(end->send_cq).status;

	if (row->at_target && !has(ACKS) && status == IBV_WC_SUCCESS)
		await(qp_state(end) == IBV_QPS_ERR);
	else if (row->at_target)
		assert_true(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
	else
		assert_int_equal(status, IBV_WC_LOC_PROT_ERR);
	expect_in_error(end);
	peer_finish(end->peer);
	assert_true(count_messages("mapped") >= 1);
}

static void fault_inside_the_library(void)
{
	struct pair p = pair_open(SETUP(.size = LENGTH));

	exchange(p.a, p.b);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = LENGTH,
	     .local = damaged_region(p.a, UNMAPPED));
	expect(p.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
}

static volatile uint8_t *trap;
static volatile sig_atomic_t own_faults;

static void fault_in_the_program(void)
{
	trap = pages(PAGE);
	assert_ok(mprotect((void *)trap, PAGE, PROT_NONE));
	*trap = 1;
}

static void on_fault(int signal)
{
	/* NOLINTNEXTLINE(bugprone-signal-handler): a plain system call */
	if (!trap || mprotect((void *)trap, 1, PROT_READ | PROT_WRITE))
		abort();
	trap = NULL;
	own_faults++;
}

static void on_fault_with_info(int signal, siginfo_t *info, void *context)
{
	if (info->si_addr != trap)
		abort();
	on_fault(signal);
}

static void install_with_sigaction(void)
{
	struct sigaction action = { .sa_sigaction = on_fault_with_info, .sa_flags = SA_SIGINFO };

	assert_ok(sigaction(SIGSEGV, &action, NULL));
}

static void install_with_signal(void)
{
	assert_ptr_not_equal(signal(SIGSEGV, on_fault), SIG_ERR);
}

static void each_gets_its_own_faults(void)
{
	for (int round = 1; round <= 2; round++) {
		fault_inside_the_library();
		fault_in_the_program();
		assert_int_equal(own_faults, round);
	}
}

/* As Python's subprocess module does before an exec. */
static void install_then_reset_in_a_vfork(void)
{
	install_with_sigaction();
	/* NOLINTBEGIN(clang-analyzer-*fork) */
	pid_t child = vfork();

	if (!child)
		_exit(signal(SIGSEGV, SIG_DFL) == SIG_ERR);
	/* NOLINTEND(clang-analyzer-*fork) */
	assert_int_equal(waitpid(child, NULL, 0), child);
}

static const struct installer {
	const char *name;
	void (*install)(void);
} installers[] = { { "sigaction", install_with_sigaction },
		   { "signal", install_with_signal },
		   { "a child of vfork resets it", install_then_reset_in_a_vfork } };

static void install_late(struct peer *parent, const void *arg)
{
	const struct installer *row = arg;

	fault_inside_the_library();
	row->install();
	each_gets_its_own_faults();
}

static void handler_installed_later(void **state)
{
	peer_join(peer_fork(install_late, *state));
}

#define HANDLER_FIRST "CONFORMANCE_HANDLER_FIRST"

/* Only before main() is it certain that the library has not been called. */
__attribute__((constructor)) static void install_first(void)
{
	if (!getenv(HANDLER_FIRST))
		return;
	install_with_sigaction();
	profile_load(open_device(0));
	each_gets_its_own_faults();
	_exit(0);
}

static void start_afresh(struct peer *parent, const void *unused)
{
	setenv(HANDLER_FIRST, "1", 1);
	execl("/proc/self/exe", "unmapped", NULL);
	fail();
}

static void handler_installed_first(void **state)
{
	peer_join(peer_fork(start_afresh, NULL));
}

static void crash(struct peer *parent, const void *unused)
{
	fault_inside_the_library();
	fault_in_the_program();
}

static void without_a_handler_the_program_still_dies_of_its_own_fault(void **state)
{
	int status = peer_status(peer_fork(crash, NULL));

	assert_true(WIFSIGNALED(status));
	assert_int_equal(WTERMSIG(status), SIGSEGV);
}

RUN_TESTS(TABLE(lost_memory, accesses), TABLE(handler_installed_later, installers),
	  TEST(handler_installed_first),
	  TEST(without_a_handler_the_program_still_dies_of_its_own_fault))
