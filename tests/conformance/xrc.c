/* XRC: domains, their SRQs, and receive queue pairs that serve them all. */
#include <fcntl.h>
#include <sys/mman.h>

#include "harness/harness.h"

#define LENGTH 3000
#define ROUNDS 6

/* An end whose SRQ, and whose queue pair if it has one, are in an XRC domain. */
struct member {
	struct end *end;
	struct ibv_xrcd *xrcd;
	struct mailbox {
		uint32_t srqn;
		struct ibv_mr mr;
	} box;
};

static void close_file(void *fd)
{
	close((int)(intptr_t)fd);
}

static int new_file(void)
{
	require(XRC);

	int fd = memfd_create("domain", 0);

	defer(close_file, (void *)(intptr_t)fd);
	return fd;
}

static struct ibv_xrcd *open_domain(struct ibv_context *context, int fd, int flags)
{
	return ibv_open_xrcd(
		context, &(struct ibv_xrcd_init_attr){
				 IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags });
}

/* Closing the context closes the domain. */
static struct member join(int fd)
{
	struct end *end = end_open(DEFAULTS);
	struct member member = { end,
				 open_domain(end->context, fd, O_CREAT),
				 { .mr = end->self.mr } };
	struct ibv_srq_init_attr_ex init = {
		.attr = { .max_wr = 16, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = end->pd,
		.xrcd = member.xrcd,
		.cq = end->recv_cq,
	};

	destroy_qp(end);
	end->setup.type = IBV_QPT_XRC_RECV;
	end->srq = ibv_create_srq_ex(end->context, &init);
	assert_non_null(end->srq);
	assert_ok(ibv_get_srq_num(end->srq, &member.box.srqn));
	return member;
}

static void create_target(struct member *member)
{
	struct ibv_qp_init_attr_ex init = { .qp_type = IBV_QPT_XRC_RECV,
					    .comp_mask = IBV_QP_INIT_ATTR_XRCD,
					    .xrcd = member->xrcd };

	member->end->qp = ibv_create_qp_ex(member->end->context, &init);
	assert_non_null(member->end->qp);
	member->end->self.qpn = member->end->qp->qp_num;
}

static struct ibv_qp *open_target(struct member *member, uint32_t qpn)
{
	struct ibv_qp_open_attr attr = { IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
						 IBV_QP_OPEN_ATTR_TYPE,
					 qpn, member->xrcd, NULL, IBV_QPT_XRC_RECV };

	return member->end->qp = ibv_open_qp(member->end->context, &attr);
}

static struct end *open_sender(void)
{
	return end_open(SETUP(.type = IBV_QPT_XRC_SEND, .send_ops = IBV_QP_EX_WITH_SEND));
}

static struct end *connect_sender(struct member *owner)
{
	struct end *sender = open_sender();

	create_target(owner);
	sender->remote = owner->end->self;
	owner->end->remote = sender->self;
	bring_up(owner->end, IBV_QPS_RTR);
	bring_up(sender, IBV_QPS_RTS);
	return sender;
}

static void post_message(struct end *sender, const struct mailbox *box, unsigned int id)
{
	fill(sender->buf + id * PAGE, LENGTH, id);
	post(sender, .op = IBV_WR_SEND, .id = id, .offset = id * PAGE, .length = LENGTH,
	     .srqn = box->srqn);
}

static void post_buffer(const struct member *member, unsigned int id)
{
	post_recv(member->end, .id = id, .offset = id * PAGE, .length = LENGTH);
}

static uint32_t expect_message(const struct member *member, unsigned int id)
{
	struct ibv_wc wc = expect_ok(member->end->recv_cq, id);

	assert_filled(member->end->buf + id * PAGE, LENGTH, id);
	return wc.qp_num;
}

static void deliver(struct end *sender, const struct member *member)
{
	post_buffer(member, 0);
	post_message(sender, &member->box, 0);
	expect_ok(sender->send_cq, 0);
	assert_int_equal(expect_message(member, 0), sender->remote.qpn);
}

static void one_target_serves_each_srq_of_its_domain(void **state)
{
	int fd = new_file();
	struct member members[] = { join(fd), join(fd) };
	struct end *sender = connect_sender(&members[0]);

	for (unsigned int id = 0; id < ROUNDS; id++)
		post_message(sender, &members[id % 2].box, id);
	for (unsigned int id = 0; id < ROUNDS; id++) {
		post_buffer(&members[id % 2], id);
		expect_ok(sender->send_cq, id);
		assert_int_equal(expect_message(&members[id % 2], id), members[0].end->qp->qp_num);
	}

	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(sender->qp);

	post_buffer(&members[1], 1);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_xrc_srqn(qp, members[1].box.srqn);
	assert_ok(ibv_wr_complete(qp));
	assert_int_equal(expect_ok(members[1].end->recv_cq, 1).byte_len, 0);
}

static void keys_are_those_of_the_srqs_pd(void **state)
{
	int fd = new_file();
	struct member members[] = { join(fd), join(fd) };
	struct end *sender = connect_sender(&members[0]);

	for (unsigned int i = 0; i < 2; i++) {
		fill(members[i].end->buf, 16 * KIB, i);
		post(sender, .op = IBV_WR_RDMA_READ, .offset = i * 16 * KIB, .length = 16 * KIB,
		     .remote = &members[i].box.mr, .srqn = members[i].box.srqn);
	}
	for (unsigned int i = 0; i < 2; i++) {
		expect_ok(sender->send_cq, 0);
		assert_filled(sender->buf + i * 16 * KIB, 16 * KIB, i);
	}
	capture_messages();
	post(sender, .op = IBV_WR_RDMA_WRITE, .length = 8, .remote = &members[0].box.mr,
	     .srqn = members[1].box.srqn);
	expect(sender->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	expect_event(members[0].end, IBV_EVENT_QP_ACCESS_ERR, members[0].end->qp);
}

static const struct stranger {
	const char *name;
	bool exists;
} strangers[] = { { "of another domain", true }, { "that is nowhere", false } };

static void a_strange_srq_is_refused(void **state)
{
	struct member owner = join(new_file()), other = join(-1);
	struct end *sender = connect_sender(&owner);

	capture_messages();
	post_buffer(&other, 0);
	post(sender, .op = IBV_WR_SEND,
	     .srqn = ((struct stranger *)*state)->exists ? other.box.srqn : 0xffffff);
	expect(sender->send_cq, 0, IBV_WC_REM_INV_REQ_ERR);
	assert_int_equal(count_messages("has no SRQ"), 1);
	await(qp_state(owner.end) == IBV_QPS_ERR);
}

static void a_destroyed_srq_takes_no_write(void **state)
{
	struct member owner = join(new_file());
	struct end *sender = connect_sender(&owner);

	capture_messages();
	deliver(sender, &owner);
	assert_ok(ibv_destroy_srq(owner.end->srq));
	owner.end->srq = NULL;
	post(sender, .op = IBV_WR_RDMA_WRITE, .length = 8, .remote_offset = PAGE,
	     .srqn = owner.box.srqn);
	assert_int_not_equal(next_completion(sender->send_cq).status, IBV_WC_SUCCESS);
	assert_zero(owner.end->buf + PAGE, 8);
}

static void a_target_lasts_until_its_last_handle_goes(void **state)
{
	int fd = new_file();
	struct member owner = join(fd), other = join(fd), outsider = join(-1);
	struct end *sender = connect_sender(&owner);
	uint32_t qpn = sender->remote.qpn;

	assert_null_errno(open_target(&outsider, qpn), EINVAL);
	assert_non_null(open_target(&other, qpn));
	assert_int_equal(qp_state(other.end), IBV_QPS_RTR);
	assert_int_equal(ibv_close_xrcd(owner.xrcd), EBUSY);
	release_now(owner.end);
	deliver(sender, &other);
	destroy_qp(other.end);
	assert_null_errno(open_target(&other, qpn), EINVAL);
}

static void find_the_domain_in_use(struct peer *parent, const void *fd)
{
	struct ibv_context *context = open_device(0);

	assert_null_errno(open_domain(context, *(int *)fd, O_CREAT | O_EXCL), EINVAL);
	assert_non_null(open_domain(context, *(int *)fd, 0));
}

static void open_flags_see_every_process(void **state)
{
	int fd = new_file();
	struct ibv_context *context = open_device(0);

	assert_null_errno(open_domain(context, fd, 0), EAGAIN);
	struct ibv_xrcd *xrcd = open_domain(context, fd, O_CREAT | O_EXCL);

	assert_null_errno(open_domain(context, fd, O_CREAT | O_EXCL), EINVAL);
	peer_join(peer_fork(find_the_domain_in_use, &fd));
	assert_ok(ibv_close_xrcd(xrcd));
	assert_null_errno(open_domain(context, fd, 0), EAGAIN);
	assert_null_errno(open_domain(context, 9999, O_CREAT), EBADF);
}

static void receive_odd_messages(struct peer *parent, const void *fd)
{
	struct member member = join(*(int *)fd);

	for (unsigned int id = 1; id < ROUNDS; id += 2)
		post_buffer(&member, id);
	tell(parent, &member.box, sizeof(member.box));
	for (unsigned int id = 1; id < ROUNDS; id += 2)
		expect_message(&member, id);
	meet(parent);
}

static void a_target_serves_the_srqs_of_other_processes(void **state)
{
	require(XRC_ACROSS_PROCESSES);
	capture_messages();

	int fd = new_file();
	struct peer *peer = peer_fork(receive_odd_messages, &fd);
	struct member owner = join(fd);
	struct end *sender = connect_sender(&owner);
	struct mailbox theirs;

	hear(peer, &theirs, sizeof(theirs));
	for (unsigned int id = 0; id < ROUNDS; id++) {
		if (id % 2 == 0)
			post_buffer(&owner, id);
		post_message(sender, id % 2 ? &theirs : &owner.box, id);
	}
	for (unsigned int id = 0; id < ROUNDS; id++) {
		expect_ok(sender->send_cq, id);
		if (id % 2 == 0)
			expect_message(&owner, id);
	}

	/* A fault in that process is the target's everywhere. */
	post(sender, .op = IBV_WR_RDMA_WRITE, .length = 8, .srqn = theirs.srqn);
	expect(sender->send_cq, 0, IBV_WC_REM_ACCESS_ERR);
	expect_event(owner.end, IBV_EVENT_QP_ACCESS_ERR, owner.end->qp);
	assert_int_equal(qp_state(owner.end), IBV_QPS_ERR);
	peer_finish(peer);
}

static void create_and_let_go(struct peer *parent, const void *fd)
{
	struct member member = join(*(int *)fd);

	create_target(&member);
	tell(parent, &member.end->self, sizeof(member.end->self));
	tell(parent, &member.box, sizeof(member.box));
	meet(parent);
	await(qp_state(member.end) == IBV_QPS_RTR);
	destroy_qp(member.end);
	post_buffer(&member, 1);
	meet(parent);
	expect_message(&member, 1);
}

static void another_process_can_open_a_target_and_keep_it(void **state)
{
	require(XRC_ACROSS_PROCESSES);

	int fd = new_file();
	struct peer *creator = peer_fork(create_and_let_go, &fd);
	struct member member = join(fd);
	struct end *sender = open_sender();
	struct mailbox theirs;

	hear(creator, &sender->remote, sizeof(sender->remote));
	hear(creator, &theirs, sizeof(theirs));
	assert_null_errno(open_target(&member, sender->remote.qpn ^ 64), EINVAL);
	assert_non_null(open_target(&member, sender->remote.qpn));
	member.end->remote = sender->self;
	bring_up(member.end, IBV_QPS_RTR);
	bring_up(sender, IBV_QPS_RTS);
	meet(creator);
	meet(creator);
	post_message(sender, &theirs, 1);
	expect_ok(sender->send_cq, 1);
	peer_join(creator);
	deliver(sender, &member);
}

RUN_TESTS(TEST(one_target_serves_each_srq_of_its_domain), TEST(keys_are_those_of_the_srqs_pd),
	  TABLE(a_strange_srq_is_refused, strangers), TEST(a_destroyed_srq_takes_no_write),
	  TEST(a_target_lasts_until_its_last_handle_goes), TEST(open_flags_see_every_process),
	  TEST(a_target_serves_the_srqs_of_other_processes),
	  TEST(another_process_can_open_a_target_and_keep_it))
