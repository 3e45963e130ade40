/* rdma_cm's multicast, its asynchronous names, and events that a program writes. */
#include <dlfcn.h>

#include "abi/rdmacm/newer.h"
#include "harness/cm.h"

#define GROUP "239.77.1.1"
#define OTHER_GROUP "239.77.1.2"

/* The library that the test is linked against may be too old for these. */
#define NEWER(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))

static struct rdma_cm_id *new_member(void)
{
	require(MULTICAST);

	struct rdma_cm_id *id = new_id(RDMA_PS_UDP);

	assert_ok(try_bind(id, NULL, 0));
	with_qp(id);

	struct ibv_sge room = sge_of(region(id->pd, pages(PAGE), PAGE, FULL_ACCESS), 0, PAGE);
	struct ibv_recv_wr receive = { .sg_list = &room, .num_sge = 1 }, *bad;

	assert_ok(ibv_post_recv(id->qp, &receive, &bad));
	return id;
}

static int try_join(struct rdma_cm_id *id, const char *group, uint32_t flags)
{
	union address address = address_of(group, 0);
	struct rdma_cm_join_mc_attr_ex attr = {
		RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, flags, &address.any
	};

	return rdma_join_multicast_ex(id, &attr, NULL);
}

static struct rdma_ud_param join(struct rdma_cm_id *id, const char *group, uint32_t flags)
{
	assert_ok(try_join(id, group, flags));
	return expect_cm(id, MULTICAST_JOIN).event.param.ud;
}

static int leave(struct rdma_cm_id *id, const char *group)
{
	union address address = address_of(group, 0);

	return rdma_leave_multicast(id, &address.any);
}

static void send_to(struct rdma_cm_id *id, struct rdma_ud_param *group)
{
	struct ibv_ah *ah = ibv_create_ah(id->pd, &group->ah_attr);
	struct ibv_send_wr *bad, send = { .opcode = IBV_WR_SEND,
					  .send_flags = IBV_SEND_SIGNALED,
					  .wr.ud = { ah, group->qp_num, group->qkey } };

	assert_non_null(ah);
	assert_ok(ibv_post_send(id->qp, &send, &bad));
	expect_ok(id->send_cq, 0);
	assert_ok(ibv_destroy_ah(ah));
}

static void only_full_members_hear_a_group(void **state)
{
	struct rdma_cm_id *sender = new_member(), *member = new_member();
	struct rdma_cm_id *former = new_member(), *stranger = new_member();
	struct rdma_ud_param group = join(sender, GROUP, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);

	join(member, GROUP, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	join(former, GROUP, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	join(stranger, OTHER_GROUP, RDMA_MC_JOIN_FLAG_FULLMEMBER);
	assert_ok(leave(former, GROUP));
	send_to(sender, &group);
	assert_int_equal(expect_ok(member->recv_cq, 0).src_qp, sender->qp->qp_num);
	expect_none(sender->recv_cq);
	expect_none(former->recv_cq);
	expect_none(stranger->recv_cq);
	assert_ok(leave(member, GROUP));
	assert_ok(leave(stranger, OTHER_GROUP));
}

static void a_group_resolves_and_its_event_has_the_context(void **state)
{
	require(MULTICAST | LIDS);

	struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
	union address address = address_of(GROUP, 0);
	const uint8_t gid[16] = { 0xff, 0x12, 0x40, 0x01, 0xff, 0xff, [12] = 15, 77, 1, 1 };
	struct rdma_cm_event *event;

	assert_ok(try_resolve(id, GROUP, 0));
	expect_cm(id, ADDR_RESOLVED);
	assert_ok(rdma_join_multicast(id, &address.any, &address));
	assert_ok(rdma_get_cm_event(id->channel, &event));
	assert_ptr_equal(event->param.ud.private_data, &address);
	assert_memory_equal(event->param.ud.ah_attr.grh.dgid.raw, gid, sizeof(gid));
	assert_ok(rdma_ack_cm_event(event));
}

static void wrong_joins_and_leaves_are_refused(void **state)
{
	struct rdma_cm_id *id = new_member(), *stream = new_id(RDMA_PS_TCP);

	assert_fails_errno(try_join(new_id(RDMA_PS_UDP), GROUP, 0), EINVAL);
	assert_ok(try_bind(stream, NULL, 0));
	assert_fails_errno(try_join(stream, GROUP, 0), EINVAL);
	assert_fails_errno(try_join(id, "127.0.0.1", 0), EINVAL);
	assert_fails_errno(try_join(id, GROUP, RDMA_MC_JOIN_FLAG_RESERVED), EINVAL);
	assert_fails_errno(leave(id, GROUP), EADDRNOTAVAIL);
}

static void leaving_cancels_a_join(void **state)
{
	struct rdma_cm_id *id = new_member();

	assert_ok(try_join(id, GROUP, 0));
	assert_ok(leave(id, GROUP));
	expect_no_cm(id);
}

static void names_resolve_by_an_event(void **state)
{
	const struct rdma_addrinfo numeric = { .ai_flags = RAI_NUMERICHOST };
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	union address expected = address_of("127.0.0.1", htons(7471));
	struct rdma_addrinfo *info;

	assert_ok(NEWER(rdma_resolve_addrinfo)(id, "no address", NULL, &numeric));
	assert_int_not_equal(expect_cm(id, ADDRINFO_ERROR).event.status, 0);
	assert_fails_errno(NEWER(rdma_query_addrinfo)(id, &info), ENOENT);

	assert_ok(NEWER(rdma_resolve_addrinfo)(id, "127.0.0.1", "7471", &numeric));
	assert_fails_errno(NEWER(rdma_resolve_addrinfo)(id, "127.0.0.1", "1", &numeric), EBUSY);
	expect_cm(id, ADDRINFO_RESOLVED);
	assert_ok(NEWER(rdma_query_addrinfo)(id, &info));
	assert_memory_equal(info->ai_dst_addr, &expected.v4, sizeof(expected.v4));
	rdma_freeaddrinfo(info);
	/* The id frees a result that nobody asks for. */
	assert_ok(NEWER(rdma_resolve_addrinfo)(id, "127.0.0.1", "1", &numeric));
}

static void a_program_writes_its_own_event(void **state)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	const uint64_t argument = 0x0123456789abcdef;
	struct rdma_cm_event *event;

	assert_fails_errno(NEWER(rdma_write_cm_event)(id, RDMA_CM_EVENT_REJECTED, 0, 0), EINVAL);
	assert_ok(NEWER(rdma_write_cm_event)(id, RDMA_CM_EVENT_USER, 5, argument));
	assert_ok(rdma_get_cm_event(id->channel, &event));
	assert_int_equal(event->event, RDMA_CM_EVENT_USER);
	assert_int_equal(event->status, 5);
	assert_memory_equal(&event->param, &argument, sizeof(argument));
	assert_ok(rdma_ack_cm_event(event));
}

RUN_TESTS(TEST(only_full_members_hear_a_group),
	  TEST(a_group_resolves_and_its_event_has_the_context),
	  TEST(wrong_joins_and_leaves_are_refused), TEST(leaving_cancels_a_join),
	  TEST(names_resolve_by_an_event), TEST(a_program_writes_its_own_event))
