/* One user's processes share port 4791, whichever of them are stopped or killed. */
#include <arpa/inet.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <netinet/udp.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "harness/cm.h"
#include "mock.h"

#define MEMBERS 12

static struct end *join(void)
{
	return peer_start(DEFAULTS, stay_passive);
}

static void join_all(struct end *ends[MEMBERS])
{
	for (int i = 0; i < MEMBERS; i++) {
		ends[i] = join();
		write_and_read_back(ends[i]);
		for (int j = 0; j < i; j++)
			assert_int_not_equal(ends[i]->remote.qpn, ends[j]->remote.qpn);
	}
}

static void members_die_in_any_order(void **state)
{
	struct end *ends[MEMBERS];

	join_all(ends);
	srand48(3);
	for (int round = 0; round < 20; round++) {
		struct end **victim = &ends[lrand48() % MEMBERS];

		peer_kill((*victim)->peer);
		for (int i = 0; i < MEMBERS; i++)
			if (&ends[i] != victim)
				write_and_read_back(ends[i]);
		*victim = join();
	}
}

/* The youngest moves each time, and has nobody awake to pass it its packets. */
static void the_stopped_die_around_one_that_runs(void **state)
{
	struct end *ends[MEMBERS];

	join_all(ends);
	for (int i = 0; i < MEMBERS - 1; i++)
		peer_stop(ends[i]->peer);
	for (int i = 0; i < MEMBERS - 1; i++) {
		peer_kill(ends[i * 5 % (MEMBERS - 1)]->peer);
		write_and_read_back(ends[MEMBERS - 1]);
	}
}

static void one_dies_far_from_the_only_one_that_runs(void **state)
{
	struct end *ends[2 * MEMBERS];

	join_all(ends);
	join_all(ends + MEMBERS);
	/* The newcomer's reviews would notice. */
	sleep_ms(50);
	for (size_t i = 0; i < COUNT(ends) - 1; i++)
		peer_stop(ends[i]->peer);
	peer_kill(ends[MEMBERS - 1]->peer);
	write_and_read_back(ends[COUNT(ends) - 1]);
}

static void one_that_moved_while_stopped_carries_on(void **state)
{
	struct end *first = join(), *second = join();

	peer_stop(second->peer);
	peer_kill(first->peer);

	struct end *newcomer = join();

	write_and_read_back(newcomer);
	peer_stop(newcomer->peer);
	peer_continue(second->peer);
	write_and_read_back(second);
}

/* All that the others see of such a process is its socket. */
static void stop_on_the_way_in(struct peer *parent, const void *arg)
{
	union address shared = address_of("127.0.0.1", htons(VB_ROCE_PORT));
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	assert_ok(setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &(int){ 1 }, sizeof(int)));
	assert_ok(bind(fd, &shared.any, sizeof(shared.v4)));
	meet(parent);
	meet(parent);
}

static void one_that_is_stopped_on_its_way_in_takes_no_packets(void **state)
{
	meet(peer_fork(stop_on_the_way_in, NULL));
	write_and_read_back(pair_open(DEFAULTS).a);
	write_and_read_back(join());
}

static void stay_in_the_group(struct peer *parent, const void *arg)
{
	in_port_t port = rdma_get_src_port(new_listener());

	tell(parent, &port, sizeof(port));
	meet(parent);
}

static void receive_and_exit(struct end *end)
{
	post_recv(end, .length = 8);
	meet(end->peer);
	expect_ok(end->recv_cq, 0);
	_exit(0);
}

static void send_when_told(struct peer *parent, const void *arg)
{
	struct end *end = peer_start(DEFAULTS, receive_and_exit);

	meet(end->peer);
	peer_stop(end->peer);
	post(end, .op = IBV_WR_SEND, .length = 8);
	tell(parent, &end->peer->pid, sizeof(pid_t));
	expect_ok(end->send_cq, 0);
}

static bool has_ended(pid_t pid)
{
	struct pollfd end = { (int)syscall(SYS_pidfd_open, pid, 0), POLLIN, 0 };
	bool ended = poll(&end, 1, DEADLINE_MS) == 1;

	close(end.fd);
	return ended;
}

/* Whoever gets the ack in its place is stopped, or is the one that ends. */
static void an_ack_that_strays_outlives_its_sender(void **state)
{
	for (int round = 0; round < 4; round++) {
		struct peer *elders[] = { peer_fork(stay_in_the_group, NULL),
					  peer_fork(stay_in_the_group, NULL) };
		pid_t receiver;
		in_port_t port;

		hear(elders[0], &port, sizeof(port));
		hear(elders[1], &port, sizeof(port));
		struct peer *sender = peer_fork(send_when_told, NULL);

		hear(sender, &receiver, sizeof(receiver));
		peer_stop(sender);
		peer_kill(elders[0]);
		peer_kill(elders[1]);
		assert_ok(kill(receiver, SIGCONT));
		assert_true(has_ended(receiver));
		peer_continue(sender);
		peer_join(sender);
	}
}

static void renew_until_the_number_returns(struct end *end)
{
	do {
		struct ibv_qp_init_attr init = qp_init_attr(end);

		destroy_qp(end);
		end->qp = ibv_create_qp(end->pd, &init);
		assert_non_null(end->qp);
	} while (end->qp->qp_num != end->self.qpn);
	meet(end->peer);
}

static void receive_and_renew(struct end *end)
{
	post_recv(end, .length = 8);
	expect_ok(end->recv_cq, 0);
	meet(end->peer);
	renew_until_the_number_returns(end);
	meet(end->peer);
}

static void an_ack_to_an_earlier_qp_completes_nothing(void **state)
{
	struct end *end = peer_start(DEFAULTS, receive_and_renew);

	post(end, .op = IBV_WR_SEND, .length = 8);
	expect_ok(end->send_cq, 0);
	meet(end->peer);
	renew_until_the_number_returns(end);
	end->setup.timeout = SHORT_TIMEOUT + 2;
	bring_up(end, IBV_QPS_RTS);
	post(end, .op = IBV_WR_SEND, .length = 8);
	expect(end->send_cq, 0, IBV_WC_RETRY_EXC_ERR);
	peer_finish(end->peer);
}

static void talk_to_itself(struct peer *parent, const void *arg)
{
	struct ids ids = ids_connected();

	send_between(ids.a->qp, ids.b->qp);
	meet(parent);
}

static void a_newcomer_needs_nobody_awake(void **state)
{
	for (int i = 0; i < 3; i++) {
		struct peer *elder = peer_fork(stay_in_the_group, NULL);
		in_port_t port;

		hear(elder, &port, sizeof(port));
		peer_stop(elder);
	}
	peer_finish(peer_fork(talk_to_itself, NULL));
	expect_no_listener(call(NULL, htons(1), USUAL));
}

static void talk_without_unix_diag(struct peer *parent, const void *arg)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, NETLINK_SOCK_DIAG, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	assert_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	assert_ok(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
			&(struct sock_fprog){ COUNT(steps), steps }));
	assert_int_equal(socket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG), -1);
	talk_to_itself(parent, arg);
}

static void the_roster_is_in_proc_too(void **state)
{
	struct peer *elder = peer_fork(stay_in_the_group, NULL);
	in_port_t port;

	hear(elder, &port, sizeof(port));
	peer_stop(elder);
	peer_finish(peer_fork(talk_without_unix_diag, NULL));
}

static void stop_listening_without_descriptors(struct peer *parent, const void *arg)
{
	struct rdma_cm_id *listener = new_listener();
	struct rlimit limit;

	assert_ok(getrlimit(RLIMIT_NOFILE, &limit));
	meet(parent);
	meet(parent);
	assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 3, limit.rlim_max }));
	release_now(listener);
	meet(parent);
	meet(parent);
	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
}

static void one_that_cannot_read_the_roster_leaves_the_filter_alone(void **state)
{
	struct peer *eldest = peer_fork(stop_listening_without_descriptors, NULL);

	meet(eldest);
	struct end *end = join();

	/* The newcomers' reviews would mend the filter. */
	sleep_ms(50);
	meet(eldest);
	meet(eldest);
	write_and_read_back(end);
	peer_finish(eldest);
}

static void accept_one(struct peer *parent, const void *arg)
{
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, "0.0.0.0", 0);
	in_port_t port = rdma_get_src_port(listener);

	tell(parent, &port, sizeof(port));
	struct rdma_cm_id *id = with_qp(next_request(listener).event.id);

	assert_ok(rdma_accept(id, USUAL));
	expect_cm(id, ESTABLISHED);
	meet(parent);
}

/* Debian gives the host's own name an address that is on no interface. */
static void each_request_finds_its_listener(void **state)
{
	static const char *const hosts[] = { "127.0.0.1", "127.0.0.2", "127.0.1.1" };
	struct peer *servers[MEMBERS];
	in_port_t ports[MEMBERS];

	for (int i = 0; i < MEMBERS; i++) {
		servers[i] = peer_fork(accept_one, NULL);
		hear(servers[i], &ports[i], sizeof(ports[i]));
	}
	for (int i = 0; i < MEMBERS; i++) {
		struct rdma_cm_id *id = call(hosts[i % COUNT(hosts)], ports[i], USUAL);

		expect_cm(id, ESTABLISHED);
		peer_finish(servers[i]);
		expect_cm(id, DISCONNECTED);
	}
}

static void accept_and_exit(struct peer *parent, const void *arg)
{
	struct rdma_cm_id *listener = new_listener();
	in_port_t port = rdma_get_src_port(listener);

	tell(parent, &port, sizeof(port));
	struct rdma_cm_id *id = with_qp(next_request(listener).event.id);

	meet(parent);
	meet(parent);
	assert_ok(rdma_accept(id, USUAL));
	_exit(0);
}

static void call_until_disconnected(struct peer *parent, const void *port)
{
	struct rdma_cm_id *id = call(NULL, *(const in_port_t *)port, USUAL);
	enum rdma_cm_event_type event = next_event(id->channel).event.event;

	if (event == RDMA_CM_EVENT_ESTABLISHED)
		expect_cm(id, DISCONNECTED);
	else
		assert_int_equal(event, RDMA_CM_EVENT_REJECTED);
}

static void a_server_that_died_before_its_reply_was_read_is_missed(void **state)
{
	struct peer *server = peer_fork(accept_and_exit, NULL);
	in_port_t port;

	hear(server, &port, sizeof(port));
	struct peer *client = peer_fork(call_until_disconnected, &port);

	meet(server);
	peer_stop(client);
	peer_finish(server);
	peer_continue(client);
	peer_join(client);
}

static void receive_one(struct end *end)
{
	post_recv(end, .length = 100);
	meet(end->peer);
	assert_int_equal(expect_ok(end->recv_cq, 0).byte_len, VB_GRH_SIZE + 8);
}

/* To a receiver, a run that one call sends is what GRO makes of a busy host's packets. */
static void packets_that_gro_has_joined_are_parted(void **state)
{
	struct end *ends[] = { peer_start(SETUP(.type = IBV_QPT_UD), receive_one),
			       peer_start(SETUP(.type = IBV_QPT_UD), receive_one) };
	struct mock *mock = mock_open("127.0.0.9");
	uint8_t run[KIB];
	int size = 0;

	for (size_t id = 0; id < COUNT(ends); id++) {
		meet(ends[id]->peer);
		mock_build(mock, PACKET(VB_IB_UD | VB_IB_SEND_ONLY, .qpn = ends[id]->remote.qpn,
					.qkey = QKEY, .size = 8));
		vb_icrc_seal(&mock->route, (uint16_t)id, mock->bytes, mock->size);
		size = (int)mock->size;
		memcpy(run + id * mock->size, mock->bytes, mock->size);
	}
	mock->size *= COUNT(ends);
	memcpy(mock->bytes, run, mock->size);
	assert_ok(setsockopt(mock->socket, SOL_UDP, UDP_SEGMENT, &size, sizeof(size)));
	mock_emit(mock);
	peer_join(ends[0]->peer);
	peer_join(ends[1]->peer);
}

static void find_port_held(struct peer *parent, const void *arg)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_ah_attr path = path_to(&end->self);

	assert_null_errno(ibv_create_ah(end->pd, &path), EADDRINUSE);
}

static void a_port_that_another_program_holds_is_explained(void **state)
{
	mock_open("127.0.0.1");
	capture_messages();
	peer_join(peer_fork(find_port_held, NULL));
	assert_int_equal(count_messages("port 4791 of 127.0.0.1: it is held by another user"), 1);
}

/* The connection manager never closes its device, so the tests that use it here come last. */
RUN_TESTS(TEST(a_port_that_another_program_holds_is_explained), TEST(members_die_in_any_order),
	  TEST(the_stopped_die_around_one_that_runs),
	  TEST(one_dies_far_from_the_only_one_that_runs),
	  TEST(one_that_moved_while_stopped_carries_on),
	  TEST(one_that_is_stopped_on_its_way_in_takes_no_packets),
	  TEST(an_ack_that_strays_outlives_its_sender),
	  TEST(an_ack_to_an_earlier_qp_completes_nothing),
	  TEST(one_that_cannot_read_the_roster_leaves_the_filter_alone),
	  TEST(packets_that_gro_has_joined_are_parted),
	  TEST(a_server_that_died_before_its_reply_was_read_is_missed),
	  TEST(a_newcomer_needs_nobody_awake), TEST(the_roster_is_in_proc_too),
	  TEST(each_request_finds_its_listener))
