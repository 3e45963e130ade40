/*
 * Who can reach whom on the ib device. The library reads its options once, so a process on
 * another fabric is this program run again, in one of the roles below.
 */
#include <limits.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "harness/cm.h"

#define NOBODY 65534
#define IMPATIENT SETUP(.timeout = 12)

/* A container's namespaces. Killing unshare kills the process inside. */
#define CONTAINED                                                                                  \
	"unshare", "--map-current-user", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"

static char self[PATH_MAX];

struct launch {
	const char *fabric;
	const char *const *command;
};

static void execute(struct peer *parent, const void *arg)
{
	const struct launch *launch = arg;

	if (launch->fabric)
		setenv("VERBENA_FABRIC", launch->fabric, 1);
	dup2(parent->socket, STDIN_FILENO);
	execvp(launch->command[0], (char *const *)launch->command);
	_exit(127);
}

/* Runs the command on a fabric, or with NULL on ours. Its standard input is the socket to us. */
#define start(fabric, ...)                                                                         \
	peer_fork(execute, &(struct launch){ fabric, (const char *[]){ __VA_ARGS__, NULL } })

static void remove_folder(void *path)
{
	peer_join(start(NULL, "rm", "-rf", path));
	free(path);
}

static char *new_folder(void)
{
	char *path = strdup(P_tmpdir "/verbena-test-XXXXXX");

	assert_non_null(mkdtemp(path));
	defer(remove_folder, path);
	return path;
}

static void expect_unreachable(struct end *end)
{
	fill(end->buf + KIB, 8, 1);
	post(end, .op = IBV_WR_RDMA_WRITE, .offset = KIB, .length = 8);
	expect(end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
}

static void expect_no_contact(struct peer *peer)
{
	struct end *end = end_connect(peer, IMPATIENT);

	expect_unreachable(end);
	meet(peer);
	assert_zero(end->buf, 8);
}

static void serve(struct peer *parent)
{
	struct end *end = end_connect(parent, DEFAULTS);

	write_and_read_back(end);
	meet(parent);
	meet(parent);
}

static void intrude(struct peer *parent)
{
	assert_ok(setuid(NOBODY));
	expect_no_contact(parent);
}

static void call_as_an_intruder(struct peer *parent)
{
	in_port_t port;

	assert_ok(setuid(NOBODY));
	hear(parent, &port, sizeof(port));
	expect_no_listener(call(NULL, port, USUAL));
}

static void meet_an_intruder(struct peer *parent)
{
	struct peer *intruder = start(NULL, self, "--role", "intrude");

	expect_no_contact(intruder);
	peer_join(intruder);

	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);

	intruder = start(NULL, self, "--role", "call-as-an-intruder");
	tell(intruder, &port, sizeof(port));
	peer_join(intruder);
	expect_no_cm(listener);
}

static void be_refused(struct peer *parent)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	assert_null_errno(ibv_open_device(list[0]), EACCES);
	ibv_free_device_list(list);
}

static void outlive(struct peer *peer)
{
	struct end *end = end_connect(peer, SETUP(.timeout = 15));

	meet(peer);
	write_and_read_back(end);
	peer_kill(peer);
	/* The socket closes when the process inside the namespaces has died too. */
	assert_true(readable(peer->socket, DEADLINE_MS));
	expect_unreachable(end);
	assert_int_not_equal(count_entries(getenv("VERBENA_FABRIC")), 0);
	exit(0);
}

static void outlive_a_neighbour(struct peer *parent)
{
	outlive(start(NULL, self, "--role", "serve"));
}

static void outlive_a_container(struct peer *parent)
{
	outlive(start(NULL, CONTAINED, self, "--role", "serve"));
}

static const struct role {
	const char *name;
	void (*play)(struct peer *parent);
} roles[] = {
	{ "stranger", expect_no_contact },
	{ "serve", serve },
	{ "intrude", intrude },
	{ "call-as-an-intruder", call_as_an_intruder },
	{ "meet-an-intruder", meet_an_intruder },
	{ "be-refused", be_refused },
	{ "outlive-a-neighbour", outlive_a_neighbour },
	{ "outlive-a-container", outlive_a_container },
};

static int play(const char *name)
{
	/* These roles are all for the ib device, and some must not open it yet. */
	profile.features = MANUAL_CONNECT | LIDS | IB_CM;
	for (size_t i = 0; i < COUNT(roles); i++) {
		if (strcmp(roles[i].name, name) == 0) {
			roles[i].play(&(struct peer){ .socket = STDIN_FILENO });
			release_all();
			return 0;
		}
	}
	return 1;
}

static void same_fabric_is_reached(void **state)
{
	struct end *end = end_connect(start(NULL, self, "--role", "serve"), DEFAULTS);

	meet(end->peer);
	write_and_read_back(end);
	peer_finish(end->peer);
}

static void other_fabrics_are_isolated(void **state)
{
	char name[32];

	snprintf(name, sizeof(name), "other-%d", getpid());

	const char *fabrics[] = { name, new_folder() };

	for (size_t i = 0; i < COUNT(fabrics); i++) {
		struct peer *stranger = start(fabrics[i], self, "--role", "stranger");

		expect_no_contact(stranger);
		peer_join(stranger);
	}
}

static void assert_survivor_cleans_up(const char *role)
{
	const char *folder = new_folder();

	peer_join(start(folder, self, "--role", role));
	assert_int_equal(count_entries(folder), 0);
}

static void killed_peer_leaves_no_file(void **state)
{
	assert_survivor_cleans_up("outlive-a-neighbour");
}

static void folder_joins_containers(void **state)
{
	if (peer_status(start(NULL, CONTAINED, "true")))
		skip();
	assert_survivor_cleans_up("outlive-a-container");
}

static void another_user_reaches_nothing(void **state)
{
	if (geteuid() != 0)
		skip();

	const char *folder = new_folder();

	assert_ok(chmod(folder, 01777));
	peer_join(start(NULL, self, "--role", "meet-an-intruder"));
	peer_join(start(folder, self, "--role", "meet-an-intruder"));
}

static void folder_of_another_user_is_refused(void **state)
{
	if (geteuid() != 0)
		skip();

	const char *folder = new_folder();

	assert_ok(chown(folder, NOBODY, NOBODY));
	peer_join(start(folder, self, "--role", "be-refused"));
}

static void two_devices_reach_each_other(void **state)
{
	struct pair p = pair_open_each(SETUP(.device = 0), SETUP(.device = 1));

	assert_int_not_equal(p.a->self.lid, p.b->self.lid);
	assert_memory_not_equal(&p.a->self.gid, &p.b->self.gid, sizeof(union ibv_gid));
	exchange(p.a, p.b);
	write_and_read_back(p.b);
}

static void objects_of_two_devices_do_not_mix(void **state)
{
	struct pair p = pair_open_each(SETUP(.device = 0), SETUP(.device = 1));
	struct ibv_qp_init_attr init = qp_init_attr(p.b);

	assert_null_errno(ibv_create_qp(p.a->pd, &init), EINVAL);
	assert_null_errno(ibv_create_cq(p.a->context, 1, NULL, p.b->channel, 0), EINVAL);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .length = 8, .local = p.b->mr);
	expect(p.a->send_cq, 0, IBV_WC_LOC_PROT_ERR);
}

static unsigned int count_network_sockets(void)
{
	unsigned int count = 0;

	for (int fd = 0; fd < 1024; fd++) {
		int domain = AF_UNIX;

		getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){ sizeof(domain) });
		count += domain == AF_INET || domain == AF_INET6;
	}
	return count;
}

static void no_network_port_opens(void **state)
{
	unsigned int before = count_network_sockets();

	write_and_read_back(peer_start(DEFAULTS, stay_passive));
	assert_int_equal(count_network_sockets(), before);
}

int main(int argc, char **argv)
{
	static const struct test tests[] = {
		TEST(same_fabric_is_reached),	    TEST(other_fabrics_are_isolated),
		TEST(killed_peer_leaves_no_file),   TEST(folder_joins_containers),
		TEST(another_user_reaches_nothing), TEST(folder_of_another_user_is_refused),
		TEST(two_devices_reach_each_other), TEST(objects_of_two_devices_do_not_mix),
		TEST(no_network_port_opens),
	};

	if (!realpath("/proc/self/exe", self))
		return 1;
	if (argc == 3 && strcmp(argv[1], "--role") == 0)
		return play(argv[2]);
	return run_suite(tests, COUNT(tests), argv[1]);
}
