/* UC and UD queue pairs, which drop what they cannot deliver. */
#include <endian.h>

#include "harness/harness.h"

#define UC SETUP(.type = IBV_QPT_UC)
#define UD SETUP(.type = IBV_QPT_UD)
#define GRH sizeof(struct ibv_grh)

static void uc_sends_and_writes(void **state)
{
	struct pair p = pair_open(UC);

	exchange(p.a, p.b);
	fill(p.a->buf, 9001, 1);
	post_recv(p.b, .id = 1);
	post(p.a, .op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = 9001, .imm = 7);
	assert_int_equal(be32toh(expect_ok(p.b->recv_cq, 1).imm_data), 7);
	expect_ok(p.a->send_cq, 0);
	assert_filled(p.b->buf, 9001, 1);
}

static void uc_has_no_reads_or_atomics(void **state)
{
	struct pair p = pair_open(UC);

	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_READ, .length = 8), EINVAL);
	assert_int_equal(try_post(p.a, .op = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8), EINVAL);
	exchange(p.a, p.b);
}

static void uc_drops_without_telling_the_sender(void **state)
{
	struct pair p = pair_open(UC);

	fill(p.a->buf, 8, 1);
	post(p.a, .op = IBV_WR_SEND, .id = 1, .length = 8);
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 2, .length = 8,
	     .remote = &(struct ibv_mr){ .addr = p.b->buf, .rkey = ~p.b->mr->rkey });
	post(p.a, .op = IBV_WR_RDMA_WRITE, .id = 3, .length = 8, .remote_offset = 8);
	for (int id = 1; id <= 3; id++)
		expect_ok(p.a->send_cq, id);
	await(filled_prefix(p.b->buf + 8, 8, 1) == 8);
	assert_zero(p.b->buf, 8);
	exchange(p.a, p.b);
}

static void destroy_ah(void *ah)
{
	assert_ok(ibv_destroy_ah(ah));
}

static struct ibv_ah *kept(struct ibv_ah *ah)
{
	assert_non_null(ah);
	defer(destroy_ah, ah);
	return ah;
}

static struct ibv_ah *handle_for_remote(struct end *end, bool global)
{
	struct ibv_ah_attr path = path_to(&end->remote);

	path.is_global |= global;
	return kept(ibv_create_ah(end->pd, &path));
}

static struct ibv_wc datagram(struct end *from, struct end *to, struct ibv_ah *ah, size_t length)
{
	fill(from->buf, length, length);
	post_recv(to, .length = GRH + length);
	post(from, .op = IBV_WR_SEND, .length = length, .ah = ah);
	expect_ok(from->send_cq, 0);

	struct ibv_wc wc = expect_ok(to->recv_cq, 0);

	assert_int_equal(wc.byte_len, GRH + length);
	assert_int_equal(wc.src_qp, from->qp->qp_num);
	assert_filled(to->buf + GRH, length, length);
	return wc;
}

static const struct route {
	const char *name;
	bool global;
} routes[] = { { "by LID", false }, { "with a GRH", true } };

static void ud_reply_finds_the_sender(void **state)
{
	const struct route *row = *state;

	if (!row->global)
		require(LIDS);

	struct pair p = pair_open(UD);
	struct ibv_wc wc = datagram(p.a, p.b, handle_for_remote(p.a, row->global), 333);
	struct ibv_grh *grh = (struct ibv_grh *)p.b->buf;

	assert_int_equal(wc.wc_flags & IBV_WC_GRH, row->global ? IBV_WC_GRH : 0);
	if (has(LIDS))
		assert_int_equal(wc.slid, p.a->self.lid);
	if (has(LIDS) && row->global) {
		assert_int_equal(be32toh(grh->version_tclass_flow) >> 28, 6);
		assert_memory_equal(&grh->sgid, &p.a->self.gid, sizeof(grh->sgid));
		assert_memory_equal(&grh->dgid, &p.b->self.gid, sizeof(grh->dgid));
	}
	datagram(p.b, p.a, kept(ibv_create_ah_from_wc(p.b->pd, &wc, grh, PORT)), 0);
}

static void ud_drops_a_wrong_qkey(void **state)
{
	struct pair p = pair_open(UD);
	struct ibv_ah *ah = handle_for_remote(p.a, false);

	post_recv(p.b, .length = KIB);
	post(p.a, .op = IBV_WR_SEND, .length = 1, .ah = ah, .qkey = QKEY + 1);
	/* A Q_Key with its top bit set stands for the sender's own. */
	post(p.a, .op = IBV_WR_SEND, .length = 2, .ah = ah, .qkey = 0x80000000);
	expect_ok(p.a->send_cq, 0);
	expect_ok(p.a->send_cq, 0);
	assert_int_equal(expect_ok(p.b->recv_cq, 0).byte_len, GRH + 2);
}

static void ud_send_to_nobody_succeeds(void **state)
{
	struct pair p = pair_open(UD);

	destroy_qp(p.b);
	post(p.a, .op = IBV_WR_SEND, .length = 8, .ah = handle_for_remote(p.a, false));
	expect_ok(p.a->send_cq, 0);
}

static void ud_receive_must_leave_room_for_the_grh(void **state)
{
	struct pair p = pair_open(UD);

	post_recv(p.b, .length = GRH + 99);
	post(p.a, .op = IBV_WR_SEND, .length = 100, .ah = handle_for_remote(p.a, false));
	expect_ok(p.a->send_cq, 0);
	expect(p.b->recv_cq, 0, IBV_WC_LOC_LEN_ERR);
}

static void ud_carries_one_mtu_at_most(void **state)
{
	struct pair p = pair_open(UD);
	struct ibv_ah *ah = handle_for_remote(p.a, false);
	struct ibv_port_attr port;

	assert_ok(ibv_query_port(p.a->context, PORT, &port));
	datagram(p.a, p.b, ah, 128 << port.active_mtu);
	assert_int_equal(try_post(p.a, .op = IBV_WR_RDMA_WRITE, .ah = ah), EINVAL);
	post(p.a, .op = IBV_WR_SEND, .length = (128 << port.active_mtu) + 1, .ah = ah);
	expect(p.a->send_cq, 0, IBV_WC_LOC_LEN_ERR);
}

static void overrun_one_and_leave(struct peer *parent, const void *unused)
{
	struct end *full = end_connect(parent, UD), *other = end_connect(parent, UD);
	struct end *senders[] = { full, full, other };

	meet(parent);
	for (size_t i = 0; i < COUNT(senders); i++) {
		post(senders[i], .op = IBV_WR_SEND, .ah = handle_for_remote(senders[i], false),
		     .qkey = QKEY);
		expect_ok(senders[i]->send_cq, 0);
	}
}

static void ud_that_finds_no_receive_loses_no_other(void **state)
{
	require(UNRELIABLE | LOSSLESS);
	struct peer *peer = peer_fork(overrun_one_and_leave, NULL);
	struct end *full = end_connect(peer, UD), *other = end_connect(peer, UD);

	post_recv(full, .length = KIB);
	post_recv(other, .length = KIB);
	peer_finish(peer);
	expect_ok(other->recv_cq, 0);
}

static void address_handle_holds_its_pd(void **state)
{
	struct end *end = end_open(UD);
	struct ibv_ah_attr path = path_to(&end->self);

	kept(ibv_create_ah(end->pd, &path));
	path.port_num = 2;
	assert_null_errno(ibv_create_ah(end->pd, &path), EINVAL);
	destroy_qp(end);
	assert_ok(ibv_dereg_mr(end->mr));
	end->mr = NULL;
	assert_int_equal(ibv_dealloc_pd(end->pd), EBUSY);
}

RUN_TESTS(TEST(uc_sends_and_writes), TEST(uc_has_no_reads_or_atomics),
	  TEST(uc_drops_without_telling_the_sender), TABLE(ud_reply_finds_the_sender, routes),
	  TEST(ud_drops_a_wrong_qkey), TEST(ud_send_to_nobody_succeeds),
	  TEST(ud_receive_must_leave_room_for_the_grh), TEST(ud_carries_one_mtu_at_most),
	  TEST(ud_that_finds_no_receive_loses_no_other), TEST(address_handle_holds_its_pd))
