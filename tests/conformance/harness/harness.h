/*
 * What the conformance tests share. Every helper asserts its own success, and whatever it
 * creates is released when the test ends, whether or not the test passed.
 */
#pragma once

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include <cmocka.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "profile.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

#define PORT 1
#define QKEY 0x11223344
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)

/* How long to wait for something that must happen, and to watch for something that must not. */
#define DEADLINE_MS 10000
#define WATCH_MS 10

/* runner.c: a program's tests */

struct test {
	const char *name;
	CMUnitTestFunction run;
	const void *rows;
	size_t row_size, row_count;
};

#define TEST(function)                                                                             \
	{                                                                                          \
#function, function, NULL, 0, 1                                                    \
	}
/* One test for each row, passed in *state. A row's first member is its name. */
#define TABLE(function, rows)                                                                      \
	{                                                                                          \
#function, function, rows, sizeof((rows)[0]), COUNT(rows)                          \
	}

/* Defines main(). Its one optional argument is a pattern that selects tests by name. */
#define RUN_TESTS(...)                                                                             \
	int main(int argc, char **argv)                                                            \
	{                                                                                          \
		static const struct test tests[] = { __VA_ARGS__ };                                \
		return run_suite(tests, COUNT(tests), argc > 1 ? argv[1] : NULL);                  \
	}

int run_suite(const struct test *tests, size_t count, const char *pattern);

/* Calls release(object) when the test ends, latest first, unless release_now() did already. */
void defer(void (*release)(void *), void *object);
void release_now(void *object);
void release_all(void);
void forget_deferred(void);

bool has(unsigned int features);
/* These skip the test if the device lacks something. */
void require(unsigned int features);
void require_opcode(enum ibv_wr_opcode opcode);

#define assert_ok(call) assert_int_equal(call, 0)
/* For calls that return NULL or -1 and set errno. */
#define assert_null_errno(call, error) assert_int_equal((errno = 0, (call) ? 0 : errno), error)
#define assert_fails_errno(call, error)                                                            \
	assert_int_equal((errno = 0, (call) == -1 ? errno : 0), error)

#define await(condition)                                                                           \
	for (struct wait wait_ = wait_begin(DEADLINE_MS); !(condition);)                           \
	_assert_true(wait_more(&wait_), "never true: " #condition, __FILE__, __LINE__)

struct wait {
	int64_t end_ms;
	unsigned int rounds;
};

struct wait wait_begin(int ms);
/* Lets others run; false once the time is up. */
bool wait_more(struct wait *wait);
void sleep_ms(int ms);

/* end.c: one end of a connection */

struct setup {
	enum ibv_qp_type type;
	unsigned int device; /* index in the device list */
	size_t size;	     /* of the registered buffer */
	uint32_t depth, sges, max_inline;
	int cq_size; /* 0 for the queues' depth */
	bool signal_all, srq;
	uint64_t send_ops; /* for the ibv_wr_* calls */
	uint32_t create_flags;
	uint64_t wc_flags; /* for extended CQs */
	unsigned int qp_access;
	uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer;
};

/* The defaults, with any members overridden: SETUP(.depth = 4). */
#define SETUP(...)                                                                                 \
	(&(struct setup){ .type = IBV_QPT_RC,                                                      \
			  .size = 64 * KIB,                                                        \
			  .depth = 16,                                                             \
			  .sges = 4,                                                               \
			  .max_inline = 64,                                                        \
			  .qp_access = REMOTE_ACCESS,                                              \
			  .timeout = 18,                                                           \
			  .retry_cnt = 6,                                                          \
			  .rnr_retry = 7,                                                          \
			  .min_rnr_timer = 12,                                                     \
			  __VA_ARGS__ })
#define DEFAULTS SETUP(.device = 0)
/* Gives up on a silent peer after some 30 ms. Only for tests in which no work should succeed. */
#define SHORT_TIMEOUT 10

/* What one end tells the other about itself. */
struct card {
	uint16_t lid;
	union ibv_gid gid;
	uint32_t qpn, psn;
	struct ibv_mr mr; /* only addr, length and rkey mean anything */
};

/* A test that destroys one of an end's objects sets the pointer to NULL. */
struct end {
	struct setup setup;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel; /* of both CQs, whose cq_context is the end */
	struct ibv_cq *send_cq, *recv_cq;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	uint8_t *buf; /* zeroed, page-aligned, registered with every right */
	struct card self, remote;
	struct rdma_event_channel *cm_channel; /* these two only if rdma_cm made the connection */
	struct rdma_cm_id *id;
	struct peer *peer; /* the other process, if there is one */
};

struct ibv_context *open_device(unsigned int index);
struct ibv_device_attr device_limits(struct ibv_context *context);
struct end *end_new(const struct setup *setup);
void end_populate(struct end *end, struct ibv_context *context);
/* An end on a context of its own, with its queue pair in RESET. release_now() closes it. */
struct end *end_open(const struct setup *setup);
struct ibv_qp_init_attr qp_init_attr(const struct end *end);
void destroy_qp(struct end *end);
enum ibv_qp_state qp_state(const struct end *end);
/* For after a failed completion. */
void expect_in_error(const struct end *end);

/* release_now() deregisters the region. */
struct ibv_mr *region(struct ibv_pd *pd, void *addr, size_t length, unsigned int access);
/* Zeroed pages, for a test that does not unmap them itself. */
uint8_t *pages(size_t length);

/* connect.c: connections. `a` is the active side, which on iWARP must send first. */

struct pair {
	struct end *a, *b;
};

struct pair pair_open(const struct setup *setup);
struct pair pair_open_each(const struct setup *a, const struct setup *b);
/* Two ends in RESET that hold each other's cards. Skips the test without MANUAL_CONNECT. */
struct pair pair_unconnected(const struct setup *setup);

struct ibv_ah_attr path_to(const struct card *card);
/* Fills in the step to INIT, RTR or RTS and returns the mask of its required attributes. */
int step_attr(const struct end *end, enum ibv_qp_state to, struct ibv_qp_attr *attr);
/* Takes the steps from the present state up to `to`. */
void bring_up(struct end *end, enum ibv_qp_state to);
/* For the transitions that need no attribute. */
void move_to(struct end *end, enum ibv_qp_state state);

/* peer.c: other processes. A failed assertion in a child aborts it. */

struct peer {
	pid_t pid; /* 0 in the child, and once it has been reaped */
	int socket;
};

/* Runs body() in a child, which then releases what it made and exits with 0. */
struct peer *peer_fork(void (*body)(struct peer *parent, const void *arg), const void *arg);
/* Connects to the end that the other process makes with the same call. */
struct end *end_connect(struct peer *peer, const struct setup *setup);
/* The two together: returns our end of a connection whose passive end runs body(). */
struct end *peer_start(const struct setup *setup, void (*body)(struct end *));
/* A body that makes no verbs call until the parent calls peer_finish(). */
void stay_passive(struct end *end);

void tell(struct peer *peer, const void *data, size_t size);
void hear(struct peer *peer, void *data, size_t size);
/* Returns once both processes have called it. */
void meet(struct peer *peer);
int peer_status(struct peer *peer);
/* Waits for the child and asserts that it succeeded; peer_finish() meets it first. */
void peer_join(struct peer *peer);
void peer_finish(struct peer *peer);
void peer_kill(struct peer *peer);
void peer_stop(struct peer *peer);
void peer_continue(struct peer *peer);

/* work.c: requests, completions and data */

struct work {
	enum ibv_wr_opcode op;
	uint64_t id;
	size_t length, offset, remote_offset;
	const struct ibv_mr *local, *remote; /* by default the two ends' buffers */
	unsigned int flags;
	bool unsignaled;
	uint32_t imm;
	uint32_t invalidate;
	uint32_t srqn;
	uint64_t compare_add, swap;
	struct ibv_ah *ah; /* with qkey, for UD */
	uint32_t qkey;
};

struct request {
	struct ibv_send_wr wr;
	struct ibv_sge sge;
};

#define WORK(...) (&(struct work){ __VA_ARGS__ })
#define try_post(end, ...) post_work(end, WORK(__VA_ARGS__))
#define post(end, ...) assert_ok(try_post(end, __VA_ARGS__))
#define try_post_recv(end, ...) post_recv_work(end, WORK(__VA_ARGS__))
#define post_recv(end, ...) assert_ok(try_post_recv(end, __VA_ARGS__))

struct ibv_sge sge_of(const struct ibv_mr *mr, size_t offset, size_t length);
void prepare(struct request *request, const struct end *end, const struct work *work);
/* These return the verb's result, having checked bad_wr. */
int post_request(struct end *end, struct request *request);
int post_work(struct end *end, const struct work *work);
int post_recv_work(struct end *end, const struct work *work);
/* Posts all the work in one call. */
void post_list(struct end *end, const struct work *work, size_t count);
bool is_atomic(enum ibv_wr_opcode op);
bool takes_receive(enum ibv_wr_opcode op);

/* Waits for the CQ's next completion and checks it. */
#define expect(cq, id, status) expect_at(cq, id, status, __FILE__, __LINE__)
#define expect_ok(cq, id) expect(cq, id, IBV_WC_SUCCESS)
#define expect_none(cq) assert_true(stays_empty(cq))

struct ibv_wc expect_at(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status, const char *file,
			int line);
/* Waits for the next completion, whatever it is. */
struct ibv_wc next_completion(struct ibv_cq *cq);
/* Waits for the refusal of the request with id 0, of which only some devices tell the requester. */
void expect_refused(struct pair pair, enum ibv_wc_status status);
bool stays_empty(struct ibv_cq *cq);
/* Proves that a connection works, with one send between the first bytes of the buffers. */
void exchange(struct end *from, struct end *to);
/* Proves it without the other end's help: a write and a read, within the first 128 bytes. */
void write_and_read_back(struct end *end);

/*
 * For code that touches memory which the device also does. The two are ordered by way of another
 * process, or on purpose not at all, and ThreadSanitizer would take either for a race.
 */
#define DEVICE_MEMORY __attribute__((no_sanitize("thread")))

/* A pattern that holds no zero and differs with the seed and the position. */
void fill(void *data, size_t length, unsigned int seed);
size_t filled_prefix(const void *data, size_t length, unsigned int seed);
size_t zero_prefix(const void *data, size_t length);
#define assert_filled(data, length, seed)                                                          \
	assert_int_equal(filled_prefix(data, length, seed), length)
#define assert_zero(data, length) assert_int_equal(zero_prefix(data, length), length)

/* observe.c: events, messages and the process's resources */

/* Takes and acknowledges an event about `element` (a QP, CQ or SRQ), if one has arrived. */
bool take_event(struct ibv_context *context, enum ibv_event_type type, const void *element);
#define expect_event(end, type, element) await(take_event((end)->context, type, element))

bool readable(int fd, int timeout_ms);
void set_nonblocking(int fd);
/* Whether a thread or process is asleep in a system call. */
bool is_asleep(pid_t id);

/* Collects standard error, that of children forked later too, until the test ends. */
void capture_messages(void);
/* How many of the library's lines so far hold `text`, in either letter case. */
unsigned int count_messages(const char *text);

unsigned int count_entries(const char *directory);
#define count_descriptors() count_entries("/proc/self/fd")
#define count_threads() count_entries("/proc/self/task")
