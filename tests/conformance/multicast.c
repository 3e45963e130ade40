/* Multicast groups. */
#include "harness/harness.h"

#define DATAGRAMS SETUP(.type = IBV_QPT_UD)
#define GROUP_LID 0xc123
#define LENGTH 100
#define GRH sizeof(struct ibv_grh)
#define FLOOD 3000

static union ibv_gid group_gid(uint8_t number)
{
	if (has(LIDS))
		return (union ibv_gid){ .raw = { 0xff, 0x12, [15] = number } };
	return (union ibv_gid){ .raw = { [10] = 0xff, 0xff, 239, 77, 0, number } };
}

static struct end *open_ready(const struct setup *setup)
{
	require(MULTICAST);

	struct end *end = end_open(setup);

	bring_up(end, IBV_QPS_RTS);
	end->remote.qpn = 0xffffff;
	return end;
}

static int attach(struct end *end, uint8_t group)
{
	union ibv_gid gid = group_gid(group);

	return ibv_attach_mcast(end->qp, &gid, GROUP_LID);
}

static int detach(struct end *end, uint8_t group)
{
	union ibv_gid gid = group_gid(group);

	return ibv_detach_mcast(end->qp, &gid, GROUP_LID);
}

static void send_to(struct end *end, uint8_t group)
{
	struct ibv_ah_attr path =
		path_to(&(struct card){ .lid = GROUP_LID, .gid = group_gid(group) });

	path.is_global = 1;
	struct ibv_ah *ah = ibv_create_ah(end->pd, &path);

	assert_non_null(ah);
	fill(end->buf + PAGE, LENGTH, group);
	post(end, .op = IBV_WR_SEND, .ah = ah, .offset = PAGE, .length = LENGTH);
	expect_ok(end->send_cq, 0);
	assert_ok(ibv_destroy_ah(ah));
}

static void listen_once(struct end *end)
{
	post_recv(end, .length = GRH + LENGTH);
}

static void expect_from(struct end *end, uint8_t group)
{
	struct ibv_wc wc = expect_ok(end->recv_cq, 0);
	union ibv_gid gid = group_gid(group);

	assert_int_equal(wc.byte_len, GRH + LENGTH);
	assert_true(wc.wc_flags & IBV_WC_GRH);
	assert_memory_equal(end->buf + GRH - 4, gid.raw + 12, 4);
	assert_filled(end->buf + GRH, LENGTH, group);
}

static void each_member_gets_one_copy(void **state)
{
	struct end *sender = open_ready(DATAGRAMS), *member = open_ready(DATAGRAMS);
	struct end *outsider = open_ready(DATAGRAMS);

	assert_ok(attach(sender, 1));
	assert_ok(attach(member, 1));
	assert_ok(attach(member, 1));
	assert_ok(attach(outsider, 2));
	listen_once(sender);
	listen_once(member);
	listen_once(member);
	listen_once(outsider);
	send_to(sender, 1);
	expect_from(sender, 1);
	expect_from(member, 1);
	assert_ok(detach(member, 1));
	send_to(sender, 1);
	expect_none(member->recv_cq);
	expect_none(outsider->recv_cq);
	assert_ok(detach(sender, 1));
	assert_ok(detach(outsider, 2));
}

static void a_sender_can_be_deaf_to_itself(void **state)
{
	struct end *deaf = open_ready(
		SETUP(.type = IBV_QPT_UD, .create_flags = IBV_QP_CREATE_BLOCK_SELF_MCAST_LB));

	assert_ok(attach(deaf, 1));
	listen_once(deaf);
	send_to(deaf, 1);
	expect_none(deaf->recv_cq);
	send_to(open_ready(DATAGRAMS), 1);
	expect_from(deaf, 1);
	assert_ok(detach(deaf, 1));
}

static void be_a_member(struct peer *parent, const void *arg)
{
	struct end *end = open_ready(DATAGRAMS);

	listen_once(end);
	assert_ok(attach(end, 1));
	meet(parent);
	expect_from(end, 1);
	assert_ok(detach(end, 1));
}

static void processes_hear_whether_they_join_early_or_late(void **state)
{
	require(MULTICAST);

	struct peer *early = peer_fork(be_a_member, NULL);
	struct end *sender = open_ready(DATAGRAMS);

	meet(early);
	send_to(sender, 1);
	peer_join(early);

	struct peer *late[] = { peer_fork(be_a_member, NULL), peer_fork(be_a_member, NULL) };

	meet(late[0]);
	meet(late[1]);
	send_to(sender, 1);
	peer_join(late[0]);
	peer_join(late[1]);
}

static void a_stopped_member_holds_nobody_up(void **state)
{
	require(MULTICAST);

	struct peer *stopped = peer_fork(be_a_member, NULL);
	struct end *sender = open_ready(DATAGRAMS), *member = open_ready(DATAGRAMS);

	meet(stopped);
	peer_stop(stopped);
	assert_ok(attach(member, 1));
	for (int i = 0; i < FLOOD; i++) {
		listen_once(member);
		send_to(sender, 1);
		expect_ok(member->recv_cq, 0);
	}
	assert_ok(detach(member, 1));
	peer_continue(stopped);
	peer_join(stopped);
}

static void misuse_is_refused(void **state)
{
	struct end *end = open_ready(DATAGRAMS);

	assert_int_equal(attach(end_open(DEFAULTS), 1), EINVAL);
	assert_int_equal(ibv_attach_mcast(end->qp, &end->self.gid, GROUP_LID), EINVAL);
	assert_int_equal(detach(end, 1), EINVAL);
	assert_ok(attach(end, 1));
	assert_int_equal(ibv_destroy_qp(end->qp), EBUSY);
	assert_ok(detach(end, 1));
}

RUN_TESTS(TEST(each_member_gets_one_copy), TEST(a_sender_can_be_deaf_to_itself),
	  TEST(processes_hear_whether_they_join_early_or_late),
	  TEST(a_stopped_member_holds_nobody_up), TEST(misuse_is_refused))
