/* What `verbena ls` says of this process and of its children. */
#include <fcntl.h>
#include <jansson.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "harness/harness.h"

static void release_json(void *json)
{
	json_decref(json);
}

/* Returns what the command printed, which lasts until the next call. */
static const char *ls(const char *option)
{
	static char *output;
	const char *words[] = { VERBENA, "ls", option, NULL };
	posix_spawn_file_actions_t actions;
	struct peer command = { 0 };
	int file = memfd_create("output", MFD_CLOEXEC);

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, file, STDOUT_FILENO);
	assert_ok(posix_spawn(&command.pid, VERBENA, &actions, NULL, (char **)(uintptr_t)words,
			      environ));
	posix_spawn_file_actions_destroy(&actions);
	assert_ok(peer_status(&command));
	size_t size = (size_t)lseek(file, 0, SEEK_END);

	free(output);
	output = calloc(1, size + 1);
	assert_int_equal(pread(file, output, size, 0), size);
	close(file);
	return output;
}

static json_t *find(const json_t *list, const char *key, json_int_t number)
{
	for (size_t i = 0; i < json_array_size(list); i++)
		if (json_integer_value(json_object_get(json_array_get(list, i), key)) == number)
			return json_array_get(list, i);
	return NULL;
}

static json_t *listed(pid_t pid)
{
	json_t *survey = json_loads(ls("--json"), 0, NULL);

	assert_non_null(survey);
	defer(release_json, survey);
	return find(json_object_get(survey, "processes"), "pid", pid);
}

static json_t *qp_in(const json_t *process, uint32_t number)
{
	return find(json_object_get(process, "qps"), "number", number);
}

/* The path is like "sends.depth". */
static json_t *at(json_t *json, const char *path)
{
	for (size_t length; *path; path += length + (path[length] == '.')) {
		length = strcspn(path, ".");
		json = json_object_getn(json, path, length);
	}
	assert_non_null(json);
	return json;
}

#define number_at(json, path) json_integer_value(at(json, path))
#define text_at(json, path) json_string_value(at(json, path))

static void queues_and_traffic(void **state)
{
	struct pair pair = pair_open(DEFAULTS);

	for (int i = 0; i < 5; i++)
		post_recv(pair.b, .length = 100);
	post(pair.a, .op = IBV_WR_SEND, .length = 10);
	post(pair.a, .op = IBV_WR_RDMA_WRITE, .length = 20000);
	post(pair.a, .op = IBV_WR_RDMA_READ, .length = 300);
	for (int i = 0; i < 3; i++)
		expect_ok(pair.a->send_cq, 0);
	json_t *self = listed(getpid());
	json_t *a = qp_in(self, pair.a->qp->qp_num), *b = qp_in(self, pair.b->qp->qp_num);

	assert_string_equal(text_at(a, "state"), "RTS");
	assert_string_equal(text_at(a, "type"), "RC");
	assert_string_equal(text_at(a, "device"), pair.a->context->device->name);
	assert_int_equal(number_at(a, "peer.qp"), pair.b->qp->qp_num);
	assert_int_equal(number_at(a, "peer.pid"), getpid());
	assert_int_equal(number_at(a, "requests_out"), 3);
	assert_int_equal(number_at(a, "bytes_out"), 20310);
	assert_int_equal(number_at(a, "sends.slots_used"), 0);
	assert_int_equal(number_at(b, "requests_in"), 3);
	assert_int_equal(number_at(b, "bytes_in"), 20310);
	assert_int_equal(number_at(b, "receives.outstanding"), 4);
	assert_int_equal(number_at(b, "receives.slots_used"), 5);
	assert_non_null(find(at(self, "cqs"), "unpolled", 1));
	assert_non_null(find(at(self, "regions"), "length", pair.a->setup.size));
	assert_int_equal(json_array_size(at(self, "devices")), 1);

	destroy_qp(pair.a);
	assert_null(qp_in(listed(getpid()), pair.a->self.qpn));
}

static void post_and_wait(struct end *end)
{
	post_recv(end, .length = 1);
	post_recv(end, .length = 1);
	meet(end->peer);
	meet(end->peer);
}

static void a_stopped_process(void **state)
{
	struct end *end = peer_start(DEFAULTS, post_and_wait);

	meet(end->peer);
	peer_stop(end->peer);
	json_t *child = listed(end->peer->pid), *qp = qp_in(child, end->remote.qpn);

	assert_true(json_is_true(at(child, "stopped")));
	assert_int_equal(number_at(qp, "receives.outstanding"), 2);
	assert_int_equal(number_at(qp, "peer.pid"), getpid());
	assert_non_null(strstr(ls(NULL), " (stopped): "));
	pid_t pid = end->peer->pid;

	peer_kill(end->peer);
	assert_null(listed(pid));
}

static void a_send_that_waits_for_a_receive(void **state)
{
	require(MANUAL_CONNECT);
	struct pair pair = pair_open(SETUP(.min_rnr_timer = 1));
	json_t *qp;

	post(pair.a, .op = IBV_WR_SEND, .length = 1);
	await(number_at(qp = qp_in(listed(getpid()), pair.a->qp->qp_num), "retries") > 1);
	assert_int_equal(number_at(qp, "sends.outstanding"), 1);
	assert_int_equal(number_at(qp, "errors"), 0);
}

static void the_first_cause_of_error(void **state)
{
	struct pair pair = pair_open(DEFAULTS);
	struct ibv_mr wrong = *pair.a->mr;

	capture_messages();
	wrong.lkey ^= 1;
	post(pair.a, .op = IBV_WR_RDMA_WRITE, .length = 8, .local = &wrong, .id = 7);
	post(pair.a, .op = IBV_WR_SEND, .length = 8, .id = 8);
	expect(pair.a->send_cq, 7, IBV_WC_LOC_PROT_ERR);
	json_t *qp = qp_in(listed(getpid()), pair.a->qp->qp_num);

	assert_string_equal(text_at(qp, "state"), "ERR");
	assert_int_equal(number_at(qp, "errors"), 1);
	assert_non_null(
		strstr(text_at(qp, "first_error"), "write 0x7 failed with IBV_WC_LOC_PROT_ERR"));
	assert_non_null(strstr(ls(NULL), text_at(qp, "first_error")));
}

static void listeners(void **state)
{
	struct sockaddr_in address = { AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct rdma_cm_id *id;

	assert_ok(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	assert_ok(rdma_bind_addr(id, (struct sockaddr *)&address));
	assert_int_equal(json_array_size(at(listed(getpid()), "listeners")), 0);
	assert_ok(rdma_listen(id, 3));
	json_t *listener =
		find(at(listed(getpid()), "listeners"), "port", ntohs(rdma_get_src_port(id)));

	assert_string_equal(text_at(listener, "address"), "127.0.0.1");
	assert_int_equal(number_at(listener, "backlog"), 3);
	assert_ok(rdma_destroy_id(id));
	assert_int_equal(json_array_size(at(listed(getpid()), "listeners")), 0);
}

static void more_than_one_volume_holds(void **state)
{
	static struct ibv_mr *regions[7000];
	struct end *end = end_open(DEFAULTS);

	for (size_t i = 0; i < COUNT(regions); i++)
		regions[i] = ibv_reg_mr(end->pd, end->buf, 1, 0);
	assert_int_equal(json_array_size(at(listed(getpid()), "regions")), COUNT(regions) + 1);
	for (size_t i = 0; i < COUNT(regions); i++)
		assert_ok(ibv_dereg_mr(regions[i]));
}

static void names_stay_text(void **state)
{
	char before[16];

	end_open(DEFAULTS);
	prctl(PR_GET_NAME, before);
	prctl(PR_SET_NAME, "a\") T \033[2J\xff");
	json_t *self = listed(getpid());

	prctl(PR_SET_NAME, before);
	assert_string_equal(text_at(self, "name"), "a\") T ?[2J?");
	assert_true(json_is_false(at(self, "stopped")));
}

static int open_roster(int flags)
{
	for (int fd = 0; fd < 1000; fd++) {
		char path[32], link[64] = "";

		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		if (readlink(path, link, sizeof(link) - 1) > 0 && strstr(link, "verbena-roster"))
			return open(path, flags | O_CLOEXEC);
	}
	fail();
	return -1;
}

static void only_the_owner_reads_and_nobody_writes(void **state)
{
	struct stat status;

	end_open(DEFAULTS);
	int roster = open_roster(O_RDONLY);

	assert_ok(fstat(roster, &status));
	assert_int_equal(status.st_mode & ACCESSPERMS, S_IRUSR);
	assert_ok(fchmod(roster, S_IRUSR | S_IWUSR));
	int writable = open_roster(O_RDWR);

	assert_ok(fchmod(roster, S_IRUSR));
	assert_fails_errno(write(writable, "", 1), EPERM);
	assert_ptr_equal(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, writable, 0), MAP_FAILED);
	close(writable);
	close(roster);
}

/* The command must end well, with valid JSON, whatever a program has done to its memory. */
static void a_spoilt_roster(void **state)
{
	static uint8_t good[32 * KIB], bad[sizeof(good)];
	int copy = memfd_create("verbena-roster", MFD_CLOEXEC);
	unsigned int seed = 1;

	pair_open(SETUP(.srq = true));
	int roster = open_roster(O_RDONLY);

	assert_int_equal(read(roster, good, sizeof(good)), sizeof(good));
	assert_ok(ftruncate(copy, (off_t)MIB));
	for (int round = 0; round < 6; round++) {
		memcpy(bad, good, sizeof(bad));
		/* Not the name of the build, without which nothing would be read. */
		for (int change = 0; change < 8 << 2 * round; change++)
			bad[128 + (size_t)rand_r(&seed) % (sizeof(bad) - 128)] =
				(uint8_t)rand_r(&seed);
		assert_int_equal(pwrite(copy, bad, sizeof(bad), 0), sizeof(bad));
		listed(getpid());
		assert_null(strchr(ls(NULL), '\033'));
	}
	close(roster);
	close(copy);
}

/* The first comes before the roster has grown. */
RUN_TESTS(TEST(a_spoilt_roster), TEST(queues_and_traffic), TEST(a_stopped_process),
	  TEST(a_send_that_waits_for_a_receive), TEST(the_first_cause_of_error), TEST(listeners),
	  TEST(more_than_one_volume_holds), TEST(names_stay_text),
	  TEST(only_the_owner_reads_and_nobody_writes))
