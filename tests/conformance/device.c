/* What the device says about itself, and how it answers arguments beyond that. */
#include <endian.h>

#include "harness/harness.h"

static struct ibv_port_attr port_of(struct ibv_context *context)
{
	struct ibv_port_attr port;

	assert_ok(ibv_query_port(context, PORT, &port));
	return port;
}

static void list_ends_with_null(void **state)
{
	int count = -1;
	struct ibv_device **list = ibv_get_device_list(&count);

	assert_true(count >= 1);
	assert_null(list[count]);
	assert_string_equal(ibv_get_device_name(list[0]), list[0]->name);
	assert_int_equal(list[0]->node_type,
			 profile.transport == IBV_TRANSPORT_IWARP ? IBV_NODE_RNIC : IBV_NODE_CA);
	ibv_free_device_list(list);

	list = ibv_get_device_list(NULL);
	assert_non_null(list[0]);
	ibv_free_device_list(list);
}

static void device_attributes(void **state)
{
	struct ibv_context *context = open_device(0);
	struct ibv_device_attr attr = device_limits(context);
	struct ibv_device_attr_ex extended;

	assert_int_not_equal(attr.node_guid, 0);
	assert_int_equal(attr.node_guid, ibv_get_device_guid(context->device));
	assert_int_equal(attr.phys_port_cnt, 1);
	assert_int_equal(attr.atomic_cap != IBV_ATOMIC_NONE, has(ATOMICS));
	assert_true(context->num_comp_vectors >= 1);
	assert_false(readable(context->async_fd, 0));

	/* The least that UCX and SPDK ask for. */
	assert_true(attr.max_qp_wr >= 4096 && attr.max_cqe >= 4096 && attr.max_sge >= 16);

	assert_ok(ibv_query_device_ex(context, NULL, &extended));
	assert_int_equal(extended.orig_attr.node_guid, attr.node_guid);
	assert_int_equal(extended.orig_attr.max_qp_wr, attr.max_qp_wr);
	assert_int_equal(
		ibv_query_device_ex(context, &(struct ibv_query_device_ex_input){ 1 }, &extended),
		EINVAL);
}

static void port_is_active(void **state)
{
	struct ibv_port_attr port = port_of(open_device(0));

	assert_int_equal(port.state, IBV_PORT_ACTIVE);
	assert_in_range(port.active_mtu, IBV_MTU_256, port.max_mtu);
	assert_true(port.max_msg_sz >= 8 * MIB);
	if (has(LIDS))
		assert_in_range(port.lid, 1, 0xbfff);
	else
		assert_int_equal(port.lid, 0);
}

static void other_ports_do_not_exist(void **state)
{
	static const uint8_t numbers[] = { 0, 2, 255 };
	struct ibv_context *context = open_device(0);
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	union ibv_gid gid;
	__be16 pkey;

	for (size_t i = 0; i < COUNT(numbers); i++) {
		assert_int_equal(ibv_query_port(context, numbers[i], &port), EINVAL);
		assert_int_equal(ibv_query_gid(context, numbers[i], 0, &gid), -1);
		assert_int_equal(ibv_query_gid_ex(context, numbers[i], 0, &entry, 0), EINVAL);
		assert_int_equal(ibv_query_pkey(context, numbers[i], 0, &pkey), -1);
	}
	assert_int_equal(port_of(context).state, IBV_PORT_ACTIVE);
}

static void gid_queries_agree(void **state)
{
	struct ibv_context *context = open_device(0);
	int length = port_of(context).gid_tbl_len;
	struct ibv_gid_entry *table = (void *)pages(length * sizeof(*table)), entry;
	ssize_t used = ibv_query_gid_table(context, table, length, 0);
	union ibv_gid gid;

	assert_in_range(used, 1, length);
	for (ssize_t i = 0; i < used; i++) {
		assert_ok(ibv_query_gid(context, PORT, table[i].gid_index, &gid));
		assert_ok(ibv_query_gid_ex(context, PORT, table[i].gid_index, &entry, 0));
		assert_memory_equal(&entry, &table[i], sizeof(entry));
		assert_memory_equal(&gid, &entry.gid, sizeof(gid));
		assert_true(zero_prefix(&gid, sizeof(gid)) < sizeof(gid));
	}
	if (used < length)
		assert_int_equal(ibv_query_gid_ex(context, PORT, length - 1, &entry, 0), ENODATA);
	assert_int_equal(ibv_query_gid(context, PORT, length, &gid), -1);
	assert_int_equal(ibv_query_gid(context, PORT, -1, &gid), -1);
	assert_int_equal(ibv_query_gid_ex(context, PORT, length, &entry, 0), EINVAL);
	assert_int_equal(ibv_query_gid_ex(context, PORT, 0, &entry, 1), EINVAL);
	assert_true(ibv_query_gid_table(context, table, used - 1, 0) < 0);
}

static void default_partition_key(void **state)
{
	require(MANUAL_CONNECT);

	struct ibv_context *context = open_device(0);
	__be16 pkey;

	assert_ok(ibv_query_pkey(context, PORT, 0, &pkey));
	assert_int_equal(be16toh(pkey), 0xffff);
	assert_int_equal(ibv_get_pkey_index(context, PORT, pkey), 0);
	assert_int_equal(ibv_get_pkey_index(context, PORT, htobe16(0x1234)), -1);
	assert_int_equal(ibv_query_pkey(context, PORT, port_of(context).pkey_tbl_len, &pkey), -1);
}

static void cq_limits(void **state)
{
	struct ibv_context *context = open_device(0);
	int most = device_limits(context).max_cqe;

	assert_null_errno(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
	assert_null_errno(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
	assert_null_errno(ibv_create_cq(context, most + 1, NULL, NULL, 0), EINVAL);
	assert_null_errno(ibv_create_cq(context, 1, NULL, NULL, -1), EINVAL);
	assert_null_errno(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);

	struct ibv_cq *cq =
		ibv_create_cq(context, most, &most, NULL, context->num_comp_vectors - 1);

	assert_non_null(cq);
	assert_true(cq->cqe >= most);
	assert_ptr_equal(cq->cq_context, &most);
	assert_ok(ibv_destroy_cq(cq));
}

static void qp_limits(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_device_attr limits = device_limits(end->context);
	struct ibv_qp_init_attr init = qp_init_attr(end);
	const struct {
		uint32_t *value, most;
	} caps[] = {
		{ &init.cap.max_send_wr, limits.max_qp_wr },
		{ &init.cap.max_recv_wr, limits.max_qp_wr },
		{ &init.cap.max_send_sge, limits.max_sge },
		{ &init.cap.max_recv_sge, limits.max_sge },
		{ &init.cap.max_inline_data, profile.max_inline },
	};

	for (size_t i = 0; i < COUNT(caps); i++) {
		init = qp_init_attr(end);
		*caps[i].value = caps[i].most + 1;
		assert_null_errno(ibv_create_qp(end->pd, &init), EINVAL);
		*caps[i].value = UINT32_MAX;
		assert_null_errno(ibv_create_qp(end->pd, &init), EINVAL);
		*caps[i].value = caps[i].most;

		struct ibv_qp *qp = ibv_create_qp(end->pd, &init);

		assert_non_null(qp);
		assert_true(*caps[i].value >= caps[i].most);
		assert_ok(ibv_destroy_qp(qp));
	}
}

static void qp_needs_both_cqs(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_qp_init_attr init = qp_init_attr(end);

	init.send_cq = NULL;
	assert_null_errno(ibv_create_qp(end->pd, &init), EINVAL);
	init = qp_init_attr(end);
	init.recv_cq = NULL;
	assert_null_errno(ibv_create_qp(end->pd, &init), EINVAL);
}

static void missing_capabilities_are_not_supported(void **state)
{
	struct end *end = end_open(DEFAULTS);
	struct ibv_device_attr limits = device_limits(end->context);
	struct ibv_qp_init_attr init = qp_init_attr(end);
	struct ibv_ece ece;

	init.qp_type = IBV_QPT_RAW_PACKET;
	assert_null_errno(ibv_create_qp(end->pd, &init), EOPNOTSUPP);
	assert_null_errno(ibv_reg_dmabuf_mr(end->pd, 0, PAGE, 0, -1, 0), EOPNOTSUPP);
	assert_int_equal(ibv_query_ece(end->qp, &ece), EOPNOTSUPP);
	if (!limits.max_mcast_grp)
		assert_int_equal(ibv_attach_mcast(end->qp, &(union ibv_gid){ { 0xff } }, 0xc001),
				 EOPNOTSUPP);
}

static void async_descriptor_honours_nonblock(void **state)
{
	struct ibv_context *context = open_device(0);
	struct ibv_async_event event;

	set_nonblocking(context->async_fd);
	assert_fails_errno(ibv_get_async_event(context, &event), EAGAIN);
}

RUN_TESTS(TEST(list_ends_with_null), TEST(device_attributes), TEST(port_is_active),
	  TEST(other_ports_do_not_exist), TEST(gid_queries_agree), TEST(default_partition_key),
	  TEST(cq_limits), TEST(qp_limits), TEST(qp_needs_both_cqs),
	  TEST(missing_capabilities_are_not_supported), TEST(async_descriptor_honours_nonblock))
